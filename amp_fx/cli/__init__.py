"""The command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from amp_fx.cli import compare, doctor, policies, script
from amp_fx.errors import AmpFxError, CoverageError, OptionError

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="amp-fx", description="Inspect amp_fx's decisions, policies and set-up.")
    parser.add_argument("--version", action="version", version=doctor.version_of("amp_fx"))
    commands = parser.add_subparsers(required=True, metavar="{compare,explain,policy,doctor}")
    compare.add_to(commands.add_parser("compare", help="time, error and memory beside autocast"))
    script.add_to(commands.add_parser("explain", help="run a script and report on its compiles"))
    policies.add_to(commands.add_parser("policy", help="show, compare or check policies"))
    doctor.add_to(commands.add_parser("doctor", help="versions, 16-bit support, what is missing"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        parsed = _parser().parse_args(arguments)
        status = parsed.run(parsed)
        sys.stdout.flush()
        return status
    except AmpFxError as error:
        print(f"amp-fx: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return FAILED if isinstance(error, CoverageError) else MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
