"""The errors and the warning that users see."""

import difflib
from collections.abc import Iterable
from typing import Any

_MAX_CHOICES_LISTED = 12
_MAX_QUOTED_LENGTH = 200


class AmpFxError(Exception):
    """The base of every error that amp_fx raises."""


class OptionError(AmpFxError, ValueError):
    """An option or an argument is not valid."""


class PolicyError(AmpFxError, ValueError):
    """A policy, a rule or a policy file is not valid."""


class TuneError(AmpFxError, ValueError):
    """`tune` cannot work with these arguments, or no policy can meet the budget."""


class CoverageError(AmpFxError):
    """Too small a share of the matmul FLOPs ran in 16 bits or fewer.

    Attributes:
        report: The `Report` that shows why. It is None after pickling.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # a report holds graphs, which cannot be pickled


class AmpFxWarning(UserWarning):
    """amp_fx did less than it was asked to, or the program needs a change."""


def unknown(kind: str, given: object, choices: Iterable[str], *, see: str = "") -> str:
    """Say that `given` is no valid `kind`, with the nearest name and the valid ones.

    `see` describes the valid names where they are too many to list.
    """
    names = list(choices)
    if isinstance(given, str) and len(given) > _MAX_QUOTED_LENGTH:
        given = f"{given[:_MAX_QUOTED_LENGTH]}..."
    word = str(given).lower()
    # difflib rates two swapped letters below a missing one.
    nearest = [name for name in names if sorted(name) == sorted(word)]
    nearest = nearest or difflib.get_close_matches(word, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if not see:
        see = ", ".join(names[:_MAX_CHOICES_LISTED])
        see += ", ..." if len(names) > _MAX_CHOICES_LISTED else ""
    return f"Unknown {kind} {given!r}.{hint} Valid choices: {see}."


def cause(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
