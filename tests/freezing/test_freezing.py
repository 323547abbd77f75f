"""``freeze=True``: one copy of each weight, which follows the weight and goes with it."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx import AmpFxError, AmpFxWarning, OptionError, Policy
from amp_fx.compat.frozen_weights import is_freed
from amp_fx.freezing.store import packed_tensors
from tests.support import BF16, FP16, FP32, PINNED, Graphs, Kernels, error

GPU = {"target": "cuda:sm_90"}
FORMATS = {  # the options, the stored dtype, and the most bytes for each weight
    "bf16": ({"dtype": "bf16"}, BF16, 2),
    "fp16": ({"dtype": "fp16"}, FP16, 2),
    "cpu int8": ({"dtype": "int8"}, torch.int32, 1.25),
    "gpu int8": ({"dtype": "int8"} | GPU, torch.int8, 1.1),
    "fp8": ({"dtype": "fp8"} | GPU, torch.float8_e4m3fn, 1.1),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 128), nn.Linear(64, 128, bias=False)
        self.down = nn.Parameter(torch.randn(128, 64) / 11)

    def forward(self, x):
        return (F.silu(self.gate(x)) * self.up(x)) @ self.down


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(1024, 64), nn.Linear(64, 64)
        self.lm_head = nn.Linear(64, 1024, bias=False)
        self.lm_head.weight = self.table.weight

    def forward(self, ids):
        return self.lm_head(self.body(self.table(ids)).relu())


def frozen(model, **options):
    """Freeze `model` in place, and return the list that gets its graphs."""
    graphs = Graphs()
    amp_fx.compile(model.eval(), **PINNED | {"inner": graphs, "freeze": True} | options)
    return graphs


def matrices(model):
    return [weight for weight in model.parameters() if weight.dim() > 1]


def packed_bytes(model):
    storages = (tensor.untyped_storage() for tensor in packed_tensors(model))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def assert_runs_like(model, plain, x):
    assert 1e-5 < error(model(x), plain(x)) < 0.03


@pytest.mark.parametrize("keep_weights", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_all_shapes_share_one_copy_and_give_the_unfrozen_result(name, keep_weights):
    options, dtype, size = FORMATS[name]
    model = Gated()
    unfrozen = amp_fx.compile(
        copy.deepcopy(model), **PINNED | options, inner="eager", cost_model=False, check=False
    )
    graphs = frozen(model, **options, keep_weights=keep_weights, dynamic=False)
    for rows in (1, 40):
        x = torch.randn(rows, 64)
        assert torch.equal(model(x), unfrozen(x))
    assert len(graphs) == 2
    assert sum(t.dtype == dtype and t.dim() > 1 for t in packed_tensors(model)) == 3
    assert packed_bytes(model) <= size * sum(weight.numel() for weight in model.parameters())
    assert [is_freed(weight) for weight in matrices(model)] == [not keep_weights] * 3
    for gm in graphs:  # no graph gets a float32 matrix but its input
        inputs = [n.meta["example_value"] for n in gm.graph.find_nodes(op="placeholder")]
        assert sum(t.dtype == FP32 and t.shape[-1] > 1 and t.dim() > 1 for t in inputs) == 1


@pytest.mark.parametrize("name", ["bf16", "cpu int8", "fp8"])
def test_a_bf16_checkpoint_is_quantized_but_never_cast(name):
    model, x = Gated().bfloat16(), torch.randn(4, 64, dtype=BF16)
    want = model(x)
    frozen(model, **FORMATS[name][0], keep_weights=False, inner="aot_eager")
    assert error(model(x), want) < 0.08
    assert all(map(is_freed, matrices(model))) == bool(packed_tensors(model)) == (name != "bf16")


@pytest.mark.parametrize("how", ["del", "uncompile", "to"])
def test_the_copy_goes_although_the_graph_stays(how):
    model = Gated()
    frozen(model)
    model(torch.randn(4, 64))
    held = [weakref.ref(t) for t in (*packed_tensors(model), *matrices(model) * (how == "del"))]
    assert len(held) >= 4
    {"del": lambda m: None, "uncompile": amp_fx.uncompile, "to": nn.Module.double}[how](model)
    model = None if how == "del" else model
    gc.collect()
    assert not any(each() is not None for each in held)


def _step(model, new):
    for weight, theirs in zip(model.parameters(), new.parameters(), strict=True):
        weight.grad = weight - theirs
    torch.optim.SGD(model.parameters(), lr=1, fused=True).step()


def _add_to_data(model, new):
    for weight, theirs in zip(model.parameters(), new.parameters(), strict=True):
        weight.data += theirs - weight


def _set_data(model, new):
    for weight, theirs in zip(model.parameters(), new.parameters(), strict=True):
        weight.data = theirs.clone()


def _load_by_parts(model, new):
    model.gate.load_state_dict(new.gate.state_dict())
    model.up.weight = nn.Parameter(new.up.weight.clone())
    model.load_state_dict({"down": new.down}, strict=False)


CHANGES = {
    "load": lambda model, new: model.load_state_dict(new.state_dict()),
    "assign": lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
    "wrapper": lambda m, new: nn.Sequential(m).load_state_dict(nn.Sequential(new).state_dict()),
    "parts": _load_by_parts,
    "set data": _set_data,
}
WRITES = {"fused step": _step, "add to data": _add_to_data}


@pytest.mark.parametrize("keep_weights", [True, False])
def test_new_weights_are_frozen_again_with_no_new_graph(keep_weights):
    model, x = Gated(), torch.randn(4, 64)
    graphs = frozen(model, dtype="int8", keep_weights=keep_weights)
    model(x)
    for name, change in (CHANGES | WRITES if keep_weights else CHANGES).items():
        new = Gated()
        want = new(x)
        change(model, new)
        assert error(model.state_dict(), new.state_dict()) < 1e-6, name
        assert 1e-3 < error(model(x), want) < 0.04, name
        assert all(map(is_freed, matrices(model))) != keep_weights
    assert len(graphs) == 1


def test_loading_keeps_the_copy_where_a_cuda_graph_expects_it():
    model, x = Gated(), torch.randn(4, 64)
    frozen(model)
    model(x)
    before = [each.data_ptr() for each in packed_tensors(model)]
    model.load_state_dict((new := Gated()).state_dict())
    assert_runs_like(model, new, x)
    assert [each.data_ptr() for each in packed_tensors(model)] == before


def test_an_unchanged_weight_is_not_cast_again():
    model, x = Gated(), torch.randn(4, 64)
    frozen(model)
    model(x)
    with Kernels() as kernels:
        model(x)
    assert kernels.matrix == [BF16] * 3 and len(kernels.calls["_to_copy"]) == 2  # x and the result


def test_training_uses_the_originals_and_inference_follows_it():
    model, x = Gated(), torch.randn(4, 64)
    frozen(model, cost_model=False)
    before = model(x)
    with torch.enable_grad():
        with pytest.warns(AmpFxWarning, match="freeze=True has no effect"):
            model(x)
        model.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert error(model.eval()(x), before) > 0.1
    assert_runs_like(model, amp_fx.uncompile(copy.deepcopy(model)), x)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_frozen_and_runs_its_own_weights(copier):
    model, new, x = Gated(), Gated(), torch.randn(4, 64)
    plain = copy.deepcopy(model)
    frozen(model, inner="eager")
    model(x)
    other = copier(model)
    other.load_state_dict(new.state_dict())
    assert_runs_like(other, new, x)
    assert_runs_like(model, plain, x)
    assert packed_bytes(other) == packed_bytes(model) > 0


def test_blocks_that_share_a_graph_run_their_own_weights():
    class Block(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + F.linear(x, self.weight)

    model, x = nn.Sequential(*(Block(64, 64) for _ in range(3))), torch.randn(4, 64)
    plain = copy.deepcopy(model)
    graphs = frozen(model, keep_weights=False)
    model(x)
    assert_runs_like(model, plain, x)
    assert len(graphs) == 1 and all(map(is_freed, matrices(model)))


def test_buffers_written_weights_and_weights_that_are_read_stay():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.written, self.read = (nn.Parameter(torch.randn(64, 64) / 8) for _ in range(2))
            self.register_buffer("buffer", torch.randn(64, 64) / 8)

        def forward(self, x):
            self.written.mul_(0.5)
            return x @ self.written @ self.buffer @ self.read * self.read.norm()

    model, x = Mixed(), torch.randn(4, 64)
    plain = copy.deepcopy(model)
    frozen(model, keep_weights=False, cost_model=False)
    for _ in range(2):
        assert_runs_like(model, plain, x)
    assert len(packed_tensors(model)) == 1 and not any(map(is_freed, model.parameters()))


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_slices_of_a_weight_and_convolutions_are_frozen(dtype):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.attention = nn.Conv1d(64, 64, 3), nn.MultiheadAttention(64, 2)

        def forward(self, x):
            h = self.conv(x).mT
            return self.attention(h[:1], h, h)[0]

    model, x = Attending().eval(), torch.randn(3, 64, 8)
    plain = copy.deepcopy(model)
    frozen(model, dtype=dtype, keep_weights=False)
    model(x)
    assert_runs_like(model, plain, x)
    assert all(map(is_freed, matrices(model)))


def test_weights_made_in_inference_mode_are_frozen():
    with torch.inference_mode():
        model, new, x = Gated(), Gated(), torch.randn(4, 64)
        graphs = frozen(model, keep_weights=False)
        model(x)
        model.load_state_dict(new.state_dict())
        model(x)
        assert_runs_like(model, new, x)
    assert len(graphs) == 1 and all(map(is_freed, matrices(model)))


def test_inductors_global_freezing_does_not_take_over():
    model, new, x = Gated(), Gated(), torch.randn(4, 64)
    frozen(model)
    with torch._inductor.config.patch(freezing=True):
        model(x)
        model.load_state_dict(new.state_dict())
        assert_runs_like(model, new, x)
    assert packed_tensors(model)


# ------------------------------------------------------------ keep_weights=False


def _with_gradients(model):
    with torch.enable_grad():
        model.train()(torch.randn(4, 64))


def _gradient_of_input(model):
    with torch.enable_grad():
        model.requires_grad_(False)(torch.randn(4, 64, requires_grad=True))


def test_what_needs_a_freed_weight_raises_and_leaves_the_model_running():
    model, x = Gated(), torch.randn(4, 64)
    plain = copy.deepcopy(model)
    frozen(model, keep_weights=False)
    model(x)
    ours = [
        *(nn.Module.state_dict, lambda m: m.up.state_dict(), copy.deepcopy, nn.Module.half),
        *(lambda m: torch.save(m, io.BytesIO()), amp_fx.uncompile, amp_fx.compile),
        *(lambda m: amp_fx.explain(m, (x,)), _with_gradients, _gradient_of_input),
    ]
    for use in ours:
        with pytest.raises(AmpFxError, match="keep_weights=False"):
            use(model)
    for use in (repr, torch.sum, lambda w: w.t()[0].clone(), lambda w: w.data.zero_()):
        with pytest.raises(RuntimeError, match=r"up\.weight, because of keep_weights=False"):
            use(model.up.weight)
    with pytest.raises(RuntimeError, match="keep_weights=False"):
        model.up(x)
    assert not model.up.weight.is_shared() and "Linear" in repr(model)
    assert_runs_like(model.eval().to("cpu").float(), plain, x)
    model.load_state_dict(plain.state_dict())
    assert torch.equal(amp_fx.uncompile(model)(x), plain(x))
    assert b"amp_fx" not in pickle.dumps(model)


@pytest.mark.parametrize("protected", [None, "table", "lm_head"])
def test_a_tied_table_is_one_16_bit_copy_unless_a_rule_protects_it(protected):
    model, ids = Tied(), torch.randint(1024, (2, 9))
    plain = copy.deepcopy(model)
    policy = Policy().with_rule(module=protected, role="fp32") if protected else Policy()
    graphs = frozen(model, keep_weights=False, policy=policy)
    model(ids)
    assert_runs_like(model, plain, ids)
    assert is_freed(model.table.weight) == (protected is None)
    assert graphs.dtypes("embedding") == [FP32 if protected else BF16]
    assert sum(t.shape == (1024, 64) for t in packed_tensors(model)) == (protected != "lm_head")


def test_a_tied_table_is_16_bit_on_a_cpu_without_bf16_too():
    model, ids = Tied(), torch.randint(1024, (2, 9))
    plain = copy.deepcopy(model)
    frozen(model, keep_weights=False, dtype="int8", target="cpu:avx2")
    model(ids)
    assert_runs_like(model, plain, ids)
    assert is_freed(model.table.weight)
    assert [t.dtype for t in packed_tensors(model) if t.shape == (1024, 64)] == [BF16]
    with Kernels() as kernels:
        model(ids)
    assert kernels.matrix == [FP32]


def test_a_later_graph_gets_what_follows_exactly_from_the_copy_or_an_error():
    class Switching(nn.Linear):
        def forward(self, x, how="linear"):
            if how == "linear":
                return F.linear(x, self.weight)
            return x @ self.weight if how == "transposed" else x * self.weight.sum()

    model, x = Switching(64, 64), torch.randn(4, 64)
    want = model(x, "transposed")
    frozen(model, keep_weights=False)
    model(x)
    assert is_freed(model.weight) and error(model(x, "transposed"), want) < 0.01
    with pytest.raises(AmpFxError, match="the weight weight as it was, but keep_weights=False"):
        model(x, "sum")


class Cancelling(nn.Module):
    """Its first layer is ruined in 16 bits, for inputs with a large offset."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64)
        self.first.weight.data -= self.first.weight.mean(1, keepdim=True)

    def forward(self, x):
        return self.second(self.first(x).tanh())


@pytest.mark.parametrize("warm_up", [None, 4, 3])
def test_weights_wait_for_the_check_whose_repairs_reach_every_graph(warm_up):
    model = Cancelling()
    plain = copy.deepcopy(model)
    frozen(model, keep_weights=False, dynamic=False)
    if warm_up:
        model(torch.ones(warm_up, 64))
        assert not any(map(is_freed, model.parameters()))
    with pytest.warns(AmpFxWarning, match="linear in first"):
        for rows in (4, 4, 3, 5):
            assert_runs_like(model, plain, torch.randn(rows, 64) + 1000)
    assert is_freed(model.second.weight) and not is_freed(model.first.weight)


# ------------------------------------------------------------ arguments and reports


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"keep_weights": False}, "needs freeze=True"),
        ({"freeze": 1}, "Unknown freeze 1"),
        ({"freeze": None}, "Unknown freeze None"),
        ({"freeze": True, "keep_weights": "no"}, "Unknown keep_weights 'no'"),
        ({"freeze": True, "freezing": True}, "replaces Inductor's freezing"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(OptionError, match=message):
        amp_fx.compile(Gated(), **given)


@pytest.mark.parametrize("name", ["freeze", "keep_weights"])
def test_the_backend_sends_the_option_to_compile(name):
    with pytest.raises(Exception, match=f"{name} is no option of the backend.*amp_fx.compile"):
        torch.compile(Gated(), backend="amp_fx", options={name: True})(torch.randn(4, 64))


def test_explain_shows_the_frozen_plan():
    model, x = Gated(), torch.randn(1, 64)
    frozen(model, inner="eager")
    assert "its weight is frozen" in amp_fx.explain(model, (x,)).to_json()
