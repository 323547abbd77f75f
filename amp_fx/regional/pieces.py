"""The pieces between the cuts of a graph, and what makes two of them alike."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx.compat import pieces as compat_pieces
from amp_fx.compat.lazy import sympy
from amp_fx.passes.device import TAG, tag_of
from amp_fx.passes.graph import autocast, examples
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Decision
from amp_fx.policy import ops
from amp_fx.regional import cuts


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A run of a graph's nodes. All fields hold nodes of the whole graph."""

    inputs: list[fx.Node]
    symbols: list[fx.Node]  # the graph's inputs that give the symbolic sizes of `inputs`
    redone: list[fx.Node]  # views and the like from earlier pieces, which this one takes again
    own: list[fx.Node]
    outputs: list[fx.Node]
    passed: frozenset[fx.Node]  # the outputs that a later piece reads


class Cutter:
    """Cuts one graph into pieces."""

    def __init__(self, gm: fx.GraphModule, infos: NodeInfos) -> None:
        self.body = [node for node in gm.graph.nodes if node.op not in ("placeholder", "output")]
        self._results = set(gm.graph.output_node().all_input_nodes)
        self._place = {node: at for at, node in enumerate(gm.graph.nodes)}
        self._cheap = _cheap_to_redo(infos)
        sizes = (n for n in gm.graph.find_nodes(op="placeholder") if examples.tensor(n) is None)
        self._symbols = {compat_pieces.expression(examples.value_of(n)): n for n in sizes}

    def at(self, positions: Sequence[int]) -> list[Piece] | None:
        """Return the pieces, or None if something crosses a cut that cannot be passed on."""
        bounds = itertools.pairwise([0, *positions, len(self.body)])
        runs = [self.body[start:end] for start, end in bounds]
        needs = [self._needs(own) for own in runs]
        passed = frozenset(node for inputs, _ in needs for node in inputs)
        if not all(map(cuts.is_passable, passed)):
            return None
        found = []
        for own, (inputs, redone) in zip(runs, needs, strict=True):
            symbols = _symbols_of(inputs)
            if not all(symbol in self._symbols for symbol in symbols):
                return None
            sizes = [self._symbols[symbol] for symbol in symbols]
            inputs = [node for node in inputs if _is_tensor_or_formula(node)]
            outputs = [
                node
                for node in own
                if node in self._results or (node in passed and _is_tensor_or_formula(node))
            ]
            found.append(Piece(inputs, sizes, redone, own, outputs, passed.intersection(outputs)))
        return found

    def _needs(self, own: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """The values that a run of nodes reads from outside, and the nodes that it runs again."""
        seen, inputs, redone = set(own), [], []
        pending = [each for node in own for each in node.all_input_nodes]
        for node in pending:
            if node not in seen:
                seen.add(node)
                if node in self._cheap:
                    redone.append(node)
                    pending += node.all_input_nodes
                else:
                    inputs.append(node)
        return inputs, sorted(redone, key=self._place.__getitem__)


def _cheap_to_redo(infos: NodeInfos) -> set[fx.Node]:
    """The nodes that cost nothing, and give the same at the start of any later piece.

    With views among them, no piece needs to be told that two of its inputs share memory.
    """
    found = set()
    grad_mode = at_start = torch.is_grad_enabled()
    has_switched = False
    for node, info in infos.items():
        if node.target is compat_pieces.SET_GRAD_ENABLED:
            grad_mode = bool(node.args[0])
        has_switched |= autocast.changes_state(node)
        is_view = info.op in ops.VIEW and examples.tensor(node) is not None
        if (
            node.op == "get_attr"
            or (is_view and (grad_mode == at_start or not examples.tensor(node).requires_grad))
            or (node.target in cuts.AUTOCAST_GETTERS and not has_switched)
        ):
            found.add(node)
    return found


def _is_tensor_or_formula(node: fx.Node) -> bool:
    """A size that is a constant or a single symbol needs no input of its own."""
    value = examples.value_of(node)
    return isinstance(value, torch.Tensor) or not compat_pieces.expression(value).is_Atom


def _symbols_of(inputs: Iterable[fx.Node]) -> list[sympy.Symbol]:
    """The symbols in the sizes and strides of `inputs`, in the order of their first use."""
    sizes = (size for node in inputs for size in compat_pieces.layout(examples.value_of(node)))
    return list(dict.fromkeys(s for size in sizes for s in sorted(size.free_symbols, key=str)))


def graph_of(piece: Piece) -> fx.Graph:
    """Return a graph of the piece alone. It takes `symbols` and `inputs`, and returns `outputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (*piece.symbols, *piece.inputs)}
    for node, copy in copies.items():
        copy.meta.update({k: v for k, v in node.meta.items() if k in _INPUT_META})
    sizes = {compat_pieces.expression(examples.value_of(n)): copies[n] for n in piece.symbols}

    def copied(node: fx.Node) -> Any:
        if node in copies:
            return copies[node]
        size = compat_pieces.expression(examples.value_of(node))
        return int(size) if size.is_Integer else sizes[size]

    for node in (*piece.redone, *piece.own):
        copies[node] = graph.node_copy(node, copied)
    graph.output(tuple(copies[node] for node in piece.outputs))
    return graph


_INPUT_META = (examples.DYNAMO, "tensor_dict")


def structure(gm: fx.GraphModule, graph: fx.Graph, decisions: Mapping[str, Decision]) -> Hashable:
    """Return a key that is equal for graphs that differ only in names. `gm` has their subgraphs."""
    place = {node: at for at, node in enumerate(graph.nodes)}

    def spelled(arg: Any) -> Hashable:
        if isinstance(arg, fx.Node):
            return place[arg]
        if isinstance(arg, tuple | list):
            return type(arg), *map(spelled, arg)
        if isinstance(arg, dict):
            return dict, spelled([*arg.items()])
        if isinstance(arg, slice):
            return slice, spelled((arg.start, arg.stop, arg.step))
        is_literal = isinstance(arg, int | float | complex | str | torch.device)
        return repr(arg) if is_literal else (id(arg),)  # repr tells 1 from 1.0, and 0.0 from -0.0

    def key(node: fx.Node) -> Hashable:
        if node.op == "placeholder":
            return node.op
        if node.op == "get_attr":
            body = examples.attribute(gm, node)
            if not isinstance(body, fx.GraphModule):
                return id(body)
            settings = spelled(compat_pieces.body_settings(body))
            return structure(body, body.graph, decisions), settings
        made = decisions.get(tag_of(node))
        planned = made and (made.role, made.by, made.dtype, made.format)
        notes = {name: each for name, each in node.meta.get("custom", {}).items() if name != TAG}
        return node.op, node.target, spelled((node.args, node.kwargs, notes)), planned

    return tuple(map(key, graph.nodes))
