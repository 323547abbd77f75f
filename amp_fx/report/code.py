"""Graphs as Python source."""

import difflib
import re
import textwrap
from collections.abc import Iterator

from amp_fx import compat
from amp_fx.observe.snapshot import Snapshot

# FX frees each value after its last use. That moves with every cast, and would fill a diff.
_FREES = re.compile(r";  (?:\w+ = )+None$", re.MULTILINE)


def runnable(snapshot: Snapshot) -> str:
    """A module that defines the class ``Graph``, and one class for each subgraph."""
    imports = {"import torch"}
    classes = list(_classes(snapshot, "Graph", imports))
    return "\n\n\n".join(["\n".join(sorted(imports)), *classes]) + "\n"


def _classes(snapshot: Snapshot, name: str, imports: set[str]) -> Iterator[str]:
    python = snapshot.graph().python_code("self")
    source = _FREES.sub("", python.src).strip()
    used = set(re.findall(r"\w+", source))
    imports.update(compat.import_lines({k: v for k, v in python.globals.items() if k in used}))
    setup = []
    for attribute, body in snapshot.bodies.items():
        yield from _classes(body, f"{name}_{attribute}", imports)
        setup.append(f"self.{attribute} = {_instance(snapshot, attribute, name)}")
    setup += [f"self.{each} = None  # set this constant first" for each in snapshot.attributes]
    methods = [source]
    if setup:
        methods.insert(0, "\n    ".join(["def __init__(self):", "super().__init__()", *setup]))
    yield f"class {name}(torch.nn.Module):\n" + textwrap.indent("\n\n".join(methods), "    ")


def _instance(snapshot: Snapshot, attribute: str, name: str) -> str:
    """Checkpointing interprets its body's graph, so that body must be a GraphModule."""
    entries = snapshot.entries
    is_checkpointed = any(
        getattr(entry.target, "__name__", "") == "tag_activation_checkpoint"
        and any(entries[arg].target == attribute for arg in entry.inputs)
        for entry in entries.values()
    )
    instance = f"{name}_{attribute}()"
    return f"torch.fx.symbolic_trace({instance})" if is_checkpointed else instance


def diff(before: str, after: str) -> str:
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*lines, "before", "after"))
