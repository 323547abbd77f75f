"""The layout of text output."""

import dataclasses

import torch
from torch import nn

from amp_fx.report.render.text import table
from tests.support.reported import explain


def test_a_table_prints_cells_as_they_are():
    assert table([["1e3", "0.50"], ["  007", 1]]).split("\n") == ["1e3    0.50", "  007     1"]


def test_module_names_stay_text_and_on_their_own_row():
    report = explain(nn.Linear(8, 8), torch.ones(5, 8))
    linear = next(node for node in report.nodes if node.op == "linear")
    names = ("1e3", "007", "two\nlines", "\x1b[31m")
    nodes = tuple(dataclasses.replace(linear, module=name) for name in names)
    graph = dataclasses.replace(report.graphs[0], nodes=nodes)
    text = str(dataclasses.replace(report, graphs=(graph,)))
    rows = [line for line in text.split("\n") if "->" in line]
    end = rows[0].index("op")
    assert [row[:end].strip() for row in rows] == ["module", "1e3", "007", "two lines", "[31m"]
    assert all(row[end:].startswith("linear") for row in rows[1:])
