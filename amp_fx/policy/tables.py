"""The built-in tables: a role for each op that they know."""

import enum
import functools
from collections.abc import Mapping
from types import MappingProxyType

from amp_fx import compat
from amp_fx.policy import data

AUTOCAST_TABLES = tuple(f"autocast-{device}" for device in ("cpu", "cuda", "mps", "xpu", "xla"))
BUILT_IN = ("default", "autocast", *AUTOCAST_TABLES)


class Role(enum.StrEnum):
    """How a node's precision is chosen.

    Attributes:
        LOW: It computes in 16 bits, or in 8 where that is asked for.
        FP32: It computes in float32.
        FOLLOW: It takes the dtype of its inputs, and stays in 16 bits where that pays.
        KEEP: It runs exactly as traced.
        LOW_INPUTS: Its operands are 16-bit and its result is float32.
    """

    LOW = "low"
    FP32 = "fp32"
    FOLLOW = "follow"
    KEEP = "keep"
    LOW_INPUTS = "low_inputs"


LOW_ROLES = (Role.LOW, Role.LOW_INPUTS)


class Authority(enum.StrEnum):
    """What decided a node's role, highest first."""

    CONTRACT = "contract"
    PROGRAM = "program"
    RULE = "rule"
    DATAFLOW = "dataflow"
    COST_MODEL = "cost model"
    TABLE = "table"


def table_name(policy: str, device: str) -> str:
    """The table that the built-in `policy` uses on `device`."""
    if policy != "autocast":
        return policy
    # PyTorch registers CUDA's lists for the accelerators that have none of their own.
    own = f"autocast-{device}"
    return own if own in AUTOCAST_TABLES else "autocast-cuda"


@functools.cache
def table(name: str) -> Mapping[str, Role]:
    """The rows of a table that hold for the installed torch."""
    file = data.read(name)
    rows = dict(table(file["extends"])) if "extends" in file else {}
    rows |= {op: role for role in Role for op in file.get(role, ())}
    dropped = list(file.get("without", ()))
    dropped += [op for op, v in file.get("since", {}).items() if tuple(v) > compat.TORCH_VERSION]
    return MappingProxyType({op: role for op, role in rows.items() if op not in dropped})
