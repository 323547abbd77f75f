"""Compute a saved tensor again in backward, where that takes one pointwise kernel.

A 16-bit copy of a weight comes from the weight. A matmul's input, such as ``silu(gate) * up``,
comes from tensors that are saved anyway. That moves fewer bytes than dequantizing it would.
"""

import torch
from torch import fx

from amp_fx.compat.partitioning import Partition
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import editing
from amp_fx.passes.graph.aten_graph import value
from amp_fx.passes.saving.reading import elements, is_copy, name_of
from amp_fx.passes.saving.sensitivity import Sensitivity

_MAX_STEPS = 32
_MAX_READS = 2  # of tensors as large as the result


def recipe(
    node: fx.Node, partition: Partition, sensitivity: Sensitivity | None
) -> list[fx.Node] | None:
    """Return the forward nodes that compute `node` from weights and from other saved tensors.

    Without a `sensitivity`, only copies of weights have a recipe.
    """
    steps, sources, pending = {node}, set(), [node]
    while pending:
        step = pending.pop()
        if len(steps) > _MAX_STEPS or not _is_cheap(step, copies_only=sensitivity is None):
            return None
        for read in step.all_input_nodes:
            if isinstance(value(read), torch.SymInt) or read in partition.weights:
                continue
            if sensitivity is not None and sensitivity.of_reader(step, read, value(read)):
                return None
            if sensitivity is not None and read in partition.saved:
                sources.add(read)
            elif read not in steps:
                steps.add(read)
                pending.append(read)
    large = [each for each in sources if elements(each) >= elements(node)]
    return sorted(steps) if len(large) <= _MAX_READS else None


def _is_cheap(node: fx.Node, *, copies_only: bool) -> bool:
    if is_copy(node) or name_of(node) == "cat":
        return True
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pointwise and not copies_only


def apply(steps: list[fx.Node], partition: Partition) -> None:
    """Copy a recipe into backward, just before its result is needed, and stop saving that."""
    first = min(partition.saved[steps[-1]].users)
    copies: dict[fx.Node, fx.Node] = {}
    for step in steps:
        args, kwargs = fx.map_arg(
            (step.args, step.kwargs), lambda read: copies.get(read) or partition.save(read)
        )
        assert callable(step.target)
        copies[step] = g.call(first, step.target, *args, like=step, **kwargs)
    partition.replace(steps[-1], copies[steps[-1]])
    editing.erase_unused([steps[-1]], is_copy)  # such as a transpose that only backward read
