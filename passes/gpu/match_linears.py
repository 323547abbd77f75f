"""Group quantized linear layers for one op: projections of one input, their norm and a gate."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from amp_fx import compat
from amp_fx.passes.gpu import match_norms, triton_ops
from amp_fx.passes.gpu.reading import Match, Reader
from amp_fx.passes.graph import matmuls, nodes
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import ITEM, first_input
from amp_fx.policy import ops
from amp_fx.triton_kernels import limits

SIZES = ("size", "sym_size")  # of a norm's result, which its input can answer
_MOVABLE = ops.ANY_VIEW | ops.CAST | {ITEM}


class Gate(NamedTuple):
    """A gated activation, such as SwiGLU, and the linear layer after it."""

    activation: str
    half: int  # of the projections' results, which goes through the activation
    inside: list[fx.Node]  # between the projections and the last layer
    last: fx.Node


@dataclasses.dataclass
class Block:
    """The nodes that one quantized op replaces."""

    projections: list[fx.Node]  # layers that read the same input
    norm: Match | None = None  # which makes that input
    gate: Gate | None = None

    @property
    def layers(self) -> list[fx.Node]:
        return [*self.projections, *([self.gate.last] if self.gate else [])]

    @property
    def anchor(self) -> fx.Node:
        """Where the op goes."""
        return self.norm.result if self.norm else self.projections[0]


def operands(layer: fx.Node, reader: Reader) -> matmuls.Operands:
    found = matmuls.operands(reader.infos[layer])
    assert found is not None
    return found


def projections(layers: Sequence[fx.Node], reader: Reader) -> Iterator[Block]:
    """Group adjacent layers that share an input. A distant one would keep memory alive longer."""
    group: list[fx.Node] = []
    chosen = set(layers)
    for node in [node for node, info in reader.infos.items() if info.op in ops.MATRIX]:
        joins = node in chosen and 0 < len(group) < limits.MAX_PROJECTIONS
        joins = joins and operands(node, reader).left is operands(group[0], reader).left
        if group and not (joins and _can_run_at(group[0], [*group, node], reader)):
            yield Block(group)
            group = []
        group += [node] if node in chosen else []
    if group:
        yield Block(group)


def late_inputs(anchor: fx.Node, layers: Sequence[fx.Node], reader: Reader) -> list[fx.Node]:
    """The nodes after `anchor` that the weights and biases depend on, in graph order."""
    pending = [node for layer in layers for node in operands(layer, reader)[1:] if node]
    found = set()
    while pending:
        node = pending.pop()
        if node not in found and reader.position[node] >= reader.position[anchor]:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found, key=reader.position.__getitem__)


def _can_run_at(
    anchor: fx.Node, layers: Sequence[fx.Node], reader: Reader, inside: Sequence[fx.Node] = ()
) -> bool:
    kinds = {
        (reader.plan[node].dtype, reader.plan[node].result, reader.infos[node].differentiable)
        for node in layers
    }
    is_movable = all(
        node is not anchor and (node.op == "get_attr" or reader.op(node) in _MOVABLE)
        for node in late_inputs(anchor, layers, reader)
    )
    return len(kinds) == 1 and is_movable and reader.is_undisturbed([anchor, *layers, *inside])


def take_gate(block: Block, later: Sequence[Block], reader: Reader) -> None:
    """Add ``last(activation(a) * b)`` to a block, for two projections or the halves of one."""
    if not later or len(later[0].projections) != 1:
        return
    if any(operands(layer, reader).addend for layer in block.projections):
        return  # a bias needs the gradient that the kernel never stores
    (last,), inside = later[0].projections, list[fx.Node]()
    gated = reader.past_casts(operands(last, reader).left, inside)
    for factor, other in match_norms.either_way(gated, reader, ("mul",)):
        passed = [*inside, gated]
        activated = reader.past_casts(factor, passed)
        if (activation := _activation(activated, reader)) is None:
            continue
        pair = [reader.past_casts(node, passed) for node in (first_input(activated), other)]
        order = _halves(pair, block.projections, reader, passed)
        passed.append(activated)
        own = {*passed, last}
        if (
            order is not None
            and all(own.issuperset(nodes.readers(node)) for node in (*block.projections, *passed))
            and not any(map(reader.why_kept, (gated, activated)))
            and _can_run_at(block.anchor, [*block.projections, last], reader, passed)
        ):
            block.gate = Gate(activation, order, passed, last)


def _activation(node: Any, reader: Reader) -> str | None:
    name = reader.op(node)
    if name == "gelu" and nodes.argument(node, 1, "approximate") == "tanh":
        name = "gelu_tanh"
    return name if name in limits.ACTIVATIONS else None


def _halves(
    pair: list[Any], layers: list[fx.Node], reader: Reader, passed: list[fx.Node]
) -> int | None:
    """The place of the first of `pair`, if the two are the halves of the layers' results."""
    if any(tensor(node) is None for node in pair) or pair[0] is pair[1]:
        return None
    if not compat.same_shape(*(tensor(node).shape for node in pair)):
        return None
    if set(pair) == set(layers):
        return layers.index(pair[0])
    split = first_input(pair[0]) if reader.op(pair[0]) == ITEM else None
    if reader.op(split) not in ("chunk", "split", "split_with_sizes", "tensor_split"):
        return None
    assert split is not None
    is_same = reader.op(pair[1]) == ITEM and first_input(pair[1]) is split
    if not is_same or [reader.past_casts(first_input(split), passed)] != layers:
        return None
    if not compat.known_equal(2 * tensor(pair[0]).shape[-1], tensor(layers[0]).shape[-1]):
        return None
    passed += [*pair, split]
    return pair[0].args[1] if {node.args[1] for node in pair} == {0, 1} else None


def take_norm(block: Block, reader: Reader) -> None:
    """Add to a block the norm whose result only its projections read."""
    casts: list[fx.Node] = []
    result = reader.past_casts(operands(block.projections[0], reader).left, casts)
    factors = [factor for factor, _ in match_norms.either_way(result, reader, ("mul",))]
    for end in (result, *(reader.past_casts(factor, []) for factor in factors)):
        found = end in reader.infos and tensor(end) is not None and match_norms.match(end, reader)
        if not found or found.result is not result or found.arguments["dims"] != 1:
            continue
        # The kernel writes fp8, whatever the casts after the norm are.
        found = dataclasses.replace(found, casts=[], views=[])
        readers = {user for node in (result, *casts) for user in nodes.readers(node)}
        if (
            {user for user in readers if reader.op(user) not in SIZES}
            <= {*casts, *block.projections}
            and compat.known_true(tensor(result).shape[-1] <= limits.MAX_SINGLE_BLOCK_NORM)
            and triton_ops.why_unsupported(found, reader) is None
            and _can_run_at(result, block.layers, reader, block.gate.inside if block.gate else ())
        ):
            block.norm = dataclasses.replace(found, inside=[*found.inside, *casts])
            return
