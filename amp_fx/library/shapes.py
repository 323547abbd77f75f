"""The inputs of a text model: which sizes are dynamic, and one layout for all of them."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx import compat
from amp_fx.compat import frames, symbols
from amp_fx.compat.symbols import AUTOMATIC, STATIC, Dims
from amp_fx.library import caches, parts, windows

_BATCH, _TOKENS, _PAST = "batch", "tokens", caches.PAST
_DECODER = "decoder_"
_QUERIES = (f"{_DECODER}input_ids", f"{_DECODER}inputs_embeds", "input_ids", "inputs_embeds")
# transformers' arguments, with or without the decoder's prefix, by name and number of dimensions.
_SHARED: dict[tuple[str, int], Dims] = {
    ("input_ids", 2): (_BATCH, _TOKENS),
    ("position_ids", 2): (_BATCH, _TOKENS),
    ("token_type_ids", 2): (_BATCH, _TOKENS),
    ("cache_position", 1): (_TOKENS,),
    ("inputs_embeds", 3): (_BATCH, _TOKENS, STATIC),
    ("encoder_outputs", 3): (_BATCH, _TOKENS, STATIC),
    ("input_features", 3): (_BATCH, AUTOMATIC, AUTOMATIC),
    ("attention_mask", 2): (_BATCH, _TOKENS),
    ("attention_mask", 4): (_BATCH, STATIC, _TOKENS, _PAST),
    ("labels", 1): (_BATCH,),
    ("labels", 2): (_BATCH, _TOKENS),
}
_LENGTHS = (_TOKENS, _DECODER + _TOKENS, _PAST)
_INDICES = (torch.int64, torch.int32)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(each, _CONVOLUTIONS) for each in module.modules())


class Inputs:
    """The arguments of one call, by name. One that has no name goes by its position."""

    def __init__(
        self, module: nn.Module, names: tuple[str, ...], args: Any, kwargs: Any, cache: Any
    ) -> None:
        self._module, self._names, self._cache = module, names, cache
        self._positional = [names[at] if at < len(names) else str(at) for at in range(len(args))]
        self._given = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self._is_library = parts.is_from_transformers(module)
        config = getattr(module, "config", None) if self._is_library else None
        self._has_encoder = "labels" in self._given and getattr(config, "is_encoder_decoder", False)
        self._tensors = [(n, t) for n, value in self._given.items() for t in _tensors_in(value)]
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the original's id
        first = self._tensors[0] if self._tensors else ("", None)
        named = ((name, self._given.get(name)) for name in _QUERIES)
        query: Any
        name, query = next((each for each in named if isinstance(each[1], Tensor)), first)
        self._query = query
        self._prefix = _DECODER if name.startswith(_DECODER) else ""
        self.has_past = cache is not None and caches.has_past(cache)
        self._is_step = self.has_past and name in _QUERIES and self._query.shape[1:2] == (1,)
        self.is_generating = self._is_library and caches.is_generating()

    def are_text(self, has_convolutions: bool) -> bool:
        """Whether the call has tokens or their embeddings, and no size that the user has marked."""
        tensors = [each for _, each in self._tensors]
        if not all(map(compat.has_data, tensors)):
            return False
        if any(isinstance(v, Tensor) and symbols.is_marked(v) for v in self._given.values()):
            return False
        if any(isinstance(self._given.get(name), Tensor) for name in (*_QUERIES, "input_features")):
            return True
        if any(each.ndim > 3 and not _is_mask(name, each) for name, each in self._tensors):
            return False
        if any(each.ndim == 2 and each.dtype in _INDICES for each in tensors):
            return True
        return not has_convolutions and any(each.ndim == 3 for each in tensors)

    def kind(self) -> Hashable:
        """Return what tells apart the calls that no single graph can serve."""
        given = {name for name, value in self._given.items() if value is not None}
        if self.is_generating:  # it drops a mask that is all ones
            given.discard("attention_mask")
        return frozenset(given), len(self._positional), self.has_past, self._is_step

    def is_minor(self) -> bool:
        """Whether this is a call that `generate` makes too seldom for a graph of fixed sizes."""
        return self.is_generating and not self._is_step and bool(self._prefix or self.has_past)

    def fixed_sizes(self) -> Hashable:
        """Return the sizes and strides that a first graph takes as fixed."""
        found: list[Any] = [] if self._cache is None else [caches.dtype_of(self._cache)]
        if getattr(self._cache, "is_compileable", False):  # one token then gets a mask of its own
            found.append(self._query.shape[1:2] == (1,))
        if self._cache is not None and self._query.ndim > 1:  # a full window needs a mask
            found.append(windows.are_filled(self._cache, self._query.shape[1]))
        for name, tensor in self._tensors:
            dims = self._dims_of(name, tensor, is_general=False)
            sizes = [size for size, dim in zip(tensor.shape, dims, strict=True) if dim == STATIC]
            found.append((name, *sizes, *(tensor.stride() if self._cache is None else ())))
        return tuple(found)

    def restore_mask(self) -> None:
        """Add the mask that `generate` leaves out when nothing is padded."""
        given, query, cache = self._given, self._query, self._cache
        theirs: Any = given.get("attention_mask")
        is_by_type = type(theirs) is dict and cache is not None and not self._prefix
        if not self.is_generating or (theirs is not None and not is_by_type):
            return
        if not any(given.get(name) is query for name in _QUERIES):
            return
        if "attention_mask" not in self._names or not _masks_only_tokens(self._module):
            return
        mask: Any
        if is_by_type:
            missing = [name for name, each in theirs.items() if each is None]
            mask = {name: caches.unpadded_mask(cache, query, name) for name in missing}
        elif self._prefix:
            encoded = next(_tensors_in(given.get("encoder_outputs")), None)
            mask = None if encoded is None else _ones(*encoded.shape[:2], like=query)
        elif cache is None:  # an encoder, unless the model keeps its past in some other way
            is_whole = all(isinstance(each, Tensor | int | None) for each in given.values())
            is_whole = is_whole and not given.get("use_cache")
            mask = _ones(*query.shape[:2], like=query) if is_whole else None
        else:
            mask = caches.unpadded_mask(cache, query)
        if mask is not None:
            given["attention_mask"] = theirs | mask if is_by_type else mask
            self._tensors += [("attention_mask", each) for each in _tensors_in(mask)]

    def arguments(self, is_general: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments, with a copy of each tensor whose layout would fail a guard."""
        is_dynamic = is_general or self._cache is not None
        if self._cache is not None:
            caches.standardize(self._cache)
        self._copies.clear()
        # In inference mode, a copy would not tell whether the model has written to it.
        for _, tensor in () if torch.is_inference_mode_enabled() else self._tensors:
            is_odd = is_dynamic and tensor.ndim > 0 and not _is_standard(tensor)
            if tensor.requires_grad and not torch.is_grad_enabled():
                continue
            if (is_odd or tensor.is_inference()) and id(tensor) not in self._copies:
                self._copies[id(tensor)] = tensor, _dense(tensor) if is_odd else _normal(tensor)
        given = {name: self._copied(value) for name, value in self._given.items()}
        args = tuple(given.pop(name) for name in self._positional)
        return args, dict(sorted(given.items())) if self._is_library else given

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._copies[id(value)][1] if id(value) in self._copies else value
        if not self._copies or not any(id(each) in self._copies for each in _tensors_in(value)):
            return value
        if type(value) is tuple:
            return tuple(map(self._copied, value))
        if self._is_library and isinstance(value, dict):  # other models may write to a container
            value = copy.copy(value)
            for key in value:
                value[key] = self._copied(value[key])
        return value

    def write_back(self) -> None:
        """Pass on what the model has written to a copy of an argument."""
        for original, copied in self._copies.values():
            if symbols.was_written(copied):
                original.copy_(copied)

    def dims(self, is_general: bool) -> dict[int, Dims]:
        """Return the names of the dimensions of each tensor of `arguments`, by its id."""
        found: dict[int, Dims] = {}
        for name, tensor in self._tensors:
            found.setdefault(id(self._copied(tensor)), self._dims_of(name, tensor, is_general))
        for holds, tensor in caches.stored_in(self._cache) if self._cache is not None else ():
            length = _TOKENS if holds == caches.CROSS else holds
            found[id(tensor)] = _BATCH if is_general else STATIC, STATIC, length, STATIC
        return found

    def _dims_of(self, name: str, tensor: Tensor, is_general: bool) -> Dims:
        shared = _SHARED.get((name.removeprefix(_DECODER), tensor.ndim))
        if shared is not None and (self._is_library or self._cache is not None):
            dims = list(shared)
            if name.startswith(_DECODER) or (name == "labels" and self._has_encoder):
                dims = [_DECODER + _TOKENS if dim == _TOKENS else dim for dim in dims]
        else:
            dims = [(id(tensor), index) for index in range(tensor.ndim)]
            if tensor.ndim > 2 and not _is_mask(name, tensor):
                features = 2 if tensor.ndim == 3 else 0
                dims[features:] = [AUTOMATIC] * (tensor.ndim - features)
            elif tensor.ndim > 3:
                dims[1] = AUTOMATIC  # the heads
        for index, size in enumerate(tensor.shape):
            is_query = size == 1 and self._is_step and dims[index] == self._prefix + _TOKENS
            is_fixed = not is_general and (self._cache is None or dims[index] not in _LENGTHS)
            if is_query or is_fixed or (size == 1 and self._broadcasts(name, tensor, index)):
                dims[index] = STATIC
        return dims

    def _broadcasts(self, name: str, tensor: Tensor, index: int) -> bool:
        """Whether a dimension of size 1 seems to stand for all rows or all queries."""
        if index == 0 and self._is_library:
            return self._query.shape[0] != 1
        is_inner = tensor.ndim > 2 and index < tensor.ndim - 1 and _is_mask(name, tensor)
        return (index == 0 or is_inner) and 1 not in self._query.shape[:2]

    def with_marked_lengths(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with their lengths marked, for a call that has graph breaks."""
        caches.standardize(self._cache)
        for _, tensor in caches.stored_in(self._cache):
            frames.mark_dynamic(tensor, -2)
        for name, tensor in self._tensors:
            dims = self._dims_of(name, tensor, is_general=False)
            lengths = [at for at, dim in enumerate(dims) if dim != STATIC and tensor.shape[at] > 1]
            if lengths and id(tensor) not in self._copies:  # the mark stays on the copy
                copied = _dense(tensor)
                self._copies[id(tensor)] = tensor, copied
                for index in lengths:
                    frames.mark_dynamic(copied, index)
        given = {name: self._copied(value) for name, value in self._given.items()}
        return tuple(given.pop(name) for name in self._positional), given


def _masks_only_tokens(model: Any) -> bool:
    """Whether a model's mask has an entry for each token, and its attention takes any mask.

    A model with parts for other media may add entries, and flash attention unpads by a mask.
    """
    config = getattr(model, "config", None)
    return (
        getattr(model, "main_input_name", None) == "input_ids"
        and not getattr(config, "sub_configs", True)
        and getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
    )


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)


def _is_mask(name: str, tensor: Tensor) -> bool:
    return "mask" in name or tensor.dtype == torch.bool or tensor.dtype in _INDICES


def _is_standard(tensor: Tensor) -> bool:
    """Whether a tensor is laid out as a new one is. ``is_contiguous`` ignores sizes of 1."""
    return tensor.stride() == caches.strides_for(tensor.shape) and not symbols.is_view(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _normal(tensor: Tensor) -> Tensor:
    """Return a tensor with the memory and strides of an inference tensor, which is none."""
    return caches.alias(tensor, tensor.stride())


def _ones(*shape: int, like: Tensor) -> Tensor:
    return torch.ones(shape, dtype=torch.int64, device=like.device)
