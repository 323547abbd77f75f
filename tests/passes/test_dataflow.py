import cProfile
import functools
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from amp_fx import Policy, plan_of, rewrite
from amp_fx.passes.graph import examples, nodes
from amp_fx.passes.plan import dataflow
from tests import support
from tests.support import BF16, FP16, FP32, PINNED, TARGET, error, matrix_dtypes, planned
from tests.support.sensitive import CASES, HARMLESS

M, K = 128, 120  # lowering pays at these sizes, and K is too short for a long sum
rewritten = functools.partial(support.rewritten, check=False)  # it would mend what a rule misses


def first_matrix_op(program, rows=M, columns=K, **options):
    _, graphs = rewritten(program, torch.randn(rows, K), torch.randn(K, columns), **options)
    return next(d for op in ("matmul", "einsum") for d in graphs.decisions(op))


def both_upcast(x, w):
    return x.bfloat16().to(torch.float32) @ w.half().type(torch.float32)


def one_upcast(x, w):
    return x.bfloat16().to(torch.float32) @ w


def cast_to_what_it_is(x, w):
    return x.to(torch.float32) @ w


def commented(x, w):
    return x @ w  # was x.float() @ w, in decorate_fwd


def cast_to_match(x, w):
    return x.to(w.dtype) @ w


def upcast_and_cast_back(x, w):
    return x.to(torch.float32).softmax(-1).to(w.dtype) @ w


@pytest.mark.parametrize(
    ("rule", "program"),
    [
        ("angles", lambda x, w: torch.cat([x @ w] * 2, -1).t().mul(6.28).cos()),
        ("angles", lambda x, w: torch.polar(torch.ones(M, K), x @ w)),
        ("router_scores", lambda x, w: (x @ w).softmax(-1).topk(2).indices),
        ("router_scores", lambda x, w: ((x @ w).sigmoid() + w[0]).max(-1).indices),
        ("nearest", lambda x, w: (x @ w.repeat(1, 8)).argmin(-1)),
        ("index", lambda x, w: (x @ w).floor().long()),
        ("expanded_square", lambda x, w: w.square().sum(0) - 2 * x @ w),
        ("filter_difference", lambda x, w: x - x @ torch.ones(K, K) / K),
        ("stencil", lambda x, w: x @ torch.eye(K).diff() / 0.01),
        ("logarithm", lambda x, w: (x @ w).abs().log()),
        ("divisor", lambda x, w: x / (x @ w)),
        ("sampling_grid", lambda x, w: F.grid_sample(w[None, None], (x @ w).view(1, M, -1, 2))),
        ("coordinates", lambda x, w: x.view(-1, 2) @ w[:2, :2]),
        ("scaled_logits", lambda x, w: (x @ w / 0.05).softmax(-1)),
        ("factorized", lambda x, w: torch.linalg.pinv(x @ w)),
        ("factorized", lambda x, w: ((x @ w)[:4, :4].mul(-0.5).exp() + torch.eye(4)).slogdet()),
        ("widened_operand", lambda x, w: x.float().view(2, -1, K) @ w),
        ("widened_operand", both_upcast),
        ("no_contraction", lambda x, w: torch.einsum("i,j->ij", x[0], w[0])),
        ("no_contraction", lambda x, w: torch.einsum("bi,i->bi", x, w[0])),
    ],
)
@pytest.mark.filterwarnings("ignore:Default grid_sample")
def test_a_rule_keeps_matrix_work_in_float32(rule, program):
    decision = first_matrix_op(program)
    assert (decision.rule, decision.dtype) == (f"dataflow: {rule}", FP32)


@pytest.mark.parametrize(
    "program",
    [
        cast_to_match,
        cast_to_what_it_is,
        commented,
        upcast_and_cast_back,
        one_upcast,
        lambda x, w: (x > 0).float() @ w,
        lambda x, w: (F.gelu(x @ w) @ w).sin(),
        lambda x, w: torch.linalg.svdvals(F.gelu(x @ w) @ w),
        lambda x, w: (x @ w).max(-1).values,
        lambda x, w: (x @ w).sort().values,
        lambda x, w: torch.einsum("bi,ij", x, w),
        lambda x, w: (x @ w).clamp(0, 255).to(torch.uint8),
        lambda x, w: x / (1 + (x @ w).abs()),
    ],
)
def test_lookalikes_are_lowered(program):
    assert first_matrix_op(program).dtype == BF16


@pytest.mark.parametrize(
    ("rule", "program"),
    [
        ("long_sum", lambda x, w: (tall := x.repeat(4, 1)).T @ tall),
        ("late_scale", lambda x, w: x @ w / 64),
        ("large_operand", lambda x, w: x.expand(512, M, K).relu().sum(0) @ w),
        ("powers", lambda x, w: x.exp() @ w),
        ("underflow", lambda x, w: (x.abs() @ w).log()),
    ],
)
def test_a_range_rule_holds_in_fp16_alone(rule, program):
    decision = first_matrix_op(program, dtype=FP16)
    assert (decision.rule, decision.dtype) == (f"dataflow: {rule}", FP32)
    assert first_matrix_op(program, dtype=BF16).dtype == BF16


@pytest.mark.parametrize("pixels", [1000, 120_000])
def test_long_sums_that_are_added_before_they_are_averaged_stay_finite(pixels):
    def cost(logits, masks):
        hit, miss = F.softplus(-logits) * 1e6 / pixels, F.softplus(logits) * 1e6 / pixels
        return (hit @ masks.T + miss @ (1 - masks).T) / pixels

    args = torch.randn(8, pixels), (torch.rand(3, pixels) > 0.5).float()
    got, graphs = rewritten(cost, *args, dtype=FP16, target="mps")
    assert [d.decider for d in graphs.decisions("matmul")] == ["long_sum"] * 2
    assert error(got, cost(*args)) < 1e-5


def test_an_exported_graph_still_shows_float():
    class Both(torch.nn.Module):
        def forward(self, x):
            return x.float() @ x, (x + 1).to(torch.float32) @ (x + 2)

    gm = torch.export.export(Both(), (x := torch.randn(M, M),)).module()
    plan = plan_of(rewrite(gm, (x,), **PINNED))
    assert [d.dtype for d in plan.walk() if d.flops] == [FP32, BF16]


@pytest.mark.parametrize("first", [8, 600])
def test_a_dynamic_number_of_choices_is_protected_whatever_came_first(first):
    program, decisions = planned(lambda x, w: (x @ w).argmax(-1), dynamic=True)
    program(torch.randn(4, 16), torch.randn(16, first))
    assert [d.decider for d in decisions if d.op == "matmul"] == ["router_scores"]


def test_a_block_for_another_device_holds_under_autocast():
    model, args = CASES["cuda_guard_on_cpu"]()
    with torch.autocast("cpu"):
        _, graphs = rewritten(model, *args, cost_model=False)
    assert [(d.decider, d.dtype) for d in graphs.decisions("linear")] == [
        ("guarded", FP32),
        (None, BF16),
    ]


def test_a_model_with_16_bit_weights_is_protected_too():
    model, (x,) = CASES["sine_layer"]()
    program, _ = planned(model.bfloat16().eval(), cost_model=False)
    program(x.bfloat16())
    assert matrix_dtypes(program, x.bfloat16()) == [FP32, BF16]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_ordinary_attention_is_still_fused(dtype):
    model, args = HARMLESS["attention_scale"]()
    program, decisions = planned(model, dynamic=True, dtype=dtype, cost_model=False)
    program(*args)
    ran = [(d.op, d.role) for d in decisions if d.flops]
    assert ran == [("linear", "low"), ("scaled_dot_product_attention", "low"), ("linear", "low")]


def test_the_analysis_is_linear_in_the_graphs_size():
    def calls(layers):
        def stream(x, w):
            for _ in range(layers):
                x = x - x @ w * 0.5 + torch.cat([x[:2], x[2:] * x[:2]])
            return (x.sin() / x).log()

        gm = fx.symbolic_trace(stream)
        examples.ensure(gm, (torch.empty(4, 8), torch.empty(8, 8)))
        flow = dataflow.Flow(infos := nodes.describe_all(gm))
        matmuls = [info for info in infos.values() if info.op == "matmul"]
        with cProfile.Profile() as profile:
            for holds in (*dataflow.RULES, *dataflow.RANGE_RULES):
                for info in matmuls:
                    holds(info, flow)
        return pstats.Stats(profile).total_calls

    calls(1)  # imports and caches
    assert calls(80) < 4.4 * calls(20)


def test_a_covariance_stays_positive_definite():
    def whitening(x, w):
        features = x @ w
        return torch.linalg.cholesky(features.T @ features / len(x) + 1e-4 * torch.eye(256))

    x, w = torch.randn(M, 16), torch.randn(16, 256) / 4
    with pytest.raises(torch.linalg.LinAlgError), torch.autocast("cpu"):
        whitening(x, w)
    got, graphs = rewritten(whitening, x, w)
    assert graphs.dtypes("matmul") == [BF16, FP32]
    assert error(got @ got.T, whitening(x, w) @ whitening(x, w).T) < 2e-2


def test_a_vocabulary_is_no_router():
    assert first_matrix_op(lambda x, w: (x @ w).argmax(-1), columns=4096).dtype == BF16


@pytest.mark.parametrize("policy", ["autocast", Policy().with_rule(op="matmul", role="low")])
def test_a_users_rule_or_an_autocast_policy_comes_first(policy):
    assert first_matrix_op(lambda x, w: (x @ w).sin(), policy=policy).dtype == BF16


def added_in_place(x, w):
    stream = x.clone()
    stream += x @ w
    return F.layer_norm(stream, (K,))


@pytest.mark.parametrize(
    ("role", "program"),
    [
        ("low_inputs", lambda x, w: F.layer_norm(x + F.dropout(x @ w + w[0]), (K,))),
        ("low_inputs", lambda x, w: (x + (x @ w).view(-1, K) * 0.2).float().pow(2).mean(-1)),
        ("low_inputs", lambda x, w: x @ w + x.tanh() + x),
        ("low_inputs", added_in_place),
        ("low", lambda x, w: F.layer_norm(x @ w + w[0], (K,))),
        ("low", lambda x, w: (x @ w + x).softmax(-1)),
        ("low", lambda x, w: (x @ w) * x + x),
        ("low", lambda x, w: x + F.gelu(x @ w)),
    ],
)
def test_an_fp16_write_into_a_residual_stream_is_not_downcast(role, program):
    assert first_matrix_op(program, rows=2048, dtype="fp16", target="cuda:sm_90").role == role


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bf16"},
        {"target": TARGET},
        {"target": "mps"},
        {"policy": "autocast"},
        {"policy": Policy().with_rule(op="matmul", role="low")},
    ],
    ids=str,
)
def test_a_residual_write_is_low_where_more_is_needless_slow_or_unwanted(options):
    options = {"dtype": "fp16", "target": "cuda:sm_90"} | options
    assert first_matrix_op(lambda x, w: x + x @ w, rows=2048, **options).role == "low"
