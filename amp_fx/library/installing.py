"""Set up a model's parts, in a way that survives copying and pickling."""

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from amp_fx.compat import frames
from amp_fx.library import calls, parts
from amp_fx.library.settings import Settings

Model = TypeVar("Model")
_OURS = calls.forward.__code__


def compile(
    model: Model,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    autocast: bool = True,
    cache_dtype: torch.dtype | str | None = None,
    **options: Any,
) -> Model:
    """Compile a module or a pipeline with amp_fx, in place, and return it.

    That covers ``forward``, ``generate`` and a pipeline's models. `options` are the backend's, and
    `dynamic` and `fullgraph` are those of ``torch.compile``. A second call replaces the first.

    A call that Dynamo cannot capture as one graph runs under ``torch.autocast``, unless `autocast`
    is false. `cache_dtype` is the dtype of transformers' KV cache. By default ``generate`` keeps
    it in the 16-bit type in which attention runs.
    """
    roots = parts.roots(model)
    compiler = calls.Compiler(Settings.parse(options, dynamic, fullgraph, autocast, cache_dtype))
    for root in roots:
        earlier = [module for module in root.modules() if calls.PART in vars(module)]
        overflowing = parts.overflowing_fp16(root)
        for module in dict.fromkeys([*parts.of(root), *earlier]):
            _take_off(module)
            if (old := vars(module).get(calls.PART)) is not None:
                old.compiler = compiler
                frames.mark_compiled(module, compiler.compile)
            else:
                previous = vars(module).get("forward") if module is root else None
                Part(module, compiler, previous, module is root, module in overflowing)
    return model


class Part:
    """What a module keeps of `compile`. Making one sets the module up.

    A root gets a ``forward``, which leaves its hooks and accelerate's wrappers outside the graph.
    The parts inside it do not, since Dynamo would name their layers after that method.
    """

    def __init__(
        self,
        module: nn.Module,
        compiler: calls.Compiler,
        previous: Callable[..., Any] | None,  # a forward that was set on the instance
        is_root: bool,
        overflows_fp16: bool,
    ) -> None:
        self.module, self.compiler, self.previous = module, compiler, previous
        self.is_root, self.overflows_fp16 = is_root, overflows_fp16
        state = vars(module)
        state[calls.PART] = self
        if is_root:
            # pickle stores a method as getattr(module, "forward"). That finds ours only because
            # this object, whose loading puts it there, comes first in the module's state.
            state.pop("forward", None)
            state["forward"] = _stand_in(module, previous)
            frames.mark_compiled(module, compiler.compile)
        else:
            frames.redirect_calls(module, types.MethodType(calls.forward, module))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made while its module is still empty."""
        return Part, (self.module, self.compiler, self.previous, self.is_root, self.overflows_fp16)


def _take_off(module: nn.Module) -> None:
    """Undo an earlier `compile`, unless something has wrapped our ``forward`` since."""
    state = vars(module)
    if (part := state.get(calls.PART)) is None:
        return
    if part.is_root:
        if "forward" in state and getattr(state["forward"], "__code__", None) is not _OURS:
            return
        state.pop("forward", None)
        if part.previous is not None:
            state["forward"] = part.previous
    del state[calls.PART]


def _stand_in(module: nn.Module, previous: Callable[..., Any] | None) -> types.MethodType:
    """A real method with the model's signature, which Trainer and `generate` read.

    It has no ``__wrapped__``, through which accelerate would unwrap it.
    """
    model_forward = previous or types.MethodType(type(module).forward, module)
    function: Any = types.FunctionType(_OURS, vars(calls), "forward")
    signature = inspect.signature(model_forward)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    others = [each for each in signature.parameters.values() if each.name != "self"]
    function.__signature__ = signature.replace(parameters=[receiver, *others])
    function.__doc__ = model_forward.__doc__
    return types.MethodType(function, module)
