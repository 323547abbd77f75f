"""Let the dataflow rules see past the edges of a subgraph, and past a graph break.

Each body of a checkpoint, a cond or the like is planned by itself. So the rules first read one flat
copy of the whole, and their findings are noted on the nodes.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.graph.stack import Exit
from amp_fx.passes.plan import dataflow
from amp_fx.policy import ops


def note_rules(gm: fx.GraphModule, exit: Exit) -> None:
    """Note on each matrix op the dataflow rules that hold for it in the whole program."""
    if not exit.goes_on and not any(nodes.bodies(gm, node) for node in gm.graph.nodes):
        return
    flat = _FlatGraph(gm)
    flow = dataflow.Flow(flat.infos, exit)
    # Each call of a shared body has its own autocast blocks, which the planner follows.
    rules = {*dataflow.RULES, *dataflow.RANGE_RULES} - {dataflow.guarded}
    for info in flat.infos.values():
        if info.op in ops.MATRIX and info.results:
            meta = flat.originals[info.node].meta
            names = {holds.__name__ for holds in rules if holds(info, flow)}
            meta[dataflow.NOTED_KEY] = tuple(sorted(names.union(meta.get(dataflow.NOTED_KEY, ()))))


class _FlatGraph:
    """A read-only copy of a graph, with each subgraph in the place of its call."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self._graph = fx.Graph(owning_module=gm)
        self.infos: NodeInfos = {}
        self.originals: dict[fx.Node, fx.Node] = {}
        output = self._graph.output(self._copy(gm, "", {}))
        self.infos[output] = nodes.describe(gm, output)

    def _copy(self, gm: fx.GraphModule, path: str, copies: dict[fx.Node, Any]) -> Any:
        """Copy `gm` and return its results. `copies` starts with the inputs that a caller gave."""
        results: dict[fx.Node, Any] = {}  # of the calls whose bodies stand in for them
        for node in gm.graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], copies.__getitem__)
            if node in copies:
                continue
            if node.target is operator.getitem and isinstance(node.args[1], int):
                given = results.get(node.all_input_nodes[0], ())
                found = given[node.args[1]] if 0 <= node.args[1] < len(given) else None
                if _is_like(found, node):
                    copies[node] = found
                    continue
            info = nodes.describe(gm, node)
            if info.op not in ops.ATTENTION and (bodies := nodes.bodies(gm, node)):
                results[node] = self._call(node, bodies, path, copies)
                info = dataclasses.replace(info, op="size", written=())  # it reads nothing itself
            copies[node] = self._add(info, path, copies)

    def _add(self, info: NodeInfo, path: str, copies: dict[fx.Node, Any]) -> fx.Node:
        new = self._graph.node_copy(info.node, copies.__getitem__)
        if new.op in ("get_attr", "call_module"):
            new.target = f"{path}{new.target}"
        floats, written = ([copies[n] for n in each] for each in (info.floats, info.written))
        self.infos[new] = dataclasses.replace(info, node=new, floats=floats, written=tuple(written))
        self.originals[new] = info.node
        return new

    def _call(
        self,
        call: fx.Node,
        bodies: dict[fx.Node, fx.GraphModule],
        path: str,
        copies: dict[fx.Node, Any],
    ) -> list[Any]:
        """Copy the bodies of a higher-order op, and return its results. Its operands come last."""
        operands = [arg for arg in compat.pytree.tree_leaves(call.args) if arg not in bodies]
        outcomes = []
        for reference, body in bodies.items():
            inputs = reversed(body.graph.find_nodes(op="placeholder"))
            pairs = zip(inputs, reversed(operands), strict=False)
            given = {inner: copies[outer] for inner, outer in pairs if _is_like(outer, inner)}
            returned = self._copy(body, f"{path}{reference.target}.", given)
            outcomes.append(compat.pytree.tree_leaves(returned))
        if call.target is not torch.ops.higher_order.cond:
            return outcomes[-1 if "while_loop" in str(call.target) else 0]
        return [self._either(*pair) for pair in zip(*outcomes, strict=True)]

    def _either(self, first: Any, second: Any) -> Any:
        """A node that reads the results of both branches of a cond."""
        if not (examples.is_float(first) and _is_like(second, first)):
            return first
        new = self._graph.call_function(torch.maximum, (first, second))
        new.meta.update(first.meta)
        self.infos[new] = nodes.of(new)
        return new


def _is_like(given: Any, node: fx.Node) -> bool:
    a, b = examples.tensor(given), examples.tensor(node)
    return a is not None and b is not None and a.dtype == b.dtype and a.dim() == b.dim()
