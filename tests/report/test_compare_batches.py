"""`compare` covers several batches, counts each setup's own graphs, and weighs what it holds."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader, TensorDataset

import amp_fx
from amp_fx import timing
from amp_fx.comparison import workload
from amp_fx.observe import metrics
from tests.support import error
from tests.support.no_cost_model import compiled

X = torch.linspace(-1, 1, 40).view(5, 8)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The graphs that Inductor was given. They run eagerly."""
    given = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: given.append(gm) or gm
    )
    return given


def compare(model, batches, **options):
    defaults = {"cost_model": False, "check": False, "rounds": 2, "progress": False}
    return amp_fx.compare(model, batches=batches, **defaults | options)


class Shifted(nn.Linear):
    def forward(self, x, shift=0.0):
        return super().forward(x) + shift


class Breaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x @ self.weight


def test_times_add_up_and_error_and_peak_are_the_worst_batchs(monkeypatch):
    model, batches = nn.Linear(8, 8), [X, torch.randn(512, 8) + 30, X[:3]]
    monkeypatch.setattr(timing, "wall_seconds", lambda run, device: len(run()))
    result = compare(model, iter(batches))
    eager, _, ours = result.rows
    errors = [metrics.error(compiled(model)(x), model(x)) for x in batches]
    assert ours.error == pytest.approx(max(errors)) and max(errors) > min(errors)
    assert [row.seconds for row in result.rows] == [520] * 3
    assert eager.peak_bytes == 512 * 8 * 4 and "3 batches" in result.title


@pytest.mark.parametrize("kind", [nn.Linear, pytest.param(Breaking, marks=pytest.mark.long)])
def test_graphs_are_those_of_a_fresh_process_and_the_users_own_stay(graphs, kind):
    model, counter, batches = kind(8, 8), CompileCounter(), [X, X[:4], X[:1], X[:3]]
    users = torch.compile(model, backend=counter)
    with torch.no_grad():
        fresh = amp_fx.compile(kind(8, 8), cost_model=False, check=False)
        for x in batches:
            users(x), fresh(x)
        want, own_class = [None, counter.frame_count, len(graphs)], type(fresh)
        result = compare(fresh, batches)
        assert [row.graphs for row in result.rows] == want and want[1] >= 3
        assert type(fresh) is own_class and len(graphs) == want[1] + 2 * want[2]
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in batches:
                users(x), fresh(x)


def test_no_eager_code_is_timed_beyond_the_recompile_limit():
    model, batches = Shifted(8, 8), [X[:n] for n in (2, 3, 4)]
    with torch._dynamo.config.patch(recompile_limit=1):
        result = compare(model, batches, dynamic=False)
    assert [row.graphs for row in result.rows] == [None, 3, 3] and result.rows[2].coverage == 1
    assert sum("recompile_limit from 1" in note for note in result.notes) == 2
    assert type(model) is Shifted


@pytest.mark.long
def test_a_model_that_is_compiled_on_every_call_is_refused():
    def function(x):
        return x @ x.T * len(names.last)

    names = type("Names", (), {"last": ""})  # compare does not restore a class

    def growing(x):
        names.last += "a"
        return function(x)

    with pytest.raises(amp_fx.OptionError, match="compiles the model again"):
        compare(growing, [X])


def test_a_row_without_graphs_says_so():
    result = compare(torch.compiler.disable(nn.Linear(8, 8).forward).__call__, [X])
    assert result.rows[1].graphs == 0 and "times eager code" in result.notes[0]


def test_tied_weights_count_once_and_inputs_not_at_all():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False)).eval()
    model[1].weight = nn.Parameter(model[0].weight.data.T)
    model.register_buffer("steps", torch.zeros(2))
    result = compare(model, [X])
    assert [row.weight_bytes for row in result.rows] == [4 * (64 + 8 + 2)] * 3
    assert result.table().split()[:8] == [
        *("time", "speed-up", "error", "peak", "memory", "weights", "compile", "graphs")
    ]
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("most_bytes", [pytest.param(1 << 30, marks=pytest.mark.long), 0])
def test_a_loader_with_labels_trains(monkeypatch, most_bytes):
    monkeypatch.setattr(workload, "MAX_REFERENCE_BYTES", most_bytes)
    model = nn.Linear(8, 8)
    loader = DataLoader(TensorDataset(torch.randn(8, 8), torch.arange(8)), batch_size=4)

    def loss(output, batch):
        return nn.functional.cross_entropy(output, batch[1])

    def gradients(each, batch):
        return torch.autograd.grad(loss(each(batch[0]), batch), model.parameters())

    want = max(error(gradients(compiled(model), b), gradients(model, b)) for b in loader)
    state = torch.get_rng_state()
    ours = compare(model, loader, inputs=lambda batch: batch[0], loss=loss).rows[2]
    assert ours.error == pytest.approx(want) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.long
def test_batches_of_each_form_get_the_shared_keywords_and_an_endless_one_is_cut():
    def endless():
        while True:
            yield from (X, (X,), {"x": X, "shift": 1.0})

    with pytest.warns(amp_fx.AmpFxWarning, match="first 3 batches"):
        result = compare(Shifted(8, 8), endless(), kwargs={"shift": math.inf}, max_batches=3)
    assert 0 < result.rows[2].error < 2e-2 and "3 batches" in result.title


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": X}, r"pass \[batch\]"),
        ({"batches": {"input": X}}, r"pass \[batch\]"),
        ({"batches": [(X, X)]}, "fails on batch 0.*inputs="),
        ({"batches": ["a text"]}, "fails on batch 0"),
        ({"batches": [X], "args": (X,)}, "either args"),
        ({"batches": [X], "inputs": 0}, "must be a function"),
        ({"batches": [X], "max_batches": 0}, "1 or more"),
        ({"batches": [X], "dynamic": "yes"}, "True or False"),
        ({"batches": [X], "freeze": True, "train": True}, "is for inference"),
        ({"batches": [X], "keep_weights": False}, "needs freeze=True"),
        ({"args": iter([X])}, "as batches="),
        ({"args": X, "inputs": len}, "needs batches="),
        ({"args": X, "loss": lambda output, batch: output}, "needs batches="),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(amp_fx.OptionError, match=message):
        amp_fx.compare(nn.Linear(8, 8), **arguments, progress=False)


def test_a_list_of_batches_in_place_of_args_gets_a_hint():
    with pytest.raises(TypeError, match="as batches="):
        amp_fx.compare(nn.Linear(8, 8), [X, X], progress=False)
