"""The int8 kernel against its definition, and linear layers that the plan gives to it."""

import copy
import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx import compat
from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.matmul import ACTIVATIONS, CODES
from amp_fx.policy import hardware
from tests.cpu import builds
from tests.cpu.compiling import build
from tests.support import BF16, FP32, Kernels, assert_rounded, error, hostile
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import long

HAS_VNNI = "avx512_vnni" in compat.cpu_features()
_NEEDS_VNNI = pytest.mark.skipif(not HAS_VNNI, reason="needs AVX512-VNNI")
WIDE = pytest.param("wide", marks=[pytest.mark.long, _NEEDS_VNNI])  # "native" without bf16
BUILDS = ["native", "avx2", long("plain"), WIDE]


def left_limit(name):
    has_vnni = hardware.instruction_set() != "avx2" and HAS_VNNI
    return 127 if name in ("plain", "wide") or (name == "native" and has_vnni) else 63


def linear(ops, x, w, bias=None, result=FP32, activation="none"):
    return ops.cpu_int8_matmul(x, ops.cpu_int8_pack(w), bias, result, activation, len(w))


def rounded(rows, limit=127):
    """Rotated, and rounded with a scale for each row, in float64."""
    hadamard = torch.ones(1, 1).double()
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]).double(), hadamard)
    padded = F.pad(rows.double(), (0, -rows.shape[1] % 64))
    rotated = (padded.unflatten(1, (-1, 64)) @ hadamard / 8).flatten(1)
    scale = rotated.abs().amax(1, True) / limit
    return (rotated / scale).round() * scale


@pytest.mark.parametrize("name", BUILDS)
def test_the_kernel_computes_its_definition(name):
    for draw in map(random.Random, range(40)):
        rows, depth = draw.choice([1, 2, 5, 7, 50, 97, 1600]), draw.choice([1, 30, 64, 200, 576])
        columns, activation = draw.choice([1, 63, 64, 200]), draw.choice(list(ACTIVATIONS))
        x, w, bias = (
            hostile.oddly_strided(draw, *shape).to(draw.choice([FP32, BF16]))
            for shape in ((rows, depth), (columns, depth), (columns,))
        )
        want = ACTIVATIONS[activation](rounded(x, left_limit(name)) @ rounded(w).T + bias)
        got = linear(builds.ops(name), x, w, bias, FP32, activation)
        # A tie, of which bfloat16 inputs have some, may round either way.
        assert (got - want).norm() < 1e-3 * want.norm() + 1e-5
        narrow = linear(builds.ops(name), x, w, bias, BF16, activation)
        torch.testing.assert_close(narrow, got.to(BF16), rtol=0, atol=2e-38)  # it drops subnormals


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads_that_share_strips_and_panels_change_no_bit(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for draw in map(random.Random, range(12)):
        x = torch.randn(draw.choice([3, 190, 385, 700, 3100]), draw.choice([40, 192]))
        x[draw.randrange(len(x)), 5] = draw.choice([math.inf, math.nan])
        w, results = torch.randn(draw.choice([10, 450]), x.shape[1]), []
        for count in (1, threads):
            torch.set_num_threads(count)
            results.append(linear(torch.ops.amp_fx, x, w, None, BF16, "gelu"))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", BUILDS)
def test_projections_in_one_call_have_the_bits_of_separate_calls(name):
    ops = builds.ops(name)
    for draw in map(random.Random, range(20)):
        rows, depth = draw.choice([0, 1, 7, 97, 400]), draw.choice([0, 30, 200])
        x = hostile.oddly_strided(draw, rows, depth).to(draw.choice([FP32, BF16]))
        x[3:4, 2:3] = math.inf
        widths, result = draw.choices([0, 1, 64, 130], k=3), draw.choice([FP32, BF16])
        packed = [ops.cpu_int8_pack(torch.randn(n, depth)) for n in widths]
        biases = [draw.choice([None, torch.randn(n, 2)[:, 0]]) for n in widths]
        names = draw.choices(list(ACTIVATIONS), k=3)
        got = ops.cpu_int8_projections(x, packed, biases, result, [*map(CODES.get, names)], widths)
        layers = zip(packed, biases, names, widths, strict=True)
        want = [ops.cpu_int8_matmul(x, w, b, result, *rest) for w, b, *rest in layers]
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("biases", "code", "message"),
    [([], 0, "a bias, an activation and a width"), ([None], 9, "an activation that it knows")],
)
def test_projections_refuse_lists_that_do_not_fit(biases, code, message):
    packed = [torch.ops.amp_fx.cpu_int8_pack(torch.ones(4, 64))]
    with pytest.raises(RuntimeError, match=message):
        torch.ops.amp_fx.cpu_int8_projections(torch.ones(2, 64), packed, biases, FP32, [code], [4])


@pytest.mark.parametrize("name", BUILDS)
def test_sums_of_the_largest_bytes_do_not_saturate(name):
    x = torch.zeros(5, 4096).index_fill(1, torch.arange(0, 4096, 64), 1)  # rotates to all 127s
    for sign in (1, -1):
        assert error(linear(builds.ops(name), x, sign * x), torch.full((5, 5), sign * 64)) < 1e-6


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_odd_rows_give_what_float32_does_and_leave_the_others_alone(name, activation):
    clean, w = torch.randn(9, 130), torch.randn(70, 130)
    x = clean.clone()
    x[0], x[1, 3], x[2, 129], x[3, 64], x[4, :2] = 0, math.nan, math.inf, -math.inf, math.inf
    x[5], x[6] = x[5] * 1e35, x[6] * 1e-30
    got, before = (linear(builds.ops(name), t, w, None, FP32, activation) for t in (x, clean))
    want = ACTIVATIONS[activation](x @ w.T)
    torch.testing.assert_close(got[:5], want[:5], rtol=0, atol=0, equal_nan=True)
    assert error(got[5], want[5]) < 3e-2 > error(got[6], want[6])
    assert torch.equal(got[7:], before[7:])


def test_onednns_tiles_give_the_same_sums():
    if not library.available():
        pytest.skip("needs AVX512-BF16")
    x, w = torch.randn(50, 200), torch.randn(70, 200)
    want, switch = linear(torch.ops.amp_fx, x, w), library.whole_tiles(library._load())
    before, switch.value = switch.value, True
    try:
        assert torch.equal(linear(torch.ops.amp_fx, x, w), want)
    finally:
        switch.value = before


@pytest.mark.parametrize("name", ["avx2", long("plain"), WIDE])
def test_a_cpu_without_16_bit_instructions_widens_weights_as_it_reads(name):
    for draw in map(random.Random, range(30)):
        rows, depth, columns = (draw.choice([1, 2, 5, 50, 131]) for _ in range(3))
        x, w = (
            hostile.oddly_strided(draw, n, depth).to(draw.choice([FP32, BF16]))
            for n in (rows, columns)
        )
        got = builds.ops(name).cpu_matmul(x, w.contiguous().T, None, FP32, FP32, "silu")
        torch.testing.assert_close(got, F.silu(x.float() @ w.float().T), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [WIDE])
def test_the_wide_build_rounds_to_bf16_as_pytorch_does(name):
    x = torch.cat([torch.randn(200) * 1e3, torch.tensor([math.nan, math.inf, 3.4e38, 1 + 2**-8])])
    got = builds.ops(name).cpu_matmul(torch.ones(1, 1), x[None], None, FP32, BF16, "none")
    torch.testing.assert_close(got[0], x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize("seed", [0, *map(long, range(1, 6))])
def test_float32_attention_beside_int8_runs_on_our_kernel(seed, winner):
    if not library.has_attention():
        pytest.skip("needs AVX512-VNNI")

    class Attending(nn.Linear):
        def forward(self, x, q, mask):
            return super().forward(x), F.scaled_dot_product_attention(q, q * 2, q + 1, mask)

    draw, model = random.Random(seed), Attending(64, 64)
    length, width = draw.choice([17, 130, 600]), draw.choice([7, 32, 96])
    mask = torch.zeros(2, 1, 1, length).index_fill(3, torch.tensor([1, length - 1]), -math.inf)
    inputs = torch.randn(40, 64), torch.randn(2, 3, length, width), mask
    policy = amp_fx.Policy().with_rule(op="linear", role="low", dtype="int8")
    winner("amp_fx")
    run, seen = build(model, policy=policy, target="cpu:avx512")
    (layer, attended), want = run(*inputs), model(*inputs)
    assert_rounded(layer, want[0])
    assert error(attended, want[1]) < 1e-5 and len(seen.args("cpu_attention_forward")) == 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 512), nn.Parameter(torch.randn(512, 256) / 20)
        self.lm_head = nn.Linear(256, 50)

    def forward(self, x):
        return self.lm_head(x + F.gelu(self.up(x)) @ self.down)


@torch.no_grad()
def test_the_layers_run_in_int8_and_the_head_does_not():
    model, x = Model(), torch.randn(2, 40, 256)
    with Kernels() as ran:
        got, graphs = rewritten(model, x, dtype="int8")
    assert_rounded(got, model(x))
    assert graphs.dtypes("linear") + graphs.dtypes("matmul") == [torch.int8, BF16, torch.int8]
    assert "it is the output head" in graphs.decisions("linear")[1].reason
    assert len(ran.calls["cpu_int8_matmul"]) == 2 and ran.matrix == [BF16]


@torch.no_grad()
def test_rules_choose_the_width_of_each_layer_and_survive_a_file(tmp_path):
    policy = amp_fx.Policy().with_rule(module="lm_head", role="low", dtype="INT8")
    policy.with_rule(module="up", role="low", dtype="bf16").save(path := tmp_path / "policy.toml")
    for options, middle in (({}, BF16), ({"dtype": torch.int8}, torch.int8)):
        _, graphs = rewritten(Model(), torch.randn(4, 256), policy=path, **options)
        assert graphs.dtypes("linear") + graphs.dtypes("matmul") == [BF16, torch.int8, middle]
    with pytest.raises(amp_fx.PolicyError, match="8-bit dtype goes with role low"):
        policy.with_rule(role="low_inputs", dtype="int8")


@pytest.mark.parametrize(
    ("options", "trains", "message"),
    [
        ({"dtype": "int8"}, True, "int8 on a CPU is for inference"),
        ({"dtype": "fp8"}, False, "has no fp8 path"),
        ({"dtype": "fp8", "target": "cuda:sm_80"}, False, "has no fp8 path.*It has int8"),
    ],
)
def test_what_has_no_8_bit_path_says_so_once_and_runs_in_16_bits(options, trains, message):
    with pytest.warns(amp_fx.AmpFxWarning, match=message) as warned, torch.set_grad_enabled(trains):
        _, graphs = rewritten(Model(), torch.randn(4, 256), **options)
    assert len(warned) == 1 and set(graphs.dtypes("linear")) == {BF16}


@torch.no_grad()
@pytest.mark.parametrize(
    ("rows", "freezing", "is_int8"), [(1, False, False), (1, True, True), (2048, False, True)]
)
def test_the_cost_model_counts_the_rounding_of_a_weight(rows, freezing, is_int8):
    with torch._inductor.config.patch(freezing=freezing):
        options = {"dtype": "int8", "cost_model": True, "target": "cpu:avx512_bf16"}
        _, graphs = rewritten(nn.Linear(1024, 1024), torch.randn(rows, 1024), **options)
    assert (graphs.dtypes("linear") == [torch.int8]) == is_int8


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_inductor_packs_frozen_weights_once_and_sees_changes_to_others(freezing):
    model = Model().eval()
    run, seen = build(model, dtype="int8", cost_model=False)
    with torch._inductor.config.patch(freezing=freezing):
        for rows in (70, 3):
            torch._dynamo.mark_dynamic(x := torch.randn(rows, 256), 0)
            assert_rounded(run(x), model(x))
        before = copy.deepcopy(model)
        model.up.weight.data.mul_(3)
        assert_rounded(run(x), (before if freezing else model)(x))
    assert [args[4] for args in seen.args("cpu_int8_matmul")] == ["gelu", "none"]
    assert len(seen.args("cpu_int8_pack")) == (0 if freezing else 2)


class Projections(nn.ModuleList):
    def forward(self, x):
        x = x * 2
        shared = self[0](x), F.relu(self[1](x)), self[2](x)
        late_bias = F.linear(x, self[3].weight, shared[0][0, 0].float())
        folded = self[4](x.view(-1, 128))
        before = self[5](x)
        x.add_(1)
        return *shared, late_bias, folded, before, self[6](x)


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, long(True)])
def test_only_projections_of_one_value_share_its_quantized_rows(freezing):
    sizes = [(64, 70), (64, 128, False), (64, 70), (64, 70), (128, 70), (64, 70), (64, 70)]
    model = Projections(nn.Linear(*each) for each in sizes).eval()
    policy = amp_fx.Policy().with_rule(op="linear", role="low", dtype="int8")
    run, seen = build(model, policy=policy, cost_model=False)
    with torch._inductor.config.patch(freezing=freezing):
        for length in (70, 6):
            torch._dynamo.mark_dynamic(x := torch.randn(2, length, 64), 1)
            for got, want in zip(run(x), model(x), strict=True):
                assert_rounded(got, want)
    (shared,) = seen.args("cpu_int8_projections")
    assert shared[4:] == ([0, CODES["relu"], 0], [70, 128, 70])
    assert len(seen.args("cpu_int8_matmul")) == 4


@torch.no_grad()
@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 4, 256)])
def test_inputs_of_any_rank(shape):
    layer, x = nn.Linear(256, 24), torch.randn(shape)
    with Kernels() as ran:
        got = compiled(layer, dtype="int8")(x)
    torch.testing.assert_close(got, layer(x), atol=5e-2, rtol=0)
    assert len(ran.calls["cpu_int8_matmul"]) == 1


@torch.no_grad()
@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
@pytest.mark.parametrize("layer", ["0", "2", "weights"])
def test_int8_beside_float16(layer, inner):
    model, x = nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 96)), torch.randn(40, 96)
    options = {
        "dtype": "fp16",
        "policy": amp_fx.Policy().with_rule(module=layer, role="low", dtype="int8"),
    }
    want = model(x)
    if layer == "weights":
        model, x, options = model.half(), x.half(), {"dtype": "int8"}
    with amp_fx.collect() as collected:
        got = compiled(model, inner=inner, **options)(x)
    kernels = [node.kernel for node in collected.report.nodes]
    assert kernels.count("cpu_int8_matmul") == 1 + (layer == "weights")
    assert got.dtype == x.dtype and 1e-3 < error(got, want) < 4e-2


def test_the_kernel_refuses_a_result_that_it_cannot_write():
    with pytest.raises(RuntimeError, match="a result in float32 or bfloat16"):
        linear(torch.ops.amp_fx, torch.ones(2, 64), torch.ones(4, 64), result=torch.float16)


def test_tuning_gives_each_layer_a_width_in_ordinary_rules():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return self[0](x) / 100 + self[1](x) / 10 + self[2](x)

    model, x = Branches(nn.Linear(256, 256) for _ in range(3)), torch.randn(64, 256)
    options = {"cost_model": False, "inner": "eager"}
    options["target"] = "cpu:avx512_bf16"  # whose rates order the search
    result = amp_fx.tune(model, [x], 5e-4, dtype="int8", progress=False, **options)
    with torch.no_grad():
        got, graphs = rewritten(model, x, policy=result.policy)
    assert graphs.dtypes("linear") == [torch.int8, BF16, FP32]
    assert error(got, model(x)) == pytest.approx(result.error, rel=1e-3) and result.error < 5e-4


@pytest.mark.long
@torch.no_grad()
def test_a_package_runs_projections_in_one_call(tmp_path):
    class Gated(nn.ModuleList):
        def forward(self, x):
            return F.silu(self[0](x)) * self[1](x)

    model, x = Gated([nn.Linear(64, 128), nn.Linear(64, 128, bias=False)]), torch.randn(2, 9, 64)
    options = {"dtype": "int8", "cost_model": False}
    options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    run = amp_fx.load(amp_fx.package(model.eval(), (x,), tmp_path / "model.pt2", **options))
    with torch.profiler.profile() as profile:
        assert_rounded(run(x := torch.randn(5, 9, 64)), model(x))
    assert any(event.name.endswith("::cpu_int8_projections") for event in profile.events())
