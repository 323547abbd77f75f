"""Record each unit's largest operand and result in float32, to find those that may overflow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe.metrics import tensors_in
from amp_fx.observe.replay import TracedGraph
from amp_fx.observe.samples import finite_range
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, formats, ops
from amp_fx.tuning.units import Key, Unit, glob_for, named_ops


class Ranges:
    def __init__(self, units: Iterable[Unit]) -> None:
        self._units = {
            (u.module, u.op): u for u in units if formats.has_fp16_range(u.half or u.dtype)
        }
        self._largest: dict[tuple[Key, str], float] = defaultdict(float)

    def observe(self, graph: TracedGraph, gm: fx.GraphModule, plan: Plan) -> None:
        """Edit a rewritten graph so that it reports its values here."""
        watched = {op for _, op in self._units}
        for op, decision, node in named_ops(gm, plan):
            if node is None or op not in watched:
                continue
            operands: Any = node.all_input_nodes
            if op in ops.ATTENTION:  # a mask is no operand
                operands = [*node.args[:3], *map(node.kwargs.get, ("query", "key", "value"))]
            probe = self._probe((glob_for(graph, decision.module), op))
            with node.graph.inserting_after(node):
                node.graph.call_function(probe, (operands, node))
        for body in gm.modules():
            if isinstance(body, fx.GraphModule):
                body.recompile()

    def _probe(self, key: Key) -> Callable[[Any, Any], None]:
        def record_range(operands: Any, result: Any) -> None:
            with compat.without_modes(), compat.outside_functorch(), torch.no_grad():
                for kind, value in (("an operand", operands), ("its result", result)):
                    tensors = filter(compat.has_data, map(compat.unwrapped, tensors_in(value)))
                    floats = (t.flatten() for t in tensors if t.is_floating_point() and t.numel())
                    sizes = (finite_range(t)[0] for t in floats)  # infinity fits any dtype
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
