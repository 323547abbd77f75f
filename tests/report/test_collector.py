"""Code outside the graphs, the collector, and the logs of a normal compile."""

import json
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import amp_fx
from tests.support.no_cost_model import compiled
from tests.support.reported import Recurrent, Stack, explain, linears

X = torch.linspace(-1, 1, 40).view(5, 8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_lstm_is_named_with_its_share_and_a_remedy(mode):
    model = Recurrent()
    with mode():
        report = explain(model, X)
    place = report.uncaptured[0]
    assert (place.kind, place.module, place.flops) == ("recurrent layer", "lstm", 5 * 1024)
    assert "reported.py:" in place.source
    assert "torch.autocast" in place.advice
    assert report.coverage == 1 / 3
    assert "nn.LSTM" in str(report)


def test_the_remedy_counts_as_16_bit():
    with torch.autocast("cpu"):
        report = explain(Stack(breaks=True), X)
    assert (report.coverage, report.summary.uncaptured_flops) == (1, 0)


def test_a_shared_graph_counts_once_for_each_call():
    with torch.no_grad():
        report = explain(Stack(breaks=True), X)
    assert [(graph.calls, graph.served) for graph in report.graphs] == [
        (3, ("blocks.0", "blocks.1", "blocks.2"))
    ] * 2
    assert report.coverage == 1536 / 1600
    skipped, broken = report.uncaptured[:2]
    assert (skipped.kind, skipped.module, skipped.flops) == ("skipped function", "head", 5 * 64)
    assert (broken.kind, "graph_break" in broken.cause) == ("graph break", True)


def test_a_break_with_no_op_before_it_is_listed():
    def program(x):
        print(end="")
        return x @ x.T

    (place,) = explain(program, X).uncaptured
    assert place.source == f"{__file__}:{program.__code__.co_firstlineno + 1}"
    assert "print" in place.cause


IMAGE, HEADS = torch.ones(2, 4, 6, 6), torch.ones(2, 2, 5, 8)


@pytest.mark.parametrize(
    "work",
    [
        lambda: F.linear(HEADS, X, X[:, 0]),
        lambda: X @ X[0],
        lambda: torch.einsum("bhqd,bhkd->bhqk", HEADS, HEADS),
        lambda: F.conv2d(IMAGE, torch.ones(6, 2, 3, 3), groups=2),
        lambda: F.conv_transpose2d(IMAGE, torch.ones(4, 3, 3, 3), stride=2),
        lambda: F.scaled_dot_product_attention(HEADS, HEADS, HEADS),
    ],
)
def test_work_counts_the_same_inside_and_outside_a_graph(work):
    disabled = torch.compiler.disable(work)
    (place, *_) = explain(lambda x: (x + 1, disabled()), X).uncaptured
    assert place.kind == "disabled function"
    assert place.flops == explain(lambda x: (x + 1, work()), X).summary.flops > 0


def test_the_recompile_limit_is_named():
    program = compiled(lambda x, name: x @ x.T * len(name))
    with torch._dynamo.config.patch(recompile_limit=1), amp_fx.collect() as seen:
        program(X, "a"), program(X, "ab")
    assert seen.report.coverage == 0.5
    assert "recompile_limit" in seen.report.uncaptured[0].advice


@pytest.mark.parametrize("inner", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_graphs_compiled_earlier_are_collected_without_a_recompile(inner):
    model, idle = Recurrent(), compiled(lambda x: x @ x.T)
    program = compiled(model, inner=inner)
    want, _ = program(X), idle(X)
    graphs = counters["stats"]["unique_graphs"]
    with amp_fx.collect() as seen:
        assert seen.report.graphs == ()
        for _ in range(2):
            (got := program(X)).sum().backward()
    program(X)
    assert counters["stats"]["unique_graphs"] == graphs
    assert torch.equal(got, want)
    assert [graph.calls for graph in seen.report.graphs] == [2]
    assert list(linears(seen.report)) == ["block.up", "block.down"]
    assert (seen.report.summary.flops, seen.report.coverage) == (2 * 5 * 1536, 1 / 3)


def test_only_calls_compiled_with_amp_fx_count():
    model = Stack(1)
    with amp_fx.collect(min_coverage=1) as outer, amp_fx.collect() as inner:
        compiled(model)(X), model(X), torch.compile(model, backend="eager")(X), explain(model, X)
    assert outer.report.summary.flops == inner.report.summary.flops == 5 * 576


def test_strict_mode_raises_with_the_cause():
    program = compiled(Recurrent())
    with amp_fx.collect(min_coverage=0.3):
        program(X)
    message = r"below 90\.0%: 33\.3% .* 66\.7% in lstm: Dynamo does not trace nn\.LSTM"
    strict = amp_fx.collect(min_coverage=0.9)
    with pytest.raises(amp_fx.CoverageError, match=message) as raised, strict:
        program(X)
    assert raised.value.report.coverage == 1 / 3


def test_strict_mode_fails_if_nothing_was_compiled_and_hides_no_other_error():
    with pytest.raises(amp_fx.CoverageError, match="no graph"), amp_fx.collect(min_coverage=0.5):
        Stack(1)(X)
    with pytest.raises(KeyError), amp_fx.collect(min_coverage=0.5):
        raise KeyError
    with pytest.raises(amp_fx.OptionError, match="0 to 1"), amp_fx.collect(min_coverage=90):
        pass


def test_the_variable_logs_each_graphs_summary(monkeypatch, capsys):
    program = compiled(nn.Linear(8, 8))
    program(X)
    assert "amp_fx" not in capsys.readouterr().err
    monkeypatch.setenv("AMP_FX_LOG", "1")
    with torch.no_grad():
        compiled(Stack(breaks=True))(X)
    logged = capsys.readouterr().err
    assert logged.count("100.0% of 1.28 kFLOP of matrix work is 16-bit") == 2
    assert "Graph break at" in logged


def test_the_variable_writes_a_folder_for_each_rank(monkeypatch, tmp_path):
    monkeypatch.setenv("AMP_FX_LOG", str(tmp_path / "logs"))
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        torch.compiler.reset()
        compiled(Stack(1))(X)
        page, data, text = sorted((tmp_path / f"logs/rank_{rank}").iterdir())
        assert json.loads(data.read_text())["summary"]["coverage"] == 1
        assert "blocks.0.up" in text.read_text() and "blocks.0.up" in page.read_text()


def test_a_folder_that_cannot_be_written_only_warns(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AMP_FX_LOG", str(tmp_path / "file"))
    with pytest.warns(amp_fx.AmpFxWarning, match="cannot be written"):
        assert compiled(Stack(1))(X).shape == (5, 4)


def test_the_plan_is_an_artifact_of_the_trace_log():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    torch._logging._internal.trace_log.addHandler(handler)
    try:
        compiled(Stack(1))(X)
    finally:
        torch._logging._internal.trace_log.removeHandler(handler)
    (plan,) = [r for r in records if r.metadata.get("artifact", {}).get("name") == "amp_fx_plan"]
    assert plan.metadata["frame_id"] == 0
    assert "blocks.0.down" in plan.payload
