"""The command line."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from amp_fx.cli import compare, doctor, policies, script
from amp_fx.cli.status import status_of
from amp_fx.errors import OptionError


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

    def run() -> int:
        parsed = _parser().parse_args(arguments)
        return parsed.run(parsed)

    return status_of(run)
