"""Every tool reports the error against a real float32 run, whatever dtypes the program has."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.observe import metrics
from amp_fx.observe.reference import Float32Values
from tests.support import BF16, FP16, FP32, error
from tests.support.no_cost_model import compiled
from tests.support.reported import explain, overflowing


def energy_model():
    """Its results lie so far from zero that bfloat16 gives them all one value."""
    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1))
    nn.init.constant_(model[2].bias, -1030.0)
    return model


def after_a_break(model, x):
    energies = model(x)
    torch._dynamo.graph_break()
    return energies.sum((1, 2))


PROGRAMS = {
    "one graph": lambda model, x: model(x).sum((1, 2)),
    "a graph break": after_a_break,
    "eager code": lambda model, x: torch.compiler.disable(model[2])(model[:2](x)).sum((1, 2)),
    "a checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).sum((1, 2)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_explain_under_autocast_reports_the_real_error(name):
    model, x, program = energy_model(), torch.randn(8, 20, 16), PROGRAMS[name]
    want = program(model, x)
    with torch.autocast("cpu", BF16):
        got = compiled(program)(model, x)
        report = explain(program, model, x, numerics=True)
    assert report.error == pytest.approx(error(got, want), rel=1e-2)
    assert report.error > 1e-4


def test_gradients_under_autocast_are_compared_with_those_of_float32():
    model, x = energy_model(), torch.randn(64, 16)
    weights = [model[0].weight, model[2].weight]

    def loss(energies):
        return (energies + 1030).square().mean()

    want = torch.autograd.grad(loss(model(x)), weights)
    with torch.autocast("cpu", BF16):
        value = loss(compiled(model)(x))
        report = explain(model, x, loss=loss)
    worst = max(map(metrics.error, torch.autograd.grad(value, weights), want))
    assert report.gradient_error == pytest.approx(worst, rel=1e-2) and worst > 0.5


def test_an_overflow_under_autocast_is_not_blamed_on_float32():
    with torch.autocast("cpu", FP16):
        report = explain(overflowing(breaks=True), torch.randn(5, 8), numerics=True)
    assert report.first_nonfinite.module == "blocks.1.down"
    assert "in float32 it reaches" in report.first_nonfinite.cause


class Decoder(nn.Module):
    """It casts to its weights' dtype and writes a cache, as the models of transformers do."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.register_buffer("cache", torch.zeros(8, 16))

    def forward(self, x):
        hidden = self.up(x)
        self.cache.copy_((hidden.float() + 30).to(hidden.dtype))
        return self.norm(self.down(self.cache - 30))


@pytest.mark.parametrize("tool", ["explain", "tune", "compare"])
@torch.no_grad()
def test_with_16_bit_weights_the_reference_is_the_upcast_model(tool, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: gm)
    model, x = Decoder().eval().to(BF16), torch.randn(8, 16).to(BF16)
    real = error(compiled(copy.deepcopy(model))(x), copy.deepcopy(model).float()(x.float()))
    options = {"cost_model": False, "inner": "eager", "progress": False}
    if tool == "explain":
        reported = explain(model, x, numerics=True).error
    elif tool == "tune":
        reported = amp_fx.tune(model, [x], 0.5, **options).error
    else:
        reported = amp_fx.compare(model, x, rounds=2, **options).rows[2].error
    assert reported == pytest.approx(real, rel=1e-2) and real > 1e-2
    assert not model.cache.any()


def writes_through_a_view(x):
    y = x * 3
    y.T[1:].mul_(1.1).add_(x.T[:-1])
    return y[::2].cumsum(0)


@pytest.mark.parametrize(
    "program",
    [
        writes_through_a_view,
        lambda x: F.layer_norm(x @ x.T, (8,)).log_softmax(-1),
        lambda x: F.scaled_dot_product_attention(*[x[None, None] / 3] * 3),
        lambda x: (x / 7)[x > 0] * (x / 3).max().item(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_float32_values_follow_eager_code_and_keep_its_dtypes(program, mode):
    x = torch.randn(8, 8).to(BF16)
    with mode(), Float32Values() as values:
        got = program(x)
    assert (got.dtype, values.exact(got).dtype) == (BF16, FP32)
    torch.testing.assert_close(values.exact(got), program(x.float()))


def test_a_write_that_the_mode_cannot_follow_replaces_the_float32_value():
    with Float32Values() as values:
        x = torch.ones(2, dtype=BF16) / 3
        x.view(torch.int16)[0] = 0
    assert values.exact(x).tolist() == [0, torch.tensor(1 / 3).item()]
