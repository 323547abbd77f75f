"""`loss_only`: a training call returns its loss, so that the logits are no output of its graph."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from amp_fx import backend

METHOD = "amp_fx_loss_only"  # the name of `only_in_graph` on a generated class
_NO_LOSS = (
    "loss_only=True has no effect on a call of {name} that returns no loss. Pass the labels to "
    'the model, and return the loss as a field or key named "loss", or as a scalar in a tuple.'
)
_TOO_LATE = (
    "loss_only=True saves no memory in {name}, because its forward does not end in a compiled "
    "graph. amp_fx.explain shows the graph breaks."
)


def only_in_graph(output: Any) -> Any:
    """Drop all but the loss while Dynamo traces. Otherwise `checked` does, and says so."""
    is_traced = torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
    return only(output) if is_traced else output


def checked(output: Any, name: str) -> Any:
    """Return the loss of a finished call of the model `name`, and warn if nothing was saved."""
    kept = only(output)
    if not _losses(output):
        backend.amp_fx.warn_once([_NO_LOSS.format(name=name)])
    elif _count(kept) < _count(output):
        backend.amp_fx.warn_once([_TOO_LATE.format(name=name)])
    return kept


def _count(output: Any) -> int:
    if isinstance(output, Tensor):
        return 1
    if dataclasses.is_dataclass(output):
        output = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
    values = output.values() if isinstance(output, dict) else output
    return sum(value is not None for value in values)


def only(output: Any) -> Any:
    """Return `output` with nothing but its loss, if it has one that needs a gradient."""
    if not any(loss.requires_grad for loss in _losses(output)) or isinstance(output, Tensor):
        return output
    kind = type(output)
    if kind in (tuple, list):
        return kind([each if _is_scalar(each) else None for each in output])
    if isinstance(output, tuple):
        named = zip(kind._fields, output, strict=True)
        return kind(*[each if name == "loss" else None for name, each in named])
    if not dataclasses.is_dataclass(kind):
        return {"loss": output["loss"]}
    # The outputs of transformers are dataclasses, and dicts too.
    fields = {field.name: None for field in dataclasses.fields(output) if field.init}
    return kind(**{**fields, "loss": output.loss})


def _losses(output: Any) -> list[Tensor]:
    """Return the tensor that is named "loss", or the scalars of an output that has no names."""
    if isinstance(output, Tensor):
        return [output] if _is_scalar(output) else []
    if type(output) in (tuple, list):
        return [each for each in output if _is_scalar(each)]
    if isinstance(output, tuple) or dataclasses.is_dataclass(type(output)):
        loss = getattr(output, "loss", None)
    else:
        loss = output.get("loss") if isinstance(output, dict) else None
    return [loss] if isinstance(loss, Tensor) else []


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
