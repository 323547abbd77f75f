"""The graphs that serve a call: one if Dynamo can capture it, and otherwise several.

Each kind of call of a text model has two such graphs. The first is for the sizes of the first call,
apart from the lengths that a KV cache changes. The general one is for all other sizes.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from amp_fx import backend, compat
from amp_fx.compat import frames, returns, symbols
from amp_fx.library import (
    caches,
    checkpoints,
    cuda_graphs,
    layers,
    losses,
    masks,
    parts,
    shapes,
    windows,
)
from amp_fx.library.settings import Settings

if TYPE_CHECKING:
    from amp_fx.library.calls import Part

# The part whose ``forward`` drops all but the loss itself, in a call with graph breaks.
_DROPPING: contextvars.ContextVar[str] = contextvars.ContextVar("amp_fx_dropping", default="")
_TRACE: contextvars.ContextVar[symbols.Trace] = contextvars.ContextVar("amp_fx_trace")
_FIRST, _GENERAL = "first", "general"


class Graphs:
    """The compiled functions of one generated class."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self._name = settings, name
        self.broken: set[tuple[Any, ...]] = set()  # the kinds of call that are not one graph
        self.first: dict[Hashable, tuple[Hashable, tuple[str, ...]]] = {}  # sizes and masks of ones
        self.in_inference_mode: set[Hashable] = set()  # the kinds that read inference tensors
        self.has_convolutions: bool | None = None
        self.compile: Callable[..., Any] | None = None  # `compare` puts an isolated one here
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        # Not decorators, which would import Dynamo along with amp_fx.
        torch.compiler.assume_constant_result(_is_dropping)
        torch.compiler.assume_constant_result(_begin_trace)
        frames.skip_frames_of(plain, _traced, _is_dropping, losses.only_in_graph, masks.remade)

    def compiled(
        self, function: Callable[..., Any], graphed: bool, text: str = ""
    ) -> Callable[..., Any]:
        """Return `function` compiled for this class, with or without CUDA graphs.

        Calls of a text model pass a suffix for its name, under which Dynamo notes what changes.
        """
        if (key := (function, graphed, text)) not in self._functions:
            settings = self._settings
            switch = cuda_graphs.switched(settings.options, settings.cuda_graphs, graphed)
            self._functions[key] = (self.compile or torch.compile)(
                frames.renamed(function, f"{self._name}{text}{'_graphed' * graphed}"),
                backend=backend.amp_fx,
                options={**settings.given, **switch},
                dynamic=None if text else settings.dynamic,  # `shapes` picks their symbols
                fullgraph=settings.fullgraph,
            )
        return self._functions[key]


def run(part: "Part", module: nn.Module, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    """Run a call of `module` through its graphs, which Dynamo compiles if none serves it."""
    chosen = _with_gradients if torch.is_grad_enabled() else _without_gradients
    return chosen(part, module, with_hooks, args, kwargs)


def plain(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    """Call the model's own ``forward``, or its ``_call_impl`` if `with_hooks`."""
    part = getattr(type(self), compat.PART)
    if part.loss_only and not with_hooks and _is_dropping(part.number):
        return part.dropping_forward(self, *args, **kwargs)
    below = super(part.owner, self)
    return getattr(below, frames.CALL if with_hooks else "forward")(*args, **kwargs)


def _is_dropping(number: str) -> bool:
    return _DROPPING.get() == number


@contextlib.contextmanager
def _dropping_in_forward(module: nn.Module) -> Iterator[None]:
    """Keep the logits out of the last graph of a call with graph breaks, as under FSDP2."""
    model = parts.without_peft(module)
    if (part := getattr(type(model), compat.PART, None)) is not None:
        below: Any = super(part.owner, model)
        own = getattr(below.forward, "__func__", None)
        part.dropping_forward = returns.returning_through(own, losses.METHOD)
    token = _DROPPING.set(part.number if part and part.dropping_forward else "")
    try:
        yield
    finally:
        _DROPPING.reset(token)


def _traced(self: Any, with_hooks: bool, args: Any, kwargs: Any, ones: tuple[str, ...]) -> Any:
    """The call that Dynamo captures. `ones` names the masks that are all ones."""
    part = getattr(type(self), compat.PART)
    if ones:
        args, kwargs = masks.remade(ones, part.argument_names, args, kwargs)
    output = plain(self, with_hooks, args, kwargs)
    return losses.only_in_graph(output) if part.loss_only else output


def _begin_trace() -> None:
    """Dynamo runs this function instead of tracing it."""
    _TRACE.get().begin()


def _as_one_graph(
    self: Any, with_hooks: bool, args: Any, kwargs: Any, ones: Any, which: str
) -> Any:
    """Return the result in a tuple. If Dynamo skips this frame, run nothing and return None.

    `which` names a text model's graph. Its guard keeps the first sizes from the general graph.
    """
    if not torch.compiler.is_dynamo_compiling():
        return None
    if which:
        _begin_trace()
    with frames.refusing_breaks():
        try:
            return (_traced(self, with_hooks, args, kwargs, ones),)
        except Exception:  # left to leave the block, it would make Dynamo skip this frame for good
            frames.break_graph()


def _as_full_graph(
    self: Any, with_hooks: bool, args: Any, kwargs: Any, ones: Any, which: str
) -> Any:
    if which and torch.compiler.is_dynamo_compiling():
        _begin_trace()
    return (_traced(self, with_hooks, args, kwargs, ones),)


def _with_graph_breaks(self: Any, with_hooks: bool, args: Any, kwargs: Any) -> Any:
    return _traced(self, with_hooks, args, kwargs, ())


def _with_gradients(part: "Part", module: nn.Module, *call: Any) -> Any:
    checkpoints.make_traceable(module)
    settings = part.compiler.settings
    graphed = cuda_graphs.are_used(settings.cuda_graphs, None)
    with frames.library_settings(settings.dynamic, has_past=False):
        output = _run_compiled(part, graphed, None, module, *call)
    return losses.checked(output, type(module).__name__) if part.loss_only else output


def _without_gradients(
    part: "Part", module: nn.Module, with_hooks: bool, args: Any, kwargs: dict[str, Any]
) -> Any:
    settings, is_new, casting = part.compiler.settings, False, None
    if (cache := caches.find((*kwargs.values(), *args))) is not None:
        is_new = cuda_graphs.is_new_static(cache)
        casting = caches.store_as(cache, module, settings.cache_dtype, is_new)
    graphed = cuda_graphs.are_used(settings.cuda_graphs, cache)
    has_past = cache is not None and caches.has_past(cache)
    with (
        casting or contextlib.nullcontext(),
        windows.trimmed_afterwards(cache),
        frames.library_settings(settings.dynamic, has_past),
    ):
        output = _run_compiled(part, graphed, cache, module, with_hooks, args, kwargs)
    if is_new or (graphed and cache is not None):
        cuda_graphs.make_static(cache)
    return cuda_graphs.copied_out(output) if graphed else output


def _run_compiled(part: "Part", graphed: bool, cache: Any, module: nn.Module, *call: Any) -> Any:
    settings, graphs = part.compiler.settings, part.graphs
    breaks = bool(graphs.broken) and _kind(module, *call) in graphs.broken
    if not breaks:
        try:
            if (result := _run_whole(part, graphed, cache, module, *call)) is not None:
                return result[0]
        except Exception as error:  # a break is found while tracing, so nothing has run
            if settings.fullgraph or not (breaks := frames.is_break(error)):
                raise
    with_hooks, args, kwargs = call
    with contextlib.ExitStack() as blocks:
        if cache is not None and settings.dynamic is None:
            inputs = shapes.Inputs(module, part.argument_names, args, kwargs, cache)
            args, kwargs = inputs.with_marked_lengths()
        if settings.autocast:
            blocks.enter_context(layers.lowered(module, settings, part.decisions))
        if part.loss_only and torch.is_grad_enabled():
            blocks.enter_context(_dropping_in_forward(module))
        output = graphs.compiled(_with_graph_breaks, graphed)(module, with_hooks, args, kwargs)
    if breaks:  # and not because the model rejects these arguments
        graphs.broken.add(_kind(module, *call))
    return output


def _run_whole(
    part: "Part",
    graphed: bool,
    cache: Any,
    module: nn.Module,
    with_hooks: bool,
    args: Any,
    kwargs: Any,
) -> tuple[Any] | None:
    """Run a call as one graph, and return what `_as_one_graph` does."""
    settings, graphs, names = part.compiler.settings, part.graphs, part.argument_names
    function = _as_full_graph if settings.fullgraph else _as_one_graph

    def all_ones() -> tuple[str, ...]:
        return masks.all_ones(names, args, kwargs) if parts.is_from_transformers(module) else ()

    if graphs.has_convolutions is None:
        graphs.has_convolutions = shapes.has_convolutions(module)
    inputs = shapes.Inputs(module, names, args, kwargs, cache)
    if settings.dynamic is False or not inputs.are_text(graphs.has_convolutions):
        return graphs.compiled(function, graphed)(module, with_hooks, args, kwargs, all_ones(), "")

    kind = inputs.kind(), with_hooks, graphed, module.training, torch.is_grad_enabled()
    first = claim = None
    if not settings.dynamic and not inputs.is_minor():
        sizes = inputs.fixed_sizes()
        if (first := graphs.first.get(kind)) is None:  # of several threads, one is the first
            first = graphs.first.setdefault(kind, claim := (sizes, all_ones()))
        if first is not claim and (sizes != first[0] or not _are_ones(first[1], all_ones)):
            first = None
    if first is None:
        inputs.restore_mask()
    text = "_decoding" if inputs.has_past else "_text"
    compiled = functools.partial(graphs.compiled(function, graphed, text), module, with_hooks)
    try:
        result = _run_text(graphs, kind, compiled, inputs, first and first[1])
    except BaseException:
        if first is not None and first is claim:
            del graphs.first[kind]
        raise
    inputs.write_back()
    return result


def _are_ones(names: tuple[str, ...], all_ones: Callable[[], tuple[str, ...]]) -> bool:
    """Whether these masks are all ones. Asking synchronizes with the GPU."""
    return not names or set(names) <= set(all_ones())


def _run_text(
    graphs: Graphs,
    kind: Hashable,
    compiled: Callable[..., Any],
    inputs: shapes.Inputs,
    ones: tuple[str, ...] | None,
    starts_at_one: bool = True,
) -> tuple[Any] | None:
    """Run a text model's first graph, or its general one if `ones` is None."""
    is_general = ones is None
    # Inference mode has other dispatch keys than no_grad, and Dynamo guards on them.
    leaves = torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    leaves = leaves and kind not in graphs.in_inference_mode
    trace = symbols.Trace(functools.partial(inputs.dims, is_general), starts_at_one, leaves)
    token = _TRACE.set(trace)
    try:
        with _outside_inference_mode() if leaves else contextlib.nullcontext():
            which = _GENERAL if is_general else _FIRST
            return compiled(*inputs.arguments(is_general), ones or (), which)
    except Exception as error:
        if trace.met_inference_tensor:
            graphs.in_inference_mode.add(kind)
        elif trace.explains(error):  # as when the model broadcasts a size that is 1 in this call
            starts_at_one = False
        else:
            raise
    finally:
        _TRACE.reset(token)
        trace.end()
    return _run_text(graphs, kind, compiled, inputs, ones, starts_at_one)


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def _kind(module: nn.Module, with_hooks: bool, args: Any, kwargs: Any) -> tuple[Any, ...]:
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return with_hooks, module.training, torch.is_grad_enabled(), len(args), given
