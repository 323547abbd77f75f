"""Globs on module names, matched in a time that a long one cannot blow up."""

import fnmatch
import functools
import re

_SET = re.compile(r"\[!?+\]?+[^\]]*+\]")


@functools.lru_cache(1 << 16)
def needs(pattern: str) -> tuple[int, str]:
    """The least length of a name that `pattern` matches, and a text that the name must hold."""
    end = pattern.rfind("]") + 1  # no set closes after this, and looking for one is quadratic
    plain = _SET.sub("?", pattern[:end]) + pattern[end:]
    return len(plain) - plain.count("*"), max(re.split(r"[*?]", plain), key=len)


def matches(name: str, pattern: str) -> bool:
    least, text = needs(pattern)
    return len(name) >= least and text in name and fnmatch.fnmatchcase(name, pattern)


def ancestors(name: str) -> list[str]:
    """The names from the top module, which is "", down to `name`."""
    parts = name.split(".")
    return [".".join(parts[:n]) for n in range(len(parts) + 1)]
