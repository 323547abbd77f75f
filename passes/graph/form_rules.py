"""How each op maps the closed forms of its inputs to that of its result.

A rule gets a node and the forms of its tensor inputs. It returns None where it has no proof.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph.closed_forms import (
    Affine,
    Form,
    Piecewise,
    Size,
    all_hold,
    as_affine,
    constant,
)
from amp_fx.passes.graph.examples import tensor, value_of
from amp_fx.passes.graph.nodes import NodeInfo, argument
from amp_fx.policy import ops

Forms = Mapping[Any, Form]
_ZERO = Affine({})
_MOST_TESTS = 8  # a bound on the size of a table keeps the analysis linear
_LARGEST = 2**31  # of a step or an offset, so that no int64 overflows
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "scalar_tensor": 0}  # positions
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_COPIES = ops.CAST | {"clone", "contiguous", "detach", "alias"}
_BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat")
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
_POINTWISE = {*_COMPARISONS, "add", "sub", "rsub", "mul", "neg", "log", "where", "masked_fill"}
_POINTWISE |= {f"{a}_{b}" for a in ("logical", "bitwise") for b in ("and", "or", "xor", "not")}
IN_PLACE = (*_POINTWISE, "tril", "triu")  # the ops whose writes are followed


def form_of(info: NodeInfo, forms: Forms) -> Form | None:
    """The closed form of a node's result. `forms` has those of its inputs that have one."""
    value = tensor(info.node)
    if value is None or not compat.is_plain(value) or value.requires_grad or info.layer is not None:
        return None
    if info.op in _FACTORIES:
        form = _FACTORIES[info.op](info, forms)
    elif info.op in _RULES and (info.first in forms or (forms and info.op in _POINTWISE)):
        tensors = (arg for arg in info.node.all_input_nodes if tensor(arg) is not None)
        needs_all = info.op not in (*_COPIES, *_BROADCASTS)  # such as the y of x.type_as(y)
        is_known = not needs_all or all(arg in forms for arg in tensors)
        form = _RULES[info.op](info, forms) if is_known else None
    else:
        return None
    return None if form is None else _fitted(form, value)


def permutation(info: NodeInfo) -> list[int] | None:
    """For a transpose or a permute, the input's dimension behind each of the result's."""
    if info.op not in ("transpose", "t", "mT", "numpy_T", "permute"):
        return None
    order = list(range(rank := tensor(info.node).dim()))
    given: Any = [*info.node.args[1:], *info.node.kwargs.values()]
    given = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    given = given if info.op in ("transpose", "permute") else [-2, -1]
    if rank < 2 or not all(isinstance(dim, int) for dim in given):
        return None
    if info.op in ("permute", "numpy_T"):
        return [dim % rank for dim in given] if info.op == "permute" else order[::-1]
    order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    return order


def _fitted(form: Form, value: torch.Tensor) -> Form | None:
    """Simplify a form for a tensor's shape, and convert it to the tensor's dtype."""
    shape = value.shape
    form = form.at({dim: 0 for dim in range(-len(shape), 0) if compat.known_equal(shape[dim], 1)})
    if isinstance(form, Piecewise):
        form = form.decided(lambda test: compat.known_true(test.minimum(shape) >= 0))
        table = form.table.to(value.dtype)
        return Piecewise(form.tests, table) if len(form.tests) <= _MOST_TESTS else None
    numbers = (*form.steps.values(), compat.size_hint(form.offset) or 0)
    if max(map(abs, numbers)) >= _LARGEST:
        return None
    if not form.steps and isinstance(form.offset, int):
        return _fitted(constant(form.offset, torch.int64), value)
    fits_int32 = value.dtype == torch.int32 and form.is_within(-_LARGEST, _LARGEST - 1, shape)
    return form if value.dtype == torch.int64 or fits_int32 else None


def _affine(arg: Any, forms: Forms) -> Affine | None:
    """An argument as an integer form, whether it is a tensor or a number."""
    form = as_affine(value_of(arg) if tensor(arg) is None else forms.get(arg))
    is_small = form is not None and abs(compat.size_hint(form.offset) or 0) < _LARGEST
    return form if is_small else None


def _broadcasts(forms: Forms, node: fx.Node) -> bool:
    """Whether each input has the result's size wherever its value varies."""
    shape = tensor(node).shape
    return all(
        compat.known_equal(tensor(arg).shape[dim], shape[dim])
        for arg, form in forms.items()
        for each in (form.tests if isinstance(form, Piecewise) else [form])
        for dim in each.steps
    )


def _filled(info: NodeInfo, forms: Forms) -> Form | None:
    if info.op in _FILLS:
        fill = value_of(info.argument(_FILLS[info.op], "fill_value"))
    else:
        fill = int("ones" in str(info.op))
    if not isinstance(fill, int | float):
        return as_affine(fill)
    try:
        return constant(fill, tensor(info.node).dtype)
    except RuntimeError:  # the dtype cannot hold it, which the program itself will report
        return None


def _arange(info: NodeInfo, forms: Forms) -> Form | None:
    has_start = info.argument(1, "end") is not None
    start = _affine(argument(info.node, 0, "start", 0) if has_start else 0, forms)
    step = argument(info.node, 2, "step", 1)
    return start.plus(Affine({-1: 1}), step) if start and isinstance(step, int) else None


def _copied(info: NodeInfo, forms: Forms) -> Form | None:
    form = forms[info.first]
    return form if _broadcasts({info.first: form}, info.node) else None


def _padded(info: NodeInfo, forms: Forms) -> Form | None:
    amounts = map(value_of, info.argument(1, "pad"))
    return forms[info.first] if all(compat.known_equal(each, 0) for each in amounts) else None


def _reshaped(info: NodeInfo, forms: Forms) -> Form | None:
    """A reshape that only adds or drops dimensions of size 1, or any reshape of a constant."""
    form, old, new = forms[info.first], tensor(info.first), tensor(info.node)
    before, after = (
        {dim: t.shape[dim] for dim in range(-t.dim(), 0) if not compat.known_equal(t.shape[dim], 1)}
        for t in (old, new)
    )
    if old.dtype != new.dtype:
        return None
    if compat.same_shape([*before.values()], [*after.values()]):
        return form.at({dim: Affine({to: 1}) for dim, to in zip(before, after, strict=True)})
    return form if isinstance(form, Piecewise) and not form.tests else None


def _permuted(info: NodeInfo, forms: Forms) -> Form | None:
    if (order := permutation(info)) is None:
        return None
    rank = len(order)
    return forms[info.first].at({dim - rank: Affine({i - rank: 1}) for i, dim in enumerate(order)})


def _key(info: NodeInfo) -> list[Any] | None:
    """The key of an indexing op, as ``x[key]`` would spell it, with an entry for each dimension."""
    rank, key = tensor(info.first).dim(), info.argument(1, "indices")
    if info.op in ("slice", "select", "narrow"):
        if not isinstance(dim := argument(info.node, 1, "dim", 0), int):
            return None
        start = info.argument(2, "index" if info.op == "select" else "start")
        step = info.argument(4, "step")
        key = (*[slice(None)] * (dim % rank), slice(start, None, step))
        key = (*key[:-1], start) if info.op == "select" else key
    is_aten = compat.qualified_name(info.node.target) == "aten::index"
    key = list(key) if isinstance(key, list if is_aten else tuple) else [key]
    rest = [slice(None)] * (rank - sum(each is not None and each is not ... for each in key))
    at = next((i for i, each in enumerate(key) if each is ...), len(key))
    return [*key[:at], *rest, *key[at + 1 :]]


def _position(index: Affine | None, size: Size, shape: Any) -> Affine | None:
    """An index that is proven to be in bounds, counted from the start."""
    if index is None or index.is_within(0, size - 1, shape):
        return index
    return index.plus(size) if index.is_within(-size, -1, shape) else None


def _indexed(info: NodeInfo, forms: Forms) -> Form | None:
    """Basic indexing, or indexing of the leading dimensions by tensors."""
    old, new, key = tensor(info.first).shape, tensor(info.node).shape, _key(info)
    if isinstance(form := forms[info.first], Piecewise) and not form.tests:
        return form
    if key is None:
        return None
    if leading := sum(tensor(each) is not None for each in key):
        if any(each != slice(None) for each in key[leading:]) or len(key) != len(old):
            return None
        rest = len(old) - leading
        shift = {dim: Affine({dim - rest: 1}) for dim in range(-len(new), 0)}
        given = [_affine(each, forms) for each in key[:leading]]
        if not all(given) or any(tensor(each).dtype == torch.uint8 for each in key[:leading]):
            return None
        starts = [each and each.at(shift) for each in given]
        found = [_position(*pair, new) for pair in zip(starts, old, strict=False)]
    else:
        found, to = [], -len(new)
        for each in key:
            if isinstance(each, slice):
                start, step = _affine(each.start or 0, forms), value_of(each.step or 1)
                start = _position(start, old[len(found)], new) if isinstance(step, int) else None
                found.append(start and start.plus(Affine({to: 1}), step))
            elif each is not None:
                if (number := _affine(each, forms)) is None:
                    return None
                found.append(_position(number, old[len(found)], new))
            to += each is None or isinstance(each, slice)
    index = {dim - len(old): each for dim, each in enumerate(found) if each is not None}
    return form.at(index) if len(index) == len(found) else None


def _diff(info: NodeInfo, forms: Forms) -> Form | None:
    form, dim = _affine(info.first, forms), argument(info.node, 2, "dim", -1)
    is_plain = argument(info.node, 1, "n", 1) == 1 and info.argument(4, "append") is None
    if form is None or not is_plain or not isinstance(dim, int):
        return None
    rank = tensor(info.node).dim()
    step = form.steps.get(dim := dim % rank - rank, 0)
    if (prepend := info.argument(3, "prepend")) is None:
        return Affine({}, step)
    if (before := _affine(prepend, forms)) is None:
        return None
    first = form.at({dim: 0}).plus(before, -1)
    if not compat.known_equal(tensor(prepend).shape[dim], 1) or first.steps:
        return None
    is_even = compat.known_equal(first.offset, step)
    is_alone = compat.known_equal(tensor(info.node).shape[dim], 1)  # a single token
    return Affine({}, step) if is_even else first if is_alone else None


def _cumsum(info: NodeInfo, forms: Forms) -> Form | None:
    form, dim, rank = forms[info.first], info.argument(1, "dim"), tensor(info.node).dim()
    if not isinstance(form, Piecewise) or form.tests or not isinstance(dim, int) or not rank:
        return None
    step = form.table.to(tensor(info.node).dtype).item()
    return _ZERO.plus(Affine({dim % rank - rank: 1}, 1), step) if isinstance(step, int) else None


def _triangle(info: NodeInfo, forms: Forms) -> Form | None:
    form, diagonal = forms[info.first], _affine(argument(info.node, 1, "diagonal", 0), forms)
    if diagonal is None or not isinstance(form, Piecewise):
        return None
    test = _ZERO.plus(diagonal.plus(Affine({-2: 1, -1: -1})), 1 if info.op == "tril" else -1)
    return Piecewise((test, *form.tests), torch.stack((torch.zeros_like(form.table), form.table)))


def _pointwise(info: NodeInfo, forms: Forms) -> Form | None:
    if not _broadcasts(forms, info.node):
        return None
    tables = {arg: form for arg, form in forms.items() if isinstance(form, Piecewise)}
    if len(tables) == len(info.node.all_input_nodes):
        return _tabulated(info, tables)
    given = [_affine(arg, forms) for arg in info.node.args]
    operands = [each for each in given if each is not None]
    if info.node.kwargs or len(operands) != len(given) or len(given) != 2 - (info.op == "neg"):
        return None
    if any(tensor(arg).dtype not in (torch.int32, torch.int64) for arg in forms):
        return None  # a number would wrap around in a smaller type
    a, b = operands[0], operands[-1]
    if info.op in ("add", "sub", "rsub", "neg"):
        a, b = (b, a) if info.op == "rsub" else (_ZERO, b) if info.op == "neg" else (a, b)
        return a.plus(b, 1 if info.op == "add" else -1)
    if info.op == "mul":
        a, b = (a, b) if a.steps else (b, a)
        return _ZERO.plus(a, b.offset) if not b.steps and isinstance(b.offset, int) else None
    at_least, at_most = a.plus(b, -1), b.plus(a, -1)
    if info.op in ("eq", "ne"):
        equal = all_hold(at_least, at_most)
        return equal if info.op == "eq" else Piecewise(equal.tests, ~equal.table)
    tests = {"ge": at_least, "le": at_most, "gt": at_most.negated(), "lt": at_least.negated()}
    return all_hold(tests[info.op]) if info.op in tests else None


def _tabulated(info: NodeInfo, forms: Mapping[Any, Piecewise]) -> Form | None:
    """Run the op itself on the tables, so that it rounds and promotes as in the program."""
    node, tests = info.node, tuple(test for form in forms.values() for test in form.tests)
    if len(tests) > _MOST_TESTS or (info.op == "where" and len(node.args) + len(node.kwargs) < 3):
        return None
    tables, after = {}, len(tests)
    for arg, form in forms.items():
        after -= len(form.tests)
        table = form.table[(..., *[None] * after)].expand(1, *[2] * len(tests))
        is_scalar = tensor(arg).dim() == 0 and not form.tests  # these promote by other rules
        tables[arg] = (form.table if is_scalar else table).clone()
    args, kwargs = fx.map_arg((node.args, node.kwargs), tables.__getitem__)
    function: Any = node.target
    function = getattr(torch.Tensor, function) if node.op == "call_method" else function
    try:
        result = function(*args, **kwargs)
    except RuntimeError:  # such as a fill that overflows, which the program itself will report
        return None
    is_same = result.dtype == tensor(node).dtype
    return Piecewise(tests, result.reshape([2] * len(tests))) if is_same else None


Rule = Callable[[NodeInfo, Forms], Form | None]
_CONSTANTS = ("ones", "ones_like", "new_ones", "zeros", "zeros_like", "new_zeros", *_FILLS)
_FACTORIES: dict[Any, Rule] = {"arange": _arange, **dict.fromkeys(_CONSTANTS, _filled)}
_RULES: dict[Any, Rule] = {
    **dict.fromkeys((*_COPIES, *_BROADCASTS), _copied),
    **dict.fromkeys(_RESHAPES, _reshaped),
    **dict.fromkeys(("transpose", "t", "mT", "numpy_T", "permute"), _permuted),
    **dict.fromkeys(("getitem", "index", "slice", "select", "narrow"), _indexed),
    **dict.fromkeys(("tril", "triu"), _triangle),
    **dict.fromkeys(_POINTWISE, _pointwise),
    **dict.fromkeys(("pad", "constant_pad_nd"), _padded),
    "diff": _diff,
    "cumsum": _cumsum,
}
