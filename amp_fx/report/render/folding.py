"""Fold runs of blocks, such as ``layers.0`` to ``layers.11``, that were all decided alike."""

import dataclasses
import itertools
import re
from collections.abc import Iterator

from amp_fx.report.data import Node

# A numbered part of a name: the 3 of `layers.3.mlp`, and of `layer3.conv`.
_NUMBERED = re.compile(r"(.*?)(\d+)(?=\.|$)")


@dataclasses.dataclass(frozen=True)
class Row:
    module: str  # with a range in place of each folded number
    nodes: tuple[Node, ...]  # the first, and those that it stands for

    @property
    def signature(self) -> tuple[object, ...]:
        node = self.nodes[0]
        decided = (node.role, node.rule, node.reason, node.kernel, len(self.nodes))
        return (node.op, node.source, node.dtype, node.dtypes_in, node.dtypes_out, *decided)


def folded(rows: list[Row]) -> list[Row]:
    return list(_repeats(_blocks(rows, 0)))


def _blocks(rows: list[Row], start: int) -> list[Row]:
    """Fold on the first number after position `start` of the names, inner numbers first."""

    def number_of(row: Row) -> tuple[str, str] | None:
        match = _NUMBERED.match(row.module, start)
        return match and (row.module[: match.end(1)], match[2])

    runs: list[tuple[str, list[str], list[list[Row]], object]] = []  # stem, numbers, blocks, form
    for key, members in itertools.groupby(rows, number_of):
        if key is None:
            runs.append(("", [], [list(members)], None))
            continue
        stem, number = key
        block = _blocks(list(members), end := len(stem + number))
        form = [(row.module[end:], row.signature) for row in block]
        last = runs[-1] if runs else None
        if last and (last[0], last[3]) == (stem, form) and int(last[1][-1]) + 1 == int(number):
            last[1].append(number)
            last[2].append(block)
        else:
            runs.append((stem, [number], [block], form))
    return [row for stem, numbers, blocks, _ in runs for row in _merged(stem, numbers, blocks)]


def _merged(stem: str, numbers: list[str], blocks: list[list[Row]]) -> Iterator[Row]:
    for alike in zip(*blocks, strict=True):
        module = alike[0].module
        if len(alike) > 1:
            module = f"{stem}{{{numbers[0]}..{numbers[-1]}}}{module[len(stem + numbers[0]) :]}"
        yield Row(module, tuple(node for row in alike for node in row.nodes))


def _repeats(rows: list[Row], longest: int = 32) -> Iterator[Row]:
    """Fold a loop that runs the same lines of one module three times or more."""
    numbers: dict[object, int] = {}
    keys = [numbers.setdefault((row.module, row.signature), len(numbers)) for row in rows]
    at = 0
    while at < len(rows):
        period, times = 1, 1
        for length in range(1, longest + 1):
            body, count = keys[at : at + length], 1
            while keys[at + count * length : at + (count + 1) * length] == body:
                count += 1
            if count >= 3 and count * length > period * times:
                period, times = length, count
        for offset in range(period):
            alike = rows[at + offset : at + period * times : period]
            yield Row(alike[0].module, tuple(node for row in alike for node in row.nodes))
        at += period * times
