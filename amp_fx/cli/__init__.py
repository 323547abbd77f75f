"""The command line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from amp_fx import sources
from amp_fx.cli import doctor, policies, script
from amp_fx.errors import AmpFxError, CoverageError, OptionError

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="amp-fx", description="Inspect amp_fx's decisions, policies and set-up.")
    top.add_argument("--version", action="version", version=sources.version_of("amp_fx"))
    commands = top.add_subparsers(required=True, metavar="{compare,explain,policy,doctor}")
    script.add_compare(commands.add_parser("compare", help="time, error, memory beside autocast"))
    script.add_explain(commands.add_parser("explain", help="run a script, report on its compiles"))
    policies.add_to(commands.add_parser("policy", help="show, compare or check policies"))
    check_up = commands.add_parser("doctor", help="versions, 16-bit support, what is missing")
    check_up.set_defaults(run=doctor.run)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""

    def run() -> int:
        words = list(sys.argv[1:] if arguments is None else arguments)
        parsed = parser().parse_args(words, argparse.Namespace(words=words))
        return parsed.run(parsed)

    return status_of(run)


def status_of(command: Callable[[], int]) -> int:
    """Run `command`. An error of amp_fx's becomes one line."""
    try:
        status = command()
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
