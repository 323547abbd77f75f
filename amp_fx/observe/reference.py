"""The float32 reference that every error is measured against.

A policy of float32 rules alone does not give one. Under autocast or with 16-bit weights, a graph's
inputs and outputs, the program's own casts and all eager code stay in 16 bits, and Dynamo guards on
those dtypes. So the reference keeps each dtype, and holds a float32 value beside each 16-bit one.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amp_fx import compat
from amp_fx.options import Options
from amp_fx.policy import Policy, Role, Rule, formats

_TO_FLOAT32: dict[str, Any] = {"role": Role.FP32, "dtype": None}
# A private or vendor kernel may accept only 16 bits, or pass backward a workspace for one dtype.
_DTYPE_SPECIFIC = ("_", "cudnn", "miopen", "mkldnn")
_SOFTMAX = ("_softmax", "_log_softmax")
_GENERIC = ("_to_copy", "_local_scalar_dense", "_index_put_impl_", "_safe_softmax", *_SOFTMAX)
_GENERIC_SUFFIXES = ("softmax_backward_data", "attention_for_cpu", "attention_for_cpu_backward")


def in_float32(options: Options) -> Options:
    """Return options that lower nothing but inline the same composites, so node names match."""
    rules = [
        rule if rule.role is Role.KEEP else Rule.parse(**rule.fields() | _TO_FLOAT32)
        for rule in options.policy.rules
    ]
    policy = Policy(options.policy.base, (Rule(Role.FP32), *rules))
    return dataclasses.replace(options, policy=policy)


class Float32Values(compat.EagerMode):
    """A dispatch mode that computes each 16-bit op in float32, and remembers the float32 result.

    The program sees that result downcast. Later ops, backward included, read the float32 one.
    Random ops, custom ops and kernels that are specific to a dtype run as the program wrote them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._shadows = WeakIdKeyDictionary()  # the float32 elements of each 16-bit storage

    def exact(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the float32 value of a 16-bit tensor, and any other tensor as it is."""
        if not _is_half(tensor):
            return tensor
        with torch.no_grad(), compat.without_modes():
            if tensor.untyped_storage() not in self._shadows:  # a weight, an input or a constant
                return tensor.float()
            # An element no longer matches if an op that this mode cannot follow has written it.
            shadow = self._shadow(tensor)
            return shadow.where(shadow.to(tensor.dtype) == tensor, tensor.float())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = compat.pytree.tree_leaves((args, kwargs))
        tensors = (value for value in given if isinstance(value, torch.Tensor))
        if not any(map(_is_half, given)) or not all(map(compat.has_data, tensors)):
            return op(*args, **kwargs)
        if compat.is_composite(op):
            return self.in_parts(op, args, kwargs)
        if not _runs_in_float32(op):
            return op(*args, **kwargs)
        exact_args, exact_kwargs = compat.pytree.tree_map(self._upcast, (args, kwargs))
        if _name(op) in _SOFTMAX:
            exact_args = (*exact_args[:2], False)  # half_to_float needs a 16-bit input
        exact = op(*exact_args, **exact_kwargs)
        result = args[0] if compat.written_arguments(op) else op(*args, **kwargs)
        return compat.pytree.tree_map(self._store, result, exact)

    def _upcast(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.exact(value)
        return torch.float32 if _is_half(value) else value

    def _store(self, result: Any, exact: Any) -> Any:
        """Give a result the float32 op's values. It keeps its dtype and its strides."""
        if result is exact or not isinstance(result, torch.Tensor):
            return exact
        result = result.copy_(exact) if result.shape == exact.shape else exact.to(result.dtype)
        if _is_half(result):
            self._shadow(result).copy_(exact)
        return result

    def _shadow(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.element_size()
        if storage not in self._shadows or len(self._shadows[storage]) != count:
            self._shadows[storage] = torch.zeros(count, dtype=torch.float32, device=tensor.device)
        return self._shadows[storage].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )


def _is_half(value: object) -> bool:
    dtype = value.dtype if compat.has_data(value) else value  # type: ignore[attr-defined]
    return isinstance(dtype, torch.dtype) and dtype in formats.HALF


def _name(op: Any) -> str:
    return (compat.qualified_name(op) or "").partition("::")[2]


@functools.cache
def _runs_in_float32(op: Any) -> bool:
    """Whether running an op on float32 copies of its arguments computes the same function."""
    if not isinstance(op, compat.OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    name, written = _name(op), [position for position, _ in compat.written_arguments(op)]
    if name in _GENERIC or name.endswith(_GENERIC_SUFFIXES):  # CPU attention has no dropout
        return written in ([], [0])
    is_unsafe = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(op.tags)
    return written in ([], [0]) and not is_unsafe and not name.startswith(_DTYPE_SPECIFIC)
