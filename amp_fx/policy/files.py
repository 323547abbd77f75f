"""Policy files: TOML, format version 1."""

import json
import os
import tomllib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amp_fx.errors import PolicyError, unknown
from amp_fx.policy.rule import Rule
from amp_fx.policy.tables import BUILT_IN

VERSION = 1
_KEYS = ("version", "extends", "rule")
_MAX_BYTES = 1 << 20


def load(path: Path, extended_by: tuple[Path, ...] = ()) -> tuple[str, tuple[Rule, ...]]:
    """The built-in base of the file, and all its rules, those of the files it extends first."""
    chain = (*extended_by, path.resolve())
    if chain[-1] in extended_by:
        raise PolicyError(f"Policy files extend each other: {' -> '.join(map(str, chain))}.")
    try:
        extends, rules = _parse(_read(path))
        if extends.lower() in BUILT_IN:
            return extends.lower(), rules
        if not (path.parent / extends).is_file():
            see = f"{', '.join(BUILT_IN)}, or a path relative to this file"
            raise PolicyError(unknown("policy to extend", extends, BUILT_IN, see=see))
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None
    base, inherited = load(path.parent / extends, chain)
    return base, (*inherited, *rules)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise PolicyError("The file is over 1 MB, too large for a policy.")
        # Windows editors add a byte order mark, and PowerShell's `>` writes UTF-16.
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(raw.decode(encoding))
    except OSError as error:
        raise PolicyError(f"Cannot read the file: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise PolicyError(f"Not a valid TOML file: {error}.") from None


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
        raise PolicyError(
            f"Its format version is {version!r}; this amp_fx reads version {VERSION}."
        )
    for key in document:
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
            rules.append(Rule.parse(**_lower_keys(entry)))
        except PolicyError as error:
            raise PolicyError(f"rule {number}: {error}") from None
    return extends.strip(), tuple(rules)


def _quoted(text: str) -> str:
    """A JSON string is a TOML string, except that TOML also forbids a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def save(path: Path, base: str, rules: Sequence[Rule]) -> None:
    lines = [f"version = {VERSION}", f"extends = {_quoted(base)}"]
    for rule in rules:
        lines += ["", "[[rule]]", *(f"{k} = {_quoted(v)}" for k, v in rule.fields().items())]
    target = path.resolve()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        try:
            scratch.write_text("\n".join(lines) + "\n", "utf-8")
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise PolicyError(f"{path}: Cannot write the file: {error.strerror}.") from None
