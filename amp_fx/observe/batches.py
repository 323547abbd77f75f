"""The batches that `tune` and `compare` take, and how a batch becomes a call."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from amp_fx import compat
from amp_fx.errors import AmpFxError, AmpFxWarning

A_BATCH = "A batch is a tensor, a tuple of arguments or a dict of keyword arguments"
MAX_REFERENCE_BYTES = 2 << 30  # float32 results beyond this are not kept, but computed again


class Arguments(NamedTuple):
    """A batch with both positional and keyword arguments."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def take(batches: Iterable[Any], most: int, verb: str, error: type[AmpFxError]) -> list[Any]:
    """Return copies of the first `most` batches. `verb` names the caller in messages."""
    if isinstance(batches, torch.Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise error(
            f"batches must be a list, a DataLoader or another iterable of batches, not "
            f"{type(batches).__name__}. For one batch, pass [batch]."
        )
    # A copy of each at once, because a loader may fill the same tensor again.
    taken = [copied(batch) for batch in itertools.islice(batches, most + 1)]
    if not taken:
        raise error(f"batches is empty, and {verb} needs at least one. {A_BATCH}.")
    if len(taken) > most:
        message = f"amp_fx: {verb} reads only the first {most} batches. max_batches= sets how many."
        warnings.warn(message, AmpFxWarning, stacklevel=3)
    return taken[:most]


def copied(batch: Any) -> Any:
    """Copy a batch, because the model may write to its inputs, such as a KV cache."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            clone = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            if type(leaf) is torch.Tensor:
                vars(clone).update(vars(leaf))  # such as the marks of ``mark_dynamic``
            return clone
        return copy.deepcopy(leaf) if hasattr(leaf, "__dict__") and not callable(leaf) else leaf

    return compat.pytree.tree_map(one, batch)


def arguments(batch: Any, inputs: Callable[[Any], Any] | None) -> Arguments:
    """Return the model's arguments, which `inputs` picks out of `batch` if it is given."""
    given = inputs(batch) if inputs else batch
    if isinstance(given, Arguments):
        return given
    if isinstance(given, Mapping):
        return Arguments((), given)
    return Arguments(given if isinstance(given, tuple | list) else (given,), {})


def takes_batch(loss: Callable[..., Any]) -> bool:
    """Whether `loss` is called as ``loss(output, batch)``, and not as ``loss(output)``."""
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in such as torch.sum has no signature
        pass
    return False
