"""``save_dtype="int8"``: what autograd really holds, and what that does to the gradients."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import Policy
from amp_fx.custom_ops.quantize import dequantize_groups, quantize_groups
from amp_fx.passes.saving.saved_tensors import MIN_ELEMENTS
from tests.support import BF16, FP32, error
from tests.support.no_cost_model import compiled
from tests.support.slices import long

INT8 = torch.int8
ROWS, WIDTH = 512, 64
BOTH = ["aot_eager", long("inductor")]


class Step:
    """One training step: its output, its gradients, and the large tensors that it saved."""

    def __init__(self, program, leaves, *args):
        self.saved = []

        def note(tensor):
            if tensor.numel() >= MIN_ELEMENTS and not any(
                tensor.untyped_storage() is each.untyped_storage() for each in (*leaves, *args)
            ):
                self.saved.append(tensor)
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.output = program(*args)
        incoming = torch.randn(self.output.shape, generator=torch.Generator().manual_seed(1))
        self.gradients = torch.autograd.grad(self.output, leaves, incoming.to(self.output.dtype))
        self.dtypes = [tensor.dtype for tensor in self.saved]
        self.bytes = sum({t.data_ptr(): t.untyped_storage().nbytes() for t in self.saved}.values())


def steps(model, *args, inner="aot_eager", **options):
    """A step without the option and one with it. Their outputs must be the same."""
    options = {"dtype": "bf16", "kernels": "inductor", "check": False, "inner": inner} | options
    leaves = list(model.parameters())
    plain = Step(compiled(model, **options), leaves, *args)
    lean = Step(compiled(model, save_dtype="int8", **options), leaves, *args)
    torch.testing.assert_close(lean.output, plain.output, rtol=0, atol=0, equal_nan=True)
    return plain, lean


def assert_quantized(plain, lean, share=0.7):
    assert INT8 in lean.dtypes and INT8 not in plain.dtypes
    assert lean.bytes <= share * plain.bytes
    assert error(lean.gradients, plain.gradients) > 0
    assert max(map(error, lean.gradients, plain.gradients)) < 0.02


class Between(nn.Module):
    def __init__(self, function, width=WIDTH):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(16, width), function, nn.Linear(width, 8)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.both, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.both(self.norm2(x)).chunk(2, -1)
        return x + F.dropout(self.down(F.silu(gate) * up), 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_each_value_comes_back_within_half_a_step_of_its_group(seed):
    torch.manual_seed(seed)
    shape = [*torch.randint(1, 5, (seed % 4,)).tolist(), [1, 31, 32, 33, 96][seed % 5]]
    x = torch.randn(shape) * 10.0 ** torch.randint(-25, 25, [*shape[:-1], 1])
    keeps_sign = seed % 3 == 0
    values, scales = quantize_groups(x, 32, keeps_sign)
    back = dequantize_groups(values, scales, 32, keeps_sign)
    assert (values.dtype, values.shape, scales.dtype) == (INT8, x.shape, FP32)
    half_step = dequantize_groups(torch.ones_like(values), scales, 32) / 2
    assert ((back - x).abs() <= half_step * 1.001).all()
    assert not keeps_sign or torch.equal(back > 0, x > 0)


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float16])
def test_zeros_and_the_largest_values_stay_finite_and_others_stay_not_finite(dtype):
    x = torch.zeros(5, 32, dtype=dtype)
    x[:, 0] = torch.tensor([0, torch.finfo(dtype).max, math.nan, math.inf, -math.inf])
    back = dequantize_groups(*quantize_groups(x, 32), 32).to(dtype)
    torch.testing.assert_close(back[:2], x[:2])
    assert not back[2:, 0].isfinite().any()


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_an_mlp_keeps_one_int8_tensor(inner):
    plain, lean = steps(Between(F.gelu), torch.randn(ROWS, 16), inner=inner)
    assert_quantized(plain, lean)
    assert set(lean.dtypes) == {INT8} and (inner != "inductor" or len(lean.saved) == 1)


@pytest.mark.parametrize("inner", BOTH)
def test_a_transformer_keeps_attentions_tensors_in_16_bits(inner):
    plain, lean = steps(nn.Sequential(Block(), Block()), torch.randn(8, 64, WIDTH), inner=inner)
    assert_quantized(plain, lean, share=0.8)
    assert [t.dtype for t in lean.saved if t.shape == (8, 2, 64, 32)] == [BF16] * 8


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_keep_the_exact_mask_of_a_relu(inner, layout):
    layers = [nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3, bias=False), nn.BatchNorm2d(24)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(24, 4, 1)).to(memory_format=layout)
    x = torch.randn(8, 3, 19, 19).to(memory_format=layout)
    assert_quantized(*steps(model, x, inner=inner), share=0.8)


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.parametrize("width", [64, 77])
def test_one_graph_serves_every_size(inner, width):
    model = Between(F.silu, width)
    program = compiled(model, save_dtype="int8", inner=inner, dynamic=True, check=False)
    for index, shape in enumerate([(9, 64, 16), (40, 33, 16), (2, 300, 16)]):
        x, leaves = torch.randn(shape), list(model.parameters())
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            lean = Step(program, leaves, x)
        assert set(lean.dtypes) == {INT8}
        assert error(lean.gradients, Step(model, leaves, x).gradients) < 0.02


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_groups_may_run_along_a_dynamic_size(inner):
    model = nn.Sequential(nn.Conv1d(4, 32, 3), nn.GELU(), nn.Conv1d(32, 4, 3))
    program = compiled(model, save_dtype="int8", inner=inner, dynamic=True, check=False)
    for length in (130, 147, 258):
        x, leaves = torch.randn(9, 4, length), list(model.parameters())
        lean = Step(program, leaves, x)
        assert set(lean.dtypes) == {INT8}
        assert error(lean.gradients, Step(model, leaves, x).gradients) < 0.02


RUINED = {
    "log_softmax": lambda h: (h * 30).log_softmax(-1),
    "logsumexp": lambda h: (h * 30).logsumexp(-1, keepdim=True).expand_as(h),
    "log": lambda h: (h * h + 1e-6).log(),
    "division": lambda h: 1 / (h.abs() + 1e-3),
    "amax": lambda h: h.amax(-1, keepdim=True).expand_as(h),
    "sine": lambda h: (h * 100).sin(),
    "clamp": lambda h: h.clamp(-0.1, 0.1),
    "large mean": lambda h: F.layer_norm(h.float() + 1000, (WIDTH,)),
    "close difference": lambda h: (h.float() - (h.float() * 1.001).tanh().atanh()).square() * 1e6,
    "manual attention": lambda h: ((g := h.view(8, 64, -1)) @ g.mT * 3).softmax(0) @ g,
}


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.parametrize("name", RUINED)
def test_what_8_bits_would_ruin_stays(name, inner):
    model = Between(RUINED[name])
    plain, lean = steps(model, torch.randn(ROWS, 16), inner=inner)
    assert error(lean.gradients[0], plain.gradients[0]) < 0.01


def test_a_small_tensor_stays():
    plain, lean = steps(Between(F.gelu), torch.randn(ROWS // 2, 16))
    assert error(lean.gradients, plain.gradients) == 0


def test_a_returned_tensor_stays():
    plain, lean = steps(
        nn.Sequential(nn.Linear(16, WIDTH), nn.Tanh()).bfloat16().requires_grad_(),
        torch.randn(ROWS, 16).bfloat16(),
        policy="autocast",
    )
    assert lean.dtypes == [BF16] and error(lean.gradients, plain.gradients) == 0


@pytest.mark.parametrize("role", ["fp32", "keep"])
def test_a_rule_protects_what_its_nodes_keep(role):
    policy = Policy().with_rule(module="1", role=role)
    model = nn.Sequential(Between(F.gelu), nn.Sequential(nn.Linear(8, 16), Between(F.gelu)))
    plain, lean = steps(model, torch.randn(ROWS, 16), policy=policy)
    assert set(lean.dtypes) == {INT8, FP32}
    assert error(lean.gradients[4:], plain.gradients[4:]) == 0


def test_a_disabled_autocast_block_protects_what_it_keeps():
    class Careful(Between):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    assert set(steps(Careful(F.gelu), torch.randn(ROWS, 16))[1].dtypes) == {FP32}


@pytest.mark.parametrize("inner", BOTH)
def test_a_weight_is_cast_again(inner):
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256))
    plain, lean = steps(model, torch.randn(4, 8), inner=inner)
    assert (plain.dtypes, lean.dtypes) == ([BF16], [])
    assert error(lean.gradients, plain.gradients) == 0


def test_the_copy_of_a_weight_that_the_graph_writes_to_is_kept():
    class Decays(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                self[1].weight.mul_(0.5)
            return y

    model, x = Decays(nn.Linear(8, 256), nn.Linear(256, 256)), torch.randn(4, 8)
    other = nn.Sequential(*copy.deepcopy(model))
    lean = Step(compiled(model, save_dtype="int8", inner="aot_eager"), [model[0].weight], x)
    assert error(lean.gradients, Step(other, [other[0].weight], x).gradients) < 0.01


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_reaches_the_gradients(inner, bad):
    model = Between(lambda h: h)
    with torch.no_grad():
        model.first.bias[3] = bad
    _, lean = steps(model, torch.randn(ROWS, 16), inner=inner)
    assert lean.dtypes == [INT8]
    assert not lean.gradients[2][:, 3].isfinite().any()
    assert lean.gradients[2][:, 32:].isfinite().all()


@pytest.mark.parametrize("inner", BOTH)
@pytest.mark.long
def test_checkpointed_blocks_beside_others(inner):
    class Half(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=False))

    model = Half(Block(), Block(), Block())
    assert_quantized(*steps(model, torch.randn(8, 64, WIDTH), inner=inner), share=0.85)


def test_beside_fp8():
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    plain, lean = steps(model, torch.randn(ROWS, 64), dtype="fp8", target="cuda:sm_90")
    assert {INT8, torch.float8_e4m3fn} <= set(lean.dtypes) and lean.bytes < plain.bytes
    assert error(lean.gradients, plain.gradients) < 0.03


@pytest.mark.long
def test_caches_tell_the_option_and_the_rules_apart_and_no_setting_is_left():
    model, x = Between(F.gelu), torch.randn(ROWS, 16)
    # Under both policies nothing is cast, so the rewritten graphs are the same.
    everything = Policy().with_rule(role="fp32")
    first = {"target": "cuda:sm_60", "cost_model": True}
    for options, dtype in [
        ({"save_dtype": "int8"}, INT8),
        ({}, FP32),
        ({"save_dtype": "int8", "policy": everything}, FP32),
        ({"save_dtype": "int8"}, INT8),
    ]:
        torch.compiler.reset()
        with warnings.catch_warnings(action="ignore", category=amp_fx.AmpFxWarning):
            program = compiled(model, inner="inductor", **first, **options)
            assert set(Step(program, list(model.parameters()), x).dtypes) == {dtype}
    assert torch._inductor.config.custom_partitioner_fn is None


@pytest.mark.long
def test_the_users_partitioner_still_runs():
    from torch._functorch.partitioners import default_partition
    from torch._inductor.custom_graph_pass import CustomPartitionerFn

    calls = []

    class Theirs(CustomPartitionerFn):
        def __call__(self, gm, joint_inputs, compiler, **kwargs):
            calls.append(compiler)
            return default_partition(gm, joint_inputs, **kwargs)

        def uuid(self):
            return None

    model, x = Between(F.gelu), torch.randn(ROWS, 16)
    assert_quantized(*steps(model, x, inner="inductor", custom_partitioner_fn=Theirs()))
    assert calls == ["inductor"] * 2


def test_a_backend_without_a_partitioner_says_so_once():
    program = compiled(Between(F.gelu), save_dtype="int8", inner="eager", dynamic=False)
    with pytest.warns(amp_fx.AmpFxWarning, match="save_dtype has no effect") as caught:
        program(torch.randn(4, 16)), program(torch.randn(5, 16))
    assert len(caught) == 1


@pytest.mark.parametrize("value", ["fp8", "bf16", True, 8, torch.uint8])
def test_only_int8_may_be_named(value):
    with pytest.raises(amp_fx.OptionError, match=r"save_dtype.*int8"):
        amp_fx.compile(nn.Linear(2, 2), save_dtype=value)
