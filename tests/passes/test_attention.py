"""Attention, its masks, and the layers that hide it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from amp_fx import Policy
from amp_fx.policy.tables import BUILT_IN
from tests.support import BF16, FP16, FP32, Kernels, assert_rounded, error, matrix_dtypes
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import long, sliced

SDPA = "scaled_dot_product_attention"


def left_padded(fill):
    blocked = torch.ones(6, 6, dtype=torch.bool).triu(1)
    blocked[:, :2] = True
    return torch.randn(6, 6).masked_fill(blocked, fill)


@pytest.mark.parametrize("fill", [torch.finfo(FP32).min, -1e9, -1e4, -math.inf])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_masked_rows_come_out_as_in_float32(target, dtype, fill):
    def program(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    args = *torch.randn(3, 1, 2, 6, 8), left_padded(fill)
    attend = compiled(program, target=target, dtype=dtype)
    assert_rounded(attend(*args), program(*args))
    with Kernels() as kernels:
        attend(*args)
    (operands,) = kernels.calls["_scaled_dot_product_flash_attention_for_cpu"]
    assert operands == [dtype] * 3 + [FP32 if target == "cpu" else dtype]


@pytest.mark.parametrize("fill", [torch.finfo(FP32).min, -1e9])
def test_a_masked_row_averages_the_values_in_fp16_under_the_cost_model_too(fill):
    def program(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    args = *torch.randn(3, 1, 2, 6, 8), left_padded(fill)
    attend = compiled(program, target="cuda", dtype=FP16, cost_model=True)
    assert_rounded(attend(*args), program(*args))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_bias_far_from_zero_keeps_its_differences(dtype):
    def program(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias)

    args = *torch.randn(3, 1, 2, 6, 8), 3000 + torch.randn(6, 6)
    assert_rounded(compiled(program, target="cuda", dtype=dtype)(*args), program(*args))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_learned_bias_gets_its_gradient(target):
    def program(q, bias):
        return F.scaled_dot_product_attention(q, q, q, attn_mask=bias)

    q, bias = torch.randn(1, 2, 6, 8), torch.randn(6, 6, requires_grad=True)
    attend = compiled(program, target=target, dtype=FP16, inner="aot_eager")
    assert_rounded(
        *(torch.autograd.grad(f(q, bias).square().sum(), bias) for f in (attend, program))
    )


@pytest.mark.parametrize("policy", BUILT_IN)
def test_mixed_operands_and_a_float32_mask_under_every_table(policy):
    def program(x, w, mask):
        return F.scaled_dot_product_attention(query=x @ w * x, key=x, value=x @ w, attn_mask=mask)

    args = torch.randn(1, 2, 6, 8), torch.randn(8, 8) / 4, torch.randn(6, 6)
    got, graphs = rewritten(program, *args, policy=policy)
    assert_rounded(got, program(*args))
    assert graphs.dtypes(SDPA) == [BF16]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": left_padded(-math.inf), "scale": 0.3},
        {"attn_mask": left_padded(-math.inf).isfinite()},
        {"attn_mask": left_padded(torch.finfo(FP32).min)},
    ],
)
def test_attention_with_dropout_multiplies_in_16_bits_on_the_cpu(keywords, dynamic):
    def program(q, kv):
        return F.scaled_dot_product_attention(q, kv, kv, dropout_p=0.25, **keywords)

    args = torch.randn(2, 4, 6, 8), torch.randn(2, 2 if "enable_gqa" in keywords else 4, 6, 8)
    attend, results = compiled(program, dynamic=dynamic), []
    for function in (attend, program):
        torch.manual_seed(0)
        results.append(function(*args))
    assert_rounded(*results)
    assert matrix_dtypes(attend, *args) == [BF16, BF16]


def test_operands_of_three_dtypes_under_ambient_autocast():
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    with torch.autocast("cpu"):
        got, graphs = rewritten(
            lambda *a: F.scaled_dot_product_attention(*a), q, k.half(), v.bfloat16()
        )
    assert error(got, F.scaled_dot_product_attention(q, k, v)) < 2e-2
    assert graphs.dtypes(SDPA) == [BF16]


@pytest.mark.parametrize("policy", sliced(BUILT_IN, {"default", "autocast", "autocast-cuda"}))
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_is_lowered_inside(policy, need_weights):
    layer, x, memory = nn.MultiheadAttention(16, 2), torch.randn(6, 2, 16), torch.randn(6, 2, 16)

    def program(x, memory, mask):
        return layer(x, layer.out_proj(memory), memory, attn_mask=mask, need_weights=need_weights)

    args = x, memory, torch.randn(6, 6)
    got, graphs = rewritten(program, *args, policy=policy)
    assert_rounded(got, program(*args))
    assert set(graphs.dtypes("bmm" if need_weights else SDPA) + graphs.dtypes("linear")) == {BF16}


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_mask_of_multihead_attentions_explicit_path_is_not_downcast(dtype):
    layer, x = nn.MultiheadAttention(16, 2), torch.randn(6, 2, 16)
    mask = left_padded(torch.finfo(FP32).min)
    assert_rounded(
        compiled(layer, dtype=dtype)(x, x, x, attn_mask=mask), layer(x, x, x, attn_mask=mask)
    )


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, **settings)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


PADDING = torch.arange(6) >= torch.tensor([[6], [3]])
CAUSAL = torch.ones(6, 6, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"mask": CAUSAL, "src_key_padding_mask": PADDING}),
        ({}, {"mask": CAUSAL * 0.5}),  # the fused kernel reads this as boolean
    ],
)
def test_the_encoders_fast_path_is_lowered(settings, masks):
    model, x = encoder(**settings).eval(), torch.randn(2, 6, 16)
    with torch.no_grad():
        got, graphs = rewritten(lambda x: model(x, is_causal=False, **masks), x)
        assert_rounded(got, model(x, is_causal=False, **masks))
    assert graphs.dtypes("linear") + graphs.dtypes(SDPA) == [BF16] * 10
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("policy", ["default", long("autocast")])
def test_the_encoders_fast_path_runs_under_autocast_and_inductor(policy):
    model, x = encoder().eval(), torch.randn(2, 6, 16)
    with torch.no_grad():
        want = model(x)
        with torch.autocast("cpu"):
            got = compiled(model, inner="inductor", policy=policy)(x)
    assert 1e-5 < error(got, want) < 2e-2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("rule", "want"),
    [
        ({"module": "layers.0.linear1"}, [2]),
        ({"module": "layers.1.self_attn"}, [4, 5]),
        ({"module": "*.out_proj"}, [1, 5]),
        ({"module_type": "MultiheadAttention"}, [0, 1, 4, 5]),
    ],
)
def test_rules_reach_inside_fused_layers(rule, want, training):
    model, policy = encoder().train(training), Policy().with_rule(role="fp32", **rule)
    with torch.set_grad_enabled(training):
        _, graphs = rewritten(model, torch.randn(2, 6, 16), policy=policy)
    assert [i for i, dtype in enumerate(graphs.dtypes("linear")) if dtype == FP32] == want


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_fused_attention_op_is_lowered(need_weights):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 6, 16)
    weights = [layer.in_proj_weight, layer.in_proj_bias, *layer.out_proj.parameters()]

    def program(x):
        return torch._native_multi_head_attention(
            x, x, x, 16, 2, *weights, PADDING, need_weights, True, 1
        )

    with torch.no_grad():
        got, graphs = rewritten(lambda x: program(x)[: 1 + need_weights], x)
        assert_rounded(got, program(x)[: 1 + need_weights])
    assert graphs.dtypes("linear") == [BF16, BF16]


@pytest.mark.parametrize("training", [False, True])
def test_the_encoder_is_lowered_in_inference_mode(training):
    model, x = encoder().train(training), torch.randn(2, 6, 16)
    with torch.inference_mode():
        got, graphs = rewritten(model, x)
        assert_rounded(got, model(x))
    assert graphs.dtypes("linear") == [BF16] * 8


def test_a_transformer_trains():
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, activation="gelu", batch_first=True)
    reference, (x, y, probe) = copy.deepcopy(model), torch.randn(3, 2, 6, 16)
    for program in (compiled(model, inner="aot_eager", fullgraph=True), reference):
        program(x, y, tgt_mask=CAUSAL, tgt_is_causal=True).backward(probe)
    assert_rounded(*([p.grad for p in m.parameters()] for m in (model, reference)))


@pytest.mark.parametrize("inner", ["eager", long("inductor")])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(inner):
    bias = torch.randn(16, 16)

    def program(q, k, v):
        return flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score + bias[i, j])

    q, k, v = (torch.randn(1, 2, 16, 16) for _ in range(3))
    want = F.scaled_dot_product_attention(q, k, v, bias)
    assert_rounded(compiled(program, inner=inner)(q, k, v), want)
