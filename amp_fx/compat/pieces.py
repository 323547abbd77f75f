"""Several compiles by AOTAutograd within one of Dynamo's, which share its symbolic sizes."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx, nn

from amp_fx.compat.lazy import sympy

SET_GRAD_ENABLED = torch._C._set_grad_enabled
LOG_USAGE = torch._C._log_api_usage_once
# Those that every graph has. Any other wrapper has work to do, as for inputs that share memory.
_WRAPPERS = ("forward", "runtime_wrapper", "SerializableCompiledFunction")


def can_compile_pieces() -> bool:
    """Whether Dynamo is compiling, and DDP has not already cut its graph into buckets."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and not context.fakify_first_call


@contextlib.contextmanager
def own_tracing_context() -> Iterator[None]:
    """Keep a compile's metadata from the next one's, since backward is compiled from it later."""
    with torch._guards.tracing(copy.copy(torch._guards.TracingContext.get())):
        yield


def bypassing_wrappers(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls Inductor's code directly, from its second call on.

    AOTAutograd's wrappers take as long as several kernel launches. The graph must need none of
    their work: it runs without gradients and autocast, and writes and returns none of its inputs.
    """
    from torch._inductor.output_code import CompiledFxGraph

    inner: Any = compiled
    while not isinstance(inner, CompiledFxGraph):
        is_function = isinstance(inner, types.FunctionType)
        if (inner.__code__.co_name if is_function else type(inner).__name__) not in _WRAPPERS:
            return compiled
        inner = getattr(inner, "__wrapped__", None)
    code: Any = inner.current_callable
    has_run = False

    def run(*args: Any) -> Any:
        nonlocal has_run
        if has_run:
            return code([*args])
        results, has_run = compiled(*args), True  # it also stores what Triton's autotuning found
        return results

    return run


def piece_of(whole: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """Return a module for `graph` that AOTAutograd takes for Dynamo's, with its static inputs."""
    gm = fx.GraphModule(whole, graph)
    gm.meta.update(whole.meta)
    vars(gm)["_param_name_to_source"] = {}
    for node in graph.find_nodes(op="placeholder"):
        node._dynamo_source = None
    return gm


def input_kind(node: fx.Node, value: Any) -> tuple[Any, ...]:
    """Return what a compile knows of an input beyond its tensor's metadata."""
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, nn.Parameter), static


def body_settings(body: fx.GraphModule) -> tuple[Any, ...]:
    """Return what a higher-order op reads from its body beyond the graph."""
    return (body.meta.get("_checkpoint_context_fn"),)


def expression(size: Any) -> sympy.Expr:
    """Return a size, or another symbolic number, in sympy."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def layout(value: Any) -> tuple[sympy.Expr, ...]:
    """Return the sizes, strides and offset of a tensor, or a size itself."""
    if isinstance(value, torch.Tensor):
        return tuple(map(expression, (*value.shape, *value.stride(), value.storage_offset())))
    return (expression(value),)


def known_of(size: torch.SymInt) -> tuple[Any, ...]:
    """Return the traced value and the range of a symbol."""
    node: Any = size.node
    return node.hint, node.shape_env.var_to_range[node.expr]


def repeat_guards(renames: Iterable[Mapping[sympy.Expr, sympy.Expr]]) -> None:
    """Guard other symbols as the keys of each mapping are guarded, so that code for those serves.

    The symbols that a mapping pairs must have the same traced values.
    """
    shape_env: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
    guards = [(each.expr, each.expr.free_symbols) for each in shape_env.guards]
    for rename in renames:
        for guard, symbols in guards:
            if symbols <= rename.keys() and (renamed := guard.xreplace(rename)) != guard:
                shape_env.evaluate_expr(renamed)


def fake_like(value: torch.Tensor, mode: Any) -> torch.Tensor:
    """Return a leaf of the fake `mode`, in memory of its own, that is laid out as `value` is."""
    shape, strides, offset = value.shape, value.stride(), value.storage_offset()
    with mode, mode.shape_env.suppress_guards(), torch.inference_mode(False):
        if expression(offset) == 0:
            result = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        else:
            count = offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
            memory = torch.empty(count, dtype=value.dtype, device=value.device)
            result = memory.as_strided(shape, strides, offset).detach()
        return result.requires_grad_(value.requires_grad)
