"""Print docs/api.md from the signatures and Google-style docstrings of the public names.

With ``--gaps`` it prints what those docstrings leave undocumented instead.
"""

import dataclasses
import enum
import functools
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

import amp_fx
from amp_fx import triton_kernels

INTRO = """\
# API reference

`make docs` generates this page from the docstrings. `**options` are always the backend's
[options](options.md). Names without the prefix `amp_fx.` are the types of results, which you
read but do not import."""

# Members that only amp_fx's own code calls.
INTERNAL = {
    "Decision.is_fixed",
    "Plan.assigned_to",
    "Plan.changed",
    "Policy.mimics_autocast",
    "Rule.format",
    "Rule.matches_name",
    "Rule.matches_source",
    "Stats.worst",
}
SECTIONS = ("Args", "Attributes", "Returns", "Yields", "Raises")
PROPERTIES = (property, functools.cached_property)


@dataclasses.dataclass
class Docstring:
    """A parsed docstring: its free text, and the body of each section."""

    text: str
    sections: dict[str, str]

    @classmethod
    def of(cls, thing: Any) -> "Docstring":
        raw = inspect.cleandoc(thing.__doc__ or "").replace("``", "`")
        if dataclasses.is_dataclass(thing) and raw.startswith(f"{thing.__name__}("):
            raw = ""  # dataclasses fills in a missing docstring with the signature
        section = re.compile(rf"^({'|'.join(SECTIONS)}):\n((?:(?: +.*)?\n)+)", re.MULTILINE)
        found = {title: textwrap.dedent(body) for title, body in section.findall(raw + "\n")}
        return cls(section.sub("", raw + "\n").strip(), found)

    def entries(self, title: str) -> dict[str, str]:
        """The ``name: meaning`` entries of a section."""
        items = re.split(r"\n(?=\S)", self.sections.get(title, "").strip())
        pairs = (item.partition(":") for item in items if item)
        return {name: " ".join(meaning.split()) for name, _, meaning in pairs}

    def names(self, title: str) -> list[str]:
        """The names that a section documents. One entry may list several."""
        return [name.strip(" *") for key in self.entries(title) for name in key.split(",")]

    def blocks(self) -> Iterator[str]:
        yield self.text
        for title in SECTIONS:
            if title in ("Returns", "Yields") and title in self.sections:
                yield f"**{title}:** {' '.join(self.sections[title].split())}"
            elif title in self.sections:
                entries = self.entries(title).items()
                yield f"**{title}:**"
                yield "\n".join(f"- `{name}`: {meaning}" for name, meaning in entries)


def parameters(function: Any) -> list[inspect.Parameter]:
    found = inspect.signature(function).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "cls")]


def members(kind: type) -> dict[str, Any]:
    """A class's own public properties and methods, as plain functions or properties."""
    return {
        name: getattr(member, "__func__", member)
        for name, member in vars(kind).items()
        if not name.startswith("_") and f"{kind.__name__}.{name}" not in INTERNAL
        if inspect.isfunction(getattr(member, "__func__", member)) or isinstance(member, PROPERTIES)
    }


def result_types(thing: Any) -> Iterator[type]:
    """The classes of amp_fx that a function returns, or that a class's documented members hold."""
    if isinstance(thing, type):
        fields = inspect.get_annotations(thing)
        hints = [fields.get(name) for name in Docstring.of(thing).names("Attributes")]
        for member in members(thing).values():
            yield from result_types(getattr(member, "fget", getattr(member, "func", member)))
    else:
        hints = [inspect.signature(thing).return_annotation]
    for hint in hints:
        hints += typing.get_args(hint)
        if isinstance(hint, type) and hint.__module__.startswith("amp_fx."):
            yield hint


def public() -> dict[str, Any]:
    """Everything that the page shows, by its heading: functions, classes, then result types."""
    named = [
        (f"{module.__name__}.{name}", getattr(module, name))
        for module in (amp_fx, triton_kernels)
        for name in module.__all__
    ]
    named.sort(key=lambda pair: isinstance(pair[1], type))
    for _, thing in named:
        for kind in result_types(thing):
            if all(kind is not known for _, known in named):
                named.append((kind.__name__, kind))
    return dict(named)


def blocks(name: str, thing: Any, level: str = "##") -> Iterator[str]:
    yield f"{level} `{name}`"
    if inspect.isfunction(thing):
        call = f"{name.rpartition('.')[2]}{inspect.Signature(parameters(thing))}"
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    doc = Docstring.of(thing)
    methods = members(thing) if isinstance(thing, type) else {}
    for key in [key for key, member in methods.items() if isinstance(member, PROPERTIES)]:
        meaning = " ".join(Docstring.of(methods.pop(key)).text.split())
        if key not in doc.names("Attributes"):
            listed = doc.sections.get("Attributes", "").rstrip()
            doc.sections["Attributes"] = f"{listed}\n{key}: {meaning}"
    yield from doc.blocks()
    for key, method in methods.items():
        yield from blocks(f"{thing.__name__}.{key}", method, "###")


def gaps(name: str, thing: Any) -> Iterator[str]:
    """What the docstring of a public name, or of one of its members, leaves out or makes up."""
    doc = Docstring.of(thing)
    if not doc.text:
        yield f"{name} has no docstring"
    if inspect.isfunction(thing):
        for key in sorted({p.name for p in parameters(thing)} ^ {*doc.names("Args")}):
            yield f"{name}: the signature and Args disagree on {key}"
    elif isinstance(thing, type):
        listed = doc.names("Attributes")
        fields = thing.__members__ if issubclass(thing, enum.Enum) else thing.__annotations__
        # A result type may have fields for amp_fx's own use, and an exported class may not.
        if name.startswith("amp_fx.") or not listed:
            missing = (key for key in fields if key not in listed and not key.startswith("_"))
            yield from (f"{name}: Attributes lacks {key}" for key in missing)
        for key, member in members(thing).items():
            if key not in listed:
                yield from gaps(f"{name}.{key}", member)


def all_gaps() -> list[str]:
    return [gap for name, thing in public().items() for gap in gaps(name, thing)]


def page() -> str:
    things = public()
    links = (f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})" for name in things)
    index = textwrap.fill(", ".join(links), 100, break_long_words=False)
    body = [block for name, thing in things.items() for block in blocks(name, thing) if block]
    return "\n\n".join([INTRO, index, *body]) + "\n"


if __name__ == "__main__":
    is_check = sys.argv[1:] == ["--gaps"]
    sys.stdout.write("".join(f"{gap}\n" for gap in all_gaps()) if is_check else page())
