"""The floating types that amp_fx moves between, and their spellings."""

import torch

from amp_fx.errors import AmpFxError, unknown

HALF = (torch.bfloat16, torch.float16)
MANAGED = (*HALF, torch.float32)

_SPELLINGS = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "half": torch.float16,
    "f16": torch.float16,
}


def _spelling(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def names_half(value: object) -> bool:
    return _spelling(value) in _SPELLINGS


def parse_half(value: object, error: type[AmpFxError]) -> torch.dtype:
    """Read a 16-bit dtype from a `torch.dtype` or any usual spelling, or raise `error`."""
    if not names_half(value):
        raise error(unknown("dtype", value, _SPELLINGS))
    return _SPELLINGS[_spelling(value)]


def name_of(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
