"""How fast each device computes in each format, from a static table. Nothing is timed here."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence

import torch

from amp_fx import compat
from amp_fx.errors import OptionError, unknown
from amp_fx.policy import data, formats

_TABLE = data.read("hardware")
_NVIDIA = re.compile(r"sm_?(\d{2,3})[a-z]?")
_AMD = re.compile(r"gfx[0-9a-f]{3,4}")


@dataclasses.dataclass(frozen=True)
class Rates:
    """FLOPs a second in float32 and in 16 bits, and bytes a second."""

    fp32: float
    half: float
    memory: float

    @classmethod
    def of(cls, row: str) -> "Rates":
        return cls(*(1e9 * rate for rate in _TABLE["rates"][row]))


NOMINAL_RATES = Rates.of("sm_80")  # for estimates where the hardware is not known


@dataclasses.dataclass(frozen=True)
class Target:
    """A device type, and its architecture where that is known: ``cuda:sm_90``, ``cpu:avx2``."""

    device: str
    arch: str | None = None

    @classmethod
    def parse(cls, value: object) -> "Target":
        device, _, arch = str(value).strip().lower().partition(":")
        if not arch or arch.isdigit():  # a device index says nothing about the architecture
            if device in compat.autocast_devices():
                return cls(device)
        elif device == "cpu" and arch in _TABLE["cpu"]:
            return cls(device, arch)
        elif device == "cuda" and (match := _NVIDIA.fullmatch(arch)):
            return cls(device, f"sm_{match[1]}")
        elif device == "cuda" and _AMD.fullmatch(arch):
            return cls(device, arch)
        names = ["cpu", "cuda", "mps", "xpu", "xla", "cuda:sm_90", "cuda:gfx942"]
        names += [f"cpu:{arch}" for arch in _TABLE["cpu"]]
        raise OptionError(unknown("target", value, names, see=", ".join(names)))

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """The hardware behind a device of this machine."""
        if device.type == "cpu":
            return cls("cpu", _cpu_arch())
        if device.type == "cuda" and torch.cuda.is_available():
            gpu = torch.cuda.get_device_properties(device)
            if torch.version.hip:
                return cls("cuda", gpu.gcnArchName.partition(":")[0])
            return cls("cuda", f"sm_{gpu.major}{gpu.minor}")
        return cls(device.type)

    @property
    def generation(self) -> int | None:
        """The compute capability of an NVIDIA GPU."""
        match = _NVIDIA.fullmatch(self.arch or "")
        return int(match[1]) if match else None

    def fast_dtypes(self) -> list[torch.dtype]:
        """The 16-bit types whose matrix work is faster than float32's."""
        if self.device == "cpu":
            names = _TABLE["cpu"][self.arch or _cpu_arch()]["fast"]
        elif self.generation:
            names = [name for name, sm in _TABLE["nvidia_since"].items() if self.generation >= sm]
        else:
            names = _TABLE["exceptions"].get(self.arch or self.device, ["bf16", "fp16"])
        return [formats.FORMATS[name].dtype for name in names]

    def named_dtype(self, autocast_dtype: torch.dtype) -> torch.dtype | None:
        """`autocast_dtype`, if ``torch.set_autocast_dtype`` has changed it from PyTorch's own."""
        own = torch.bfloat16 if self.device in _TABLE["autocast"]["bf16"] else torch.float16
        return None if autocast_dtype == own else autocast_dtype

    def default_dtype(self) -> torch.dtype:
        """The 16-bit type where nothing names one. Only bfloat16 has float32's range."""
        return torch.float16 if self.fast_dtypes() == [torch.float16] else torch.bfloat16

    def current_dtype(self) -> torch.dtype:
        """The 16-bit type of inference on this thread, with no option, rule or block."""
        return self.named_dtype(torch.get_autocast_dtype(self.device)) or self.default_dtype()

    def rates(self) -> Rates | None:
        """The rates of this hardware, or None if the table lacks it."""
        row = self._row("rates")
        return Rates.of(row) if row in _TABLE["rates"] else None

    def quantized_rates(self) -> dict[str, float]:
        """The operations a second of each 8-bit instruction set that this hardware has."""
        name = "sm_90" if str(self) == "cuda" else self._row("quantized")
        return {kind: 1e9 * rate for kind, rate in _TABLE["quantized"].get(name, {}).items()}

    def matmul_rate(self, kind: str, shape: tuple[int, int, int]) -> float:
        """The operations a second of a matmul of this M, K and N.

        `kind` is a column of the measured table, such as ``half``, ``int8`` or ``fp8_exact``.
        """
        if self.device != "cuda":
            return self._peak(kind)
        measured = Target("cuda", _TABLE["measured"]["arch"])
        # int8 is slow on the measured GPU for want of a kernel, which says nothing about others.
        column = "fp8_exact" if kind == "int8" and self.arch not in (None, measured.arch) else kind
        rows = _TABLE["measured"]["rows"]
        nearest = min(rows, key=lambda row: math.dist(_logs(row[:3]), _logs(shape)))
        rate = 1e12 * nearest[_TABLE["measured"]["columns"].index(column)]
        return rate * self._peak(kind) / measured._peak(column)

    def _peak(self, kind: str) -> float:
        if kind == "half":
            return (self.rates() or NOMINAL_RATES).half
        return self.quantized_rates()[kind.partition("_")[0]]

    def _row(self, table: str) -> str:
        if self.generation:
            known = [int(name[3:]) for name in _TABLE[table] if name.startswith("sm_")]
            return f"sm_{max((sm for sm in known if sm <= self.generation), default=min(known))}"
        return self.arch or (_cpu_arch() if self.device == "cpu" else "")

    def __str__(self) -> str:
        return f"{self.device}:{self.arch}" if self.arch else self.device


def _logs(sizes: Sequence[int]) -> list[float]:
    return [math.log(max(size, 1)) for size in sizes]


def onednn_is_on() -> bool:
    """Without oneDNN, PyTorch multiplies 16-bit matrices on a CPU with a scalar loop."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _cpu_arch() -> str:
    return instruction_set() if onednn_is_on() else "generic"


def instruction_set() -> str:
    """The best row that this CPU has, and that oneDNN, which runs the matrix work, may use."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    rows = list(_TABLE["cpu"])
    best_allowed = _TABLE["onednn_caps"].get(cap.upper(), rows[0])
    features = compat.cpu_features()
    allowed = rows[rows.index(best_allowed) :]
    return next(arch for arch in allowed if features.issuperset(_TABLE["cpu"][arch]["needs"]))
