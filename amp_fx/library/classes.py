"""A compiled module has a generated subclass, and holds nothing of amp_fx's itself.

So however it is copied, pickled or wrapped, each instance runs its own weights and attributes.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from amp_fx import compat
from amp_fx.compat import frames
from amp_fx.compat.frozen_weights import APPLY
from amp_fx.library import calls, cuda_graphs, freezing, losses
from amp_fx.library.calls import Compiler, Part
from amp_fx.library.subclasses import Unregistered, named_like

# Where accelerate and its like keep a module's method. Those must lead to ours.
_KEPT_METHODS = ("forward", "_old_forward", "_original_forward")


def attach(module: nn.Module, compiler: Compiler, overflows_fp16: bool) -> None:
    """Give `module` its generated class, which replaces that of an earlier `compile`."""
    state, earlier = vars(module), calls.part_of(module)
    plain = type(module).forward
    methods = [name for name in _KEPT_METHODS if _is_bound(state.get(name), module, plain)]
    is_reached = "forward" not in state or not {"forward", "_old_forward"}.isdisjoint(methods)
    takes_calls = earlier.takes_calls if earlier else not is_reached
    _set_class(module, compiler, overflows_fp16, takes_calls)
    frames.forget_compiled_call(module)
    if earlier is not None and not _is_ours(earlier.owner.forward):  # ours has been wrapped
        type(module).forward = earlier.owner.forward
    for name in methods:
        state[name] = types.MethodType(type(module).forward, module)


def detach(module: nn.Module) -> None:
    """Give `module` the class that it would have without `compile`."""
    state = vars(module)
    object.__setattr__(module, "__class__", _plain_class(module.__class__))
    for name in _KEPT_METHODS:
        if inspect.ismethod(method := state.get(name)) and _is_ours(method.__func__):
            state[name] = types.MethodType(type(module).forward, module)


def _plain_class(kind: Any) -> Any:
    """Return `kind` without our classes. FSDP2's or a parametrization's on top is remade."""
    if not hasattr(kind, compat.PART):
        return kind
    if part := _own_part(kind):
        return _plain_class(part.base)
    bases = tuple(map(_plain_class, kind.__bases__))
    return types.new_class(kind.__name__, bases, exec_body=lambda new: new.update(vars(kind)))


def _own_part(kind: object) -> Any:
    """Return the part of a generated class, and None for a class that only derives from one."""
    return vars(kind).get(compat.PART) if isinstance(kind, type) else None


def _is_ours(function: Any) -> bool:
    return getattr(function, "__code__", None) is calls.forward.__code__


def _is_bound(method: Any, module: nn.Module, function: Any) -> bool:
    return inspect.ismethod(method) and method.__self__ is module and method.__func__ is function


def _set_class(module: nn.Module, *arguments: Any) -> None:
    kind = type(module)
    if compat.is_parametrized(module):  # its class must stay on top, to be taken off again
        kind = type(kind.__name__, (_subclass(kind.__bases__[0], *arguments),), dict(vars(kind)))
    else:
        kind = _subclass(kind, *arguments)
    object.__setattr__(module, "__class__", kind)


def _subclass(base: Any, compiler: Compiler, overflows_fp16: bool, takes_calls: bool) -> type:
    if earlier := _own_part(base):
        base = earlier.base
    if (kind := compiler.classes.get(key := (base, overflows_fp16, takes_calls))) is not None:
        return kind
    part = Part(compiler, base, overflows_fp16, takes_calls)
    below = getattr(base, compat.PART, None)
    members: dict[str, Any] = {compat.PART: part, "__reduce_ex__": _reduce}
    if compiler.settings.freeze:
        members[APPLY] = freezing.convert
    if below is None:
        part.owner = type("Compiled", (Unregistered,), _overrides(base, takes_calls))
    else:  # another generated class, such as FSDP's, derives from one of ours
        part.owner = below.owner
    if (later := getattr(base, "cls_to_become", None)) is not None:  # a lazy module's
        members["cls_to_become"] = _subclass(later, compiler, overflows_fp16, takes_calls)
    bases = (base,) if below else (part.owner, base)
    kind = compiler.classes[key] = named_like(base, bases, members, _metaclass(base.__class__))
    return kind


def _overrides(base: Any, takes_calls: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"forward": _like(base.forward)}
    found["__prepare_scriptable__"] = _for_torchscript
    found[losses.METHOD] = staticmethod(losses.only_in_graph)
    if takes_calls:
        found[frames.CALL] = calls.call_with_hooks
    if hasattr(base, "get_compiled_call"):
        found["get_compiled_call"] = cuda_graphs.get_compiled_call
    copiers = [name for name in ("__copy__", "__deepcopy__") if hasattr(base, name)]
    as_base = [*copiers, *["recompile"] * issubclass(base, fx.GraphModule)]
    return found | {name: _as_base(name) for name in as_base}


def _like(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return our ``forward`` with the model's signature, which Trainer and `generate` read.

    It has no ``__wrapped__``, through which accelerate would unwrap it.
    """
    function: Any = types.FunctionType(calls.forward.__code__, vars(calls), "forward")
    function.__signature__, function.__doc__ = inspect.signature(forward), forward.__doc__
    return function


def _as_base(name: str) -> Callable[..., Any]:
    """Wrap a method that reads ``type(self)`` to see the base class, and compile its copies."""

    def method(self: nn.Module, *args: Any) -> Any:
        kind, part = type(self), getattr(type(self), compat.PART)
        if not _own_part(kind):
            return getattr(super(part.owner, self), name)(*args)
        object.__setattr__(self, "__class__", part.base)
        try:
            result = getattr(self, name)(*args)
        finally:
            object.__setattr__(self, "__class__", kind)
        if isinstance(result, nn.Module) and result is not self:
            _set_class(result, *part.arguments)
        return result

    return method


def _reduce(self: nn.Module, protocol: int) -> Any:
    part = getattr(type(self), compat.PART)
    freezing.require_weights(self, "Copying or pickling the model")
    build, args, *rest = super(part.owner, self).__reduce_ex__(protocol)
    build, *args = (part.base if _own_part(each) is part else each for each in (build, *args))
    return rebuilt, (build, tuple(args), *part.arguments), *rest


def rebuilt(build: Callable[..., nn.Module], args: tuple[Any, ...], *arguments: Any) -> nn.Module:
    """Rebuild a compiled module. Pickles name this function, so it must keep its path."""
    _set_class(module := build(*args), *arguments)
    return module


def _for_torchscript(self: nn.Module) -> nn.Module:
    """Return the plain model, which shares the weights."""
    plain = object.__new__(getattr(type(self), compat.PART).base)
    vars(plain).update(vars(self))
    return getattr(plain, "__prepare_scriptable__", lambda: plain)()


@functools.cache
def _metaclass(meta: Any) -> type:
    if hasattr(meta, "is_amp_fx"):
        return meta

    class Compiled(meta):
        is_amp_fx = True

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            """Build a plain model, as for ``type(model)(config)`` or a slice of a Sequential."""
            part = _own_part(cls)
            return (part.base if part else super().__call__)(*args, **kwargs)

        @property
        def forward(cls) -> Any:
            """Give ``symbolic_trace`` the model's own function, whose code it inspects."""
            found = [vars(each)["forward"] for each in cls.__mro__ if "forward" in vars(each)]
            return found[_is_ours(found[0]) and frames.is_fx_tracing()]

        @forward.setter
        def forward(cls, function: Any) -> None:
            getattr(cls, compat.PART).owner.forward = function

    return Compiled
