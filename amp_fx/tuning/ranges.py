"""Record each unit's largest operand and result in float32, to find those that may overflow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe.metrics import tensors_in
from amp_fx.observe.replay import TracedGraph
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, formats, ops
from amp_fx.tuning.graphs import Graphs, Key, with_attention_named
from amp_fx.tuning.units import Unit


class Ranges:
    def __init__(self, graphs: Graphs, units: Iterable[Unit]) -> None:
        self._graphs = graphs
        self._units = {
            (u.module, u.op): u for u in units if formats.has_fp16_range(u.half or u.dtype)
        }
        self._largest: dict[tuple[Key, str], float] = defaultdict(float)

    def observe(self, graph: TracedGraph, gm: fx.GraphModule, plan: Plan) -> None:
        """Edit a rewritten graph so that it reports its values here."""
        nodes, ops_seen = {n.name: n for n in gm.graph.nodes}, {op for _, op in self._units}
        for decision in with_attention_named(gm, plan).decisions:
            node = nodes.get(decision.name)
            if node is None or decision.op not in ops_seen:
                continue
            if (key := self._graphs.key(graph, decision)) not in self._units:
                continue
            operands: Any = node.all_input_nodes
            if decision.op in ops.ATTENTION:  # a mask is no operand
                named = [node.kwargs.get(name) for name in ("query", "key", "value")]
                operands = [arg for arg in (*node.args[:3], *named) if arg is not None]
            with gm.graph.inserting_after(node):
                gm.graph.call_function(self._probe(key), (list(operands), node))
        for name, body in plan.subgraphs:
            submodule = gm.get_submodule(name)
            assert isinstance(submodule, fx.GraphModule)
            self.observe(graph, submodule, body)
        gm.recompile()

    def _probe(self, key: Key) -> Callable[[Any, Any], None]:
        def record_range(operands: Any, result: Any) -> None:
            with compat.without_modes(), compat.outside_functorch(), torch.no_grad():
                for kind, value in (("an operand", operands), ("its result", result)):
                    sizes = map(_size, map(compat.unwrapped, tensors_in(value)))
                    self._largest[key, kind] = max([self._largest[key, kind], *sizes])

        return record_range

    def overflows(self, headroom: float) -> Iterator[tuple[Unit, Role, float, str]]:
        """Yield each unit that is too near overflow, with its safe role, its value and a reason."""
        for key, unit in self._units.items():
            dtype = unit.half or unit.dtype
            assert dtype is not None
            limit = torch.finfo(dtype).max
            for_result = Role.LOW_INPUTS if Role.LOW_INPUTS in unit.cost else Role.FP32
            for kind, role in (("an operand", Role.FP32), ("its result", for_result)):
                largest = self._largest[key, kind]
                if largest * headroom > limit:
                    how = "past" if largest > limit else f"within a factor of {headroom:g} of"
                    name = formats.name_of(dtype)
                    reason = f"{kind} reaches {largest:.3g}, {how} {name}'s limit of {limit:.0f}"
                    if role is not unit.role:
                        yield unit, role, largest, reason
                    break


def _size(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude. An infinity is the same in any dtype."""
    if not (compat.has_data(tensor) and tensor.is_floating_point() and tensor.numel()):
        return 0.0
    least, most = (abs(float(end)) for end in tensor.aminmax())
    if least < float("inf") > most:
        return max(least, most)
    return float(tensor.nan_to_num(0, 0, 0).abs().max())
