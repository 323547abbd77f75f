"""Log the plans of a normal compile to ``TORCH_TRACE``, and to where ``AMP_FX_LOG`` says."""

import functools
import itertools
import os
import sys
import warnings
from pathlib import Path

import torch

from amp_fx import compat
from amp_fx.errors import AmpFxError, AmpFxWarning
from amp_fx.observe.record import Record
from amp_fx.report import build, uncaptured
from amp_fx.report.render import overview
from amp_fx.report.report import SUFFIXES, Report

VARIABLE = "AMP_FX_LOG"
_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")
_numbers = itertools.count()


def compiled(record: Record) -> None:
    """Log a compiled graph. Its report is built only if one of the logs is on."""
    name = f"graph_{next(_numbers)}"

    @functools.cache
    def report() -> Report:
        return Report(
            graphs=tuple(build.graphs(record, name)),
            uncaptured=uncaptured.merged((), [record], ()),
            warnings=record.plan.warnings,
        )

    compat.trace_artifact("amp_fx_plan", "string", lambda: report().to_text(fold=False))
    setting = os.environ.get(VARIABLE, "").strip()
    if setting.lower() in _ON:
        lead = f"[amp_fx rank {_rank()} {name}] "
        lines = overview.render(report()).removeprefix("amp_fx: ").splitlines()
        sys.stderr.write("".join(f"{lead}{line}\n" for line in lines if line))
    elif setting.lower() not in _OFF:
        folder = Path(os.path.expanduser(setting), f"rank_{_rank()}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for suffix in SUFFIXES:
                report().save(folder / f"{name}{suffix}")
        except (OSError, AmpFxError) as error:  # a full disk must not stop a training run
            message = f"amp_fx: {VARIABLE}={setting} cannot be written to. {error}"
            warnings.warn(message, AmpFxWarning, stacklevel=2)


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
