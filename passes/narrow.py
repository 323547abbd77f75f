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

from amp_fx import dtypes
from amp_fx.passes import aliasing, examples
from amp_fx.passes.aliasing import Group, Groups
from amp_fx.passes.context import Context
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.roles import Choice
from amp_fx.policy import Role, ops

FP32 = torch.float32
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")  # these take any scalar, and overflow quietly
_AMPLIFYING = ("sub", "rsub", "div")  # these can magnify an earlier rounding without bound
_PER_CHANNEL_NORMS = ("batch_norm", "instance_norm")
_IMAGE_NORMS = (*_PER_CHANNEL_NORMS, "group_norm")
_ONLY_FIRST_RESULT_FOLLOWS = ("flex_attention", "_scaled_dot_product_flash_attention")


@dataclasses.dataclass(frozen=True)
class Typing:
    compute: torch.dtype | None  # what the op runs in; None if it runs as traced
    result: torch.dtype | None  # what it returns; None if that is not known, or no float
    stored: torch.dtype | None  # what its readers get


def operands(step: Step) -> list[fx.Node]:
    """The inputs whose dtypes decide that of a follow node."""
    if step.first in step.floats and (step.op in ops.NORM or aliasing.is_view(step)):
        return [step.first]
    return step.floats


def promoted(step: Step, types: dict[fx.Node, Typing]) -> torch.dtype:
    """The widest operand's dtype. As in PyTorch, a 0-d tensor counts only among its like."""
    nodes = operands(step)
    if step.op in ops.PROMOTING:
        nodes = [node for node in nodes if examples.value_of(node).dim()] or nodes
    return _common(types[node].stored for node in nodes)


def _common(found: Iterable[torch.dtype | None]) -> torch.dtype:
    only, *others = set(found)
    return FP32 if others or only is None else only


def takes_mixed_dtypes(step: Step, context: Context) -> bool:
    """Whether a norm's kernel accepts a 16-bit activation with float32 weights.

    Where it does not, the norm runs in float32 between casts, which Inductor fuses into it.
    """
    assert step.device is not None
    if step.op in _PER_CHANNEL_NORMS:
        return True
    return step.op != "rms_norm" and context.runs_on_cpu(step.device)


class Narrowing:
    """Every follow node starts narrow and is widened, never the reverse, so the loop ends."""

    def __init__(
        self, steps: Steps, choices: dict[fx.Node, Choice], groups: Groups, context: Context
    ) -> None:
        self._steps, self._choices, self._groups, self._context = steps, choices, groups, context
        self._views = {node for node, step in steps.items() if aliasing.is_view(step)}
        self._wide_nodes: set[fx.Node] = set()
        self._wide_groups: set[Group] = set()
        self._types: dict[fx.Node, Typing] = {}

    def solve(self) -> dict[fx.Node, Typing]:
        while True:
            progress = len(self._wide_nodes), len(self._wide_groups)
            for step in self._steps.values():
                self._types[step.node] = self._type(step)
            self._widen_what_does_not_pay()
            if progress == (len(self._wide_nodes), len(self._wide_groups)):
                return self._types

    def _type(self, step: Step) -> Typing:
        choice, group = self._choices[step.node], self._groups[step.node]
        if step.op == ITEM:
            compute, result = None, self._item_dtype(step)
        elif choice.role is Role.KEEP:
            return Typing(None, *[self._kept_dtype(step)] * 2)
        else:
            compute = self._compute_dtype(step, choice)
            result = FP32 if choice.role is Role.LOW_INPUTS else compute
        if step.dtype is None:
            return Typing(compute, None, None)
        if step.is_custom or result is None:
            return Typing(compute, None, step.dtype)
        stored = result
        if step.op in ops.NORM and compute != FP32 and not self._runs_narrow(step):
            compute = result = FP32
        if step.node is group.root and isinstance(examples.value_of(step.node), torch.Tensor):
            stored = step.dtype if group.pinned else FP32 if group in self._wide_groups else stored
        return Typing(compute, result, stored)

    def _kept_dtype(self, step: Step) -> torch.dtype | None:
        model = follows_other(step, self._groups, self._context)
        return step.dtype if model is None else self._types[model].stored

    def _item_dtype(self, step: Step) -> torch.dtype | None:
        assert step.first is not None
        parent, typing = self._steps[step.first], self._types[step.first]
        if self._choices[step.first].role is Role.KEEP or typing.compute is None:
            return step.dtype if typing.result or parent.dtype is None else None
        if parent.op in _ONLY_FIRST_RESULT_FOLLOWS and step.node.args[1] != 0:
            return step.dtype
        return typing.result

    def _compute_dtype(self, step: Step, choice: Choice) -> torch.dtype:
        if step.node in self._views:
            return promoted(step, self._types)
        if choice.role is Role.FOLLOW:
            wanted = self._follow_dtype(step, choice)
        else:
            wanted = choice.dtype or FP32
        if not step.in_place:
            return wanted
        assert step.first is not None
        destination = self._types[step.first].stored or FP32
        # Autocast lets `h += x` round a float32 x into a 16-bit h.
        tolerated = choice.role is Role.FOLLOW and choice.greedy and _scalars_fit(step, destination)
        if destination not in (wanted, FP32) and not tolerated:
            self._wide_groups.add(self._groups[step.first])
        return destination

    def _follow_dtype(self, step: Step, choice: Choice) -> torch.dtype:
        if choice.greedy:
            dtype = promoted(step, self._types)
            return dtype if _scalars_fit(step, dtype) else FP32
        dtype = _common(self._types[node].stored for node in operands(step))
        group = self._groups[step.node]
        widened_at_once = group in self._wide_groups or (group.pinned and step.dtype == FP32)
        if dtype == FP32 or step.node in self._wide_nodes or widened_at_once:
            return FP32
        if step.op in ops.NORM:
            # With no float32 weight beside it, a CPU kernel saves its statistics in 16 bits.
            weights = self._weight_dtypes(step)
            return dtype if weights == {FP32} and self._runs_narrow(step) else FP32
        return dtype if _loses_nothing_but_rounding(step, dtype) else FP32

    def _weight_dtypes(self, step: Step) -> set[torch.dtype | None]:
        if step.layer is not None:
            state = (*step.layer.parameters(), *step.layer.buffers())
            return {t.dtype for t in state if t.is_floating_point()}
        return {self._types[node].stored for node in step.floats if node is not step.first}

    def _runs_narrow(self, norm: Step) -> bool:
        assert norm.first is not None
        uniform = self._weight_dtypes(norm) <= {self._types[norm.first].stored}
        return uniform or takes_mixed_dtypes(norm, self._context)

    def _widen_what_does_not_pay(self) -> None:
        """Sweep from the outputs back, noting what the readers of each group ask of it."""
        towards_low: set[Group] = set()  # reaches a low op through 16-bit nodes
        computed_on: set[Group] = set()  # a reader other than a low op computes with it
        convolved: set[Group] = set()  # a convolution rounds it anyway
        for step in reversed(self._steps.values()):
            node, choice = step.node, self._choices[step.node]
            group, dtype = self._groups[node], self._types[node].compute
            inputs = {self._groups[arg] for arg in step.floats}
            if step.op in ops.METADATA or (step.op == ITEM and node is not group.root):
                continue
            if choice.role in (Role.LOW, Role.LOW_INPUTS) and node not in self._views:
                towards_low |= inputs
                convolved |= inputs if step.op in ops.CONVOLUTION else set()
                continue
            exact = step.op == ITEM or node in self._views
            if not exact and (choice.role is not Role.FOLLOW or dtype not in dtypes.HALF):
                computed_on |= inputs
                continue
            exact = exact or (dtype is not None and _is_exact(step, dtype))
            if not (exact or choice.greedy):
                last = group not in computed_on
                if step.op in _ARITHMETIC:
                    # A residual stream stays float32, except in a convolutional network, where
                    # the traffic of a float32 stream costs a fifth of a training step.
                    pays = last or group in convolved
                else:
                    pays = last or step.op not in ops.NORM or step.op in _IMAGE_NORMS
                if not (pays and group in towards_low):
                    self._wide_nodes.add(node)
                    computed_on |= inputs
                    continue
            if group in towards_low and step.op not in _AMPLIFYING:
                towards_low |= inputs
            if group in convolved and (exact or step.op in _PER_CHANNEL_NORMS):
                convolved |= inputs
            elif group in convolved and step.op == "add":  # a gated branch, but no running sum
                convolved |= {self._groups[a] for a in step.floats if self._steps[a].op == "mul"}
            if not exact or group in computed_on:
                computed_on |= inputs


def follows_other(step: Step, groups: Groups, context: Context) -> fx.Node | None:
    """For ``x.type_as(y)`` under an autocast policy, y: the cast follows it, as under autocast."""
    if step.op not in ("type_as", "to") or not context.options.policy.mimics_autocast:
        return None
    other, group = step.argument(1, "other"), groups[step.node]
    if other not in step.floats or step.first not in step.floats or group.mutable or group.pinned:
        return None
    returned = any(user.op == "output" for member in group.members for user in member.users)
    if returned and step.node is not group.root:  # the outputs must still share memory
        return None
    return other if step.dtype in dtypes.MANAGED else None


def _scalars(step: Step) -> list[float]:
    numbers = (v for v in step.constants() if isinstance(v, int | float))
    return [float(number) for number in numbers if math.isfinite(number)]


def _scalars_fit(step: Step, dtype: torch.dtype) -> bool:
    """Ops such as masked_fill raise for a constant that the dtype cannot hold."""
    if step.op in _ARITHMETIC and "alpha" not in step.node.kwargs:
        return True
    return all(abs(number) <= torch.finfo(dtype).max for number in _scalars(step))


def _loses_nothing_but_rounding(step: Step, dtype: torch.dtype) -> bool:
    """No constant overflows or underflows, and no integer tensor is rounded on its way in."""
    info = torch.finfo(dtype)
    if not all(number == 0 or info.tiny <= abs(number) <= info.max for number in _scalars(step)):
        return False
    unknown = torch.SymFloat | torch.SymInt if step.op in _ARITHMETIC else torch.SymFloat
    if "dropout" not in str(step.op) and any(isinstance(v, unknown) for v in step.constants()):
        return False
    others = (t for arg in step.node.all_input_nodes for t in examples.tensors_of(arg))
    return all(t.is_floating_point() or t.dtype == torch.bool for t in others)


def _is_exact(step: Step, dtype: torch.dtype) -> bool:
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    fits = (math.ldexp(math.frexp(number)[0], bits).is_integer() for number in _scalars(step))
    return step.op in ops.EXACT and all(fits)
