"""`explain` runs the model, and must leave no trace of that."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from tests.support.no_cost_model import compiled, rewritten
from tests.support.reported import Stack, explain

X = torch.linspace(-1, 1, 40).view(5, 8)


class Cache:
    def __init__(self):
        self.keys = []


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), nn.Embedding(4, 8, max_norm=0.1)
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(2))
        self.steps, self.history = 0, []

    @torch.compiler.disable
    def outside(self, x):
        self.last = random.random()
        return self.norms[1](x)

    def forward(self, x, cache):
        self.steps += 1
        self.history.append(self.steps)
        x = self.norms[0](self.linear(x.mul_(2))) + self.table(torch.arange(5) % 4)
        cache.keys.append(x)
        return nn.functional.dropout(self.outside(x))


@pytest.mark.parametrize("numerics", [False, True])
def test_the_model_its_arguments_and_the_random_state_stay(numerics):
    model, x, cache = Stateful(), X.clone(), Cache()
    model.linear.weight.grad = gradient = torch.ones(8, 8)
    state, rng = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    pending = (model.linear.weight * model.norms[0].running_var).sum()

    assert explain(model, x, cache, numerics=numerics).coverage == 1

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.steps, model.history, cache.keys, hasattr(model, "last")) == (0, [], [], False)
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), rng[0]) and random.getstate() == rng[1]
    assert model.linear.weight.grad is gradient and gradient.eq(1).all()
    assert model.linear.bias.grad is None
    pending.backward()  # raises if the version of running_var has moved


def test_a_whole_training_step_is_undone():
    model = Stack(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    state = copy.deepcopy(model.state_dict())

    def step(x):
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
        optimizer.step()

    report = explain(step, X, numerics=True)
    assert any(node.gradient for node in report.nodes)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not optimizer.state
    assert all(weight.grad is None for weight in model.parameters())


STEPS = 0


@pytest.mark.parametrize("look", ["explain", "numerics"])
def test_schedulers_scalers_and_counters_are_put_back(look):
    model, seen = Stack(1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    halving = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda steps: 0.5**steps)
    scheduler = torch.optim.lr_scheduler.ChainedScheduler([halving])
    scaler, draw = torch.amp.GradScaler("cpu", growth_interval=1), random.Random(0)

    def step(x):
        global STEPS
        nonlocal seen
        scaler.scale(loss := model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        STEPS, seen = STEPS + 1, seen + torch.compiler.disable(lambda: draw.random())()
        return loss.detach()

    explain(step, X, numerics=look == "numerics")
    assert (STEPS, seen, scaler.get_scale(), halving.last_epoch) == (0, 0, 2.0**16, 0)
    assert optimizer.param_groups[0]["lr"] == 1 and draw.random() == random.Random(0).random()


def test_a_model_that_raises_is_put_back_too():
    counter = torch.zeros(1)

    def fails(x):
        counter.add_(1)
        torch._dynamo.graph_break()
        raise KeyError("the model's own")

    with pytest.raises(KeyError, match="the model's own"):
        explain(fails, X)
    assert counter.item() == 0


def square(x):
    return x @ x


@pytest.mark.parametrize("compiled_first", [False, True])
def test_it_uses_up_no_recompiles_and_makes_no_size_dynamic(compiled_first):
    counter = CompileCounter()
    users = torch.compile(square, backend=counter)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        if compiled_first:
            users(torch.eye(2))
        for size in (3, 4, 5):
            assert explain(users, torch.eye(size)).summary.flops == 2 * size**3
            assert explain(lambda x: square(x), torch.eye(size)).coverage == 1
        assert counter.frame_count == compiled_first
        users(torch.eye(2))
        assert counter.frame_count == 1
        _, (graph,) = rewritten(square, torch.eye(2))
    assert len(graph.graph.find_nodes(op="placeholder")) == 1


def test_a_compiled_callee_is_explained_and_not_compiled_by_its_own_backend():
    counter, model = CompileCounter(), Stack(breaks=True)
    for block in model.blocks:
        block.compile(backend=counter)
    assert explain(model, X).summary.low_flops == 5 * 3 * 512
    assert counter.frame_count == 0


def test_inductor_is_not_called(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    assert explain(Stack(1), X, inner="inductor", mode="max-autotune", numerics=True).coverage == 1


@pytest.mark.parametrize("run", [lambda model: explain(model, X), lambda model: compiled(model)(X)])
def test_no_weight_is_kept_alive(run):
    def weight_of_a_dropped_model():
        run(model := Stack(1))
        return weakref.ref(model.head.weight)

    weight = weight_of_a_dropped_model()
    gc.collect()
    assert weight() is None
