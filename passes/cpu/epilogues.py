"""Find a convolution's epilogue: a batch norm's scale and shift, a residual, an activation."""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.cpu import activations
from amp_fx.passes.cpu.operands import is_supported
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph.aten_graph import CONVERT, aten, value

ADD, SUB, MUL = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor


@dataclasses.dataclass
class Epilogue:
    """`last` is ``activation(convolution * scale + bias + residual)``."""

    last: fx.Node
    bias: fx.Node | None
    scale: fx.Node | None = None
    residual: fx.Node | None = None
    activation: str = "none"


def is_likely(node: fx.Node) -> bool:
    """Whether `after` will probably find work to take over. No node is added."""
    if activations.after(node).activation != "none":
        return True
    (user, *others) = node.users
    if user.target is CONVERT and user.users and not others:
        return is_likely(user)
    return not others and user.target in (ADD, SUB, MUL)


def after(node: fx.Node, bias: fx.Node | None) -> Epilogue:
    """Match the epilogue. This adds nodes for its scale and bias, so the result must be used."""
    found, current = Epilogue(node, bias), node
    while len(current.users) == 1 and not compat.inductor_setting("emulate_precision_casts"):
        (user,) = current.users
        if user.target not in (CONVERT, ADD, SUB, MUL) or user.kwargs or not is_supported(user):
            break
        if user.target is not CONVERT and not _fuse(found, current, user):
            break
        current = user
        if user.target is not CONVERT or value(user).dtype == torch.bfloat16:
            found.last = user
    tail = activations.after(found.last)
    if tail.reshape is None:
        found.last, found.activation = tail.last, tail.activation
    return found


def _fuse(found: Epilogue, current: fx.Node, user: fx.Node) -> bool:
    other = user.args[user.args[0] is current]
    if not isinstance(other, fx.Node) or other is current or not is_supported(other):
        return False
    shape, theirs = value(current).shape, value(other).shape
    if found.residual is not None or (user.target is SUB and user.args[0] is other):
        return False
    if compat.same_shape(theirs, shape):
        found.residual = other if user.target is ADD else None
        return user.target is ADD
    per_channel = (1, shape[1], *[1] * (len(shape) - 2))
    if not (compat.same_shape(theirs, per_channel) or compat.same_shape(theirs, per_channel[1:])):
        return False

    def float32(vector: fx.Node) -> fx.Node:
        is_float32 = value(vector).dtype == torch.float32
        return vector if is_float32 else g.call(user, CONVERT, vector, torch.float32)

    vector = float32(g.call(user, aten.reshape.default, other, [-1]))
    if user.target is MUL:
        found.scale = g.call(user, MUL, found.scale, vector) if found.scale else vector
        found.bias = found.bias and g.call(user, MUL, float32(found.bias), vector)
    else:
        vector = g.call(user, aten.neg.default, vector) if user.target is SUB else vector
        found.bias = g.call(user, ADD, float32(found.bias), vector) if found.bias else vector
    return True
