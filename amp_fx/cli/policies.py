"""``amp-fx policy``: show, compare and check policies."""

import argparse
import collections
import difflib
import textwrap
from collections.abc import Iterable

from amp_fx.options import Options
from amp_fx.policy import Policy, Role, Rule, formats, tables
from amp_fx.policy.hardware import Target
from amp_fx.policy.tables import LOW_ROLES
from amp_fx.report.render.text import WIDTH, plural

_NAME_OR_FILE = f"a TOML file, or one of {', '.join(tables.BUILT_IN)}"


def add_to(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="{show,diff,check}")
    show = commands.add_parser("show", help="print a policy's rules and table")
    show.add_argument("policy", metavar="NAME|FILE", help=_NAME_OR_FILE)
    diff = commands.add_parser("diff", help="print what B does that A does not")
    diff.add_argument("a", metavar="A", help=_NAME_OR_FILE)
    diff.add_argument("b", metavar="B")
    for command in (show, diff):
        command.add_argument("--device", default="cpu", help="whose table `autocast` stands for")
    check = commands.add_parser("check", help="check that policy files load")
    check.add_argument("files", metavar="FILE", nargs="+")
    show.set_defaults(run=_show)
    diff.set_defaults(run=_diff)
    check.set_defaults(run=_check)


def _policy(name: str) -> Policy:
    """Load a policy by name or file. A device's name is short for its autocast table."""
    short = f"autocast-{name.lower()}"
    return Options.parse({"policy": short if short in tables.BUILT_IN else name}).policy


def _unlisted(policy: Policy) -> Role:
    return Role.FOLLOW if policy.mimics_autocast else Role.KEEP


def _rule(rule: Rule) -> str:
    return f"{rule} in {formats.name_of(rule.dtype)}" if rule.dtype in formats.HALF else str(rule)


def _print_ops(title: str, names: Iterable[str]) -> None:
    listed = sorted(names)
    print(f"\n{title} ({len(listed)})")
    print(textwrap.fill(", ".join(listed), WIDTH, initial_indent="  ", subsequent_indent="  "))


def _show(given: argparse.Namespace) -> int:
    policy, device = _policy(given.policy), Target.parse(given.device).device
    print(f"Table: {tables.table_name(policy.base, device)}")
    if policy.rules:
        print("\nRules, of which later ones win")
    for number, rule in enumerate(policy.rules, 1):
        print(f"  {number}. {_rule(rule)}" + (f"  # {rule.reason}" if rule.reason else ""))
    table = policy.table(device)
    for role in Role:
        if names := [op for op in table if table[op] is role]:
            _print_ops(role, names)
    print(f"\nEvery other op: {_unlisted(policy)}")
    return 0


def _diff(given: argparse.Namespace) -> int:
    a, b, device = _policy(given.a), _policy(given.b), Target.parse(given.device).device
    old, new = a.table(device), b.table(device)
    changes = collections.defaultdict(list)
    for op in {*old, *new}:
        roles = old.get(op, _unlisted(a)), new.get(op, _unlisted(b))
        if roles[0] is not roles[1]:
            changes[roles].append(op)
    compared = difflib.ndiff(list(map(_rule, a.rules)), list(map(_rule, b.rules)))
    rules = [line for line in compared if line[0] in "+-"]
    if not changes and not rules:
        print(f"{given.a} and {given.b} decide alike.")
        return 0
    print(f"{given.a} -> {given.b}")
    if rules:
        print("\nRules", *rules, sep="\n  ")
    for (before, after), names in sorted(changes.items()):
        _print_ops(f"{before} -> {after}", names)
    if a.mimics_autocast != b.mimics_autocast:
        print(f"\nEvery other op: {_unlisted(a)} -> {_unlisted(b)}")
        own = given.b if a.mimics_autocast else given.a
        print(f"Only {own} uses the cost model, the dataflow rules and downcasting.")
    return 0


def _check(given: argparse.Namespace) -> int:
    for file in given.files:
        policy = Policy.load(file)
        print(f"{file}: valid, with {plural(len(policy.rules), 'rule')} on top of {policy.base}")
        last: dict[tuple[str | None, ...], int] = {}
        for number, rule in enumerate(policy.rules, 1):
            nodes = (rule.op, rule.module, rule.module_type, rule.source, rule.device)
            # A low rule that names no op leaves an earlier rule in force on the other ops.
            if nodes in last and (rule.op or rule.role not in LOW_ROLES):
                print(f"  rule {last[nodes]} has no effect: rule {number} matches the same nodes")
            last[nodes] = number
    return 0
