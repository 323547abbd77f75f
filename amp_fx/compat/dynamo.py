"""Dynamo's internals: the frame being compiled, compiled functions, and graph breaks."""

import dataclasses
import dis
import inspect
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx

_RESUMED = "torch_dynamo_resume_in_"


def copy_backend_attributes(wrapper: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Give `wrapper` the attributes by which Dynamo learns how to call and to save `compiled`."""
    for name in ("_boxed_call", "serialize"):
        if hasattr(compiled, name):
            setattr(wrapper, name, getattr(compiled, name))
    return wrapper


def undisabled(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Remove the ``disable`` wrapper of `compiled`. Dynamo adds one, and two slow each call."""
    return torch._dynamo.eval_frame.innermost_fn(compiled)


def _backend_of(context: Any) -> tuple[Any, dict[str, Any]]:
    found = context.callback
    while hasattr(found, "_torchdynamo_orig_backend"):
        found = found._torchdynamo_orig_backend
    return getattr(found, "compiler_fn", found), getattr(found, "kwargs", {})


def compiled_with(model: object) -> tuple[Any, dict[str, Any]]:
    """Return the backend and its keywords, if `model` is a result of ``torch.compile``."""
    if isinstance(model, torch._dynamo.eval_frame.OptimizedModule):
        return _backend_of(model.dynamo_ctx)
    function = getattr(model, "_compiled_call_impl", None) or model
    if inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper":
        return _backend_of(inspect.getclosurevars(function).nonlocals["self"])
    return None, {}


def backend_entered_by(frame: FrameType) -> Any:
    """Return the backend, if `frame` is the outermost frame of a call of a compiled function."""
    from torch._dynamo import eval_frame

    if frame.f_code.co_name != "compile_wrapper" or frame.f_globals is not vars(eval_frame):
        return None
    return eval_frame._stance.backend or _backend_of(frame.f_locals["self"])[0]


def converts_a_frame(frame: FrameType) -> bool:
    """Whether this frame is Dynamo's own, between a program's call and the backend."""
    return frame.f_globals.get("__name__") == "torch._dynamo.convert_frame"


def disables_dynamo(frame: FrameType) -> bool:
    """Whether `frame` belongs to a ``torch.compiler.disable`` that is not torch's own."""
    wrappers = ("DisableContext.__call__", "get_nonrecursive_disable_wrapper")
    caller = frame.f_back and frame.f_back.f_globals.get("__name__")
    return frame.f_code.co_qualname.startswith(wrappers) and caller != "torch._compile"


def is_generated(code: CodeType) -> bool:
    """Whether Dynamo wrote this bytecode."""
    return code in torch._dynamo.utils.orig_code_map


def resumes(code: CodeType) -> bool:
    """Whether generated code continues in another graph after its graph break.

    After some breaks, such as reading an ``nn.LSTM``, the rest of the function runs eagerly.
    """
    return any(name.startswith("__resume_at_") for name in code.co_names)


def is_resumed(code: CodeType) -> bool:
    """Whether this is the part of a function that follows a graph break."""
    return code.co_name.startswith(_RESUMED)


def in_resumed_frame() -> bool:
    frame = frame_being_compiled()
    return frame is not None and is_resumed(frame[0])


def names_ahead() -> set[str]:
    """Return the globals and attributes that the frame being compiled reads after its graph."""
    tx: Any = torch._dynamo.symbolic_convert.tls.current_tx  # type: ignore[attr-defined]
    ahead = tx.instructions[max((tx.instruction_pointer or 0) - 1, 0) :]
    return {each.argval for each in ahead if each.opcode in dis.hasname}


def is_compiling() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def trace_artifact(name: str, encoding: str, payload: Callable[[], str]) -> None:
    """Add an artifact to the ``TORCH_TRACE`` log. `payload` is called only if that is on."""
    metadata = {"name": name, "encoding": encoding}
    torch._logging.trace_structured("artifact", lambda: metadata, payload_fn=payload)


@dataclasses.dataclass(frozen=True)
class Stop:
    """A place where Dynamo broke the graph, or gave up on a whole function."""

    message: str
    stack: tuple[tuple[str, int], ...]  # files and lines, outermost first
    skipped: str = ""  # the function's name

    @property
    def is_at_limit(self) -> bool:
        return "recompile limit" in self.message


def _stop(reason: Any) -> Stop:
    stack: list[traceback.FrameSummary] = reason.user_stack
    return Stop(str(reason.reason), tuple((at.filename, at.lineno or 0) for at in stack))


def break_after(gm: fx.GraphModule) -> Stop | None:
    """Return the graph break that ended `gm`, if one did."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    return _stop(reason) if reason is not None and reason.graph_break else None


def _skip(metrics: Any) -> Stop:
    where = (metrics.co_filename or "", metrics.co_firstlineno or 0)
    # A resumed function starts at the line of an earlier break, which is not why it was skipped.
    if (metrics.co_name or "").startswith(_RESUMED) and metrics.fail_user_frame_lineno:
        return Stop(
            metrics.fail_reason,
            (where, (metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno)),
            metrics.co_name,
        )
    return Stop(metrics.fail_reason, (where,), metrics.co_name or "")


def why_skipped(code: CodeType) -> Stop | None:
    """Return why Dynamo skipped a function, if it is among the last that Dynamo tried."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list

    where = (code.co_filename, code.co_firstlineno)
    if len(_debug_get_cache_entry_list(code)) >= torch._dynamo.config.recompile_limit:
        return Stop("it reached Dynamo's recompile limit", (where,), code.co_name)
    for metrics in reversed(torch._dynamo.utils.get_compilation_metrics()):
        if metrics.fail_reason and (metrics.co_filename, metrics.co_firstlineno) == where:
            return _skip(metrics)
    return None


class Stops:
    """Collects graph breaks and skipped frames from its creation on.

    It reads Dynamo's own records, because a break with no op before it reaches no backend.
    """

    def __init__(self) -> None:
        self._earlier = {id(entry): entry for entry in self._entries()}

    def _entries(self) -> list[Any]:
        utils = torch._dynamo.utils
        failed = [metrics for metrics in utils.get_compilation_metrics() if metrics.fail_reason]
        return [*utils.graph_break_reasons, *failed]

    def found(self) -> list[Stop]:
        new = [entry for entry in self._entries() if id(entry) not in self._earlier]
        return [_skip(entry) if hasattr(entry, "fail_reason") else _stop(entry) for entry in new]


Compiler = Callable[..., Callable[..., Any]]


def is_weight_source(source: str) -> bool:
    return "._parameters[" in source or "._buffers[" in source


def source_name(placeholder: fx.Node) -> str | None:
    """Return the Python expression that Dynamo reads this input from, such as ``L['x']``."""
    source = getattr(placeholder, "_dynamo_source", None)
    source = source or getattr(placeholder.meta.get("grapharg"), "source", None)
    return None if source is None else source.name


def frame_being_compiled() -> tuple[CodeType, Mapping[str, Any], Mapping[str, Any]] | None:
    """Return the code, locals and globals of the frame whose graph the backend is compiling."""
    tx = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return None if tx is None else (tx.f_code, tx.output.local_scope, tx.output.global_scope)


def guard_on(probe: Callable[[], object], description: str) -> None:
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
    return torch._dynamo.backends.registry.lookup_backend(backend)


def uncompiled(model: Any) -> Any:
    """Return what ``torch.compile`` was given if `model` is its result, and otherwise `model`."""
    if isinstance(model, torch.nn.Module):
        return model._modules.get("_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)
