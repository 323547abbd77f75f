"""`amp_fx.compile` on plain modules."""

import copy
import dataclasses
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import OptionError, Policy, PolicyError, compile
from tests.support import BF16, EAGER, FP16, FP32, assert_rounded, error, matrix_dtypes, python

N = 128  # at this size every matmul pays for its casts
FLOAT32_DOWN = Policy().with_rule(module="down", role="fp32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(N, 2 * N), nn.Linear(2 * N, N)

    def forward(self, x, scale: float = 1.0):
        """Two layers."""
        return self.down(self.up(x).relu()) * scale


@dataclasses.dataclass(frozen=True)
class Result:
    hidden: torch.Tensor
    more: dict


class Broken(Net):
    """Its second layer is not captured."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = self.up(x)
        y = torch.compiler.disable(self.down.forward)(hidden)
        return Result(hidden, {"y": [y], "again": y, "x": x})


@pytest.fixture
def x():
    return torch.randn(N, N)


def settings():
    configs = (torch._dynamo.config, torch._inductor.config, torch.compiler.config)
    return [config.get_config_copy() for config in configs], torch.is_autocast_enabled("cpu")


def test_the_model_looks_as_before_and_runs_lowered(set_up, x):
    model = Net()
    before = copy.deepcopy(model)
    graphs = set_up(model)
    assert isinstance(model, Net) and repr(model) == repr(before)
    assert str(type(model)) == str(Net) and vars(model).keys() == vars(before).keys()
    assert list(model.state_dict()) == list(before.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(before.forward)
    assert model.forward.__doc__ == "Two layers."
    got, want = model(x), before(x)
    assert_rounded(got, want)
    gradients = (
        torch.autograd.grad(y.sum(), m.parameters()) for y, m in [(got, model), (want, before)]
    )
    assert_rounded(*gradients, tolerance=0.1)
    assert matrix_dtypes(model, x) == matrix_dtypes(model.forward, x) == [BF16] * 2
    assert len(graphs) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_compiled_and_uses_its_own_weights(clone, x):
    model = compile(Net(), policy=FLOAT32_DOWN, **EAGER)
    want = model(x)
    duplicate = clone(clone(model))
    assert torch.equal(duplicate(x), want)
    assert matrix_dtypes(duplicate, x) == matrix_dtypes(duplicate.forward, x) == [BF16, FP32]
    assert inspect.signature(duplicate.forward) == inspect.signature(Net().forward)
    for weight in duplicate.parameters():
        nn.init.zeros_(weight)
    assert not duplicate(x).any() and torch.equal(model(x), want)


@pytest.mark.long
def test_a_saved_model_loads_in_another_process(tmp_path):
    torch.save(compile(nn.Sequential(nn.Linear(N, N)), **EAGER), tmp_path / "model.pt")
    code = f"""
import sys, torch
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
y = model(torch.randn({N}, {N}))
print(y.dtype, torch.equal(y, y.bfloat16().float()), "transformers" in sys.modules)
"""
    assert python("-c", code).split() == ["torch.float32", "True", "False"]


def test_a_dropped_model_is_freed(set_up, x):
    set_up(model := Net())
    model(x)
    alive = weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert alive() is None


def test_a_whole_graph_is_traced_without_autocast(set_up, x):
    class Writes(Net):
        def forward(self, x):  # autocast raises here, and would round the result
            hidden = torch.zeros(N, 2 * N).index_add(0, torch.arange(N), self.up(x))
            return self.down(hidden), hidden.half()

    set_up(model := Writes(), policy=FLOAT32_DOWN)
    y, half = model(x)
    assert (y.dtype, half.dtype) == (FP32, FP16)
    assert not torch.equal(y, y.bfloat16().float())


def test_a_layer_outside_the_graphs_is_lowered_and_returns_float32(set_up, x):
    model = Broken()
    want = model(x)
    graphs = set_up(model)
    got = model(x)
    assert model.calls == 2  # the attempt at one graph ran nothing
    assert_rounded((got.hidden, got.more), (want.hidden, want.more))
    assert got.more["again"] is got.more["y"][0] and got.more["x"] is x
    assert matrix_dtypes(model, x) == [BF16] * 2
    assert graphs.dtypes("linear")[0] == BF16


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ({"autocast": False}, [BF16, FP32]),
        ({"dtype": "fp16"}, [FP16, FP16]),
        ({"policy": FLOAT32_DOWN}, [BF16, FP32]),
        ({"policy": Policy().with_rule(module_type="Broken", role="keep")}, [FP32, FP32]),
        ({"target": "cpu:avx2"}, [FP32, FP32]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no fast bfloat16")
def test_such_a_layer_follows_the_options(options, dtypes, set_up, x):
    set_up(model := Broken(), **options)
    assert matrix_dtypes(model, x) == dtypes
    assert model(x).hidden.dtype == FP32


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
def test_16_bit_weights_keep_their_type(set_up, x):
    set_up(model := Broken().half())
    assert matrix_dtypes(model, x.half()) == [FP16] * 2
    assert model(x.half()).hidden.dtype == FP16


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
@pytest.mark.parametrize("kind", [Net, Broken])
def test_the_callers_block_keeps_its_meaning(kind, set_up, x):
    set_up(model := kind())
    assert matrix_dtypes(model, x) == [BF16] * 2
    with torch.autocast("cpu", enabled=False):
        assert matrix_dtypes(model, x) == [FP32] * 2
    with torch.autocast("cpu", FP16):
        assert matrix_dtypes(model, x) == [FP16] * 2
        y = model(x)
    assert getattr(y, "hidden", y).dtype == FP16


@pytest.mark.parametrize("kind", [Net, Broken])
def test_a_checkpoint_around_the_model_recomputes_the_same(kind, set_up, x):
    set_up(model := kind())

    def loss(x):
        y = model(x)
        return (y.more["again"] if kind is Broken else y).square().sum()

    want = torch.autograd.grad(loss(x), model.parameters())
    got = torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), model.parameters())
    assert error(got, want) == 0


def test_a_sequential_is_captured(set_up, x):
    model = nn.Sequential(nn.Linear(N, N), nn.GELU(), nn.Linear(N, N))
    graphs = set_up(model, policy=Policy().with_rule(module="2", role="fp32"))
    assert matrix_dtypes(model, x) == [BF16, FP32]
    assert len(graphs) == 1


def test_a_recurrent_layer_is_lowered(set_up):
    model = nn.GRU(N, N)
    packed = nn.utils.rnn.pack_sequence([torch.randn(steps, N) for steps in [3] * 64 + [2] * 64])
    want = model(packed)
    set_up(model)
    assert_rounded(model(packed), want)
    assert set(matrix_dtypes(model, packed)) == {BF16}


def test_calls_past_the_recompile_limit_are_lowered(set_up):
    graphs = set_up(model := Net(), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in range(N + 1, N + 6):
            assert matrix_dtypes(model, torch.randn(rows, N)) == [BF16] * 2
        assert model(torch.randn(N + 9, N)).dtype == FP32
    assert len(graphs) < 5


def test_bad_arguments_raise_the_models_own_error_and_change_nothing(set_up, x):
    class Strict(Net):
        def forward(self, x):
            if x.ndim != 2:
                raise ValueError("two dimensions, please")
            return self.down(self.up(x))

    set_up(model := Strict(), policy=FLOAT32_DOWN)
    with pytest.raises(ValueError, match="two dimensions"):
        model(x[0])
    y = model(x)
    assert not torch.equal(y, y.bfloat16().float())  # it is still traced without autocast


def test_fullgraph_refuses_a_break(set_up, x):
    set_up(model := Broken(), fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        model(x)


def test_the_last_call_wins(set_up, x):
    model = nn.Sequential(Net())
    model.compile(backend="eager")
    set_up(model[0], dtype="fp16")
    assert matrix_dtypes(model, x) == [FP16] * 2
    graphs = set_up(model)
    assert matrix_dtypes(model, x) == [BF16] * 2 and len(graphs) == 1
    set_up(model, policy=Policy().with_rule(module="0.down", role="fp32"))
    assert matrix_dtypes(model, x) == [BF16, FP32]


def test_another_backend_around_it_leaves_it_lowered(set_up, x):
    set_up(model := Net(), policy=FLOAT32_DOWN)
    assert matrix_dtypes(torch.compile(model, backend="eager"), x) == [BF16, FP32]
    assert matrix_dtypes(torch.compile(lambda x: model(x) + 1, backend="eager"), x) == [BF16, FP32]


def test_hooks_and_a_forward_on_the_instance_still_run(set_up, x):
    model, seen = Net(), []
    model.forward = model.up.forward
    model.register_forward_hook(lambda module, inputs, y: seen.append(y.shape))
    set_up(model)
    duplicate = copy.deepcopy(model)
    assert matrix_dtypes(model, x) == matrix_dtypes(duplicate, x) == [BF16]
    assert seen == [(N, 2 * N)] * 2


def test_it_is_the_plain_model_where_compiling_is_off(set_up, x):
    model = Net()
    want = model(x)
    set_up(model)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(model(x), want)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), want)


def test_rules_are_relative_to_the_model_inside_another(set_up, x):
    set_up(model := Net(), policy=FLOAT32_DOWN)
    assert matrix_dtypes(nn.Sequential(nn.Identity(), model), x) == [BF16, FP32]


def test_no_setting_outlives_a_call(set_up, x):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    before = settings()
    for model in (Checkpointed(), Broken()):
        set_up(model, inner="aot_eager")
        y = model(x)
        assert settings() == before
        getattr(y, "hidden", y).sum().backward()
        with pytest.raises((RuntimeError, TypeError)):
            model(None)
        assert settings() == before


def test_no_setting_outlives_calls_that_overlap(set_up, x):
    barrier = threading.Barrier(1)

    class Waits(Net):
        def forward(self, x):
            torch.compiler.disable(lambda: barrier.wait(60))()
            return self.up(x)

    before = settings()
    set_up(model := Waits())
    want, barrier = model(x), threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        assert error(list(pool.map(model, [x] * 6)), [want] * 6) == 0
    assert settings() == before


@pytest.mark.parametrize("kind", [Net, Broken])
def test_explain_and_collect_see_its_options(kind, x):
    model = compile(kind(), policy=FLOAT32_DOWN, dtype="fp16", **EAGER)
    explained = amp_fx.explain(model, (x,))
    with amp_fx.collect() as collected:
        model(x)
    for report in (explained, collected.report):
        assert report.coverage == 0.5
        assert "fp16->fp16" in str(report)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"dtype": "bf61"}, OptionError, "Did you mean 'bf16'"),
        ({"polcy": "default"}, OptionError, "Did you mean 'policy'"),
        ({"policy": "missing.toml"}, PolicyError, "missing.toml"),
        ({"max_autotune": "yes"}, OptionError, "Inductor refuses"),
        ({"options": {"dtype": "bf16"}}, OptionError, "as keywords"),
        ({"dynamic": "no"}, OptionError, "dynamic"),
        ({"cache_dtype": "int8"}, OptionError, "cache_dtype"),
    ],
)
def test_a_bad_option_raises_at_once(options, kind, message):
    model = Net()
    before = dict(vars(model))
    with pytest.raises(kind, match=message):
        compile(model, **options)
    assert vars(model) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.relu, r"torch\.compile\(function"),
        (lambda: Net().forward, "Pass the module"),
        (lambda: Net, "Build one"),
        (lambda: "gpt2", "Load the model"),
        (lambda: None, "needs an nn.Module"),
        (lambda: nn.ModuleList([Net()]), "Pass each"),
        (lambda: torch.compile(Net()), "model that it wraps"),
    ],
)
def test_what_cannot_be_compiled_is_told_what_to_pass(make, message):
    with pytest.raises(OptionError, match=message):
        compile(make())
