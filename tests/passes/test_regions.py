"""Autocast around the call and inside the model."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode

import amp_fx
from amp_fx import AmpFxWarning, Policy
from tests.support import BF16, FP16, FP32, Graphs, error, matrix_dtypes
from tests.support.no_cost_model import compiled, rewritten

inners = pytest.mark.parametrize("inner", ["eager", "aot_eager", "inductor"])


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))


def warm_matrix_dtypes(program, *args):
    program(*args)
    return matrix_dtypes(program, *args)


def test_inner_blocks_disable_and_pick_the_dtype():
    def program(x):
        x = x @ x
        with torch.autocast("cpu", enabled=False):
            x = x @ x
            with torch.autocast("cpu", FP16):
                x = (x @ x).float()
            x = x @ x
        return x @ x

    assert warm_matrix_dtypes(compiled(program, dtype=BF16), torch.eye(4)) == [
        BF16,
        FP32,
        FP16,
        FP32,
        BF16,
    ]


def guarded_for_cuda(x):
    with torch.autocast("cuda", enabled=False):
        x = x @ x
        with torch.autocast("cpu"):
            x = (x @ x).to(x.dtype)
    return x @ x


@pytest.mark.parametrize(
    ("policy", "first"),
    [("default", FP32), ("autocast", BF16), (Policy().with_rule(op="matmul", role="low"), BF16)],
)
def test_a_disabled_block_for_another_device_is_honoured_by_default(policy, first):
    program = compiled(guarded_for_cuda, dtype=BF16, policy=policy)
    assert warm_matrix_dtypes(program, torch.eye(4)) == [first, BF16, BF16]


def test_a_disabled_block_around_the_call_keeps_the_program_as_traced():
    model, x = mlp(), torch.randn(4, 8)
    program = compiled(model)
    for _ in range(2):
        assert warm_matrix_dtypes(program, x) == [BF16, BF16]
        with torch.autocast("cpu", enabled=False):
            assert torch.equal(program(x), model(x))


@pytest.mark.parametrize("inside_first", [True, False])
def test_a_graph_break_in_a_callee_does_not_hide_a_disabled_block(inside_first):
    def callee(x):
        torch._dynamo.graph_break()
        return x @ x

    def guarded(x):
        with torch.autocast("cpu", enabled=False):
            return callee(x)

    def program(x):
        return (guarded(x), callee(x)) if inside_first else (callee(x), guarded(x))

    want = [FP32, BF16] if inside_first else [BF16, FP32]
    assert warm_matrix_dtypes(compiled(program), torch.eye(4)) == want


@pytest.mark.parametrize(("option", "want"), [(None, FP16), ("bf16", BF16)])
def test_ambient_autocast_gives_the_default_dtype(option, want):
    program, x = compiled(mlp(), dtype=option), torch.randn(4, 8)
    with torch.autocast("cpu", FP16):
        assert warm_matrix_dtypes(program, x) == [want, want]
        assert program(x).dtype == FP16
        assert torch.is_autocast_enabled("cpu")
        assert torch.get_autocast_dtype("cpu") == FP16
    assert not torch.is_autocast_enabled("cpu")


@inners
def test_a_rule_holds_under_ambient_autocast_in_forward_and_backward(inner):
    program = compiled(mlp(), inner=inner, policy=Policy().with_rule(module="2", role="fp32"))

    def step():
        with torch.autocast("cpu"):
            out = program(torch.randn(4, 8))
        assert out.dtype == BF16
        out.sum().backward()

    ran = warm_matrix_dtypes(step)
    assert ran[:2] == [BF16, FP32]
    assert sorted(ran[2:], key=str) == [BF16, FP32, FP32]  # Inductor reorders the backward


def test_nothing_is_downcast_between_fp32_nodes_and_the_plan_names_the_cast_output():
    model, x = mlp(), torch.randn(4, 8)
    with torch.autocast("cpu"):
        got, graphs = rewritten(model, x, policy=Policy().with_rule(role="fp32"))
    assert torch.equal(got, model(x).bfloat16())
    assert "rounded to autocast's dtype" in amp_fx.plan_of(graphs[0]).decisions[-1].reason


@inners
def test_kept_nodes_still_get_autocasts_casts(inner):
    def program(x, w):
        return F.prelu(x @ w, w[0]) @ w  # the default table does not list prelu

    x, w = torch.randn(2, 8, 8)
    with torch.autocast("cpu"):
        got, want = compiled(program, inner=inner)(x, w), program(x, w)
    assert got.dtype == want.dtype
    assert error(got, want) < 1e-2


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_the_backward_of_a_disabled_block_stays_float32_under_ambient_autocast(inner):
    def program(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w * 500

    x, w = torch.randn(8, 8) * 300, torch.randn(8, 8, requires_grad=True)
    with torch.autocast("cpu", FP16):
        out = compiled(program, inner=inner)(x, w)
    assert error(*(torch.autograd.grad(y.sum(), w) for y in (out, program(x, w)))) < 1e-5
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


def test_compiled_autograd_leaves_the_backward_of_float32_work_alone():
    x, w = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    with torch._dynamo.compiled_autograd._enable(lambda gm: compiled(gm)):
        (x @ w).backward(x)
    assert error(w.grad, x.t() @ x) < 1e-6


def test_uncaptured_code_gets_stock_autocast():
    @torch.compiler.disable
    def hidden(x):
        return x @ x

    program = compiled(lambda x: hidden(x @ x) @ x, policy=Policy().with_rule(role="fp32"))
    with torch.autocast("cpu"):
        assert warm_matrix_dtypes(program, torch.eye(4)) == [FP32, BF16, FP32]


def test_a_custom_fwd_body_stays_as_traced_across_a_graph_break():
    class Gram(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=FP32)
        def forward(ctx, x):
            torch._dynamo.graph_break()
            return x @ x

    x = torch.eye(4, requires_grad=True)
    assert warm_matrix_dtypes(compiled(lambda x: Gram.apply(x) @ x), x) == [FP32, BF16]


def two_devices(**options):
    def program(a, b):
        return a @ a, b @ b

    with FakeTensorMode():
        args = torch.empty(4, 4), torch.empty(4, 4, device="cuda")
    plan = amp_fx.plan_of(amp_fx.rewrite(fx.symbolic_trace(program), args, **options))
    return [d.dtype for d in plan.decisions if d.op == "matmul"]


def test_each_device_has_its_own_default_dtype_and_rules():
    assert two_devices(cost_model=False, policy="autocast") == [BF16, FP16]
    policy = Policy().with_rule(device="cuda", role="fp32")
    assert two_devices(cost_model=False, policy=policy) == [BF16, FP32]


def test_each_device_reads_its_own_autocast_state():
    with torch.autocast("cpu", FP16):
        torch.set_autocast_dtype("cuda", BF16)
        try:
            assert two_devices(cost_model=False) == [FP16, BF16]
        finally:
            torch.set_autocast_dtype("cuda", FP16)


def two_graphs(x):
    x = x @ x
    torch._dynamo.graph_break()
    return x @ x


def test_training_on_a_card_with_only_fp16_warns_once_for_all_graphs():
    with pytest.warns(AmpFxWarning, match="GradScaler") as caught:
        compiled(two_graphs, target="cuda:sm_75")(torch.eye(4, requires_grad=True))
    assert sum(w.category is AmpFxWarning for w in caught) == 1


@pytest.mark.parametrize(
    ("options", "training"), [({}, False), ({"dtype": "fp16"}, True), ({"dtype": "bf16"}, True)]
)
def test_no_warning_for_inference_or_a_chosen_dtype(options, training):
    graphs = Graphs()
    with warnings.catch_warnings(action="error", category=AmpFxWarning):
        compiled(two_graphs, target="cuda:sm_75", inner=graphs, **options)(
            torch.eye(4, requires_grad=training)
        )
    assert FP32 not in graphs.dtypes("matmul")


def test_slow_hardware_stays_in_float32_and_says_so_once():
    x = torch.randn(4, 4)
    with pytest.warns(AmpFxWarning, match="cpu:avx512_bf16 has no fast float16") as caught:
        got = compiled(two_graphs, cost_model=True, dtype="fp16", target="cpu:avx512_bf16")(x)
    assert torch.equal(got, two_graphs(x))
    assert sum(w.category is AmpFxWarning for w in caught) == 1


@pytest.mark.parametrize("policy", ["autocast", Policy().with_rule(op="matmul", role="low")])
def test_a_rule_or_an_autocast_policy_overrides_the_cost_model(policy):
    _, graphs = rewritten(
        two_graphs, torch.eye(4), cost_model=True, target="cpu:avx2", policy=policy
    )
    assert graphs.dtypes("matmul") == [BF16, BF16]
