"""Find the tensors that a graph computes from sizes and constants alone, such as causal masks.

This is an abstract interpreter. It visits each node once, and reads no example data.
"""

import collections
import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, form_rules, nodes
from amp_fx.passes.graph.closed_forms import Form
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy import ops

Inputs = Mapping[int, Form]  # the closed forms of a body's inputs, by position

# These call their body once, on their last arguments.
_WRAPPERS = {"tag_activation_checkpoint", "invoke_subgraph", "wrap"}
_WRAPPERS |= {"wrap_with_autocast", "wrap_with_set_grad_enabled"}
# Spellings that the op tables lack, because they take no floating tensor.
_SPELLINGS: dict[Any, ops.Op] = {
    **dict.fromkeys((operator.invert, "__invert__"), ops.Op("bitwise_not")),
    **dict.fromkeys(("bool", "byte", "double"), ops.Op("to")),
    torch.tensor: ops.Op("tensor"),
}
for _name in ("and", "or", "xor"):
    for _in_place in (False, True):
        _method = f"__{'i' * _in_place}{_name}__"
        for _target in (
            _method,
            getattr(operator, _method),
            getattr(torch.ops.aten, _method).Tensor,
        ):
            _SPELLINGS[_target] = ops.Op(f"bitwise_{_name}", _in_place)


class KnownTensors:
    """The closed form of each tensor that has one, at the time when each node reads it."""

    def __init__(self, gm: fx.GraphModule, infos: NodeInfos, inputs: Inputs) -> None:
        self._gm, self._infos = gm, _respelled(infos)
        self._memory = _memory(self._infos)
        self._read: dict[fx.Node, dict[fx.Node, Form]] = {}
        self._known: set[fx.Node] = set()
        # The sizes of a symbolic_trace graph are only those of one example.
        has_true_sizes = not any(examples.OURS in node.meta for node in infos)
        reads = (
            i.op in ops.ATTENTION | ops.SOFTMAX or nodes.bodies(gm, n) for n, i in infos.items()
        )
        if has_true_sizes and any(reads):
            placeholders = gm.graph.find_nodes(op="placeholder")
            self._interpret({placeholders[at]: form for at, form in inputs.items()})

    def read_by(self, reader: fx.Node, node: Any) -> Form | None:
        """The closed form that `node` has when `reader` runs."""
        return self._read.get(reader, {}).get(node)

    def inputs_of(self, call: fx.Node, body: fx.GraphModule) -> Inputs:
        """The closed forms that a higher-order op passes to its body."""
        placeholders = body.graph.find_nodes(op="placeholder")
        return {
            at: form
            for at, arg in enumerate(operands(call, body))
            if isinstance(arg, fx.Node)
            and (form := self.read_by(call, arg)) is not None
            and tensor(placeholders[at]) is not None
            and compat.same_shape(tensor(arg).shape, tensor(placeholders[at]).shape)
        }

    def erase_unread(self) -> None:
        """Erase the known tensors that nothing reads, with their casts and the writes to them."""
        is_read: set[fx.Node | None] = set()
        for node in reversed(self._gm.graph.nodes):
            if node in self._known:
                is_spare = not (self._infos[node].in_place and self._memory[node] in is_read)
            else:
                is_spare = any(arg in self._known for arg in node.all_input_nodes[:1]) and (
                    nodes.is_export_check(node) or nodes.of(node).op in ops.CAST | ops.METADATA
                )
            if is_spare and not node.users and node.op != "placeholder":
                self._gm.graph.erase_node(node)
            else:
                is_read.update(map(self._memory.get, node.all_input_nodes))

    def _interpret(self, given: dict[fx.Node, Form]) -> None:
        # An op such as `t_` changes the example value of earlier nodes too, so memory with a write
        # that no rule follows is unknown from its start.
        unknown: set[fx.Node | None] = set()
        followed = set(map(self._memory.get, given))
        for info in self._infos.values():
            is_followed = info.in_place and info.op in form_rules.IN_PLACE
            (followed if is_followed else unknown).update(map(self._memory.get, _written(info)))
        current: dict[fx.Node, dict[fx.Node, Form]] = collections.defaultdict(dict)  # by memory
        for node, info in self._infos.items():
            held = {arg: current[self._memory[arg]] for arg in node.all_input_nodes}
            read = self._read[node] = {arg: each[arg] for arg, each in held.items() if arg in each}
            written = _written(info)
            if any(held.values()) and (by_body := self._written_by_bodies(node)):
                written = by_body
                self._read[node] = {
                    arg: form
                    for arg, form in read.items()
                    if self._memory[arg] not in map(self._memory.get, by_body)
                }
            form = given.get(node) or form_rules.form_of(info, read)
            for arg in written:
                held[arg].clear()
            memory = self._memory[node]
            if form is None or memory in unknown:
                continue
            if memory in followed or not compat.was_written(tensor(node)):
                self._known.add(node)
                current[memory] |= dict.fromkeys((node, *written), form)

    def _written_by_bodies(self, call: fx.Node) -> list[fx.Node]:
        """The inputs of a higher-order op that one of its bodies may write."""
        found: list[fx.Node] = []
        for body in nodes.bodies(self._gm, call).values():
            infos = _respelled(nodes.describe_all(body))
            memory = _memory(infos)
            written = {
                memory[arg]
                for node, info in infos.items()
                for arg in (node.all_input_nodes if nodes.bodies(body, node) else _written(info))
            }
            is_written = [memory[node] in written for node in infos if node.op == "placeholder"]
            if given := operands(call, body):
                fx.map_arg(
                    [a for a, is_ in zip(given, is_written, strict=True) if is_], found.append
                )
            elif any(is_written):
                found += call.all_input_nodes
        return found


def operands(call: fx.Node, body: fx.GraphModule) -> tuple[Any, ...]:
    """The arguments that a body's inputs stand for, or () if its op may pass it others."""
    count = len(body.graph.find_nodes(op="placeholder"))
    is_wrapper = getattr(call.target, "__name__", "") in _WRAPPERS
    return call.args[len(call.args) - count :] if is_wrapper and count < len(call.args) else ()


def _respelled(infos: NodeInfos) -> NodeInfos:
    result = dict(infos)
    for node, info in infos.items():
        if node.op.startswith("call") and (op := _SPELLINGS.get(node.target)) and info.results:
            written = node.all_input_nodes[: op.in_place]
            changes = {"op": op.name, "in_place": op.in_place, "written": tuple(written)}
            result[node] = dataclasses.replace(info, observes=False, **changes)  # type: ignore[arg-type]
    return result


def _written(info: NodeInfo) -> list[fx.Node]:
    """The tensors that a node may write. An unknown call may write any, whatever its dtype."""
    given = info.node.all_input_nodes if info.observes else info.written
    return [arg for arg in given if examples.tensors_of(arg)]


def _memory(infos: NodeInfos) -> dict[fx.Node, fx.Node]:
    """For each node, the first that may share its memory. A loaded graph shows that only by ops."""
    owners: dict[int, fx.Node] = {}
    memory: dict[fx.Node, fx.Node] = {}
    for node, info in infos.items():
        first = node.all_input_nodes[0] if node.all_input_nodes else node
        is_alias = info.in_place or info.op in nodes.VIEWS
        if info.op in ops.CAST and tensor(node) is not None and tensor(first) is not None:
            is_alias = tensor(node).dtype == tensor(first).dtype
        memory[node] = memory.get(first, node) if is_alias else node
        if tensor(node) is not None:
            memory[node] = owners.setdefault(compat.storage_id(tensor(node)), memory[node])
    return memory
