"""`loss_only`: a training call returns its loss, so that the logits are no output of its graph."""

import dataclasses
from typing import Any

from torch import Tensor

NO_LOSS = (
    "loss_only=True has no effect on a call of {name} that returns no loss. Pass the labels to "
    'the model, and return the loss as a field or key named "loss", or as a scalar in a tuple.'
)


def only(output: Any) -> Any:
    """Return `output` with nothing but its loss, if it has one that needs a gradient."""
    if not any(loss.requires_grad for loss in found_in(output)) or isinstance(output, Tensor):
        return output
    kind = type(output)
    if dataclasses.is_dataclass(kind):  # as the outputs of transformers are
        fields = {field.name: None for field in dataclasses.fields(output) if field.init}
        return kind(**{**fields, "loss": output.loss})
    if isinstance(output, dict):
        return {"loss": output["loss"]}
    if _is_named_tuple(output):
        return kind(*[output.loss if name == "loss" else None for name in kind._fields])
    return kind([each if _is_scalar(each) else None for each in output])


def found_in(output: Any) -> list[Tensor]:
    """Return the tensor that is named "loss", or the scalars of an output that has no names."""
    if dataclasses.is_dataclass(type(output)) or _is_named_tuple(output):
        loss = getattr(output, "loss", None)
    elif isinstance(output, dict):
        loss = output.get("loss")
    else:
        items = output if type(output) in (tuple, list) else [output]
        return [each for each in items if _is_scalar(each)]
    return [loss] if isinstance(loss, Tensor) else []


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
