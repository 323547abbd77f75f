"""The forms of each frozen weight. They are shared by all graphs, and go when the weight goes."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_fx import compat
from amp_fx.compat import frozen_weights
from amp_fx.errors import AmpFxError
from amp_fx.passes.graph.frozen import Form

_SAMPLES = 16  # of a weight's 16-bit words
REMEDY = (
    "Call the model under torch.no_grad(), bring its weights back with load_state_dict, or compile "
    "it with keep_weights=True."
)

LOCK = threading.RLock()
# What the graphs have looked up here. It is emptied whenever a weight changes or goes.
BINDINGS: dict[Any, Any] = {}
_STORED: dict[int, "Stored"] = {}  # by the id of the weight


class Stored:
    """The forms of one weight, and what tells whether the weight has changed since.

    Attributes:
        forms: The tensors that the graphs read. A change of the weight is copied into them, so
            that they stay where a CUDA graph expects them.
        data: The weight's memory, without the parameter, which must stay free to go.
        probe: A view of a few of the weight's values, or None if it is freed.
        sample: What `probe` held when the forms were made. Fused optimizers and writes to
            ``.data``, such as PEFT's merge, leave the version counter as it is.
        is_read: Whether a graph reads the weight itself.
        repairs: The outcomes of the checks that added rules to a graph with this weight.
    """

    repair_count = 0  # of all weights

    def __init__(self, weight: Tensor) -> None:
        key = id(weight)
        self.weight = weakref.ref(weight, lambda _: _drop(key))
        self.forms: dict[Form, Tensor] = {}
        self.is_read, self.name = False, "a weight"
        self.repairs: list[Any] = []
        self._note(weight)

    def _note(self, weight: Tensor) -> None:
        self.data, self._version = weight.data, compat.version_of(weight)
        self.probe: Any = None if frozen_weights.is_freed(weight) else _probe(self.data)
        self.sample: Any = None if self.probe is None else self.probe.clone()

    def has_layout_of(self, weight: Tensor) -> bool:
        layouts = ((t.dtype, t.device, t.shape, t.stride()) for t in (self.data, weight))
        return next(layouts) == next(layouts)

    def has_moved_on(self, weight: Tensor) -> bool:
        """Whether the weight has new memory, or its version counter shows a write."""
        was_written = self.probe is not None and compat.version_of(weight) != self._version
        return was_written or not weight.is_set_to(self.data)

    def refresh(self, weight: Tensor) -> None:
        """Make each form again from the weight's present values."""
        for form, tensor in self.forms.items():
            tensor.copy_(form.of(weight))
        self._note(weight)
        BINDINGS.clear()

    def form(self, form: Form) -> Tensor:
        if form not in self.forms:
            source = self.values(form.dtype)
            if source is None:
                raise self.lost(f"in another form than the stored one, made from {form.dtype}")
            made = form.of(source)
            self.forms[form] = made.clone() if made.is_set_to(form.viewed(source)) else made
        return self.forms[form]

    def values(self, dtype: torch.dtype) -> Tensor | None:
        """Return the weight or, if it is freed, its cast to `dtype` where a form still has that."""
        if self.probe is not None:
            return self.data
        for form, tensor in self.forms.items():
            unpack = form.packing.unpack if form.packing else lambda plain, *_: plain
            if unpack and form.dtype == dtype and form.elements(self.data) == self.data.numel():
                view = form.viewed(whole := torch.empty_like(self.data, dtype=dtype))
                view.copy_(unpack(tensor, view.shape, view.stride()))
                return whole
        return None

    def keep(self, weight: Tensor) -> None:
        """Note that a graph reads the weight itself, and bring it back if that is possible."""
        if self.probe is None:
            if (values := self.values(weight.dtype)) is None:
                raise self.lost("as it was")
            set_data(weight, values.clone)
            self._note(weight)
            BINDINGS.clear()
        self.is_read = True

    def add_repair(self, outcome: Any) -> None:
        if outcome not in self.repairs:
            self.repairs.append(outcome)
            Stored.repair_count += 1

    def lost(self, how: str) -> AmpFxError:
        return AmpFxError(
            f"This call needs {self.name} {how}, but keep_weights=False has freed it. {REMEDY}"
        )

    @property
    def is_spare(self) -> bool:
        """Whether the weight is a matrix that the graphs read only through forms, and all of it."""
        covered = sum({form.view: form.elements(self.data) for form in self.forms}.values())
        is_held = self.probe is not None and self.data.dim() > 1
        return is_held and not self.is_read and covered >= self.data.numel()

    def free(self, weight: Tensor, name: str) -> None:
        self.name = f"the weight {name}"
        message = f"amp_fx has freed {self.name}, because of keep_weights=False. {REMEDY}"
        set_data(weight, lambda: frozen_weights.without_memory(self.data, message))
        self._note(weight)
        BINDINGS.clear()


def _probe(weight: Tensor) -> Tensor:
    """View words from all over a dense tensor. An odd step reaches both halves of a float32."""
    words = weight.as_strided((weight.numel(),), (1,)).view(torch.int16)
    return words[:: len(words) // _SAMPLES | 1]


def _drop(key: int) -> None:
    _STORED.pop(key, None)
    BINDINGS.clear()


def set_data(weight: Tensor, make: Callable[[], Tensor]) -> None:
    """Give a parameter other memory. An inference tensor stays one, as Dynamo's guards expect."""
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = make()


def find(weight: object) -> Stored | None:
    return _STORED.get(id(weight))


def current(weight: Tensor) -> Stored:
    """Return the entry of a weight, after making up for each change that its metadata shows."""
    stored = find(weight)
    if stored is None or not stored.has_layout_of(weight):
        forget([weight])
        stored = _STORED[id(weight)] = Stored(weight)
    elif stored.has_moved_on(weight):
        stored.refresh(weight)
    return stored


def joined(parts: Sequence[tuple[Stored, Form]]) -> Tensor:
    """Return the concatenation of some forms. They become slices of it, unless they are already."""
    first, *others = tensors = [stored.form(form) for stored, form in parts]
    if not others:
        return first
    end = first.storage_offset() + first.numel()
    for tensor in others:
        if compat.storage_id(tensor) != compat.storage_id(first) or tensor.storage_offset() != end:
            break
        end += tensor.numel()
    else:
        return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())
    whole = torch.cat(tensors)
    for (stored, form), part in zip(parts, whole.split([*map(len, tensors)]), strict=True):
        stored.forms[form] = part
    BINDINGS.clear()
    return whole


def forget(weights: Iterable[Tensor]) -> None:
    """Drop the forms of these weights."""
    with LOCK:
        for weight in weights:
            if find(weight):
                _drop(id(weight))


def packed_tensors(model: nn.Module) -> list[Tensor]:
    """Return the forms that the weights of `model` have now. Some may share a storage."""
    entries = filter(None, map(find, model.parameters()))
    return [tensor for stored in entries for tensor in stored.forms.values()]
