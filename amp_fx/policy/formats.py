"""The number formats that amp_fx computes in. To add one, add a row to `FORMATS`."""

import dataclasses
import enum
from collections.abc import Iterable

import torch

from amp_fx.errors import AmpFxError, unknown


class Scaling(enum.StrEnum):
    """The elements that share one float32 scale in a quantized format."""

    ROW = "row"
    TENSOR = "tensor"
    GROUP = "group"


@dataclasses.dataclass(frozen=True)
class Format:
    """A number format. A kernel accepts a format for these properties, and not for its name."""

    name: str
    dtype: torch.dtype  # the storage
    scaling: Scaling | None = None
    rotation: int = 0  # the size of the Hadamard blocks that operands are rotated by, if any
    aliases: tuple[str, ...] = ()
    group_size: int = 0  # with `Scaling.GROUP`, the neighbouring values that share a scale

    @property
    def is_quantized(self) -> bool:
        """A quantized value has scales, so it exists only inside a kernel."""
        return self.scaling is not None

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.name, name_of(self.dtype), *self.aliases

    def __str__(self) -> str:
        return self.name


# Where several rows have one storage dtype, that dtype stands for the first of them.
FORMATS = {
    row.name: row
    for row in (
        Format("bf16", torch.bfloat16),
        Format("fp16", torch.float16, aliases=("half", "f16")),
        Format("fp32", torch.float32),
        Format("fp8", torch.float8_e4m3fn, Scaling.ROW, aliases=("float8", "f8", "e4m3")),
        Format("int8", torch.int8, Scaling.ROW, rotation=64, aliases=("i8",)),
    )
}
# The formats that `save_dtype` may name. Nothing computes in them.
SAVE_FORMATS = (Format("int8", torch.int8, Scaling.GROUP, aliases=("i8",), group_size=32),)
# The dtypes that a plan may give to a value in the graph.
MANAGED = tuple(row.dtype for row in FORMATS.values() if not row.is_quantized)
HALF = tuple(dtype for dtype in MANAGED if dtype.itemsize == 2)


def name_of(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def find(value: object, among: Iterable[Format] = FORMATS.values()) -> Format | None:
    """The format that a `torch.dtype`, a name or any usual spelling stands for."""
    spelling = str(value).strip().lower().removeprefix("torch.")
    return next((row for row in among if spelling in row.spellings), None)


def short_name(value: object) -> str:
    """Such as ``bf16`` for bfloat16, and ``fp64`` for float64, which is no format."""
    return str(find(value) or value).removeprefix("torch.").replace("float64", "fp64")


def low() -> list[Format]:
    """The 16-bit and the quantized formats, which the `dtype` option and a rule may name."""
    return [row for row in FORMATS.values() if row.dtype != torch.float32]


def is_low(value: object) -> bool:
    return find(value) in low()


def is_quantized(value: object) -> bool:
    return (found := find(value)) is not None and found.is_quantized


def has_fp16_range(dtype: torch.dtype | None) -> bool:
    """Whether a value that float32 holds can overflow or underflow in this 16-bit dtype."""
    return dtype in HALF and torch.finfo(dtype).max < 1e38


def parse(value: object, error: type[AmpFxError]) -> Format:
    """Return the 16-bit or quantized format that `value` names, or raise `error`."""
    found = find(value)
    if found is None or found not in low():
        raise error(unknown("dtype", value, [each for row in low() for each in row.spellings]))
    return found
