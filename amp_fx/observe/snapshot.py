"""A snapshot of an FX graph as plain data, which keeps no tensor and no module alive."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import examples


class Value(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]


class _Name(str):
    """The name of a node that is an argument of another node."""

    __slots__ = ()


class Entry(NamedTuple):
    kind: str  # the node's ``op``
    target: Any
    arguments: Any
    inputs: tuple[str, ...]
    values: tuple[Value, ...]
    module_stack: Mapping[str, tuple[str, Any]] | None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    entries: Mapping[str, Entry]
    bodies: Mapping[str, "Snapshot"]  # by attribute name
    attributes: Mapping[str, weakref.ref[Any]]

    @classmethod
    def of(cls, gm: fx.GraphModule) -> "Snapshot":
        entries, bodies, attributes = {}, {}, {}
        for node in gm.graph.nodes:
            entries[node.name] = Entry(
                node.op,
                node.target,
                fx.map_arg((node.args, node.kwargs), lambda arg: _Name(arg.name)),  # type: ignore[arg-type]
                tuple([arg.name for arg in node.all_input_nodes]),
                tuple([Value(t.dtype, compat.shape_of(t)) for t in examples.tensors_of(node)]),
                node.meta.get("nn_module_stack"),
            )
            if node.op in ("get_attr", "call_module") and node.target not in bodies:
                found = examples.attribute(gm, node)
                if isinstance(found, fx.GraphModule):
                    bodies[node.target] = cls.of(found)
                elif isinstance(found, torch.Tensor | nn.Module):
                    attributes[node.target] = weakref.ref(found)
        return cls(entries, bodies, attributes)

    def graph(self) -> fx.Graph:
        graph = fx.Graph()
        nodes: dict[str, fx.Node] = {}
        for name, entry in self.entries.items():
            args, kwargs = fx.node.map_aggregate(
                entry.arguments, lambda arg: nodes[arg] if isinstance(arg, _Name) else arg
            )
            nodes[name] = graph.create_node(entry.kind, entry.target, args, kwargs, name)
        return graph

    def module(self) -> fx.GraphModule:
        """Rebuild the graph, without example values. A constant that has been freed is None."""
        wanted = [e.target for e in self.entries.values() if e.kind in ("get_attr", "call_module")]
        root: dict[str, Any] = dict.fromkeys(wanted)
        root |= {name: reference() for name, reference in self.attributes.items()}
        root |= {name: body.module() for name, body in self.bodies.items()}
        return fx.GraphModule(root, self.graph())
