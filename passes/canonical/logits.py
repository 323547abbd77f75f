"""Find an output head whose logits feed only a cross-entropy, and the ops between the two."""

import enum
from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, matmuls, nodes
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.passes.plan import arithmetic
from amp_fx.policy import ops

RESHAPES = ("view", "reshape")
TRANSPOSES = ("transpose", "permute", "movedim", "mT")
# The same call picks and orders the same rows of a tensor whose last dimension is shorter.
_ROW_VIEWS = (*TRANSPOSES, "getitem", "select", "flatten", "squeeze", "unsqueeze")
_COPIES = ("contiguous", "clone")
_LOSS_DEFAULTS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


class Kind(enum.Enum):
    """What a node between the head and the loss does to the logits."""

    COPY = enum.auto()  # an upcast too
    ROWS = enum.auto()
    BIAS = enum.auto()
    SCALE = enum.auto()
    TANH = enum.auto()


class Step(NamedTuple):
    info: NodeInfo
    kind: Kind
    source: fx.Node  # the logits that it reads
    operand: Any = None  # the bias, the factor or the divisor


class HeadAndLoss(NamedTuple):
    head: NodeInfo
    operands: matmuls.Operands
    steps: list[Step]  # in graph order
    loss: NodeInfo
    arguments: dict[str, Any]  # of `F.cross_entropy`, by name


def find(loss: NodeInfo) -> HeadAndLoss | None:
    """The head behind a cross-entropy, if nothing else reads the values of its logits."""
    if (arguments := _loss_arguments(loss)) is None:
        return None
    steps, node = list[Step](), arguments["input"]
    while (step := _step(nodes.of(node))) is not None:
        steps.insert(0, step)
        node = step.source
    head = nodes.of(node)
    if (operands := matmuls.operands(head)) is None or tensor(operands.right).dim() != 2:
        return None
    if operands.addend is not None and not _is_bias(operands.addend, head):
        return None
    found = HeadAndLoss(head, operands, steps, loss, arguments)
    return found if _is_private(found) and _keeps_classes(found) and _caps_last(steps) else None


def size_readers(node: fx.Node) -> list[fx.Node]:
    """The users that read only a tensor's sizes or its device."""
    return [user for user in node.users if nodes.of(user).op in ops.METADATA]


def _loss_arguments(loss: NodeInfo) -> dict[str, Any] | None:
    """The arguments of a mean or a sum over class indices, with no class weights."""
    if loss.node.target is not torch.nn.functional.cross_entropy or loss.dtype != torch.float32:
        return None
    given = _LOSS_DEFAULTS | dict(zip(_LOSS_DEFAULTS, loss.node.args, strict=False))
    given |= loss.node.kwargs
    if any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    is_reduced = given["reduction"] in ("mean", "sum")
    return given if is_reduced and tensor(given["target"]).dtype == torch.int64 else None


def _step(info: NodeInfo) -> Step | None:
    if not examples.is_float(info.node) or info.node.kwargs.get("out") is not None:
        return None
    if info.op in ("add", "mul", "div") and len(info.node.args) == 2 and not info.node.kwargs:
        left, right = arithmetic.pair(info)
        for source, other in [(left, right), (right, left)][: 1 if info.op == "div" else 2]:
            if tensor(source) is None or not _has_shape_of(source, info.node):
                continue
            if info.op == "add" and _is_bias(other, info):
                return Step(info, Kind.BIAS, source, other)
            if info.op != "add" and _is_fixed_scalar(other):
                return Step(info, Kind.SCALE, source, other)
    if info.first is None or info.floats != [info.first]:
        return None
    if info.op == "tanh":
        return Step(info, Kind.TANH, info.first)
    is_upcast = nodes.is_pure_cast(info) and info.dtype in (torch.float32, tensor(info.first).dtype)
    if is_upcast or info.op in _COPIES:
        return Step(info, Kind.COPY, info.first)
    names_dtype = any(isinstance(value, torch.dtype) for value in info.constants())
    is_reshape = info.op in RESHAPES and not info.node.kwargs and not names_dtype
    if (is_reshape or info.op in _ROW_VIEWS) and not info.in_place:
        return Step(info, Kind.ROWS, info.first)
    return None


def _has_shape_of(a: fx.Node, b: fx.Node) -> bool:
    return compat.same_shape(tensor(a).shape, tensor(b).shape)


def _is_bias(arg: Any, reader: NodeInfo) -> bool:
    """Whether an addend has one value for each class."""
    if not examples.is_float(arg) or not tensor(arg).dim() or not reader.results[0].dim():
        return False
    bias, classes = tensor(arg), reader.results[0].shape[-1]
    return compat.same_shape([bias.numel(), bias.shape[-1]], [classes, classes])


def _is_fixed_scalar(arg: Any) -> bool:
    if (value := tensor(arg)) is None:
        return examples.is_number(arg)
    return examples.is_float(arg) and value.dim() == 0 and not value.requires_grad


def _is_private(found: HeadAndLoss) -> bool:
    """Whether each value has one reader, and the loss could as well read the head's operands."""
    chain = [found.head, *(step.info for step in found.steps)]
    for info in chain:
        if len(nodes.readers(info.node)) != 1 + len(size_readers(info.node)):
            return False
        if info.differentiable != found.loss.differentiable:
            return False
    inputs = {arg for info in (*chain, found.loss) for arg in info.node.all_input_nodes}
    if not all(compat.is_plain(t) for arg in inputs for t in examples.tensors_of(arg)):
        return False
    own, node = {info.node for info in chain}, found.head.node
    while (node := node.next) is not found.loss.node:
        if node not in own and any(map(examples.holds_floats, nodes.of(node).written)):
            return False
    return True


def transposed_from(found: HeadAndLoss) -> int:
    """The step from which the classes are dimension 1 of three, or else the number of steps."""
    if tensor(found.arguments["input"]).dim() == 2:
        return len(found.steps)
    moves = [index for index, step in enumerate(found.steps) if step.kind is not Kind.COPY]
    return moves[-1] if moves else len(found.steps)


def _keeps_classes(found: HeadAndLoss) -> bool:
    """Whether each row keeps all of its classes, and the loss reads them as classes."""
    end, logits = transposed_from(found), found.head.results[0]
    features = tensor(found.operands.left).shape[-1]
    if logits.dim() < 2 or not compat.known_true(features > 1):
        return False
    classes = logits.shape[-1]
    for step in found.steps[:end]:
        value = step.info.results[0]
        if not compat.same_shape((*value.shape[-1:], *value.stride()[-1:]), (classes, 1)):
            return False
        # On fewer classes than features, a slice such as ``:classes`` would cut the features.
        if step.info.op == "getitem" and (compat.size_hint(features - classes) or 0) > 0:
            return False
    if end == len(found.steps):
        return tensor(found.arguments["input"]).dim() == 2
    step = found.steps[end]
    before, after = tensor(step.source), step.info.results[0]
    if step.info.op not in TRANSPOSES or after.dim() != 3:
        return False
    swapped = [sizes[dim] for sizes in (before.shape, before.stride()) for dim in (0, 2, 1)]
    return compat.same_shape(swapped, (*after.shape, *after.stride()))


def _caps_last(steps: list[Step]) -> bool:
    """Whether at most one tanh is there, with no bias after it."""
    kinds = [step.kind for step in steps if step.kind in (Kind.BIAS, Kind.TANH)]
    return Kind.TANH not in kinds[:-1]
