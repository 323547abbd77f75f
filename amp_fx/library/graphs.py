"""The graphs that serve a call: one if Dynamo can capture it, and otherwise several."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from amp_fx import backend, compat
from amp_fx.compat import frames, returns
from amp_fx.library import caches, checkpoints, cuda_graphs, layers, losses, masks, parts
from amp_fx.library.settings import Settings

if TYPE_CHECKING:
    from amp_fx.library.calls import Part

# The part whose ``forward`` drops all but the loss itself, in a call with graph breaks.
_DROPPING: contextvars.ContextVar[str] = contextvars.ContextVar("amp_fx_dropping", default="")


class Graphs:
    """The compiled functions of one generated class."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self._name = settings, name
        self.broken: set[tuple[Any, ...]] = set()  # the kinds of call that are not one graph
        self._functions: dict[tuple[Any, bool], Callable[..., Any]] = {}
        # Not decorators, which would import Dynamo along with amp_fx.
        torch.compiler.assume_constant_result(_is_dropping)
        frames.skip_frames_of(plain, _traced, _is_dropping, losses.only_in_graph, masks.remade)

    def compiled(self, function: Callable[..., Any], graphed: bool) -> Callable[..., Any]:
        """Return `function` compiled for this class, with or without CUDA graphs."""
        if (key := (function, graphed)) not in self._functions:
            settings = self._settings
            switch = cuda_graphs.switched(settings.options, settings.cuda_graphs, graphed)
            name = f"{self._name}{'_graphed' * graphed}"
            self._functions[key] = torch.compile(
                frames.renamed(function, name),
                backend=backend.amp_fx,
                options={**settings.given, **switch},
                dynamic=settings.dynamic,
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


def _as_one_graph(self: Any, with_hooks: bool, args: Any, kwargs: Any, ones: Any) -> Any:
    """Return the result in a tuple. If Dynamo skips this frame, run nothing and return None."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    with frames.refusing_breaks():
        try:
            return (_traced(self, with_hooks, args, kwargs, ones),)
        except Exception:  # left to leave the block, it would make Dynamo skip this frame for good
            frames.break_graph()


def _with_graph_breaks(self: Any, with_hooks: bool, args: Any, kwargs: Any, ones: Any) -> Any:
    return _traced(self, with_hooks, args, kwargs, ones)


def _with_gradients(part: "Part", module: nn.Module, *call: Any) -> Any:
    checkpoints.make_traceable(module)
    graphed = cuda_graphs.are_used(part.compiler.settings.cuda_graphs, None)
    with frames.library_settings(dynamic_lengths=False):
        output = _run_compiled(part, graphed, module, *call)
    return losses.checked(output, type(module).__name__) if part.loss_only else output


def _without_gradients(
    part: "Part", module: nn.Module, with_hooks: bool, args: Any, kwargs: dict[str, Any]
) -> Any:
    settings, marks, is_new, casting = part.compiler.settings, False, False, None
    if (cache := caches.find((*kwargs.values(), *args))) is not None:
        is_new = cuda_graphs.is_new_static(cache)
        casting = caches.store_as(cache, module, settings.cache_dtype, is_new)
        if marks := settings.dynamic is None:
            kwargs = caches.with_dynamic_lengths(cache, kwargs)
    graphed = cuda_graphs.are_used(settings.cuda_graphs, cache)
    with casting or contextlib.nullcontext(), frames.library_settings(dynamic_lengths=marks):
        output = _run_compiled(part, graphed, module, with_hooks, args, kwargs)
    if is_new or (graphed and cache is not None):
        cuda_graphs.make_static(cache)
    return cuda_graphs.copied_out(output) if graphed else output


def _run_compiled(part: "Part", graphed: bool, module: nn.Module, *call: Any) -> Any:
    settings = part.compiler.settings
    breaks = bool(part.graphs.broken) and _kind(module, *call) in part.graphs.broken
    sees_masks = not breaks and parts.is_from_transformers(module)
    ones = masks.all_ones(part.argument_names, *call[1:]) if sees_masks else ()
    if settings.fullgraph:
        return part.graphs.compiled(_with_graph_breaks, graphed)(module, *call, ones)
    if not breaks:
        try:
            if (
                result := part.graphs.compiled(_as_one_graph, graphed)(module, *call, ones)
            ) is not None:
                return result[0]
        except Exception as error:  # a break is found while tracing, so nothing has run
            if not (breaks := frames.is_break(error)):
                raise
    with contextlib.ExitStack() as blocks:
        if settings.autocast:
            blocks.enter_context(layers.lowered(module, settings, part.decisions))
        if part.loss_only and torch.is_grad_enabled():
            blocks.enter_context(_dropping_in_forward(module))
        output = part.graphs.compiled(_with_graph_breaks, graphed)(module, *call, ())
    if breaks:  # and not because the model rejects these arguments
        part.graphs.broken.add(_kind(module, *call))
    return output


def _kind(module: nn.Module, with_hooks: bool, args: Any, kwargs: Any) -> tuple[Any, ...]:
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    return with_hooks, module.training, torch.is_grad_enabled(), len(args), given
