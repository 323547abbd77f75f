"""A graph under ``freeze=True``: what it computes from a weight alone becomes an input."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amp_fx import compat
from amp_fx.compat import frozen_weights
from amp_fx.passes.graph import editing, examples, nodes, walks
from amp_fx.passes.graph.examples import tensor
from amp_fx.policy import ops


class View(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # from the weight's first element


class Packing(NamedTuple):
    """A kernel's layout or quantization of a weight."""

    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor, Any, Any], Tensor] | None = None  # takes the size and strides too


class Form(NamedTuple):
    """A tensor that follows from a weight: a view of it, cast to `dtype` and then packed."""

    dtype: torch.dtype
    view: View | None = None
    packing: Packing | None = None

    def viewed(self, weight: Tensor) -> Tensor:
        if self.view is None:
            return weight
        return weight.as_strided(*self.view[:2], weight.storage_offset() + self.view.offset)

    def elements(self, weight: Tensor) -> int:
        """The number of the weight's elements that this form is made from."""
        return math.prod(self.view.size if self.view else weight.shape)

    def of(self, weight: Tensor) -> Tensor:
        cast = self.viewed(weight).to(self.dtype)
        return self.packing.pack(cast) if self.packing else cast


# The forms that are one input, each with its weight's placeholder. Several are concatenated.
Parts = tuple[tuple[fx.Node, Form], ...]


class Operand(NamedTuple):
    """A value that is a view of a weight, perhaps cast."""

    weight: fx.Node
    form: Form


class FrozenGraph:
    """A rewritten Dynamo graph whose weights are being replaced by their forms.

    Attributes:
        gm: The graph.
        weights: The placeholders that may be frozen, each with the forms that its weight has.
        inputs: The new placeholders.
    """

    def __init__(self, gm: fx.GraphModule, weights: Mapping[fx.Node, Collection[Form]]) -> None:
        self.gm, self.weights = gm, weights
        self.inputs: dict[fx.Node, Parts] = {}
        self._nodes: dict[Parts, fx.Node] = {}
        self._layouts: dict[Any, Tensor] = {}
        self._replaced: set[fx.Node] = set()

    def calls(self, *targets: Any) -> list[fx.Node]:
        return [node for node in self.gm.graph.nodes if node.target in targets]

    def chain(self, node: Any) -> list[fx.Node]:
        """The views and casts from `node` back to a weight, with both, or else an empty list."""
        chain = walks.back(node, _is_view_or_cast) if isinstance(node, fx.Node) else []
        return chain if chain and chain[-1] in self.weights else []

    def operand(self, node: Any, *, transposed: bool = False) -> Operand | None:
        """Describe a value, or its transpose, if it is a fixed view of a weight."""
        if not (chain := self.chain(node)):
            return None
        dtypes = [each.dtype for each in map(tensor, reversed(chain)) if each is not None]
        dtype = min(dtypes, key=lambda each: each.itemsize)  # an upcast changes no value
        if any(each != dtype and each.itemsize == dtype.itemsize for each in dtypes):
            return None
        whole = value = _on_meta(tensor(chain[-1]))
        for step in reversed(chain[:-1]):
            if nodes.of(step).op in ops.CAST:
                continue
            if len(step.all_input_nodes) > 1:
                return None
            args, kwargs = with_input(step, value)
            function: Any = step.target
            function = getattr(Tensor, function) if step.op == "call_method" else function
            value = function(*args, **kwargs)
        if not isinstance(value, Tensor) or compat.storage_id(value) != compat.storage_id(whole):
            return None
        view = _view(value.t() if transposed else value)
        return Operand(chain[-1], Form(dtype, None if view == _view(whole) else view))

    def packed(self, operand: Operand, packing: Packing) -> fx.Node:
        return self.input((operand.weight, operand.form._replace(packing=packing)))

    def input(self, *parts: tuple[fx.Node, Form]) -> fx.Node:
        """Return the placeholder for a form, or for several that are concatenated."""
        if parts not in self._nodes:
            weight, graph = parts[0][0], self.gm.graph
            with graph.inserting_after(graph.find_nodes(op="placeholder", sort=False)[-1]):
                node = graph.placeholder(f"{weight.name}frozen")
            node.target = node.name  # which is unique
            layouts = [self._layout(tensor(each), form) for each, form in parts]
            layout = torch.cat(layouts) if len(parts) > 1 else layouts[0]
            mode, device = compat.fake_mode_of(tensor(weight)), tensor(weight).device
            assert mode is not None
            node.meta[examples.DYNAMO] = frozen_weights.fake_parameter(mode, layout, device)
            frozen_weights.declare_static(node)
            self._nodes[parts], self.inputs[node] = node, parts
        return self._nodes[parts]

    def _layout(self, weight: Tensor, form: Form) -> Tensor:
        if (key := (form, weight.shape, weight.stride())) not in self._layouts:
            self._layouts[key] = form.of(_on_meta(weight))
        return self._layouts[key]

    def replace(self, user: fx.Node, old: fx.Node, new: fx.Node) -> None:
        user.replace_input_with(old, new)
        self.discard(old)

    def discard(self, node: fx.Node) -> None:
        """Have `erase_replaced` erase a node and its inputs, as far as nothing reads them."""
        if node.op != "placeholder":
            self._replaced.add(node)

    def erase_replaced(self) -> None:
        def may_erase(node: fx.Node) -> bool:
            return node in self._replaced or node in self.inputs or _is_view_or_cast(node)

        editing.erase_unused([*self._replaced, *self.inputs], may_erase)
        self.inputs = {node: parts for node, parts in self.inputs.items() if node.users}


def with_input(node: fx.Node, value: Any) -> Any:
    """Return the args and kwargs of a view, with `value` in the place of what it views."""
    first = nodes.first_input(node)
    return fx.map_arg((node.args, node.kwargs), lambda arg: value if arg is first else arg)


def _is_view_or_cast(node: fx.Node) -> bool:
    if not node.op.startswith("call") or (info := nodes.of(node)).in_place or info.first is None:
        return False
    if info.op in ops.CAST:
        return nodes.is_pure_cast(info) and examples.is_float(node)
    return info.op in nodes.VIEWS and info.dtype == nodes.of(info.first).dtype


def _on_meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _view(value: Tensor) -> View:
    return View(tuple(value.shape), value.stride(), int(value.storage_offset()))
