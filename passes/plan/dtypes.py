"""Work out the dtype of every value, and store `follow` chains in 16 bits where that pays.

The starting point is the safe rewrite: cast down, run a low op, cast back up. A follow node drops
the casts around it only if its inputs are 16-bit already, so nothing is ever rounded between two
float32 nodes, and only if a low op is going to round its result anyway.
"""

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import fx

from amp_fx.passes.context import Context
from amp_fx.passes.graph import aliasing, examples
from amp_fx.passes.graph.nodes import ITEM, NodeInfo, NodeInfos
from amp_fx.passes.plan.groups import Group, Groups
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, formats, ops
from amp_fx.policy.tables import LOW_ROLES

FP32 = torch.float32
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")  # these take any scalar, and overflow quietly
_AMPLIFYING = ("sub", "rsub", "div")  # these can magnify an earlier rounding without bound
_PER_CHANNEL_NORMS = ("batch_norm", "instance_norm")
_IMAGE_NORMS = (*_PER_CHANNEL_NORMS, "group_norm")
_ONLY_FIRST_RESULT_FOLLOWS = ("flex_attention", "_scaled_dot_product_flash_attention")


@dataclasses.dataclass(frozen=True)
class NodeDtypes:
    """The dtypes of one node."""

    compute: torch.dtype | None  # what the op runs in; None if it runs as traced
    result: torch.dtype | None  # what it returns; None if that is not known, or no float
    stored: torch.dtype | None  # what its readers get


def operands(info: NodeInfo) -> list[fx.Node]:
    """The inputs whose dtypes decide that of a follow node."""
    if info.first in info.floats and (info.op in ops.NORM or aliasing.is_view(info)):
        return [info.first]
    return info.floats


def promoted(info: NodeInfo, types: dict[fx.Node, NodeDtypes]) -> torch.dtype:
    """The widest operand's dtype. As in PyTorch, a 0-d tensor counts only among its like."""
    nodes = operands(info)
    if info.op in ops.PROMOTING:
        nodes = [node for node in nodes if examples.value_of(node).dim()] or nodes
    return _common(types[node].stored for node in nodes)


def _common(found: Iterable[torch.dtype | None]) -> torch.dtype:
    only, *others = set(found)
    return FP32 if others or only is None else only


class DtypeSolver:
    """Iterates to a fixed point. A follow node only ever moves from 16 bits to float32."""

    def __init__(
        self, infos: NodeInfos, choices: dict[fx.Node, Choice], groups: Groups, context: Context
    ) -> None:
        self._infos, self._choices, self._groups, self._context = infos, choices, groups, context
        self._views = {node for node, info in infos.items() if aliasing.is_view(info)}
        self._float32_nodes: set[fx.Node] = set()
        self._float32_groups: set[Group] = set()
        self._types: dict[fx.Node, NodeDtypes] = {}

    def solve(self) -> dict[fx.Node, NodeDtypes]:
        while True:
            progress = len(self._float32_nodes), len(self._float32_groups)
            for info in self._infos.values():
                self._types[info.node] = self._type(info)
            self._upcast_what_does_not_pay()
            if progress == (len(self._float32_nodes), len(self._float32_groups)):
                return self._types

    def _type(self, info: NodeInfo) -> NodeDtypes:
        choice, group = self._choices[info.node], self._groups[info.node]
        if info.op == ITEM:
            compute, result = None, self._item_dtype(info)
        elif choice.role is Role.KEEP:
            return NodeDtypes(None, *[self._kept_dtype(info)] * 2)
        else:
            compute = self._compute_dtype(info, choice)
            result = FP32 if choice.role is Role.LOW_INPUTS else compute
        if info.dtype is None:
            return NodeDtypes(compute, None, None)
        if info.is_custom or result is None:
            return NodeDtypes(compute, None, info.dtype)
        stored = result
        if info.op in ops.NORM and compute != FP32 and not self._runs_in_16_bits(info):
            compute = result = FP32
        if info.node is group.root and isinstance(examples.value_of(info.node), torch.Tensor):
            stored = (
                info.dtype if group.pinned else FP32 if group in self._float32_groups else stored
            )
        return NodeDtypes(compute, result, stored)

    def _kept_dtype(self, info: NodeInfo) -> torch.dtype | None:
        model = follows_other(info, self._groups, self._context)
        return info.dtype if model is None else self._types[model].stored

    def _item_dtype(self, info: NodeInfo) -> torch.dtype | None:
        assert info.first is not None
        parent, types = self._infos[info.first], self._types[info.first]
        if self._choices[info.first].role is Role.KEEP or types.compute is None:
            return info.dtype if types.result or parent.dtype is None else None
        if parent.op in _ONLY_FIRST_RESULT_FOLLOWS and info.node.args[1] != 0:
            return info.dtype
        return types.result

    def _compute_dtype(self, info: NodeInfo, choice: Choice) -> torch.dtype:
        if info.node in self._views:
            return promoted(info, self._types)
        if choice.role is Role.FOLLOW:
            wanted = self._follow_dtype(info, choice)
        else:
            wanted = choice.dtype or FP32
        if not info.in_place:
            return wanted
        assert info.first is not None
        destination = self._types[info.first].stored or FP32
        # Autocast lets `h += x` round a float32 x into a 16-bit h.
        tolerated = choice.role is Role.FOLLOW and choice.greedy and _scalars_fit(info, destination)
        if destination not in (wanted, FP32) and not tolerated:
            self._float32_groups.add(self._groups[info.first])
        return destination

    def _follow_dtype(self, info: NodeInfo, choice: Choice) -> torch.dtype:
        if choice.greedy:
            dtype = promoted(info, self._types)
            return dtype if _scalars_fit(info, dtype) else FP32
        dtype = _common(self._types[node].stored for node in operands(info))
        group = self._groups[info.node]
        upcast_at_once = group in self._float32_groups or (group.pinned and info.dtype == FP32)
        if dtype == FP32 or info.node in self._float32_nodes or upcast_at_once:
            return FP32
        if info.op in ops.NORM:
            # With no float32 weight beside it, a CPU kernel saves its statistics in 16 bits.
            weights = self._weight_dtypes(info)
            return dtype if weights == {FP32} and self._runs_in_16_bits(info) else FP32
        return dtype if _loses_nothing_but_rounding(info, dtype) else FP32

    def _weight_dtypes(self, info: NodeInfo) -> set[torch.dtype | None]:
        if info.layer is not None:
            state = (*info.layer.parameters(), *info.layer.buffers())
            return {t.dtype for t in state if t.is_floating_point()}
        return {self._types[node].stored for node in info.floats if node is not info.first}

    def _runs_in_16_bits(self, norm: NodeInfo) -> bool:
        """Whether a norm's kernel takes these dtypes. If not, Inductor fuses casts into it."""
        assert norm.first is not None and norm.device is not None
        uniform = self._weight_dtypes(norm) <= {self._types[norm.first].stored}
        on_cpu = norm.op != "rms_norm" and self._context.runs_on_cpu(norm.device)
        return uniform or on_cpu or norm.op in _PER_CHANNEL_NORMS

    def _upcast_what_does_not_pay(self) -> None:
        """Sweep from the outputs back, noting what the readers of each group ask of it."""
        towards_low: set[Group] = set()  # reaches a low op through 16-bit nodes
        computed_on: set[Group] = set()  # a reader other than a low op computes with it
        convolved: set[Group] = set()  # a convolution rounds it anyway
        for info in reversed(self._infos.values()):
            node, choice = info.node, self._choices[info.node]
            group, dtype = self._groups[node], self._types[node].compute
            inputs = {self._groups[arg] for arg in info.floats}
            if info.op in ops.METADATA or (info.op == ITEM and node is not group.root):
                continue
            if choice.role in LOW_ROLES and node not in self._views:
                towards_low |= inputs
                convolved |= inputs if info.op in ops.CONVOLUTION else set()
                continue
            exact = info.op == ITEM or node in self._views
            if not exact and (choice.role is not Role.FOLLOW or dtype not in formats.HALF):
                computed_on |= inputs
                continue
            exact = exact or (dtype is not None and _is_exact(info, dtype))
            if not (exact or choice.greedy):
                last = group not in computed_on
                if info.op in _ARITHMETIC:
                    # A residual stream stays float32, except in a convolutional network, where
                    # the traffic of a float32 stream costs a fifth of a training step.
                    pays = last or group in convolved
                else:
                    pays = last or info.op not in ops.NORM or info.op in _IMAGE_NORMS
                if not (pays and group in towards_low):
                    self._float32_nodes.add(node)
                    computed_on |= inputs
                    continue
            if group in towards_low and info.op not in _AMPLIFYING:
                towards_low |= inputs
            if group in convolved and (exact or info.op in _PER_CHANNEL_NORMS):
                convolved |= inputs
            elif group in convolved and info.op == "add":  # a gated branch, but no running sum
                convolved |= {self._groups[a] for a in info.floats if self._infos[a].op == "mul"}
            if not exact or group in computed_on:
                computed_on |= inputs


def follows_other(info: NodeInfo, groups: Groups, context: Context) -> fx.Node | None:
    """For ``x.type_as(y)`` under an autocast policy, y: the cast follows it, as under autocast."""
    if info.op not in ("type_as", "to") or not context.options.policy.mimics_autocast:
        return None
    other, group = info.argument(1, "other"), groups[info.node]
    if other not in info.floats or info.first not in info.floats or group.mutable or group.pinned:
        return None
    returned = any(user.op == "output" for member in group.members for user in member.users)
    if returned and info.node is not group.root:  # the outputs must still share memory
        return None
    return other if info.dtype in formats.MANAGED else None


def _scalars(info: NodeInfo) -> list[float]:
    numbers = (v for v in info.constants() if isinstance(v, int | float))
    return [float(number) for number in numbers if math.isfinite(number)]


def _scalars_fit(info: NodeInfo, dtype: torch.dtype) -> bool:
    """Ops such as masked_fill raise for a constant that the dtype cannot hold."""
    if info.op in _ARITHMETIC and "alpha" not in info.node.kwargs:
        return True
    return all(abs(number) <= torch.finfo(dtype).max for number in _scalars(info))


def _loses_nothing_but_rounding(info: NodeInfo, dtype: torch.dtype) -> bool:
    """No constant overflows or underflows, and no integer tensor is rounded on its way in."""
    limits = torch.finfo(dtype)
    if not all(
        number == 0 or limits.tiny <= abs(number) <= limits.max for number in _scalars(info)
    ):
        return False
    unknown = torch.SymFloat | torch.SymInt if info.op in _ARITHMETIC else torch.SymFloat
    if "dropout" not in str(info.op) and any(isinstance(v, unknown) for v in info.constants()):
        return False
    others = (t for arg in info.node.all_input_nodes for t in examples.tensors_of(arg))
    return all(t.is_floating_point() or t.dtype == torch.bool for t in others)


def _is_exact(info: NodeInfo, dtype: torch.dtype) -> bool:
    bits = -round(math.log2(torch.finfo(dtype).eps / 2))
    fits = (math.ldexp(math.frexp(number)[0], bits).is_integer() for number in _scalars(info))
    return info.op in ops.EXACT and all(fits)
