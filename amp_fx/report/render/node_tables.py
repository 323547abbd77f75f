"""The nodes and the kernels of each graph, as text tables."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from amp_fx.policy import formats
from amp_fx.report import uncaptured
from amp_fx.report.data import Graph, Node
from amp_fx.report.render.folding import Row, folded
from amp_fx.report.render.text import WIDTH, plural, printable, some, table, why, wrap

if TYPE_CHECKING:
    from amp_fx.report.report import Report

_OPS = {"scaled_dot_product_attention": "attention", "tag_activation_checkpoint": "checkpoint"}
_OP_WIDTH, _CELL_WIDTH = 19, 24


def render(report: "Report", *, fold: bool, plumbing: bool) -> str:
    """Return the tables of all graphs, followed by the numbered reasons that they refer to."""
    notes: dict[str, int] = {}
    parts = []
    for graph in report.graphs:
        kinds = ("compute", "plumbing") if plumbing else ("compute",)
        nodes = [node for node in graph.nodes if node.kind in kinds]
        rows = [Row(node.module, (node,)) for node in nodes]
        rows = folded(rows) if fold else rows
        lines = [*wrap(_title(graph)), *_table(rows, notes, report.has_numerics)]
        parts += ["\n".join(lines), "\n".join(_kernels(graph))]
    reasons = (line for note, number in notes.items() for line in wrap(note, f"{number:>4}  "))
    parts.append("\n".join(["Why", *reasons]) if notes else "")
    return "\n\n".join(filter(None, parts))


def _title(graph: Graph) -> str:
    title = f"{graph.name}: {plural(len(graph.nodes), 'node')}, {plural(len(graph.casts), 'cast')}"
    if graph.calls > 1:
        title += f", run {graph.calls} times"
    if len(graph.served) > 1:
        return f"{title} by {some(graph.served, 4)}"
    return f"{title}, from {uncaptured.function_name(graph.function)}" if graph.function else title


def _table(rows: Sequence[Row], notes: dict[str, int], has_numerics: bool) -> Iterator[str]:
    if not rows:
        return
    last = ["error", "largest", "uflow"] if has_numerics else ["source"]
    names, cells = ["module"], [["op", "in->out", "role", "why", *last]]
    above: dict[int, list[str]] = collections.defaultdict(list)  # lines that precede a row
    for (block, count), members in itertools.groupby(rows, _block):
        if count > 1:
            above[len(cells)] += wrap(f"{block}, {count} times".removeprefix(", "), "  ")
        for row in members:
            indent = "  " if count > 1 else ""
            names.append(printable(indent + (row.module[len(block) :] or ".")))
            cells.append(_cells(row, notes, has_numerics))
    if any(map(_keeps, rows)):
        for others, cell in zip(cells, ["keeps", *map(_keeps, rows)], strict=True):
            others.append(cell)
    room = WIDTH - 2 - sum(max(map(len, column)) + 2 for column in zip(*cells, strict=True))
    for number, name in enumerate(names):
        if len(name) > room:  # a name is never cut, because users write rules from it
            above[number] += wrap(name.strip(), "    " if name.startswith(" ") else "  ")
            names[number] = ""
    lines = table([[name, *rest] for name, rest in zip(names, cells, strict=True)], align="left")
    for number, line in enumerate(lines.split("\n")):
        yield from (*above[number], f"  {line}")


def _cells(row: Row, notes: dict[str, int], has_numerics: bool) -> list[str]:
    """Return a row's cells after its name. `notes` gives each distinct reason a number."""
    node = row.nodes[0]
    note = why(node.rule, node.reason) + _kernel_note(node)
    operands = [node.format] if node.format else node.dtypes_in  # no cast precedes a quantized op
    return [
        _clip(_OPS.get(node.op, node.op), _OP_WIDTH),
        _clip(f"{_dtypes(operands)}->{_dtypes(node.dtypes_out)}"),
        node.role,
        str(notes.setdefault(note, len(notes) + 1)),
        *(_measured(row) if has_numerics else [_clip(os.path.basename(node.source))]),
    ]


def _keeps(row: Row) -> str:
    """Return the formats of the tensors that backward keeps for any of a row's nodes."""
    found = (tensor.format for node in row.nodes for tensor in node.saved if tensor.nbytes)
    return _clip(",".join(dict.fromkeys(found)), 14)


def _clip(cell: str, width: int = _CELL_WIDTH) -> str:
    return printable(cell if len(cell) <= width else ".." + cell[2 - width :])


def _block(row: Row) -> tuple[str, int]:
    """Return the folded part of a row's name, and how many blocks the row stands for."""
    end = row.module.rfind("}") + 1 or len(row.module)
    return (row.module[:end], len(row.nodes)) if len(row.nodes) > 1 else ("", 1)


def _kernel_note(node: Node) -> str:
    if not node.kernel and not node.kernel_reason:
        return ""
    note = f"; kernel {node.kernel or 'stock'}"
    return f"{note}: {node.kernel_reason}" if node.kernel_reason else note


def _measured(row: Row) -> list[str]:
    found = [node.numerics for node in row.nodes if node.numerics]
    if not found:
        return ["", "", ""]
    errors = [stats.error for stats in found if stats.error is not None]
    return [
        f"{max(errors):.1e}" if errors else "",
        f"{max(stats.largest for stats in found):.1e}",
        f"{max(stats.underflow for stats in found):.0%}",
    ]


def _kernels(graph: Graph) -> Iterator[str]:
    if not graph.kernels:
        return
    yield from wrap(f"Kernels of {graph.name}, and the casts fused into them")
    launches = collections.defaultdict(list)
    for kernel in graph.kernels:
        launches[kernel.phase, kernel.name].append(kernel)
    for (phase, name), found in launches.items():
        casts = list(dict.fromkeys(_cast_name(cast) for kernel in found for cast in kernel.casts))
        times = f", {len(found)} launches" if len(found) > 1 else ""
        yield from wrap(f"{name} ({phase}{times}){': ' * bool(casts)}{some(casts, 6)}", "  - ")
    if gone := [_cast_name(cast.name) for cast in graph.casts if not cast.kernels]:
        yield from wrap(f"merged or removed: {some(gone, 6)}", "  - ")


def _cast_name(name: str) -> str:
    """Shorten Dynamo's ``l_self_modules_head_parameters_bias_`` to ``head.bias``."""
    path, is_weight, rest = name.rpartition("_parameters_")
    parts = [*path.split("_modules_")[1:], rest.partition("__")[0]]
    return ".".join(parts) if is_weight else name


def _dtypes(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    floats = [formats.short_name(n) for n in distinct if formats.find(n) or "float" in n]
    return ",".join(floats or distinct[:1])
