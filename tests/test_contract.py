"""Rounding changes, meaning does not: dtypes, aliasing, mutation, hooks and strides."""

import contextlib
import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_fx import AmpFxWarning, Policy, explain
from tests.support import (
    BF16,
    FP16,
    FP32,
    PINNED,
    assert_rounded,
    compiled,
    matrix_dtypes,
    rewritten,
)
from tests.support.slices import long

N = 128  # at this size every matmul pays for its casts
everywhere = pytest.mark.parametrize("policy", ["default", "autocast"])


@pytest.fixture
def x():
    return torch.randn(N, N)


@pytest.fixture
def w():
    return torch.randn(N, N) / 4


@pytest.mark.parametrize("inner", ["eager", "aot_eager", "inductor"])
def test_outputs_parameters_and_gradients_keep_their_dtypes(inner, x):
    model = nn.Sequential(nn.Linear(N, 2 * N), nn.GELU(), nn.Linear(2 * N, N))
    reference = copy.deepcopy(model)
    got, want = compiled(model, inner=inner)(x), reference(x)
    assert_rounded(got, want)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_rounded([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert {p.dtype for p in model.parameters()} == {FP32}


def test_inductor_runs_forward_and_backward_in_16_bits(x):
    step = compiled(nn.Sequential(nn.Linear(N, 2 * N), nn.Linear(2 * N, N)), inner="inductor")
    step(x).sum().backward()
    assert matrix_dtypes(lambda: step(x).sum().backward()) == [BF16] * 5


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64])
def test_other_dtypes_are_untouched(dtype, x):
    x = (x * 10).to(dtype)
    assert torch.equal(compiled(lambda x: x @ x + 1)(x), x @ x + 1)


@pytest.mark.parametrize(("weights", "option"), [(BF16, FP16), (FP16, BF16)])
@everywhere
def test_16_bit_weights_are_not_converted(policy, weights, option, x):
    model = nn.Sequential(nn.Linear(N, N), nn.LayerNorm(N), nn.Linear(N, N)).to(weights)
    with pytest.warns(AmpFxWarning, match="weights are already") as caught:
        got = compiled(model, dtype=option, policy=policy)(x.to(weights))
    assert torch.equal(got, model(x.to(weights)))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
def test_16_bit_weights_are_not_converted_under_autocast_either(x):
    program = compiled(nn.Linear(N, N).half())
    with torch.autocast("cpu", BF16):
        assert program(x).dtype == BF16
        assert matrix_dtypes(program, x) == [FP16]


@everywhere
def test_outputs_that_alias_each_other_still_do(policy, x, w):
    def program(x, w):
        h = x @ w
        return h, h.t(), h[:, ::2], h.float(), h.chunk(2)[1], h[0].expand(3, N)

    got = compiled(program, policy=policy)(x, w)
    assert_rounded(got, program(x, w))
    got[0].zero_()
    assert not any(view.any() for view in got)


@everywhere
def test_outputs_that_were_copies_do_not_alias(policy, x, w):
    def program(x, w):
        h = x @ w
        return h.bfloat16(), h.bfloat16(), h.t().contiguous(), h

    got = compiled(program, policy=policy)(x, w)
    assert len({t.data_ptr() for t in got}) == 4


def write_through_view(x, w):
    h = x @ w
    h[0].mul_(3)
    h.t()[1] = 7.0
    return h @ w, h, h[0]


def write_after_read(x, w):
    h = x @ w
    before = h.exp().log() @ w
    h.add_(x)
    return before, h.exp().log() @ w


def write_to_input(x, w):
    before = x @ w
    x.copy_(before)
    return x @ w, x


def write_to_noop_cast(x, w):
    h = x @ w
    h.float().mul_(2)
    return h


def write_to_real_cast(x, w):
    h = x @ w
    low = h.bfloat16().zero_()
    return h @ w, low


def write_to_contiguous_copy(x, w):
    h = (x @ w)[:, ::2]
    return h.contiguous().exp_().log(), h.sum(0)


def write_through_data(x, w):
    h = x @ w
    h.data.clamp_(min=0)
    return h @ w


def reshape_in_place(x, w):
    h = x.repeat(1, 2).t()[::2] @ w
    h.unsqueeze_(0)
    return h @ w


def reshape_a_view_in_place(x, w):
    h = (x[:96] @ w).t()
    h.unsqueeze_(0)
    return h.transpose_(1, 2), h @ w


def write_with_flag(x, w):
    h = x @ w
    F.leaky_relu(h, 0.1, True)
    return h


def write_with_out(x, w):
    h = x @ w
    torch.add(x, h, out=h)
    return h @ w


def write_under_no_grad(x, w):
    h = x @ w
    with torch.no_grad():
        h.clamp_(min=0)
    return h


@pytest.mark.parametrize(
    "program",
    [
        write_through_view,
        write_after_read,
        write_to_input,
        write_to_noop_cast,
        write_to_real_cast,
        write_to_contiguous_copy,
        write_through_data,
        reshape_in_place,
        reshape_a_view_in_place,
        write_with_flag,
        write_with_out,
        write_under_no_grad,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@everywhere
def test_writes_are_seen_as_they_were(policy, mode, program, x, w):
    with mode():
        got = compiled(program, policy=policy)(x.clone(), w)
        assert_rounded(got, program(x.clone(), w))


@pytest.mark.parametrize(
    "operand",
    [
        lambda: torch.randn(1, 4, 1, N).expand(2, 4, 48, N),
        lambda: torch.randn(2, 4, 48, 2 * N)[..., ::2],
        lambda: torch.randn(2, 48, 4, 2 * N).transpose(1, 2)[..., ::2],
        lambda: torch.randn(2, 48, 1, 4).permute(0, 3, 1, 2).expand(2, 4, 48, N),
    ],
)
@everywhere
def test_strides_survive_the_cast_of_an_expanded_or_stepped_input(policy, operand, w):
    def program(x, w, kernel):
        attended = F.scaled_dot_product_attention(x, x, x)
        return attended, F.conv2d(x, kernel), x @ w, (w @ w)[:48].expand(2, 4, 48, N) * x

    args = operand(), w, torch.randn(16, 4, 1, 1)
    got, graphs = rewritten(program, *args, policy=policy, cost_model=False)  # to cast them all
    assert_rounded(got, program(*args))
    assert {*graphs.dtypes("conv2d"), *graphs.dtypes("matmul")} == {BF16}


@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_tensor_hook_sees_the_whole_float32_gradient(inner, x, w):
    def program(x, w):
        h = x @ w
        h.register_hook(lambda grad: grad * (2 if grad.dtype == FP32 else 0))
        return h @ w.detach() + h

    w.requires_grad_()
    grads = [
        torch.autograd.grad(f(x, w).sum(), w) for f in (compiled(program, inner=inner), program)
    ]
    assert_rounded(*grads)


def test_module_hooks_see_traced_dtypes(x):
    model, seen = nn.Sequential(nn.Linear(N, N), nn.Linear(N, N)), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    compiled(model)(x)
    model(x)
    assert_rounded(*seen)


def test_a_cast_made_without_grad_is_not_reused_with_grad(x, w):
    def program(x, w):
        with torch.no_grad():
            target = x @ w
        with torch.enable_grad():
            return x @ w * target

    w.requires_grad_()
    with torch.no_grad():
        got, want = compiled(program)(x, w), program(x, w)
    assert_rounded(*(torch.autograd.grad(out.sum(), w) for out in (got, want)))


def test_a_weight_changed_behind_autograds_back_is_seen(x):
    model = nn.Linear(N, N, bias=False)
    program = compiled(model, inner="aot_eager")
    first = program(x)
    model.weight.data.mul_(2)
    assert torch.equal(program(x), first * 2)


def test_gradients_of_a_much_used_activation_are_summed_in_float32(w):
    def program(seed, w, steps):
        weight = seed @ w
        return torch.stack([step @ weight for step in steps.unbind(0)])

    seed, steps = torch.randn(N, N, requires_grad=True), torch.full((400, 1, N), 1.0)
    lowered = compiled(program, cost_model=False)  # a step of one row never pays
    grads = [torch.autograd.grad(f(seed, w, steps).sum(), seed) for f in (lowered, program)]
    assert_rounded(*grads)


def test_a_cast_or_a_dtype_argument_fixes_the_dtype(x, w):
    def program(x, w):
        half = (x @ w).half()
        return half * 2, (x @ w).softmax(-1, dtype=FP32) @ w, (x @ w).sum(dtype=torch.float64)

    policy = Policy().with_rule(op="softmax", role="low")
    got, graphs = rewritten(program, x, w, policy=policy)
    assert_rounded(got, program(x, w))
    assert (graphs.dtypes("mul"), graphs.dtypes("softmax")) == ([FP16], [FP32])


@pytest.mark.parametrize("ambient", [False, True])
def test_type_as_gives_the_traced_dtype_of_its_argument(ambient, x, w):
    def program(x, w):
        scores = x @ w
        return x.half().type_as(scores), (scores * 2).float().softmax(-1).type_as(scores * 2) @ w

    with torch.autocast("cpu") if ambient else contextlib.nullcontext():
        assert_rounded(compiled(program, dtype=FP16)(x, w), program(x, w), 5e-2)


def test_a_rule_cannot_cause_a_dtype_error(x, w):
    def program(x, w):
        return torch.linalg.inv(x @ w + 120 * torch.eye(N)), torch.cdist(x @ w, w)

    policy = Policy().with_rule(op="linalg.inv", role="low").with_rule(op="cdist", role="follow")
    got, graphs = rewritten(program, x, w, policy=policy)
    assert_rounded(got, program(x, w))
    assert "16-bit kernels" in graphs.decisions("linalg_inv")[0].reason


def test_functorch_transforms(x, w):
    def program(x, w):
        return torch.func.vmap(torch.func.grad(lambda w, rows: (rows @ w).tanh().sum()), (None, 0))(
            w, x
        )

    x = torch.stack([x, x.t()]) / 4
    assert_rounded(compiled(program, inner="aot_eager", fullgraph=True)(x, w), program(x, w))


def test_jagged_tensors(w):
    x = torch.nested.nested_tensor([torch.randn(90, N), torch.randn(70, N)], layout=torch.jagged)

    def program(x, w):
        return F.linear(F.linear(x, w).relu(), w).values()

    assert_rounded(compiled(program, inner="aot_eager", fullgraph=True)(x, w), program(x, w))


def test_data_dependent_sizes(x, w):
    def program(x, w):
        return (x[x[:, 0] > 0] @ w).relu() @ w

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = compiled(program, inner="aot_eager", fullgraph=True)(x, w)
    assert_rounded(got, program(x, w))


def test_a_compile_keeps_no_local_of_its_caller_alive():
    def train(model):
        large = torch.ones(3)
        gone = weakref.ref(large)
        compiled(model)(torch.ones(N, N))
        del large
        return gone() is None

    def configure(model):
        settings = locals()
        compiled(model)(torch.ones(N, N))
        return "model" in settings

    assert train(torch.nn.Linear(N, N)) and configure(torch.nn.Linear(N, N + 1))


def test_double_backward_works_where_the_inner_backend_has_it(x, w):
    def penalty(program):
        (slope,) = torch.autograd.grad(
            program(x.requires_grad_(), w.requires_grad_()), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), w)

    def program(x, w):
        return (x @ w / 3).tanh().sum()

    assert_rounded(penalty(compiled(program)), penalty(program))
    for unable in (
        torch.compile(program, backend="aot_eager"),
        compiled(program, inner="aot_eager"),
    ):
        with pytest.raises(RuntimeError):
            penalty(unable)


def test_a_compile_leaves_the_locals_of_a_calling_module_alone():
    class Outer(nn.Module):
        def forward(self, x):
            seen = locals()
            compiled(torch.nn.Linear(N, N))(x)
            return "x" in seen

    assert Outer()(torch.ones(N, N))


@pytest.mark.parametrize("writes", [long(False), True])
def test_a_long_chain_of_views(writes):
    def last_rows(x, weight):
        rest = x @ weight
        for _ in range(600):
            rest = rest[1:]
        return rest.mul_(2) if writes else rest

    args = torch.randn(640, N), torch.randn(N, N)
    report = explain(last_rows, args, **PINNED)
    assert report.coverage == 1 and report.graphs[0].casts
    assert_rounded(compiled(last_rows)(*args), last_rows(*args))
