"""Write a role for each unit as a short list of rules."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from amp_fx.observe.culprits import for_all_blocks
from amp_fx.policy import Policy, Role
from amp_fx.policy.tables import LOW_ROLES
from amp_fx.tuning.units import Key, Level, Roles, Unit, Unquantized

Explain = Callable[[list[Unit], Level], str]


def _depth(module: str) -> int:
    return module.count(".") + bool(module)


def _globs(module: str) -> Iterator[str]:
    for parts in (module.split("."), for_all_blocks(module).split(".")):
        for length in range(len(parts), -1, -1):
            yield ".".join(parts[:length])


class Writer:
    def __init__(self, base: Policy, units: Sequence[Unit]) -> None:
        self._base, self._units = base, units
        self._reached: dict[Key, list[Unit]] = {}

    def _reach(self, module: str, op: str) -> list[Unit]:
        if (module, op) not in self._reached:
            inside = re.compile(f"{fnmatch.translate(module)}|{fnmatch.translate(module + '.*')}")
            self._reached[module, op] = [
                unit
                for unit in self._units
                if unit.op == op
                and (not module or unit.module == module or inside.match(unit.module))
            ]
        return self._reached[module, op]

    def policy(self, roles: Roles, explain: Explain | None = None) -> Policy:
        policy = self._base
        picks_dtypes = any(rule.dtype for rule in policy.rules)
        for module, op, role, reached in self._rules(roles):
            changed = [unit for unit in reached if unit.role is not role]
            reason = "the rule above is not meant for it"
            if reached[0].half and not changed:
                reason = "this is its fastest format, and the budget allows it"
            if explain and changed:
                reason = explain(changed, role)
            names_dtype = role in LOW_ROLES and (picks_dtypes or reached[0].half)
            dtype = (reached[0].format or reached[0].dtype) if names_dtype else None
            if isinstance(role, Unquantized):
                role, dtype = Role.LOW, reached[0].half
            fields = {"op": op, "module": module or None, "reason": reason if explain else None}
            policy = policy.with_rule(role=role, dtype=dtype, **fields)
        return policy

    def _rules(self, roles: Roles) -> Iterator[tuple[str, str, Level, list[Unit]]]:
        """A module's rule reaches its descendants too, so theirs come later and correct it."""
        # A layer that can be quantized always gets a rule, so that the policy needs no option.
        current: dict[Unit, Any] = {u: None if u.format else u.role for u in self._units}
        for unit in sorted(self._units, key=lambda u: (_depth(u.module), -u.module.count("*"))):
            role = roles[unit]
            if current[unit] is not role and self._cover(unit, roles, current) is None:
                reached = self._reach(unit.module, unit.op)
                current |= dict.fromkeys(reached, role)
                yield unit.module, unit.op, role, [unit]
        chosen: dict[tuple[str, Level], list[str]] = defaultdict(list)
        for unit in self._units:
            if current[unit] is not roles[unit]:
                module = self._cover(unit, roles, current)
                module = unit.module if module is None else module
                current |= dict.fromkeys(self._reach(module, unit.op), roles[unit])
                chosen[unit.op, roles[unit]].append(module)
        for (op, role), modules in chosen.items():
            for module in _merged(modules):
                yield module, op, role, self._reach(module, op)

    def _cover(self, unit: Unit, roles: Roles, current: Roles) -> str | None:
        """Return the glob that settles the most units along with this one, and harms none."""
        best, most = None, 0
        for module in _globs(unit.module):
            reached = self._reach(module, unit.op)
            if unit in reached and all(roles[other] is roles[unit] for other in reached):
                settled = sum(current[other] is not roles[other] for other in reached)
                if settled > most:
                    best, most = module, settled
        return best


def _merged(modules: Iterable[str]) -> Iterator[str]:
    """``h.1.fc``, ``h.2.fc``, ``h.3.fc`` and ``h.7.fc`` become ``h.[1-37].fc``."""
    digits: dict[tuple[str, str], list[int]] = defaultdict(list)
    for module in modules:
        if index := re.search(r"(?:^|\.)\d*(\d)(?=\.|$)", module):
            digits[module[: index.start(1)], module[index.end(1) :]].append(int(index[1]))
        else:
            yield module
    for (head, tail), found in digits.items():
        runs = itertools.groupby(enumerate(sorted(found)), lambda pair: pair[1] - pair[0])
        spans = [[str(digit) for _, digit in run] for _, run in runs]
        text = "".join(f"{s[0]}-{s[-1]}" if len(s) > 2 else "".join(s) for s in spans)
        yield f"{head}[{text}]{tail}" if len(found) > 1 else f"{head}{text}{tail}"
