"""The error that `tune` raises."""

from amp_fx.errors import AmpFxError


class TuneError(AmpFxError, ValueError):
    """`tune` cannot work with these arguments, or no policy can meet the budget."""


def cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
