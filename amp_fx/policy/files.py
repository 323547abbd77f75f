"""Policy files: TOML, format version 1."""

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amp_fx import atomic
from amp_fx.errors import PolicyError, unknown
from amp_fx.policy.rule import Rule
from amp_fx.policy.tables import BUILT_IN

VERSION = 1
_KEYS = ("version", "extends", "rule")
_MAX_BYTES = 1 << 20
_MAX_FILES = 64
# tomllib takes quadratic time and memory over a key with many dots, and a policy has no such key.
_DOTTED_KEY = re.compile(
    r"""(?:^[ \t]*+\[*+|[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){64}""",
    re.MULTILINE,
)
_LOOKALIKES = {
    "\u201c\u201d\u2018\u2019": "The line has curly quotes; use straight ones.",
    "\u00a0\u200b\ufeff": "The line has an invisible character, as text pasted from a page may.",
    "\\": "Within double quotes a backslash starts an escape; write a path with / instead.",
}


def load(path: Path, extended_by: tuple[Path, ...] = ()) -> tuple[str, tuple[Rule, ...]]:
    """The built-in base of the file, and all its rules, those of the files it extends first."""
    try:
        document = _read(path)
        chain = (*extended_by, Path(os.path.realpath(path)))
        if chain[-1] in extended_by:
            raise PolicyError(f"Policy files extend each other: {' -> '.join(map(str, chain))}.")
        if len(chain) > _MAX_FILES:
            raise PolicyError(f"More than {_MAX_FILES} files extend one another.")
        extends, rules = _parse(document)
        if extends.lower() in BUILT_IN:
            return extends.lower(), rules
        parent = _extended(path, extends)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None
    base, inherited = load(parent, chain)
    return base, (*inherited, *rules)


def _extended(path: Path, name: str) -> Path:
    for spelling in (name, name.replace("\\", "/")):  # the file may come from Windows
        if os.path.isfile(found := path.parent / spelling):
            return found
    see = f"{', '.join(BUILT_IN)}, or a path relative to this file"
    beside = sorted(file.name for file in path.parent.glob("*.toml") if file.name != path.name)
    raise PolicyError(unknown("policy to extend", name, [*BUILT_IN, *beside], see=see))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PolicyError(f"Cannot read the file: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > _MAX_BYTES:
        raise PolicyError("The file is over 1 MB, too large for a policy.")
    text = _decoded(raw)
    if _DOTTED_KEY.search(text):
        raise PolicyError("Not a policy: a key is nested too deeply.")
    try:
        document = tomllib.loads(text)
        repr(document)  # raises for a number that is too long to be quoted in an error
        return document
    except RecursionError:
        raise PolicyError("Not a policy: a value is nested too deeply.") from None
    except ValueError as error:
        if not isinstance(error, tomllib.TOMLDecodeError):
            raise PolicyError("Not a valid TOML file: a number is too long.") from None
        raise PolicyError(f"Not a valid TOML file: {error}.{_hint(text, str(error))}") from None


def _decoded(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text)


def _hint(text: str, message: str) -> str:
    """The usual cause of a syntax error on the line that the message names."""
    number = re.search(r"at line (\d+)", message)
    line = text.rstrip().split("\n")[int(number[1]) - 1 if number else -1 :][:1] or [""]
    for characters, hint in _LOOKALIKES.items():
        if not set(characters).isdisjoint(line[0]):
            return f" {hint}"
    if bare := re.fullmatch(r"\s*(\w+)\s*[=:]\s*([A-Za-z*][\w.*:-]{0,80})\s*", line[0][:200]):
        return f' Write {bare[1]} = "{bare[2]}".'
    return ""


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise PolicyError(f"A key is given twice, in different letter case: {', '.join(table)}.")
    return lowered


def _parse(document: dict[str, Any]) -> tuple[str, tuple[Rule, ...]]:
    if not document:
        raise PolicyError("The file is empty.")
    document = _lower_keys(document)
    version = document.get("version", VERSION)
    if type(version) is not int:
        raise PolicyError(f"version must be a whole number with no quotes, not {version!r}.")
    if version != VERSION:
        advice = " Upgrade amp_fx." if version > VERSION else ""
        raise PolicyError(
            f"Its format version is {version!r}; this amp_fx reads version {VERSION}.{advice}"
        )
    for key in document:
        if key in (field.name for field in dataclasses.fields(Rule)):
            raise PolicyError(f"{key} belongs to a rule, so it must come after a [[rule]] line.")
        if key not in _KEYS:
            raise PolicyError(unknown("key", key, _KEYS))
    extends, entries = document.get("extends", "default"), document.get("rule", [])
    if not isinstance(extends, str):
        raise PolicyError(f"extends must be a policy's name or path, not {extends!r}.")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise PolicyError("Each rule must start with a [[rule]] line, with two brackets.")
    rules = []
    for number, entry in enumerate(entries, 1):
        try:
            fields = _lower_keys(entry)
            if misplaced := [key for key in ("version", "extends") if key in fields]:
                raise PolicyError(f"{misplaced[0]} must come before the first [[rule]] line.")
            rules.append(Rule.parse(**fields))
        except PolicyError as error:
            raise PolicyError(f"rule {number}: {error}") from None
    return extends.strip(), tuple(rules)


def dumps(base: str, rules: Sequence[Rule]) -> str:
    import tomli_w

    tables = (f"\n[[rule]]\n{tomli_w.dumps(rule.fields())}" for rule in rules)
    return tomli_w.dumps({"version": VERSION, "extends": base}) + "".join(tables)


def save(path: Path, base: str, rules: Sequence[Rule]) -> None:
    text = dumps(base, rules)
    if len(text.encode(errors="replace")) > _MAX_BYTES:
        raise PolicyError(f"{path}: The policy is over 1 MB, so it could not be loaded again.")
    atomic.write(path, text, PolicyError)
