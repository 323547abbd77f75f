"""``amp-fx compare``: run a script up to the first call of its model, and compare that call."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from amp_fx.cli import script
from amp_fx.errors import OptionError
from amp_fx.options import Options
from amp_fx.policy import formats

_CHILD = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from amp_fx.cli import first_call
sys.exit(first_call.main(*arguments))
"""


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a script up to the first call of its model, and give that call's time, error and "
        "memory in float32, under autocast and under amp_fx. Options go before the script."
    )
    names = ", ".join(map(str, formats.low()))
    parser.add_argument("--train", action="store_true", help="forward and backward, not inference")
    parser.add_argument("--dtype", help=f"one of {names}; a quantized one adds a row")
    parser.add_argument("--policy", help="the backend's policy option")
    parser.add_argument("--no-cost-model", action="store_true", help="lower wherever allowed")
    parser.add_argument(
        "--rounds", type=int, help="timing rounds; by default, as fit in ten seconds"
    )
    parser.add_argument("script", type=Path)
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own")
    rest.required = False
    parser.set_defaults(run=run)


def run(given: argparse.Namespace) -> int:
    script.check(given.script)
    options: dict[str, Any] = {"dtype": given.dtype, "policy": given.policy}
    options = {name: value for name, value in options.items() if value}
    if given.no_cost_model:
        options["cost_model"] = False
    Options.parse(options)
    if given.rounds is not None and given.rounds < 2:
        raise OptionError(f"--rounds must be 2 or more, not {given.rounds}.")
    options |= {"train": given.train, "rounds": given.rounds}
    arguments = json.dumps([sys.path, str(given.script), given.args, options])
    is_redirected = sys.stdout is not sys.__stdout__  # as in a notebook
    done = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD, arguments],
        capture_output=is_redirected,
        text=True,
        errors="replace",
    )
    sys.stdout.write(done.stdout or "")
    sys.stderr.write(done.stderr or "")
    return done.returncode if done.returncode >= 0 else 128 - done.returncode
