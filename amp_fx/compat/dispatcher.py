"""Dispatcher ops, their schemas, and dispatch modes."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils import _python_dispatch as dispatch

NATIVE_NAMESPACES = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
native_multi_head_attention = torch._native_multi_head_attention
safe_softmax = torch.ops.aten._safe_softmax  # gives zeros, not NaN, for a row of -inf
CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"  # from torch 2.13
without_modes = dispatch._disable_current_modes
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def aten_op(name: str) -> Any:
    """Return an ATen op that is private to torch, such as ``"_unsafe_view.default"``."""
    return operator.attrgetter(name)(torch.ops.aten)


def qualified_name(op: object) -> str | None:
    """Return ``namespace::name`` for an overload, a packet or a custom op, and otherwise None."""
    op = getattr(op, "_opoverload", op)  # the object that torch.library.custom_op returns
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def aten_names() -> set[str]:
    schemas = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in schemas if name.startswith("aten::")}


def written_arguments(op: object) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the op's schema marks as mutated."""
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    if not isinstance(op, OpOverload):
        return []
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of an ATen node by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    declared = node.target._schema.arguments
    given = dict(zip((a.name for a in declared), node.args, strict=False)) | dict(node.kwargs)
    return {a.name: given.get(a.name, a.default_value) for a in declared}


def is_composite(op: object) -> bool:
    """Whether `op` decomposes in the dispatcher. Under ``inference_mode`` a mode sees it whole.

    An op that decomposes only in Python, such as ``native_batch_norm``, does not count, because
    `EagerMode.in_parts` would crash on it.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return isinstance(op, OpOverload) and has_kernel(op.name(), _COMPOSITE)


class EagerMode(dispatch.TorchDispatchMode):
    """A dispatch mode that Dynamo ignores: it compiles and guards as if the mode were off."""

    supports_higher_order_operators = True
    sees_graphs = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def in_parts(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run a composite op so that the mode sees the ops inside it."""
        with self:
            return op._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def without_eager_modes() -> Iterator[None]:
    """Take our modes off the top of the stack, so that a graph runs at its full speed."""
    with contextlib.ExitStack() as stack:
        while not getattr(dispatch._get_current_dispatch_mode(), "sees_graphs", True):
            stack.enter_context(dispatch._pop_mode_temporarily())
        yield


class KernelHook(EagerMode):
    """A mode that passes each kernel call, also from Inductor, to ``run(op, args, kwargs)``."""

    sees_graphs = True

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})
