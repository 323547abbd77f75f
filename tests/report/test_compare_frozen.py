"""`compare` freezes its compiled rows, and never the user's own weights."""

import copy
import gc

import pytest
import torch
from torch import nn

import amp_fx
from amp_fx.compat import constants
from amp_fx.freezing import store
from amp_fx.observe import metrics

X = torch.linspace(-1, 1, 5 * 64).view(5, 64)
WEIGHTS = 2 * 64 * 64 * 4
OPTIONS = {"cost_model": False, "dtype": "bf16"}


@pytest.fixture
def no_inductor(monkeypatch):
    """Whether Inductor's freezing was on for each graph that it was given. They run eagerly."""
    seen = []

    def compile_fx(gm, *_, **__):
        seen.append(torch._inductor.config.freezing)
        return gm

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return seen


def layers():
    first, second = (nn.Linear(64, 64, bias=False) for _ in range(2))
    return nn.Sequential(first, nn.GELU(), second).eval()


def compare(model, batches=(X,), **options):
    return amp_fx.compare(model, batches=batches, rounds=2, progress=False, **options)


@pytest.mark.parametrize("keep_weights", [pytest.param(True, marks=pytest.mark.long), False])
def test_the_row_is_that_of_a_frozen_model_and_the_users_weights_stay(no_inductor, keep_weights):
    model, options = layers(), OPTIONS | {"freeze": True, "keep_weights": keep_weights}
    state, weights = copy.deepcopy(model.state_dict()), list(model.parameters())
    eager, _, ours = compare(model, **options).rows
    assert no_inductor == [True, False] and not torch._inductor.config.freezing
    assert (eager.weight_bytes, ours.weight_bytes) == (WEIGHTS, WEIGHTS * (keep_weights + 0.5))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert type(model) is nn.Sequential and not store.packed_tensors(model)
    with torch.no_grad():
        frozen = amp_fx.compile(copy.deepcopy(model), **options)
        assert ours.error == pytest.approx(metrics.error(frozen(X), model(X)))


@pytest.mark.long
def test_a_frozen_model_brings_its_settings_and_keeps_its_copies(no_inductor):
    model = amp_fx.compile(layers(), freeze=True, **OPTIONS)
    with torch.no_grad():
        model(X)
    packed = store.packed_tensors(model)
    assert compare(model).rows[2].weight_bytes == 1.5 * WEIGHTS
    assert compare(model, freeze=False).rows[2].weight_bytes == WEIGHTS
    assert compare(model, train=True).rows[2].error < 2e-2
    assert [*map(id, store.packed_tensors(model))] == [*map(id, packed)] != []


@pytest.mark.long
def test_a_compiled_part_and_a_recurrent_layer_are_frozen_with_the_rest(no_inductor):
    model = nn.Sequential(torch.compile(layers(), backend="eager"), nn.GRU(64, 4)).eval()
    want = model(X)[0]
    eager, _, ours = compare(model, freeze=True, keep_weights=False, **OPTIONS).rows
    assert ours.weight_bytes == eager.weight_bytes - WEIGHTS / 2
    assert torch.equal(model(X)[0], want)


def test_a_function_cannot_be_frozen():
    with pytest.raises(amp_fx.OptionError, match="not a function"):
        compare(torch.sin, freeze=True)


@pytest.mark.long
def test_inductor_holds_a_copy_for_each_graph_and_none_outlives_the_comparison():
    def large_tensors():
        gc.collect()
        found = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        return constants.stored_bytes(t for t in found if t.numel() == 64 * 64)

    model = layers()
    before = large_tensors()
    _, stock, ours = compare(model, [X, X[:3]], freeze=True, dynamic=False, **OPTIONS).rows
    assert (stock.graphs, ours.graphs) == (2, 2)
    assert stock.weight_bytes == pytest.approx(2 * WEIGHTS, rel=0.05)
    assert ours.weight_bytes == pytest.approx(1.5 * WEIGHTS, rel=0.05)
    assert large_tensors() == before
