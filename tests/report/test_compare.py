"""`compare` measures what really runs, in pairs, and leaves no trace."""

import copy
import random

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import amp_fx
from amp_fx.comparison import Row, setups
from amp_fx.observe import metrics
from tests.report.test_isolation import Cache, Stateful
from tests.support import error
from tests.support.no_cost_model import compiled
from tests.support.reported import Stack

X = torch.linspace(-1, 1, 40).view(5, 8)


@pytest.fixture
def no_inductor(monkeypatch):
    """The graphs that Inductor was given. They run eagerly."""
    graphs = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: graphs.append(gm) or gm
    )
    return graphs


def compare(model, *args, **options):
    return amp_fx.compare(model, args, **{"cost_model": False, "rounds": 2} | options)


def test_errors_and_memory_are_those_of_real_runs(no_inductor, capsys):
    model, x = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 8)), torch.randn(512, 8)
    policy = amp_fx.Policy().with_rule(module="2", role="fp32")
    result = compare(model, x, policy=policy, rounds=3)
    eager, stock, ours = result.rows
    with torch.autocast("cpu"):
        under_autocast = model(x)
    assert stock.error == pytest.approx(metrics.error(under_autocast, model(x)))
    assert ours.error == pytest.approx(metrics.error(compiled(model, policy=policy)(x), model(x)))
    assert (ours.coverage, len(no_inductor)) == (0.5, 2)
    assert eager.peak_bytes == pytest.approx(2 * 4 * 512 * 512, rel=0.05)
    assert stock.peak_bytes < eager.peak_bytes
    assert [len(row.times) for row in result.rows] == [3, 3, 3]
    assert "50.0% of" in str(result) and f"{ours.error:.1e}" in result.table()
    assert "compiling amp_fx" in capsys.readouterr().err


def test_a_speed_up_is_the_median_within_rounds():
    assert Row("a", (1, 10, 100)).speedup(Row("b", (200, 20, 2))) == 2


def test_the_order_of_the_rows_reverses_in_each_round(no_inductor, monkeypatch):
    order = []
    monkeypatch.setattr(setups.Step, "seconds", lambda s: order.append(s.setup.name) or 1)
    names = [row.name for row in compare(nn.Linear(8, 8), X, progress=False).rows]
    assert order[-6:] == [*names, *reversed(names)]


@pytest.mark.parametrize("train", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_model_its_gradients_and_the_random_state_stay(no_inductor, train):
    model, x, cache = Stateful(), X.clone(), Cache()
    model.linear.weight.grad = gradient = torch.ones(8, 8)
    state, rng = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())

    result = compare(model, x, cache, train=train)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.steps, model.history, cache.keys, model.training) == (0, [], [], True)
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), rng[0]) and random.getstate() == rng[1]
    assert model.linear.weight.grad is gradient and gradient.eq(1).all()
    assert model.linear.bias.grad is None
    assert "without dropout" in str(result) and 0 < result.rows[2].error < 0.5


def test_training_measures_the_gradients_of_the_loss(no_inductor):
    model, loss = Stack(1), lambda y: y[:, 0].log().sum()
    want, got = (
        torch.autograd.grad(loss(each(X)), model.parameters()) for each in (model, compiled(model))
    )
    assert compare(model, X, loss=loss).rows[2].error == pytest.approx(error(got, want))


@pytest.mark.long
def test_a_compiled_model_brings_its_options_and_is_not_compiled_again(no_inductor):
    model, counter = Stack(1), CompileCounter()
    model.blocks[0].compile(backend=counter)
    policy = amp_fx.Policy().with_rule(module="head", role="fp32")
    ours = compare(compiled(model, policy=policy, dtype="fp16"), X).rows[2]
    assert (ours.name, ours.coverage, counter.frame_count) == ("amp_fx, fp16", 512 / 576, 0)


@pytest.mark.long
def test_a_model_that_was_compiled_in_place_is_explained_and_compared(no_inductor):
    model, policy = Stack(1), amp_fx.Policy().with_rule(module="head", role="fp32")
    want = compare(model, X, policy=policy)
    amp_fx.compile(model, policy=policy, cost_model=False)
    report = amp_fx.explain(model, X, numerics=True)
    assert report.coverage == 512 / 576 and report.culprits[0].module.startswith("blocks.0")
    got = amp_fx.compare(model, X, rounds=2)
    assert [(r.error, r.coverage) for r in got.rows] == [(r.error, r.coverage) for r in want.rows]


def test_a_program_that_autocast_fails_on_is_still_compared(no_inductor):
    result = compare(lambda x: torch.lerp(x, x @ x.T @ x, 0.5), X)
    assert (result.rows[1].seconds, "fails with" in str(result)) == (None, True)
    assert 0 < result.rows[2].error < 2e-2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare("model", X), "needs a module or a function"),
        (lambda: compare(Stack(1), X, dtpye="bf16"), "Did you mean 'dtype'"),
        (lambda: compare(Stack(1), X, rounds=1), "2 or more"),
        (lambda: compare(Stack(1).to("meta"), X.to("meta")), "on the device meta"),
        (lambda: compare(torch.sin, X, train=True), "a trainable weight"),
        (torch.autocast("cpu")(lambda: compare(Stack(1), X)), "outside torch.autocast"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(amp_fx.OptionError, match=message):
        call()


def test_save_dtype_adds_a_row_with_a_lower_peak_in_training(no_inductor):
    layers = [each for _ in range(6) for each in (nn.Linear(32, 32), nn.GELU())]
    model, x = nn.Sequential(*layers), torch.randn(1024, 32)
    result = compare(model, x, train=True, save_dtype="int8", inner="aot_eager", dtype="bf16")
    plain, lean = result.rows[2:]
    assert lean.name == "amp_fx, bf16, saving int8" and "peak memory is" in " ".join(
        str(result).split()
    )
    assert lean.peak_bytes < plain.peak_bytes and plain.error != lean.error < 2e-2
    assert len(compare(model, x, save_dtype="int8").rows) == 3


def test_loss_only_adds_a_row_whose_graph_returns_only_the_loss(no_inductor):
    class Labelled(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return {"loss": logits.square().mean(), "logits": logits}

    result = compare(Labelled(8, 8), X, loss_only=True)
    assert result.rows[-1].name.endswith(", loss_only") and result.rows[-1].error < 2e-2
    assert [len(gm.graph.output_node().args[0]) for gm in no_inductor] == [2, 2, 1]


@pytest.mark.long
def test_a_quantized_format_adds_a_row_through_inductor():
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
    result = compare(model, torch.randn(64, 128), dtype="int8")
    stock, half, quantized = result.rows[1:]
    assert (quantized.name, "100.0% to int8" in " ".join(str(result).split())) == (
        "amp_fx, int8",
        True,
    )
    assert 0 < half.error < 1.25 * stock.error < quantized.error < 5e-2


@pytest.mark.long
def test_a_training_step_with_dropout_through_inductor():
    model = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Linear(64, 32))
    result = compare(model, torch.randn(16, 32), train=True)
    assert all(1e-4 < row.error < 2e-2 and row.peak_bytes for row in result.rows[1:])
