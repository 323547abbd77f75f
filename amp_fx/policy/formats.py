"""The number formats that amp_fx moves between. A new one is a row of `FORMATS`."""

import dataclasses

import torch

from amp_fx.errors import AmpFxError, unknown


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype  # how it is stored
    spellings: tuple[str, ...] = ()  # beside its name and its dtype's
    is_quantized: bool = (
        False  # each row has a float32 scale, and no value leaves its op in this form
    )

    @property
    def largest(self) -> float:
        return (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding. An integer's is relative to its range."""
        return (
            torch.finfo(self.dtype).eps / 2 if self.dtype.is_floating_point else 0.5 / self.largest
        )


FORMATS = {
    row.dtype: row
    for row in (
        Format("bf16", torch.bfloat16),
        Format("fp16", torch.float16, ("half", "f16")),
        Format("fp32", torch.float32),
        Format("fp8", torch.float8_e4m3fn, ("float8", "f8", "e4m3"), is_quantized=True),
        Format("int8", torch.int8, ("i8",), is_quantized=True),
    )
}
QUANTIZED = tuple(dtype for dtype, row in FORMATS.items() if row.is_quantized)
MANAGED = tuple(
    dtype for dtype in FORMATS if dtype not in QUANTIZED
)  # the dtypes that a plan may give to a value
HALF = tuple(dtype for dtype in MANAGED if dtype.itemsize == 2)
LOW = (*HALF, *QUANTIZED)


def name_of(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def has_fp16_range(dtype: torch.dtype | None) -> bool:
    """Whether a value that float32 holds can overflow or underflow in this dtype."""
    return dtype in HALF and FORMATS[dtype].largest < 1e38


_SPELLINGS = {
    spelling: dtype
    for dtype in LOW
    for spelling in (FORMATS[dtype].name, name_of(dtype), *FORMATS[dtype].spellings)
}


def _spelling(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def names_low(value: object) -> bool:
    return _spelling(value) in _SPELLINGS


def parse(value: object, error: type[AmpFxError]) -> torch.dtype:
    """Read a 16-bit or 8-bit dtype from a `torch.dtype` or any usual spelling, or raise `error`."""
    if not names_low(value):
        raise error(unknown("dtype", value, _SPELLINGS))
    return _SPELLINGS[_spelling(value)]


parse_half = parse  # its released name
