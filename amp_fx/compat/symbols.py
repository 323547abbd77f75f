"""Symbolic sizes that may be 1, and that several inputs of a graph share.

Dynamo's own symbols start at 2, so each size of 1 has a graph of its own. Ours start at 1. Where
PyTorch asks about them through ``guard_or_false`` or ``guard_or_true``, it gets the answer that it
has for unbacked sizes, whose code is right for every size. Any other question is guarded as usual.

``backed_size_oblivious`` does the like, but it also drops the guards of ``squeeze``, of size 0 and
of Inductor's broadcasting, and it is global. This changes only the objects of one trace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_fx.compat import askers, frames
from amp_fx.compat.lazy import sympy

STATIC, AUTOMATIC = "static", "automatic"  # for a dimension with no symbol, and one left to Dynamo
Dims = Sequence[Hashable]  # dimensions with any other name share a symbol if their sizes are equal

# Inductor's cache knows a symbol by its name and not by its range, so ours have other names.
_FIRST_NAME = 1000
# Sizes that stand for all but 1, as the first symbol's and a step to the next one's. From 3 on,
# a size less one is not 1 either.
_LARGE = ((3, 2), (100_003, -2), (1009, 0))
_TUNED_FOR = 16  # the size for which Inductor tunes a symbol that was 1 in the trace
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)
_MARKS = tuple(
    f"_dynamo_{kind}_indices"
    for kind in ("dynamic", "weak_dynamic", "static", "unbacked", "strict_unbacked")
)


def is_marked(tensor: Tensor) -> bool:
    """Whether the user has marked a dimension, as with ``mark_dynamic``."""
    return not vars(tensor).keys().isdisjoint(_MARKS)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def was_written(fresh: Tensor) -> bool:
    return fresh._version > 0


@dataclasses.dataclass
class Trace:
    """How Dynamo is to trace a call, if no graph serves it."""

    dims: Callable[[], Mapping[int, Dims]]  # by the id of each input
    starts_at_one: bool = True
    refuses_inference_tensors: bool = False
    has_begun: bool = False
    has_symbols: bool = False  # that start at 1
    met_inference_tensor: bool = False

    def begin(self) -> None:
        """Take effect in the trace that is in progress, before it has read an input."""
        from torch._subclasses import fake_impls

        output = askers.translator().output
        mode, dims, symbols = output.fake_mode, self.dims(), _Symbols(output.shape_env)
        from_tensor, dispatch = mode.from_tensor, mode.dispatch

        def with_dims(tensor: Tensor, **options: Any) -> Any:
            if self.refuses_inference_tensors and tensor.is_inference():
                self.met_inference_tensor = True
                raise RuntimeError("An inference tensor may only be written in inference mode.")
            source, context = options.get("source"), options.get("symbolic_context")
            if id(tensor) in dims and source is not None and context is not None:
                symbols.assign(tensor, dims[id(tensor)], source, context, self.starts_at_one)
                self.has_symbols = bool(symbols.from_one)
            return from_tensor(tensor, **options)

        def with_squeeze(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(op, "overloadpacket", None) in _SQUEEZES:
                symbols.guard_squeeze(*args, **(kwargs or {}))
            return dispatch(op, types, args, kwargs or {})

        mode.from_tensor, mode.dispatch = with_dims, with_squeeze
        output.add_cleanup_hook(lambda: [vars(mode).pop(n) for n in ("from_tensor", "dispatch")])
        self.has_begun = True
        if not isinstance(fake_impls._view_has_unbacked_input, _ViewsAsUnbacked):
            fake_impls._view_has_unbacked_input = _ViewsAsUnbacked()

    def end(self) -> None:
        """Undo what `begin` did outside the trace."""
        if self.has_begun:
            from torch._subclasses import fake_impls

            with torch._dynamo.convert_frame.compile_lock:  # another thread may be compiling
                if isinstance(ours := fake_impls._view_has_unbacked_input, _ViewsAsUnbacked):
                    fake_impls._view_has_unbacked_input = ours.theirs

    def explains(self, error: Exception) -> bool:
        """Whether sizes of 1 may have caused `error`, which ended the compile: nothing has run."""
        return self.has_symbols and isinstance(error, torch._dynamo.exc.TorchDynamoException)


class _ViewsAsUnbacked:
    """Sends the views of our symbols to PyTorch's code for unbacked sizes, which adds no guard."""

    def __init__(self) -> None:
        self.theirs = torch._subclasses.fake_impls._view_has_unbacked_input

    def __call__(self, a: Tensor, shape: Any) -> bool:
        env = getattr(getattr(a, "fake_mode", None), "shape_env", None)
        owner = getattr(getattr(env, "evaluate_expr", None), "__self__", None)
        return bool(isinstance(owner, _Symbols) and owner.from_one) or self.theirs(a, shape)


class _Symbols:
    """The symbols that we add to one ``ShapeEnv``, and its answers to questions about them."""

    def __init__(self, env: Any) -> None:
        self._env, self._evaluate = env, env.evaluate_expr
        self._named: dict[Hashable, sympy.Expr] = {}
        self._counts: dict[str, dict[int, sympy.Expr]] = {}  # by attribute and value
        self.from_one: list[sympy.Expr] = []
        self._create_int = env.create_unspecified_symint_and_symbol
        env.evaluate_expr = self._evaluate_expr
        env.create_unspecified_symint_and_symbol = self._shared_int

    def assign(self, tensor: Tensor, dims: Dims, source: Any, context: Any, from_one: bool) -> None:
        """Write the symbols of an input into the context with which Dynamo makes it fake."""
        from torch._dynamo.source import TensorProperty, TensorPropertySource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        known = context.shape_env_to_source_to_symbol_cache.setdefault(id(self._env), {})
        for index, (name, size) in enumerate(zip(dims, tensor.shape, strict=True)):
            if name == AUTOMATIC:
                continue
            context.constraint_sizes[index] = context.constraint_strides[index] = None
            context.dynamic_strides[index] = DimDynamic.INFER_STRIDE
            if name == STATIC or size < (1 if from_one else 2):
                context.dynamic_sizes[index] = DimDynamic.STATIC
                continue
            context.dynamic_sizes[index] = DimDynamic.DYNAMIC
            place = TensorPropertySource(source, TensorProperty.SIZE, index)
            if (name, size) not in self._named:
                self._named[name, size] = self._create(size, place, from_one)
            known[place.name] = self._named[name, size]

    def _create(self, size: int, source: Any, from_one: bool) -> sympy.Expr:
        from torch.fx.experimental.symbolic_shapes import DimDynamic
        from torch.utils._sympy.value_ranges import ValueRanges

        env = self._env
        if not from_one:
            return env.create_symbol(size, source, DimDynamic.DYNAMIC)
        env._generate_unique_id = lambda _: _FIRST_NAME + len(self.from_one)
        symbol = env.create_symbol(
            size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        del env._generate_unique_id
        env.var_to_range[symbol] = ValueRanges(1, env.var_to_range[symbol].upper)
        if size == 1:
            env.var_to_hint_override[symbol] = _TUNED_FOR
        self.from_one.append(symbol)
        return symbol

    def _shared_int(self, value: int, source: Any, dynamic_dim: Any, **options: Any) -> Any:
        """Give one symbol to the equal counts that the layers of a KV cache keep."""
        if (name := getattr(source, "member", "")) not in frames.CACHE_LENGTHS:
            return self._create_int(value, source, dynamic_dim, **options)
        env, equal = self._env, self._counts.setdefault(name, {})
        if equal.get(value) in env.replacements:  # Dynamo refuses a symbol that has become constant
            del equal[value]
        theirs, env.val_to_var = env.val_to_var, equal
        try:
            return self._create_int(value, source, type(dynamic_dim).DUCK, **options)
        finally:
            env.val_to_var = theirs

    def guard_squeeze(self, tensor: Tensor, dim: int | Sequence[int] | None = None) -> None:
        """Guard on which sizes are 1, since the number of the result's dimensions depends on it."""
        dims = range(tensor.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for index in dims:
            size: Any = tensor.shape[index] if -tensor.ndim <= index < tensor.ndim else 1
            if isinstance(size, torch.SymInt) and size.node.hint is not None:
                self._evaluate(sympy.Eq(size.node.expr, 1))

    def _evaluate_expr(
        self,
        expr: Any,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **options: Any,
    ) -> Any:
        symbols: set[Any] = getattr(expr, "free_symbols", set())
        if not symbols.isdisjoint(self.from_one) and symbols <= self._env.backed_var_to_val.keys():
            answer = self._unguarded(expr, fallback_value, size_oblivious)
            if answer is not None:
                return sympy.true if answer else sympy.false
        return self._evaluate(expr, hint, fx_node, size_oblivious, fallback_value, **options)

    def _unguarded(self, expr: Any, fallback: bool | None, is_oblivious: bool) -> bool | None:
        """Return an answer that is right for every size, or None if `expr` needs a guard."""
        if not isinstance(expr, sympy.logic.boolalg.Boolean) or expr.is_Symbol:
            return None
        if self._env._maybe_evaluate_static(expr) is not None:
            return None
        expr = self._env.replace(expr)
        if askers.compares_saved_strides():
            return self._at(expr, {})
        if askers.may_give_up():
            raise torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode(expr, "")
        if fallback is None and askers.needs_no_guard(expr):
            return self._at(expr, {})
        if fallback is None:
            may_skip = is_oblivious or askers.picks_layout(expr) or askers.skips_shortcut()
            return self._if_large(expr) if may_skip else None
        # A slice's bound that holds here is guarded, or else its size would be a min or a max.
        is_bound = expr.has(sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
        if is_bound and self._at(expr, {}) != fallback and self._if_large(expr) is None:
            return None
        return None if self._may_broadcast() else fallback

    def _at(self, expr: Any, sizes: dict[Any, int]) -> bool | None:
        try:
            return bool(expr.xreplace(self._env.backed_var_to_val | sizes))
        except ZeroDivisionError:
            return None

    def _if_large(self, expr: Any) -> bool | None:
        """Return the value that `expr` has unless a size is 1. None if other sizes matter."""
        symbols = sorted(expr.free_symbols, key=str)
        small, *others = (
            {each: sympy.Integer(size + step * index) for index, each in enumerate(symbols)}
            for size, step in _LARGE
        )
        value = self._at(expr, small)
        if any(self._at(expr, sizes) != value for sizes in others):
            return None
        ours = [each for each in symbols if each in self.from_one]
        ones = (dict.fromkeys(some, sympy.S.One) for some in (ours, *zip(ours)))
        return value if any(self._at(expr, small | each) != value for each in ones) else None

    def _may_broadcast(self) -> bool:
        """Guard on the sizes that Inductor's expand takes to be equal, as in ``copy_``."""
        frame = askers.caller({"_normalize_size"})
        if frame is None:
            return False
        old, new = (frame.f_locals[name][frame.f_locals["i"]] for name in ("old_size", "new_size"))
        return not self._evaluate(sympy.Eq(old, new))
