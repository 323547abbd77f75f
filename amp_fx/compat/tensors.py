"""Real, fake and wrapped tensors."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from amp_fx.compat.autograd import without_saved_tensor_hooks
from amp_fx.compat.dispatcher import OpOverload

_TRANSPARENT_SUBCLASSES = {"DTensor", "NestedTensor", "AsyncCollectiveTensor"}
_MEMORY = "amp_fx_memory"  # on a retyped view: the value whose memory it stands for
outside_functorch = torch._C._DisableFuncTorch


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor behind functorch's wrappers."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether an example value is a strided fake tensor, with no subclass or functorch wrapper."""
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


def can_cast(tensor: torch.Tensor) -> bool:
    """Whether ``tensor.to(dtype)`` is known to give the same kind of tensor, with the same ops."""
    tensor = unwrapped(tensor)
    if is_traceable_wrapper_subclass(tensor):
        return type(tensor).__name__ in _TRANSPARENT_SUBCLASSES
    return tensor.layout == torch.strided and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory."""
    tensor = unwrapped(getattr(tensor, _MEMORY, tensor))
    while is_traceable_wrapper_subclass(tensor):
        tensor = unwrapped(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    tensor = unwrapped(tensor)
    return not tensor.is_inference() and tensor._version > 0


def has_data(value: object) -> bool:
    """Whether `value` is an ordinary tensor with values: not fake, wrapped, sparse or meta."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or torch._is_functional_tensor(value))
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the ordinary tensors that hold the values of `tensor`."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for t in inner if isinstance(t, torch.Tensor) for part in plain_parts(t)]
    return [tensor] if has_data(tensor) else []


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def without_guards(mode: FakeTensorMode) -> contextlib.AbstractContextManager[Any]:
    return mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()


def retyped(
    value: torch.Tensor, dtype: torch.dtype, view_of: torch.Tensor | None = None
) -> torch.Tensor:
    """Return an example value like `value` in another dtype. Only plain tensors are rebuilt.

    Its `storage_id` is new, or that of `view_of`.
    """
    if not isinstance(value, FakeTensor) or not is_plain(value):
        return value
    with value.fake_mode, without_guards(value.fake_mode):
        result = torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=value.device)
    result.requires_grad = value.requires_grad
    if view_of is not None:
        setattr(result, _MEMORY, getattr(view_of, _MEMORY, view_of))
    return result


def fake_mode_of(values: object) -> FakeTensorMode | None:
    leaves = pytree.tree_leaves(values)
    return next((leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor)), None)


def new_fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(duck_shape=False))


def to_fake(mode: FakeTensorMode, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, FakeTensor) and tensor.fake_mode is mode:
        return tensor
    return mode.from_tensor(tensor, static_shapes=True)


def fake_with_symbolic_sizes(
    mode: FakeTensorMode, like: torch.Tensor, sizes: Sequence[int]
) -> torch.Tensor:
    """Return a fake tensor of `mode` in which each size above 1 is a symbol of its own."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
    with FakeTensorMode():
        tensor = torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device)
    context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC] * like.dim())
    return mode.from_tensor(tensor, static_shapes=False, symbolic_context=context)


def fake_copy(mode: FakeTensorMode, module: nn.Module) -> nn.Module:
    with FakeCopyMode(mode):
        return copy.deepcopy(module)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on the values of `mode`, hidden from the compile that is in progress."""
    from torch._dispatch.python import enable_python_dispatcher

    with (
        torch._guards.tracing(None),
        mode,
        enable_python_dispatcher(),
        without_saved_tensor_hooks(),
    ):
        yield


def trace_ops(
    fn: Callable[..., Any], values: Sequence[Any], *, opened: Callable[[OpOverload], bool]
) -> fx.Graph:
    """Trace `fn` to ATen ops. Composite ops stay whole, except those that `opened` accepts."""
    from torch.fx.experimental.proxy_tensor import make_fx

    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    graph = make_fx(fn, pre_dispatch=True)(*values).graph
    ops = {node.target for node in graph.nodes if isinstance(node.target, OpOverload)}
    table = {
        op: lambda *args, _op=op, **kwargs: _op._op_dk(composite, *args, **kwargs)
        for op in ops
        if opened(op) and op.has_kernel_for_dispatch_key(composite)
    }
    return make_fx(fn, table, pre_dispatch=True)(*values).graph if table else graph
