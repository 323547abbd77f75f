"""What the first call's check found, as plain data, and the warning that tells the user."""

import dataclasses
import enum
import math

from amp_fx.policy import Policy, Rule

_MAX_CULPRITS_NAMED = 3
FREED = "keep_weights=False freed its weights after an earlier graph was checked"


class Verdict(enum.StrEnum):
    """The outcome of a graph's check.

    Attributes:
        OFF: The options turn the check off, or nothing in the graph is lowered.
        SKIPPED: The graph could not be measured.
        PENDING: A later call will be checked.
        PASSED: The error is within the tolerance.
        REPAIRED: Rules were added, which bring the error within the tolerance.
        UNREPAIRED: The error is above the tolerance, with any rules that were added.
    """

    OFF = "off"
    SKIPPED = "skipped"
    PENDING = "pending"
    PASSED = "passed"
    REPAIRED = "repaired"
    UNREPAIRED = "unrepaired"


@dataclasses.dataclass(frozen=True)
class Raised:
    """An op that the check keeps in float32. Several may share a rule.

    Attributes:
        rule: The float32 rule that reaches it.
        module: The name of its module.
        op: Its name. It is empty if the rule is for every op.
        source: The user's line of code, as ``file:line``.
        cause: What happens to its values in 16 or 8 bits.
    """

    rule: Rule
    module: str
    op: str
    source: str
    cause: str

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        line = f" at {self.source}" if self.source else ""
        return f"{self.op or 'every op'}{module}{line} ({self.cause})"


@dataclasses.dataclass
class Check:
    """The outcome for one graph. A pending one is filled in when a later call is checked.

    Attributes:
        verdict: What became of the graph.
        reason: Why the check is off, skipped, pending or incomplete, or why an error remains.
        tolerance: The error that was allowed.
        before: The error of the worst output, if it was measured. It is infinite for a NaN too.
        after: The same with all of `rules`.
        raised: The culprits.
    """

    verdict: Verdict
    reason: str = ""
    tolerance: float | None = None
    before: float | None = None
    after: float | None = None
    raised: tuple[Raised, ...] = ()

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The added rules. They were tried together."""
        return tuple(dict.fromkeys(each.rule for each in self.raised))

    def policy(self, given: Policy) -> Policy:
        """Return `given` with the added rules. They come first, so that the user's own win.

        Args:
            given: The user's policy.
        """
        return Policy(given.base, (*self.rules, *given.rules))


def warnings_for(check: Check, asked: float | None) -> list[str]:
    """Return the warning about a check, if there is one. `asked` is the `tolerance` option."""
    if check.verdict is Verdict.SKIPPED and asked and check.reason != FREED:
        return [f"a graph is not checked against the tolerance of {asked:g}: {check.reason}."]
    is_unrepaired = check.verdict is Verdict.UNREPAIRED
    if not (check.raised or (is_unrepaired and (asked or check.after == math.inf))):
        return []
    text = f"on its first inputs, a graph's error against float32 is {_figure(check.before)}, "
    text += f"and the tolerance is {check.tolerance:g}."
    if check.raised:
        culprits = ", ".join(map(str, check.raised[:_MAX_CULPRITS_NAMED]))
        others = len(check.raised) - _MAX_CULPRITS_NAMED
        culprits += f" and {others} more" if others > 0 else ""
        text += f" With {culprits} in float32, it is {_figure(check.after)}."
    text += (
        f" The tolerance is not met: {check.reason}." if is_unrepaired else " It now runs that way."
    )
    if check.raised:
        calls = "".join(f".with_rule({_keywords(rule)})" for rule in check.rules)
        text += f" To keep this plan, pass policy=amp_fx.Policy(){calls}"
    return [text]


def _figure(error: float | None) -> str:
    return "not finite" if error == math.inf else f"{error:.2g}"


def _keywords(rule: Rule) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in rule.fields().items() if key != "reason")
