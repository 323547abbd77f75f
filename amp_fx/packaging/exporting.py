"""Export of a model call, with flat results and with arguments that ``torch.export`` can take."""

import copy
import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx.compat import aoti, pytree
from amp_fx.errors import OptionError, unknown
from amp_fx.packaging import caches, inputs, outputs

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call:
    """One example call of a model.

    Attributes:
        module: It runs the model, and returns a flat tuple.
        args, kwargs: Dense copies of the examples, so that none is written to, and no two alias.
        result, outputs: The tree of the model's result and the length of that tuple, once
            `module` has been exported.
    """

    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> None:
        signature = inspect.signature(model.forward)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise OptionError(f"The model does not take these arguments: {error}.") from None
        self._model, self._count = model, len(args)
        self._names = [name for name, p in signature.parameters.items() if p.kind in _POSITIONAL]
        self._given = inputs.by_name(self._names, args, kwargs)
        self._tree = inputs.tree_of(self._given)
        self._written: list[bool] = []
        self.result: outputs.Tree = []
        self.outputs = 0
        self.module = aoti.stand_in(model, list(self._given), self._run)
        plain = _plain(self._given)
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
            self._shapes = dynamic_shapes.dynamic_shapes(self.module, *self._split(plain))
        else:
            self._shapes = _shapes_by_name(dynamic_shapes, bound, plain)
        self.args, self.kwargs = self._split(pytree.tree_map_only(Tensor, _dense_copy, plain))

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def export(self, module: nn.Module) -> torch.export.ExportedProgram:
        """Export `self.module`, or a graph that was made from it."""
        shapes = tuple(self._shapes[name] for name in self._given) if self._shapes else None
        return torch.export.export(module, self.args, self.kwargs, dynamic_shapes=shapes)

    def describe(self, conditions: list[str], rows: list[int | None]) -> dict[str, Any]:
        """Return what `inputs.Signature` checks a call against."""
        tensors = [
            {
                "dtype": str(tensor.dtype),
                "device": tensor.device.type,
                "rank": tensor.dim(),
                "order": inputs.order_of(tensor),
                "is_written": is_written,
                "embedding_rows": None if is_written else count,
            }
            for tensor, is_written, count in zip(
                _tensors(self.leaves), self._written, rows, strict=True
            )
        ]
        described = {"names": self._names, "tree": self._tree, "tensors": tensors}
        return described | {"conditions": conditions}

    def _split(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(named.values())[: self._count], dict([*named.items()][self._count :])

    def _run(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tensors = _tensors((args, kwargs))
        before = list(map(aoti.version_of, tensors))
        args, kwargs = self._split(_like(self._given, inputs.by_name(self._names, args, kwargs)))
        found: list[Any] = []
        self.result = outputs.flatten(aoti.traced_call(self._model, args, kwargs), found)
        self._written = [aoti.version_of(t) != was for t, was in zip(tensors, before, strict=True)]
        self.outputs = len(found)
        return tuple(found)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _dense_copy(tensor: Tensor) -> Tensor:
    like: Any = {"dtype": tensor.dtype, "device": tensor.device}
    order = inputs.order_of(torch.empty_like(tensor, device="meta"))
    return torch.empty_permuted(tensor.shape, order, **like).copy_(tensor)


def _plain(tree: Any) -> Any:
    """Turn each cache into tuples, and each mapping that torch does not know into a dict."""

    def converted(leaf: Any) -> Any:
        if caches.is_cache(leaf):
            return caches.to_tuples(leaf, is_input=True)
        return _plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return pytree.tree_map(converted, tree, is_leaf=caches.is_cache)


def _like(example: Any, plain: Any) -> Any:
    """Undo `_plain` for traced values, so that the model gets the classes of the example."""

    def restored(leaf: Any, value: Any) -> Any:
        if caches.is_cache(leaf):
            return caches.from_tuples(value)
        if not isinstance(leaf, Mapping):
            return value
        mapping = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
        mapping.update(_like(dict(leaf), value))
        return mapping

    return pytree.tree_map(restored, example, plain, is_leaf=caches.is_cache)


def _shapes_by_name(given: Any, bound: inspect.BoundArguments, plain: dict[str, Any]) -> Any:
    """Return ``dynamic_shapes`` with an entry for each argument. One that it omits is static."""
    if given is None:
        return None
    if isinstance(given, tuple | list) and len(given) <= len(bound.arguments):
        given = dict(zip(bound.arguments, given, strict=False))
    if not isinstance(given, Mapping):
        raise OptionError(
            "dynamic_shapes must be a dict by the arguments' names, or a tuple with at most one "
            "entry for each argument."
        )
    shapes: dict[str, Any] = {}
    for name, shape in given.items():
        kind = bound.signature.parameters[name].kind if name in bound.arguments else None
        if kind is inspect.Parameter.VAR_KEYWORD and name not in plain:
            shapes |= shape or {}
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            first = len(bound.args) - len(bound.arguments[name])
            shapes |= zip([*plain][first : len(bound.args)], shape or (), strict=False)
        else:
            shapes[name] = shape
    for name in shapes.keys() - plain.keys():
        raise OptionError(unknown("argument in dynamic_shapes", name, plain))
    static = pytree.tree_map(lambda _: None, plain)
    return static | {name: shape for name, shape in shapes.items() if shape is not None}
