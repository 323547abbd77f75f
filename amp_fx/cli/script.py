"""``amp-fx explain`` and ``amp-fx compare``, the commands that run a user's script."""

import argparse
import contextlib
import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from amp_fx import atomic, backend
from amp_fx.errors import AmpFxError, OptionError
from amp_fx.observe.calls import BACKEND_NAME
from amp_fx.options import Options
from amp_fx.policy import formats
from amp_fx.report import Report
from amp_fx.report.watch import check_share, collect

_OPTIONS = ("policy", "dtype", "target")
_CHILD = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from amp_fx.cli import first_call
sys.exit(first_call.main(*arguments))
"""


def add_explain(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a script and report on its compiles. Options go before the script."
    parser.add_argument(
        "--numerics",
        action="store_true",
        help="stop at the first compiled call, measure it against float32, and try rules",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--summary", action="store_true", help="print no table of nodes")
    parser.add_argument(
        "--min-coverage",
        type=float,
        metavar="SHARE",
        help="fail if a smaller share of the matrix work is lowered, such as 0.9",
    )
    forced = parser.add_argument_group("to replace the backend of every torch.compile by amp_fx")
    forced.add_argument("--force", action="store_true", help="the options below imply it")
    for name in _OPTIONS:
        forced.add_argument(f"--{name}", help=f"the backend's {name} option")
    forced.add_argument("--no-cost-model", action="store_true", help="lower wherever allowed")
    forced.add_argument("--no-check", action="store_true", help="do not repair the first call")
    _add_script(parser, _explain)


def add_compare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a script up to the first call of its model, and give that call's time, error, memory "
        "and graphs in float32, under autocast and under amp_fx. Options go before the script."
    )
    names = ", ".join(map(str, formats.low()))
    parser.add_argument("--train", action="store_true", help="forward and backward, not inference")
    parser.add_argument(
        "--batches", type=int, default=1, metavar="N", help="compare the model's first N calls"
    )
    # Without either flag, a model that the script compiles brings its own setting.
    parser.add_argument("--freeze", action="store_const", const=True, help="with frozen weights")
    parser.add_argument(
        "--no-keep-weights",
        dest="keep_weights",
        action="store_const",
        const=False,
        help="with --freeze, amp_fx frees the originals",
    )
    parser.add_argument("--dtype", help=f"one of {names}; a quantized one adds a row")
    parser.add_argument("--policy", help="the backend's policy option")
    parser.add_argument("--no-cost-model", action="store_true", help="lower wherever allowed")
    parser.add_argument("--rounds", type=int, help="timing rounds; by default, ten seconds' worth")
    _add_script(parser, _compare)


def _add_script(parser: argparse.ArgumentParser, run: Any) -> None:
    parser.add_argument("script", type=Path)
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own")
    rest.required = False
    parser.set_defaults(run=run)


def options_of(given: argparse.Namespace) -> dict[str, Any]:
    """Return the backend's options. A policy is read now, since the script may change folder."""
    options = {name: value for name in _OPTIONS if (value := vars(given).get(name))}
    options |= {name: False for name in ("cost_model", "check") if vars(given).get(f"no_{name}")}
    policy = Options.parse(options).policy
    return options | {"policy": policy} if "policy" in options else options


class Output:
    """Where a report goes. Mistakes are found here, before the script runs or changes folder."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self._folder = given, Path.cwd()
        self._page = given.html and _writable(given.html, ".html", ".htm")
        self._data = given.json and _writable(given.json, ".json")
        if given.min_coverage is not None:
            check_share(given.min_coverage)

    def give(self, report: Report, status: int = 0) -> int:
        """Print and write the report of a script that ended with `status`, and return that."""
        text = report.to_text(table=not (self._given.summary or self._given.numerics))
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding))
        if self._page:
            atomic.write(self._page, report.to_html(), OptionError)
        if self._data:
            atomic.write(self._data, report.to_json(relative_to=self._folder), OptionError)
        if not status and self._given.min_coverage is not None:
            report.require(self._given.min_coverage)
        return status


def _compare(given: argparse.Namespace) -> int:
    _check(given.script)
    if given.rounds is not None and given.rounds < 2:
        raise OptionError(f"--rounds must be 2 or more, not {given.rounds}.")
    if given.batches < 1:
        raise OptionError(f"--batches must be 1 or more, not {given.batches}.")
    return _until_first_call(given)


def _until_first_call(given: argparse.Namespace) -> int:
    """Run the command in a process of its own, which `first_call` ends."""
    options_of(given)  # a mistake needs no process
    is_redirected = sys.stdout is not sys.__stdout__  # as in a notebook
    done = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD, json.dumps([sys.path, given.words])],
        capture_output=is_redirected,
        text=True,
        errors="replace",
    )
    sys.stdout.write(done.stdout or "")
    sys.stderr.write(done.stderr or "")
    return done.returncode if done.returncode >= 0 else 128 - done.returncode


def _explain(given: argparse.Namespace) -> int:
    _check(given.script)
    output = Output(given)
    if given.numerics:
        return _until_first_call(given)
    with _backend(given), collect() as collector:
        status = execute(given.script, given.args)
    report = collector.report
    if not report.graphs and not report.summary.flops:
        if status:
            return status
        raise OptionError(
            f'{given.script} ran nothing that was compiled with backend="amp_fx". '
            "Pass --force before the script to use amp_fx for its other torch.compile calls."
        )
    return output.give(report, status)


def _check(script: Path) -> None:
    try:
        compile(script.read_bytes(), str(script), "exec", dont_inherit=True)
    except OSError as error:
        raise OptionError(f"{script}: Cannot read the script: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"{script}: Not a Python script: {error}.") from None


def _writable(path: Path, *suffixes: str) -> Path:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise OptionError(f"{path}: Name a file in a folder that exists.")
    if Path(os.path.realpath(path)).suffix.lower() not in suffixes:
        raise OptionError(
            f"{path}: A report would overwrite or pass for another kind of file. "
            f"Name one that ends in {suffixes[0]}."
        )
    return path.absolute()


def _backend(given: argparse.Namespace) -> contextlib.AbstractContextManager[Any]:
    options = options_of(given)
    if not options and not given.force:
        return contextlib.nullcontext()

    def forced(gm: torch.fx.GraphModule, inputs: Any) -> Any:
        return backend.amp_fx(gm, inputs, options=options)

    forced.__name__ = BACKEND_NAME
    return torch.compiler.set_stance(force_backend=forced)


def execute(script: Path, args: list[str]) -> int:
    """Run a script as ``python script args`` would, and return its exit status."""
    argv, path, file = sys.argv, list(sys.path), os.path.abspath(script)
    sys.argv = [file, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(file, run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
            return 1
        return stop.code or 0
    except KeyboardInterrupt:  # the usual end of a look at a long training run
        return 130
    except Exception as error:
        if isinstance(cause := getattr(error, "inner_exception", error), AmpFxError):
            raise cause from None
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != file:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    finally:
        sys.argv, sys.path[:] = argv, path
    return 0
