"""What Dynamo captured and what it left out, and compiling without a trace in its caches."""

import collections
import contextlib
import dataclasses
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _python_dispatch as dispatch

without_modes = dispatch._disable_current_modes

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# ---------------------------------------------------------------- compiled functions


def standing_for(wrapper: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` the attributes by which Dynamo learns how to call and to save `compiled`."""
    for name in ("_boxed_call", "serialize"):
        if hasattr(compiled, name):
            setattr(wrapper, name, getattr(compiled, name))
    return wrapper


def undisabled(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo wraps a backend's result in ``disable``, and a second layer would slow each call."""
    from torch._dynamo.eval_frame import innermost_fn

    return innermost_fn(compiled)


def _backend_of(context: Any) -> tuple[Any, dict[str, Any]]:
    found = context.callback
    while hasattr(found, "_torchdynamo_orig_backend"):
        found = found._torchdynamo_orig_backend
    return getattr(found, "compiler_fn", found), getattr(found, "kwargs", {})


def compiled_with(model: object) -> tuple[Any, dict[str, Any]]:
    """The backend and its keywords, if `model` is a result of ``torch.compile``."""
    from torch._dynamo.eval_frame import OptimizedModule

    if isinstance(model, OptimizedModule):
        return _backend_of(model.dynamo_ctx)
    function = getattr(model, "_compiled_call_impl", None) or model
    if inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper":
        return _backend_of(inspect.getclosurevars(function).nonlocals["self"])
    return None, {}


def backend_entered_by(frame: FrameType) -> Any:
    """The backend, if this frame is the one that a call of a compiled function starts with."""
    from torch._dynamo import eval_frame

    if frame.f_code.co_name != "compile_wrapper" or frame.f_globals is not vars(eval_frame):
        return None
    return eval_frame._stance.backend or _backend_of(frame.f_locals["self"])[0]


def disables_dynamo(frame: FrameType) -> bool:
    """Whether this frame is that of a ``torch.compiler.disable`` which is not torch's own."""
    wrappers = ("DisableContext.__call__", "get_nonrecursive_disable_wrapper")
    caller = frame.f_back and frame.f_back.f_globals.get("__name__")
    return frame.f_code.co_qualname.startswith(wrappers) and caller != "torch._compile"


def is_generated(code: CodeType) -> bool:
    """Whether Dynamo wrote this bytecode, to run between two graphs."""
    from torch._dynamo.utils import orig_code_map

    return code in orig_code_map


def is_compiling() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def trace_artifact(name: str, encoding: str, payload: Callable[[], str]) -> None:
    """Add an artifact to the ``TORCH_TRACE`` log. `payload` is called only if that is on."""
    metadata = {"name": name, "encoding": encoding}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=payload)


# ---------------------------------------------------------------- graph breaks


@dataclasses.dataclass(frozen=True)
class Stop:
    """A place where Dynamo broke the graph, or gave up on a whole function."""

    message: str
    stack: tuple[tuple[str, int], ...]  # files and lines, outermost first
    skipped: str = ""  # the function's name


def _stop(reason: Any) -> Stop:
    stack: list[traceback.FrameSummary] = reason.user_stack
    return Stop(str(reason.reason), tuple((at.filename, at.lineno or 0) for at in stack))


def break_after(gm: fx.GraphModule) -> Stop | None:
    reason = getattr(gm, "compile_subgraph_reason", None)
    return _stop(reason) if reason is not None and reason.graph_break else None


def _skip(metrics: Any) -> Stop:
    where = (metrics.co_filename or "", metrics.co_firstlineno or 0)
    return Stop(metrics.fail_reason, (where,), metrics.co_name or "")


def why_skipped(code: CodeType) -> Stop | None:
    """Why Dynamo gave up on a function, if it is among the last that it tried."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo import config
    from torch._dynamo.utils import get_compilation_metrics

    where = (code.co_filename, code.co_firstlineno)
    if len(_debug_get_cache_entry_list(code)) >= config.recompile_limit:
        return Stop("it reached Dynamo's recompile limit", (where,), code.co_name)
    for metrics in reversed(get_compilation_metrics()):
        if metrics.fail_reason and (metrics.co_filename, metrics.co_firstlineno) == where:
            return _skip(metrics)
    return None


class Stops:
    """The stops from now on. No backend hears of a break that has no op before it."""

    def __init__(self) -> None:
        self._earlier = {id(entry): entry for entry in self._entries()}

    def _entries(self) -> list[Any]:
        from torch._dynamo import utils

        failed = [metrics for metrics in utils.get_compilation_metrics() if metrics.fail_reason]
        return [*utils.graph_break_reasons, *failed]

    def found(self) -> list[Stop]:
        new = [entry for entry in self._entries() if id(entry) not in self._earlier]
        return [_skip(entry) if hasattr(entry, "fail_reason") else _stop(entry) for entry in new]


# ---------------------------------------------------------------- isolation


def _never_a_local() -> None:
    """Dynamo's recompile limit leaves out a cache entry that was made for other objects."""


@contextlib.contextmanager
def isolated(backend: Callable[..., Any]) -> Iterator[Callable[[Any], Any]]:
    """Gives a ``torch.compile`` for `backend`, which also serves compiled callees in the block.

    Afterwards nothing that was compiled counts towards a recompile limit, and no size has become
    dynamic for the user's own compiles.
    """
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    settings = {"automatic_dynamic_local_pgo": False, "automatic_dynamic_remote_pgo": False}
    patches: dict[str, Any] = settings | {"accumulated_recompile_limit": 1 << 16}
    keywords: dict[str, Any] = {"isolate_recompiles": True}
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:  # torch 2.11
        keywords, patches["recompile_limit"] = {}, 2 * config.recompile_limit
    sizes, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
    compiles = convert_frame.FRAME_COMPILE_COUNTER.copy()
    known = set(convert_frame.input_codes.seen_ids)
    try:
        with config.patch(patches), torch.compiler.set_stance(force_backend=backend):
            yield lambda model: torch.compile(model, backend=backend, **keywords)
    finally:
        pgo._CODE_STATE = sizes
        convert_frame.FRAME_COMPILE_COUNTER.clear()
        convert_frame.FRAME_COMPILE_COUNTER.update(compiles)
        for key, cached in list(eval_frame.cached_backends.items()):
            if getattr(cached, "compiler_fn", cached) is backend:
                del eval_frame.cached_backends[key]
        for reference in list(convert_frame.input_codes.seen):
            if (code := reference()) is not None:
                _forget(code, backend, is_new=id(code) not in known)


def _forget(code: CodeType, backend: Callable[..., Any], *, is_new: bool) -> None:
    """A reset also lifts the mark by which Dynamo skips a function for good."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code

    entries = _debug_get_cache_entry_list(code)
    ours = [entry for entry in entries if entry.backend is backend]
    if (ours or is_new) and len(ours) == len(entries):
        reset_code(code)
        return
    for entry in ours:  # Dynamo cannot remove one entry alone
        entry.guard_manager.id_matched_objs = {"<isolated>": weakref.ref(_never_a_local)}


# ---------------------------------------------------------------- eager ops


class EagerMode(dispatch.TorchDispatchMode):
    """Sees each op that runs. Dynamo compiles and guards as if the mode were not there."""

    supports_higher_order_operators = True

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
        while isinstance(dispatch._get_current_dispatch_mode(), EagerMode):
            stack.enter_context(dispatch._pop_mode_temporarily())
        yield


def is_composite(op: object) -> bool:
    """Under ``inference_mode`` a mode sees such an op whole."""
    return isinstance(op, OpOverload) and op.has_kernel_for_dispatch_key(_COMPOSITE)


def has_data(value: object) -> bool:
    """An ordinary tensor with values: no fake, wrapper, sparse or meta tensor."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or torch._is_functional_tensor(value))
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold the values of `tensor`."""
    if dispatch.is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for t in inner if isinstance(t, torch.Tensor) for part in plain_parts(t)]
    return [tensor] if has_data(tensor) else []


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


# ---------------------------------------------------------------- graphs as text


def shape_of(tensor: torch.Tensor) -> tuple[int | None, ...]:
    """The sizes seen while tracing, read without a guard. None for one that depends on data."""
    if tensor.is_nested and tensor.layout == torch.strided:
        return (None,)
    hints = (s if type(s) is int else getattr(s.node, "hint", None) for s in tensor.shape)  # type: ignore[attr-defined]
    return tuple(None if h is None or isinstance(h, torch.SymInt) else int(h) for h in hints)


def import_lines(names: Mapping[str, Any]) -> list[str]:
    """The imports that give generated code its globals."""
    from torch.fx.graph_module import _format_import_statement
    from torch.package import sys_importer

    lines = []
    for name, value in names.items():
        try:
            lines.append(_format_import_statement(name, value, sys_importer))
        except Exception:  # a closure or a lambda has no name to import
            lines.append(f"# {name} cannot be imported")
    return lines
