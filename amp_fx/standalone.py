"""The rewrite without ``torch.compile``."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.observe import check
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.apply import scripting
from amp_fx.passes.graph import examples
from amp_fx.passes.plan import Plan


def rewrite(gm: fx.GraphModule, args: Sequence[Any], **options: Any) -> fx.GraphModule:
    """Rewrite an FX graph to mixed precision, without compiling it.

    Args:
        gm: A graph from Dynamo, ``torch.fx.symbolic_trace`` or
            ``torch.export.export(...).module()``. It is not changed.
        args: Example inputs. They are not changed.
        **options: The backend's options. `inner`, `mode` and Inductor's options have no effect.
            The result is checked against float32 only if `tolerance` is given.

    Returns:
        A copy of `gm` that shares its parameters and buffers.

    Raises:
        OptionError: `gm` is no ``GraphModule``, or `args` or an option is invalid.
    """
    parsed = dataclasses.replace(Options.parse(options), inner="eager")
    if not isinstance(gm, fx.GraphModule):
        raise OptionError(
            f"rewrite needs a torch.fx.GraphModule, not {type(gm).__name__}. Pass "
            "torch.fx.symbolic_trace(model) or torch.export.export(model, args).module()."
        )
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple of example inputs, not {type(args).__name__}.")
    result = compat.clone_graph_module(gm)
    examples.ensure(result, args)
    check.rewrite_and_warn(result, args, dataclasses.replace(parsed, check=bool(parsed.tolerance)))
    scripting.make_scriptable(result)
    return result


def plan_of(gm: fx.GraphModule) -> Plan:
    """Return the decisions behind a rewritten graph.

    Args:
        gm: A graph that `rewrite` returned, or that an `inner` backend received.

    Raises:
        OptionError: amp_fx did not rewrite this graph.
    """
    plan = pipeline.PLANS.get(gm)
    if plan is None:
        raise OptionError("This graph has no plan, because amp_fx did not rewrite it.")
    return plan
