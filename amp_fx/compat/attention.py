"""SDPA's kernel selection in a graph, and the guards on sizes that a proof about a mask needs."""

from typing import Any

import torch
from torch import fx
from torch.nn import attention


def selects_sdpa_kernels(node: fx.Node) -> bool:
    """Whether a node enters or leaves an ``sdpa_kernel`` block."""
    return node.target is attention._sdpa_kernel


def can_guard(margin: int | torch.SymInt) -> bool:
    """Whether ``margin >= 0`` holds as traced, and Dynamo can guard that.

    The guard must leave each size dynamic. A range that the user gave to ``mark_dynamic``
    is a promise, and Dynamo raises for a guard that narrows it.
    """
    from torch.fx.experimental import symbolic_shapes

    if not isinstance(margin, torch.SymInt):
        return False
    node: Any = margin.node
    env, symbols = node.shape_env, node.expr.free_symbols
    if env.frozen or node.hint is None or node.hint < 0:
        return False
    contexts = (fake.symbolic_context for fake in env.tracked_fakes or ())
    ranges = (each for context in contexts for each in getattr(context, "constraint_sizes", ()))
    return (
        (node.hint > 0 or any(node.expr.coeff(symbol) == -1 for symbol in symbols))
        and not symbolic_shapes.statically_known_true(margin <= 0)
        and not any(isinstance(each, symbolic_shapes.StrictMinMaxConstraint) for each in ranges)
    )
