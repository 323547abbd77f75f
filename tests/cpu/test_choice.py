"""The kernels that a default compile runs on a CPU, and that the program means what it did."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import compat
from amp_fx.passes.device import AtenPassContext
from tests.cpu import builds
from tests.cpu.compiling import Seen, build, step
from tests.support import BF16, FP32, assert_rounded, error, strides
from tests.support.slices import long

pytestmark = pytest.mark.usefixtures("kernels")


class Tied(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.dropout = nn.Embedding(300, 128), dropout
        self.qkv, self.up = nn.Linear(128, 256), nn.Linear(128, 256)
        self.down = nn.Linear(256, 128, bias=False)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (8, 32)).transpose(1, 2).split([4, 2, 2], 1)
        heads = F.scaled_dot_product_attention(q, k, v, None, self.dropout, True, enable_gqa=True)
        return x + heads.transpose(1, 2).flatten(2)

    def forward(self, tokens):
        x = self.attend(self.embed(tokens))
        return F.linear(x + self.down(F.gelu(self.up(x))), self.embed.weight)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 32, 5, 2, 2), nn.Conv2d(32, 32, 3, 1, 1, bias=False)
        self.norm = nn.BatchNorm2d(32)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, images):
        x = F.max_pool2d(F.silu(self.stem(images)), 3, 2, 1)
        return F.relu(self.norm(self.conv(x)) + x)


@pytest.mark.long
def test_a_language_model_trains_on_our_kernels_at_any_length(winner):
    winner("amp_fx")
    model = Tied()
    run, seen = build(model, dynamic=True)
    for length in (70, 97):
        tokens = torch.randint(300, (4, length))
        assert_rounded(step(model, tokens, run=run), step(model, tokens))
    products = seen.args("cpu_matmul")
    assert seen.stock() == [] and len(products) == 12  # so the second length compiled nothing
    assert {args[3] for args in products} == {BF16}
    assert sum(args[1].meta["val"].dtype == FP32 for args in products) == 8  # weights, uncast
    assert sum(args[4] == FP32 for args in products) == 5  # the logits and the weight gradients
    assert len(seen.args("cpu_attention_forward")) == len(seen.args("cpu_attention_backward")) == 1


@pytest.mark.parametrize("freezing", [False, True])
def test_weights_are_read_at_each_call_unless_frozen(winner, freezing):
    winner("amp_fx")
    model, tokens = Tied().eval(), torch.randint(300, (4, 70))
    run, seen = build(model)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        before = run(tokens)
        assert_rounded(before, model(tokens))
        model.down.weight.data.mul_(30)
        assert_rounded(run(tokens), before + 1e-2 if freezing else model(tokens))
    products = seen.args("cpu_matmul")
    assert [args[5] for args in products] == ["none", "gelu", "none", "none"]
    assert [args[1].op == "get_attr" for args in products] == [freezing] * 4
    assert seen.args("cpu_pack") == []


@pytest.mark.parametrize(("name", "op"), [("amp_fx", "cpu_matmul"), ("onednn", "cpu_linear")])
def test_few_rows_stay_float32_on_the_faster_kernel(winner, name, op):
    winner(name)
    layer, x = nn.Linear(256, 512), torch.randn(2, 256)
    run, seen = build(lambda x: F.silu(layer(x)))
    with torch.no_grad():
        assert error(run(x), F.silu(layer(x))) < 1e-6
    assert "silu" in seen.args(op)[0] and seen.stock() == []


def test_only_an_exact_activation_is_fused(winner):
    winner("amp_fx")
    layers, x = nn.ModuleList(nn.Linear(256, 512) for _ in range(5)), torch.randn(2, 256)

    def program(x):
        a, b, c, d, e = (layer(x) for layer in layers)
        by_hand = 0.5 * a * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (a + 0.044715 * a**3)))
        return by_hand, b * torch.sigmoid(1.702 * b), F.relu6(c * 20), F.relu(d), d, F.relu(e)

    run, seen = build(program)
    with torch.no_grad():
        assert error(run(x), program(x)) < 1e-6
    assert [args[5] for args in seen.args("cpu_matmul")] == ["gelu_tanh", *["none"] * 3, "relu"]


@pytest.mark.skipif(not compat.KEEPS_CAST_PAIRS, reason="this Inductor drops the rounding")
def test_low_inputs_multiplies_in_16_bits_and_does_not_round(winner):
    winner("amp_fx")
    layer, x = nn.Linear(256, 512), torch.randn(64, 256)
    run, seen = build(layer, policy=amp_fx.Policy().with_rule(op="linear", role="low_inputs"))
    with torch.no_grad():
        want = F.linear(*(t.to(BF16).float() for t in (x, layer.weight, layer.bias)))
        got = run(x)
    assert [args[3:5] for args in seen.args("cpu_matmul")] == [(BF16, FP32)]
    assert error(got, want) < 2e-4 < error(want.to(BF16), want)


def test_dropout_is_drawn_anew_for_each_call_and_again_alike_for_a_checkpoint(winner):
    winner("amp_fx")
    q, k = torch.randn(2, 2, 2, 64, 64)
    v = torch.eye(64).repeat(2, 2, 1, 1).requires_grad_()
    allowed = torch.ones(64, 64).tril().bool()
    run, seen = build(
        lambda *qkv: checkpoint(
            F.scaled_dot_product_attention, *qkv, allowed, 0.5, use_reentrant=False
        )
    )
    weights = run(q, k, v)
    assert (weights > 0)[..., allowed].float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert not weights[..., ~allowed].any() and not torch.equal(weights, run(q, k, v))
    weights.sum().backward()
    assert error(v.grad[..., 0], weights.sum(-2)) < 1e-2
    assert len(seen.args("cpu_attention")) == 2 and seen.stock() == []


@pytest.mark.parametrize("layout", [long(torch.contiguous_format), torch.channels_last])
def test_a_convolutional_network_trains_with_its_strides_kept(winner, layout):
    winner("amp_fx")
    model = Residual().to(memory_format=layout)
    twin, images = copy.deepcopy(model), torch.randn(4, 3, 48, 48).to(memory_format=layout)
    run, seen = build(model)
    got, want = step(model, images, run=run), step(twin, images)
    assert_rounded(got[0], want[0])
    assert error(got[1:], want[1:]) < 0.1  # rounding moves some of the pooling's maxima
    assert [strides(t) for t in got] == [strides(t) for t in want]
    assert error(model.norm.running_mean, twin.norm.running_mean) < 2e-2
    assert seen.stock() == [] and len(seen.args("cpu_convolution_weight_gradient")) == 2


@pytest.mark.parametrize("freezing", [False, True])
def test_norm_residual_and_activation_fold_into_a_convolution(winner, freezing):
    winner("amp_fx")
    model = Residual().eval()

    def program(images):
        out = model(images)
        return out, out.view(len(out), -1)[:, 3], out.as_strided((5,), (7,)) + 1

    run, seen = build(program)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        for images in (torch.randn(4, 3, 48, 48), torch.randn(5, 3, 48, 48)):
            torch._dynamo.mark_dynamic(images, 0)
            assert_rounded(run(images), program(images))
    first, second = seen.args("cpu_convolution")
    assert (first[10], second[10], second[6]) == ("silu", "relu", freezing)
    assert None not in second[7:10]


def test_an_image_of_dynamic_size_keeps_the_stock_convolution(winner):
    winner("amp_fx")
    layer, images = nn.Conv2d(32, 32, 3, 2), torch.randn(4, 32, 33, 33)
    run, seen = build(layer, dynamic=True)
    with torch.no_grad():
        assert_rounded(run(images), layer(images))
    assert seen.stock() == ["convolution"]


def test_the_stock_kernels_run_where_they_win(winner):
    winner("stock")
    layer, x = nn.Linear(256, 512), torch.randn(256, 256)
    run, seen = build(layer)
    with torch.no_grad():
        assert_rounded(run(x), layer(x))
    assert seen.stock() == ["addmm"] and not seen.args("cpu_matmul")


@pytest.mark.parametrize(
    "options", [{"cost_model": False}, {"kernels": "inductor"}, {"policy": "autocast"}, {}]
)
def test_nothing_is_timed_when_asked_for_the_same_result_everywhere(monkeypatch, options):
    monkeypatch.setattr(
        amp_fx.autotune.benchmarking, "fastest", lambda *a, **k: pytest.fail("timed")
    )
    layer, x = nn.Linear(256, 512), torch.randn(256, 256)
    run, seen = build(layer, **options)
    torch.use_deterministic_algorithms(not options)
    try:
        with torch.no_grad():
            assert_rounded(run(x), layer(x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen.stock() == ["addmm"]


def test_a_users_own_joint_pass_still_runs_and_sees_stock_ops(winner):
    winner("amp_fx")
    theirs, layer = Seen(), nn.Linear(256, 512)
    run, seen = build(layer, joint_custom_post_pass=theirs)
    with torch.no_grad():
        run(torch.randn(256, 256))
    assert theirs.stock() == ["addmm"] and len(seen.args("cpu_matmul")) == 1


def test_turning_onednn_off_compiles_again_with_the_stock_kernels(winner, without_onednn):
    winner("amp_fx")
    layer, x = nn.Linear(256, 512), torch.randn(2, 256)
    run, seen = build(layer)
    with torch.no_grad():
        run(x)
        with without_onednn():
            assert error(run(x), layer(x)) < 1e-6
    assert len(seen.args("cpu_matmul")) == len(seen.stock()) == 1


@pytest.mark.filterwarnings("error::amp_fx.AmpFxWarning")
def test_a_stock_kernel_that_may_round_float32_does_not_discredit_ours(winner, request):
    winner("amp_fx")
    setting = torch.backends.mkldnn.matmul
    request.addfinalizer(
        functools.partial(setattr, setting, "fp32_precision", setting.fp32_precision)
    )
    setting.fp32_precision = "bf16"
    layer = nn.Linear(256, 512)
    run, seen = build(layer)
    with torch.no_grad():
        run(torch.randn(8, 256))
    assert len(seen.args("cpu_matmul")) == 1


@pytest.mark.parametrize(("freezing", "columns"), [(False, [None] * 4), (True, [384, 256])])
def test_frozen_projections_of_one_input_are_merged(winner, freezing, columns):
    winner("amp_fx")
    layers = nn.ModuleList(nn.Linear(256, size) for size in (256, 64, 64, 256))
    x, other = torch.randn(2, 2, 3, 256)

    def program(x):
        return *(layer(x).view(-1) for layer in layers[:3]), layers[3](other)

    run, seen = build(program)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        assert error(run(x), program(x)) < (1e-2 if freezing else 1e-6)
    assert [args[6] for args in seen.args("cpu_matmul")] == columns


def test_the_role_keep_reaches_inductors_graphs_forward_and_backward():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(32, 64)
    for role, stock in (("fp32", []), ("keep", ["addmm", "mm", "mm"])):
        policy = amp_fx.Policy().with_rule(module="1", role=role)
        run, seen = build(model, kernels="amp_fx", policy=policy, cost_model=False)
        assert_rounded(step(model, x, run=run), step(model, x))
        assert seen.stock() == stock


def test_a_report_names_the_kernels_also_of_a_graph_from_inductors_cache(monkeypatch):
    layer, x, matches = nn.Linear(64, 48), torch.randn(32, 64), []
    record = AtenPassContext.record
    monkeypatch.setattr(AtenPassContext, "record", lambda *args: matches.append(record(*args)))
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            with amp_fx.collect() as seen, torch.no_grad():
                torch.compile(layer, backend="amp_fx", options={"kernels": "amp_fx"})(x)
            assert [node.kernel for node in seen.report.nodes if node.flops] == ["cpu_matmul"]
    assert len(matches) == 1


@pytest.mark.long
def test_the_portable_build_agrees_with_torch():
    a, b = torch.randn(70, 130).to(BF16), torch.randn(130, 90).to(BF16)
    for rows in (a, a[:3]):
        got = builds.ops("portable").cpu_matmul(rows, b.T.contiguous().T, None, BF16, FP32, "gelu")
        assert error(got, F.gelu(rows.float() @ b.float())) < 1e-5
