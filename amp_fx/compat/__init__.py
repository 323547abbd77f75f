"""Every private torch API that amp_fx uses, and all that differs between torch versions.

Dynamo and Inductor are imported on first use, because importing them takes seconds.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = ["FakeTensorMode", "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]

Compiler = Callable[..., Callable[..., Any]]

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# ---------------------------------------------------------------- ops

NATIVE_NAMESPACES = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
native_multi_head_attention = torch._native_multi_head_attention
safe_softmax = torch.ops.aten._safe_softmax  # gives zeros, not NaN, for a row of -inf


def qualified_name(op: object) -> str | None:
    """``namespace::name`` of a dispatcher op, in any of its forms."""
    op = getattr(op, "_opoverload", op)  # the object that torch.library.custom_op returns
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def aten_names() -> set[str]:
    schemas = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in schemas if name.startswith("aten::")}


def written_arguments(op: object) -> list[tuple[int, str]]:
    """The position and name of each argument that a dispatcher op declares that it writes."""
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    if not isinstance(op, OpOverload):
        return []
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


# ---------------------------------------------------------------- autocast

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast


def autocast_devices() -> tuple[str, ...]:
    """The device types that have autocast, under the names that their tensors report."""
    custom = torch._C._get_privateuse1_backend_name()
    devices = torch._C._autocast_supported_devices()
    return tuple(custom if device == "privateuseone" else device for device in devices)


def autocast_depth() -> int:
    """How many ``torch.autocast`` blocks are open on this thread, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def backward_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default AOTAutograd traces backward under the caller's autocast, lowering fp32 work."""
    import torch._functorch.config as config

    return config.patch(backward_pass_autocast="off")


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Hide what a compile runs from the caller's hooks. ``checkpoint`` would count those saves."""
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    return _disable_saved_tensors_hooks_during_tracing()


# ---------------------------------------------------------------- example values

_TRANSPARENT_SUBCLASSES = {"DTensor", "NestedTensor", "AsyncCollectiveTensor"}
_MEMORY = "amp_fx_memory"  # on a retyped view: the value whose memory it stands for


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_plain(tensor: torch.Tensor) -> bool:
    """An ordinary strided tensor: no subclass, no functorch wrapper."""
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


def can_cast(tensor: torch.Tensor) -> bool:
    """Whether ``tensor.to(dtype)`` is known to give the same kind of tensor, with the same ops."""
    tensor = _unwrapped(tensor)
    if is_traceable_wrapper_subclass(tensor):
        return type(tensor).__name__ in _TRANSPARENT_SUBCLASSES
    return tensor.layout == torch.strided and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors that share memory."""
    tensor = _unwrapped(getattr(tensor, _MEMORY, tensor))
    while is_traceable_wrapper_subclass(tensor):
        tensor = _unwrapped(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def was_written(tensor: torch.Tensor) -> bool:
    tensor = _unwrapped(tensor)
    return not tensor.is_inference() and tensor._version > 0


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size that was seen while tracing, read without a guard. None if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def known_true(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def known_equal(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    return known_true(a == b)


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(map(known_equal, a.stride(), b.stride()))


def without_guards(mode: FakeTensorMode) -> contextlib.AbstractContextManager[Any]:
    return mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()


def retyped(
    value: torch.Tensor, dtype: torch.dtype, view_of: torch.Tensor | None = None
) -> torch.Tensor:
    """An example value like `value`, in another dtype. Only plain tensors are rebuilt.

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
    """A value of `mode` in which each size above 1 is a symbol of its own."""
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


# ---------------------------------------------------------------- modules and graphs

_GRAPH_STATE = {"_graph", "_code", "_lineno_map", "_prologue_start", "forward"}


def has_hooks(module: nn.Module) -> bool:
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in module.modules()
    )


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The children by name. Unlike ``named_children``, it lists a shared child under each name."""
    return module._modules


def wrapped_child(module: nn.Module) -> str | None:
    """If `module` only wraps another (compile, DDP, checkpointing), that child's name."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in WRAPPER_NAMES if name in module._modules), None)


WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_fsdp_managed(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def clone_graph_module(gm: fx.GraphModule) -> fx.GraphModule:
    """A copy with graphs of its own, which shares the parameters, buffers and layers of `gm`."""
    clone = fx.GraphModule(nn.Module(), fx.Graph(), type(gm).__name__)
    for key, value in vars(gm).items():
        if key not in _GRAPH_STATE:
            vars(clone)[key] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for name, child in gm._modules.items():
        if isinstance(child, fx.GraphModule):
            clone._modules[name] = clone_graph_module(child)
    graph = copy.deepcopy(gm.graph)
    for old, new in zip(gm.graph.nodes, graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    clone.graph = graph
    return clone


def flat_inputs(gm: fx.GraphModule, args: Sequence[Any]) -> Sequence[Any]:
    return gm.graph.process_inputs(*args)


def source_name(placeholder: fx.Node) -> str | None:
    """The Python expression that Dynamo reads this input from, such as ``L['x']``."""
    source = getattr(placeholder, "_dynamo_source", None)
    source = source or getattr(placeholder.meta.get("grapharg"), "source", None)
    return None if source is None else source.name


# ---------------------------------------------------------------- Dynamo and Inductor


def frame_being_compiled() -> tuple[CodeType, Mapping[str, Any], Mapping[str, Any]] | None:
    """The code, locals and globals of the frame whose graph Dynamo is handing to a backend."""
    from torch._dynamo.symbolic_convert import tls

    tx = getattr(tls, "current_tx", None)
    return None if tx is None else (tx.f_code, tx.output.local_scope, tx.output.global_scope)


def in_compiled_autograd() -> bool:
    """Whether the graph in hand is a backward pass that compiled autograd captured."""
    from torch._dynamo import compiled_autograd

    return bool(compiled_autograd.in_compiled_autograd_region)


def guard_on(probe: Callable[[], bool], description: str) -> None:
    """Make Dynamo reuse the graph being compiled only while `probe()` gives what it gives now."""
    from torch._dynamo.source import GlobalStateSource

    context = torch._guards.TracingContext.try_get()
    if context is None or frame_being_compiled() is None:
        return
    expected = probe()

    def AMP_FX_STATE(builder: Any, guard: Any) -> None:
        code = [f"amp_fx: {description} == {expected}"]
        builder.guard_manager.root.add_lambda_guard(lambda _: probe() == expected, code, None)

    context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(AMP_FX_STATE))


def backend_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def lookup_backend(backend: str | Compiler) -> Compiler:
    from torch._dynamo.backends.registry import lookup_backend as lookup

    return lookup(backend)


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_mode_names() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor(mode: str | None, options: Mapping[str, Any]) -> Any:
    """The callable, with its ``reset``, that ``torch.compile`` itself builds for Inductor."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


def freezing_is_on() -> bool:
    import torch._inductor.config as config

    return bool(config.freezing)


def keeps_eager_randomness(options: Mapping[str, Any]) -> bool:
    """Whether the user wants eager mode's random numbers, given these options of Inductor's."""
    import torch._inductor.config as config

    return bool(options.get("fallback_random", config.fallback_random))


def cpu_features() -> set[str]:
    """The instruction sets of this CPU, under the names that ``torch.cpu`` uses."""
    return {name for name, value in torch.cpu.get_capabilities().items() if value is True}
