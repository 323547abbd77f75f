"""The harness that `explain`, `tune` and `compare` share."""

import copy

import pytest
import torch
from torch import nn

import amp_fx
from amp_fx import Policy
from amp_fx.observe import culprits
from amp_fx.observe.replay import Replay, TracedGraph
from amp_fx.observe.state import Saved
from amp_fx.observe.trial import Trials
from amp_fx.options import Options
from amp_fx.passes.graph.caller import Caller
from tests.support import BF16, FP32, error, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.reported import explain
from tests.tuning.test_tune import Model

FLOAT32 = Policy().with_rule(role="fp32")


def test_a_backend_can_measure_and_repair_the_one_graph_that_it_holds():
    options = Options.parse({"cost_model": False, "inner": "eager", "dtype": "bf16"})

    def backend(gm, inputs):
        graph, replay = TracedGraph(gm, Caller.capture(gm)), Replay(Saved(inputs))
        with torch.no_grad():
            trials = Trials(replay, lambda: replay.run_graph(graph, inputs), options)
            repair = culprits.find(trials, trials.run())[0]
        policy = Policy(rules=[repair.rule])
        repaired, _ = graph.rewritten(Options(BF16, policy, cost_model=False, inner="eager"))
        return repaired.forward

    model, x = nn.Sequential(nn.BatchNorm1d(16), Model()), torch.randn(8, 16)
    untouched, program = copy.deepcopy(model), torch.compile(model, backend=backend)
    assert error(program(x), untouched(x)) < 5e-3
    torch.testing.assert_close(model.state_dict(), untouched.state_dict())
    assert matrix_dtypes(program, x) == [BF16] * 3 + [FP32] + [BF16] * 2


def physics_loss(model, x):
    (slope,) = torch.autograd.grad((model(x) * (1 - x * x)).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    return (curvature + torch.sin(x)).square().mean()


def accumulating_step(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    (-3 * loss).backward()
    return loss


def adversarial_loss(model, x):
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    return model(x.detach() + 0.1 * gradient).square().mean()


def small_network():
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    return model, torch.linspace(-1, 1, 64)[:, None].requires_grad_()


@pytest.mark.parametrize("program", [physics_loss, accumulating_step, adversarial_loss])
def test_each_backward_pass_is_compared_with_the_same_pass_in_float32(program):
    model, x = small_network()
    report = explain(program, model, x, numerics=True, policy=FLOAT32)
    assert report.gradient_error == 0 and report.culprits == ()
    assert {node.gradient.error for node in report.nodes if node.gradient} == {0}
    assert 1e-4 < explain(program, model, x, numerics=True).gradient_error < 0.1


@pytest.mark.parametrize("program", [physics_loss, adversarial_loss])
def test_weights_get_gradients_after_the_programs_own_backward_for_an_input(program):
    model, x = small_network()
    report = explain(program, model, x, dtype="fp16", loss=lambda loss: loss * 1e-12)
    assert report.gradient_error > 0.9  # they underflow


def test_an_output_from_before_the_optimizers_step_starts_no_backward():
    model, x = small_network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(x):
        preview = model(x / 2)
        torch._dynamo.graph_break()
        model(x).square().mean().backward()
        optimizer.step()
        return preview

    assert explain(step, x, numerics=True, policy=FLOAT32).gradient_error == 0


def test_a_result_that_eager_code_wrote_in_place_outlives_the_restored_state():
    model, x = Model(fragile=()), torch.randn(8, 16)
    scale = torch.compiler.disable(lambda y: torch.distributions.Normal(y.mul_(100), 1.0))
    result = amp_fx.tune(
        lambda x: scale(model(x)),
        [x],
        metric=lambda got, want: error(got.loc, want.loc),
        **{"cost_model": False, "inner": "eager", "progress": False},
    )
    assert result.error == pytest.approx(error(compiled(model)(x), model(x)), rel=0.2)
