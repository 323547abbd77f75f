"""Control over which frames Dynamo traces, and with which settings."""

import contextlib
import contextvars
import functools
import logging
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

COMPILES_ITSELF = "a model that amp_fx.compile has set up compiles itself"
CALL = "_call_impl"  # the method that runs a module's hooks and its ``forward``
_DEFAULT_RECOMPILES, _RECOMPILES = 8, 32
# The integers by which transformers' caches count tokens.
CACHE_LENGTHS = ("max_cache_len", "cumulative_length", "cumulative_length_int")
_COUNTS = r".*\['num_items_in_batch'\]$"  # Trainer's count of the labels in a step
_ARGUMENTS = r"L\['(kw)?args'\]\[(?!'logits_to_keep')[^]]*\]$"


def skip_frames_of(*functions: Callable[..., Any]) -> None:
    """Make Dynamo start no graph at `functions`. It still inlines them and traces callees."""
    for function in functions:
        torch._dynamo.eval_frame.skip_code(function.__code__)


def renamed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Copy `function`, so that it has its own cache, recompile limit and dynamic sizes."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name)


def refusing_breaks() -> Any:
    """Make graph breaks raise. Unlike ``fullgraph=True``, it traces ``item()`` as usual."""
    return torch._dynamo.error_on_graph_break(True)


def break_graph() -> None:
    torch._dynamo.graph_break()


def is_break(error: Exception) -> bool:
    """Whether `error` is a graph break that `refusing_breaks` turned into an exception."""
    from torch._dynamo import exc

    return isinstance(error, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError)


def is_compile_off() -> bool:
    """Whether the user has switched ``torch.compile`` off, or another tracer is at work."""
    return (
        torch._dynamo.eval_frame._stance.stance == "force_eager"
        or bool(torch._dynamo.config.disable)
        or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or is_fx_tracing()
    )


def is_fx_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def forget_compiled_call(module: nn.Module) -> None:
    """Undo ``Module.compile``."""
    vars(module).pop("_compiled_call_impl", None)


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)


def saves_compiled_graphs() -> bool:
    """Whether ``aot_compile`` or Dynamo's cache will save the inner backend's result alone."""
    import torch._functorch.config as config

    return bool(config.bundled_autograd_cache)


class _Ignored(set[Any]):
    """Dynamo's ignored functions with one more, which a copy of the settings leaves out.

    torch 2.11 writes such a copy as JSON for each graph, and logs a traceback if it cannot.
    """

    def __init__(self, theirs: set[Any], ours: Any) -> None:
        super().__init__({ours, *theirs})
        self._theirs = theirs

    def __deepcopy__(self, memo: Any) -> set[Any]:
        return set(self._theirs)


def _patch(dynamic: bool | None, has_past: bool) -> Callable[[], None]:
    """Apply the settings of `library_settings`, and return a function that restores them."""
    from torch._dynamo import config

    changes: dict[str, Any] = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    if config.recompile_limit == _DEFAULT_RECOMPILES:
        changes["recompile_limit"] = _RECOMPILES
    if hint := getattr(logging.Logger, "warning_once", None):  # transformers adds this method
        changes["ignore_logging_functions"] = _Ignored(config.ignore_logging_functions, hint)
    undo = contextlib.ExitStack()
    undo.callback(config._make_closure_patcher(**changes)())
    if dynamic is not False:
        names = [_COUNTS, *(rf".*\.{name}$" for name in CACHE_LENGTHS[: 3 if has_past else 1])]
        names += [_ARGUMENTS] * bool(dynamic)
        public: Any = torch.compiler.config
        sources = ",".join((public.dynamic_sources, *names))
        undo.callback(public._make_closure_patcher(dynamic_sources=sources)())
    return undo.close


@functools.cache
def _settings_are_shared() -> bool:
    """Whether Dynamo's settings belong to the process (torch 2.11), not to a thread (2.14)."""
    entry = torch._dynamo.config._config["recompile_limit"]  # type: ignore[attr-defined]
    return not isinstance(entry.user_override, contextvars.ContextVar)


_LOCK = threading.Lock()
_SHARERS: list[Callable[[], None]] = []  # the first call's undo, once for each call in progress


@contextlib.contextmanager
def library_settings(dynamic: bool | None, has_past: bool) -> Iterator[None]:
    """Apply the settings with which Dynamo captures a library's model as one graph."""
    sharers = _SHARERS if _settings_are_shared() else []
    with _LOCK:
        sharers.append(sharers[0] if sharers else _patch(dynamic, has_past))
    try:
        yield
    finally:
        with _LOCK:
            undo = sharers.pop()
            if not sharers:
                undo()
