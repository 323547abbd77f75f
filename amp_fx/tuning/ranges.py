"""The largest operand and result of each unit in a float32 run, and the roles that they force."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.observe.metrics import tensors_in
from amp_fx.passes.plan import Plan
from amp_fx.policy import Role, formats, ops
from amp_fx.tuning.graphs import Graph, Key
from amp_fx.tuning.units import Unit


class Ranges:
    def __init__(self, units: Iterable[Unit]) -> None:
        self._units = {
            (u.module, u.op): u for u in units if formats.has_fp16_range(u.half or u.dtype)
        }
        self._largest: dict[tuple[Key, str], float] = defaultdict(float)

    def observe(self, graph: Graph, gm: fx.GraphModule, plan: Plan) -> None:
        """Edit a rewritten graph so that it reports its values here."""
        nodes, ops_seen = {n.name: n for n in gm.graph.nodes}, {op for _, op in self._units}
        for decision in plan.decisions:
            node = nodes.get(decision.name)
            if (
                decision.op not in ops_seen
                or node is None
                or graph.key(decision) not in self._units
            ):
                continue
            operands: Any = node.all_input_nodes
            if decision.op in ops.ATTENTION:  # a mask is no operand
                named = [node.kwargs.get(name) for name in ("query", "key", "value")]
                operands = [arg for arg in (*node.args[:3], *named) if arg is not None]
            note = functools.partial(self._note, graph.key(decision))
            with gm.graph.inserting_after(node):
                gm.graph.call_function(_named(note), (list(operands), node))
        for name, body in plan.subgraphs:
            submodule = gm.get_submodule(name)
            assert isinstance(submodule, fx.GraphModule)
            self.observe(graph, submodule, body)
        gm.recompile()

    def _note(self, key: Key, operands: Any, result: Any) -> None:
        with compat.without_modes(), compat.outside_functorch(), torch.no_grad():
            for kind, value in (("an operand", operands), ("its result", result)):
                for tensor in map(compat.unwrapped, tensors_in(value)):
                    if compat.has_data(tensor) and tensor.is_floating_point() and tensor.numel():
                        self._largest[key, kind] = max(self._largest[key, kind], _size(tensor))

    def overflows(self, headroom: float) -> Iterator[tuple[Unit, Role, float, str]]:
        """Each unit that comes too near its dtype's limit: its safe role, the value, and why."""
        for key, unit in self._units.items():
            dtype = unit.half or unit.dtype
            assert dtype is not None
            limit = torch.finfo(dtype).max
            wide = Role.LOW_INPUTS if Role.LOW_INPUTS in unit.cost else Role.FP32
            for kind, role in (("an operand", Role.FP32), ("its result", wide)):
                largest = self._largest[key, kind]
                if largest * headroom > limit:
                    how = "past" if largest > limit else f"within a factor of {headroom:g} of"
                    name = formats.name_of(dtype)
                    reason = f"{kind} reaches {largest:.3g}, {how} {name}'s limit of {limit:.0f}"
                    if role is not unit.role:
                        yield unit, role, largest, reason
                    break


def _size(tensor: torch.Tensor) -> float:
    """An infinity stays one in any dtype, so it does not count."""
    least, most = (abs(float(end)) for end in tensor.aminmax())
    if least < float("inf") > most:
        return max(least, most)
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _named(function: Any) -> Any:
    """FX writes a call by its target's name."""

    def note_range(*args: Any) -> None:
        function(*args)

    return note_range
