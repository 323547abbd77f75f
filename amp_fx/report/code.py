"""Print graphs as Python source."""

import difflib
import re
import textwrap
from collections.abc import Iterator

from amp_fx import compat
from amp_fx.observe.snapshot import Snapshot

# FX frees each value after its last use. That moves with every cast, and would fill a diff.
_FREES = re.compile(r";  (?:\w+ = )+None$", re.MULTILINE)
_WEIGHT = re.compile(r"\b[lLgG]_\w*?_(?:parameters|buffers)_\w+")
_PATH = re.compile(r"^[lg]_(?:self_|fn_)?|(?<![^_])(?:modules|parameters|buffers)_|_$")
_NOISE = re.compile(r" : torch\.(?:nn\.parameter\.Parameter|Tensor)\b|^ +(\w+) = \1\n", re.M)


def runnable(snapshot: Snapshot) -> str:
    """Return a Python module that defines the class ``Graph``, and one class for each subgraph."""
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


def shortened(*sources: str) -> list[str]:
    """Shorten names such as Dynamo's ``l_self_modules_up_parameters_weight_`` to ``up_weight``."""
    text = "\n".join(sources)
    taken, names = set(re.findall(r"\w+", text)), {}
    for name in dict.fromkeys(name[0].lower() + name[1:] for name in _WEIGHT.findall(text)):
        short = _PATH.sub("", name).replace("__", "_")
        short = short if short.isidentifier() else f"m{short}"
        while short in taken:
            short += "_"
        taken.add(short)
        names[name] = names[name[0].upper() + name[1:]] = short
    return [_NOISE.sub("", _WEIGHT.sub(lambda found: names[found[0]], each)) for each in sources]


def diff(before: str, after: str) -> str:
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    return "".join(difflib.unified_diff(*lines, "before", "after"))
