"""The names, arguments and output that the benchmark scripts share."""

import argparse
import copy
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path

import torch

from amp_fx import AmpFxError, atomic
from amp_fx.policy import formats

OURS, PEER = "amp_fx", "autocast_inductor"
HALF_DTYPES = {formats.short_name(dtype): dtype for dtype in formats.HALF}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def output_path(given: str) -> Path:
    """Parse an argument that names a file to write, so that a typo fails before the run."""
    if not (path := Path(given)).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def round_count(given: str) -> int:
    """Parse a number of timing rounds. Quartiles need two."""
    if int(given) < 2:
        raise argparse.ArgumentTypeError("it must be at least 2")
    return int(given)


def write_json(path: Path | None, results: object) -> None:
    """Write the whole file or none of it, since the process may be killed at any time."""
    if path:
        atomic.write(path, json.dumps(results, indent=2) + "\n", AmpFxError)


def missing(packages: Iterable[str]) -> str | None:
    """Return a status that names the packages which are not installed, if there are any."""
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"skipped for want of {', '.join(absent)}" if absent else None


def sharing_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of `model` that has its own modules and the same parameters."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
