"""The first call's check repairs a ruined graph, spares a healthy one, and leaves no trace."""

import contextlib
import copy
import gc
import math
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import AmpFxWarning, Policy
from amp_fx.observe import effects, forward, metrics, record
from tests.support import BF16, FP16, FP32, Kernels, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.ruined import CASES, mlp
from tests.support.slices import long, sliced

pytestmark = pytest.mark.filterwarnings("error::amp_fx.AmpFxWarning")
TARGETS = {"fp8": "cuda:sm_90"}
IN_CI = ("total_energies", "overflow_before_a_norm", "student_minus_teacher", "one_loud_feature")


@pytest.fixture
def checks(monkeypatch):
    """The check of each graph that is compiled."""
    made = []
    monkeypatch.setattr(record, "ON_COMPILE", [lambda compile_: made.append(compile_.check)])
    return made


def repairs(match="It now runs that way"):
    return pytest.warns(AmpFxWarning, match=match)


class Offset(nn.Module):
    """Its first layer is ruined by inputs near 300, and its second is ordinary."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 16), nn.BatchNorm1d(16)
        self.drop, self.second = nn.Dropout(dropout), nn.Linear(16, 8)

    def forward(self, x):
        return self.second(self.drop(self.norm(self.first(x))))


def far(rows=32):
    return 300 + torch.randn(rows, 8)


# ---------------------------------------------------------------- repairs


@pytest.mark.parametrize("name", sliced(CASES, IN_CI))
def test_a_ruined_program_is_repaired_and_its_ordinary_layer_stays_lowered(name, checks):
    build, dtype = CASES[name]
    model, args = build()
    mark = {"int8": 0.2, "fp8": 0.4}.get(dtype, 0.05)
    with warnings.catch_warnings(record=True, action="always") as said, torch.no_grad():
        got = compiled(model, dtype=dtype, target=TARGETS.get(dtype))(*args)
    ((check,), want) = checks, model(*args)
    assert sum("against float32" in str(each.message) for each in said) == 1
    assert check.before > mark > metrics.error(got, want)
    assert metrics.error(got[1], want[1]) > 1e-4


@pytest.mark.parametrize("name", sliced(CASES, ["regression_residual"]))
def test_a_tolerance_is_met(name):
    build, dtype = CASES[name]
    model, args = build()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        got = compiled(model, dtype=dtype, target=TARGETS.get(dtype), tolerance=5e-3)(*args)
    assert metrics.error(got, model(*args)) <= 5e-3


def test_the_warning_gives_the_errors_the_op_the_line_and_a_policy_that_repeats_the_plan():
    model, x = Offset(), far()
    text = r"is 0\.\d+, .* linear in first at \S+test_check.py:\d+ .* it is 0\.00\d+\."
    with repairs(text) as said:
        got = (program := compiled(model))(x)
    assert matrix_dtypes(program, x) == [FP32, BF16]
    policy = eval(str(said[0].message).partition("policy=")[2], {"amp_fx": amp_fx})
    assert torch.equal(compiled(model, policy=policy, check=False)(x), got)


@pytest.mark.parametrize(
    "options",
    [
        {"check": False},
        {"policy": "autocast"},
        {"policy": Policy().with_rule(module="first", role="low")},
    ],
    ids=["check=False", "autocast", "a low rule"],
)
def test_the_users_choice_stands(options):
    assert matrix_dtypes(compiled(Offset(), **options), far()) == [BF16, BF16]


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
@pytest.mark.parametrize("dynamic", [True, long(False)])
def test_training_with_dropout_and_dynamic_sizes(inner, dynamic, checks):
    model = Offset(dropout=0.5)
    program = compiled(model, inner=inner, dynamic=dynamic)
    with repairs():
        program(far()).square().sum().backward()
    assert checks[0].after < 0.01 and model.first.weight.grad.isfinite().all()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert matrix_dtypes(program, far(20 if dynamic else 32)) == [FP32, BF16]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_inference_mode_and_autocast(mode):
    model, x = Offset(), far()
    with mode(), repairs():
        got = compiled(model)(x)
    assert metrics.error(got, model(x)) < 0.01


def test_16_bit_weights_are_measured_against_float32():
    model, x = nn.Sequential(nn.Linear(8, 600), nn.Softmax(-1)).bfloat16(), torch.randn(8, 8)
    model[0].bias.data += 200
    with torch.no_grad(), repairs():
        got = compiled(model)(x.bfloat16())
    assert got.dtype == BF16 and metrics.error(got, model.float()(x.bfloat16().float())) < 0.02


def test_amp_fx_compile_repairs():
    model, x = Offset(), far()
    want = model(x)
    with repairs():
        assert metrics.error(amp_fx.compile(model, cost_model=False, inner="eager")(x), want) < 0.01


@pytest.mark.long
def test_a_package_is_repaired(tmp_path):
    model, (x, other) = CASES["logits_with_a_common_offset"][0]()
    with repairs():
        path = amp_fx.package(model, (x, other), tmp_path / "model.pt2", cost_model=False)
    got, want = torch._inductor.aoti_load_package(path)(x, other), model(x, other)
    assert 1e-4 < metrics.error(got, want) < 0.01


def test_rewrite_checks_an_exported_graph_only_with_a_tolerance():
    model, x = Offset(), far()
    gm = torch.export.export(model, (x,)).module()
    with repairs():
        repaired = amp_fx.rewrite(gm, (x,), cost_model=False, tolerance=0.02)
    assert model.norm.num_batches_tracked == 0
    assert matrix_dtypes(repaired, x) == [FP32, BF16]
    assert matrix_dtypes(amp_fx.rewrite(gm, (x,), cost_model=False), x) == [BF16, BF16]


def test_a_rule_for_a_shared_graph_reaches_all_its_blocks():
    class Broken(Offset):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x) + 300

    model, x = nn.Sequential(Broken(), Broken()), far()
    with repairs():
        assert matrix_dtypes(compiled(model), x) == [FP32, BF16] * 2


def test_a_float16_value_near_overflow_is_raised_before_it_overflows():
    model, x = mlp(8, 8, 8, activation=lambda: nn.LayerNorm(8)), torch.randn(16, 8)
    model[0].weight.data *= 1e4
    program = compiled(model, dtype="fp16")
    with repairs("nearly overflows in float16"):
        program(x)
    assert matrix_dtypes(program, x) == [FP32, FP16] and program(6 * x).isfinite().all()


def test_a_tolerance_that_float32_cannot_meet_is_reported():
    with torch.autocast("cpu"), repairs("not met: with every op .* 16-bit outputs"):
        compiled(mlp(8, 8, 8), tolerance=1e-5)(torch.randn(16, 8))


def test_a_tiny_tolerance_gives_float32():
    model, x = mlp(8, 8, 8), torch.randn(16, 8)
    with repairs():
        assert torch.equal(compiled(model, tolerance=1e-7)(x), model(x))


# ---------------------------------------------------------------- healthy programs


def test_a_healthy_model_gets_the_unchecked_plan_and_later_calls_run_nothing_more(checks):
    model, x, ran = Offset(), torch.randn(32, 8), []
    for check in (True, False):
        (program := compiled(model, check=check))(x)
        with Kernels() as kernels:
            program(x)
        ran.append(kernels.calls)
    assert ran[0] == ran[1] and [each.verdict for each in checks] == ["passed", "off"]


def test_an_error_from_no_op_in_particular_is_left_alone(checks):
    layers = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(14)]
    model = nn.Sequential(*[layer for group in layers for layer in group])
    assert set(matrix_dtypes(compiled(model), torch.randn(32, 32))) == {BF16}
    assert checks[0].verdict == "unrepaired" and checks[0].before > 0.05


def test_a_mean_that_is_near_zero_by_chance_is_left_alone(checks):
    layer, x = nn.Linear(8, 8), torch.randn(64, 8)
    layer.bias.data -= layer(x).mean().item() - 1e-6
    got = compiled(lambda x: -layer(x).mean() / 2)(x)
    assert metrics.error(got, -layer(x).mean() / 2) > 1 and checks[0].verdict == "passed"


def test_a_flipped_near_tie_is_left_alone(checks):
    router, table, x = mlp(8, 8, 1), torch.randn(2, 4), torch.randn(64, 8)

    def program(x, edge):
        scores = router(x)[:, 0]
        return table[(scores > edge).long()], scores

    lowered = compiled(program, check=False)(x, torch.tensor(0.0))[1]
    edge = (lowered[0] + router(x)[0, 0]).detach() / 2
    assert metrics.error(compiled(program)(x, edge), program(x, edge)) > 0.05
    assert checks[1].verdict == "passed"


# ---------------------------------------------------------------- no trace


class Stateful(Offset):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.table = nn.Embedding(4, 8, max_norm=0.5)
        self.average, self.calls = nn.Parameter(torch.ones(8), requires_grad=False), 0
        self.register_buffer("cache", torch.zeros(4, 32, 8))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x, alias):
        x.add_(torch.randn_like(x))
        y = super().forward(alias) + self.table(self.position + 1)
        y.register_hook(lambda gradient: 2 * gradient)
        self.cache.index_copy_(0, self.position, y.detach()[None])
        self.position += 1
        self.average.data.mul_(0.5)
        self.calls += 1
        return y


@pytest.mark.parametrize("copies_small_inputs", [True, False])
def test_it_leaves_no_trace(copies_small_inputs, checks, monkeypatch):
    if not copies_small_inputs:
        monkeypatch.setattr(forward, "_ALWAYS_COPIED_BYTES", 0)
    model, x = Stateful(), far()

    def state_after(**options):
        own, given = copy.deepcopy(model), x.clone()
        torch.manual_seed(1)
        (y := compiled(own, **options)(given, given[:])).sum().backward()
        gradients = [weight.grad for weight in own.parameters()]
        versions = [t._version for t in (given, *own.buffers(), *own.parameters())]
        return y, given, own.state_dict(), own.calls, gradients, versions, torch.get_rng_state()

    with repairs():
        checked = state_after()
    plain = state_after(check=False, policy=checks[0].policy(Policy()))
    torch.testing.assert_close(checked, plain, rtol=0, atol=0)


def test_a_custom_op_runs_once(checks):
    calls = []

    @torch.library.custom_op("check_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    model = Offset()
    with torch.no_grad():
        compiled(lambda x: counted(model(x)))(far())
        assert len(calls) == 1 and checks[0].verdict == "skipped"
        with repairs("not checked .* check_test::counted, whose side effects are not known"):
            compiled(lambda x: counted(model(x)), tolerance=0.01)(far())


def test_an_autograd_function_that_dynamo_does_not_trace_runs_once(checks):
    calls = []

    @torch.compiler.allow_in_graph
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.extend([1] * amp_fx.compat.has_data(x))
            return x.clone()

    model = Offset()
    compiled(lambda x: Counted.apply(model(x)))(far())
    assert len(calls) == 1 and "side effects are not known" in checks[0].reason


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, RuntimeError])
def test_a_check_that_fails_is_skipped_and_leaves_every_mode(failure, checks, monkeypatch):
    def fail(op, args, kwargs):
        if op == "tanh":
            raise failure("no room")
        return args, kwargs

    def program(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return torch.func.vmap(lambda row: (row @ x.T).tanh())(x)

    monkeypatch.setattr(forward.dropout, "without", fail)
    x = torch.randn(8, 8)
    assert metrics.error(compiled(program)(x), program(x)) < 0.02
    assert checks[0].verdict == "skipped"
    assert ("memory" if failure is torch.OutOfMemoryError else "no room") in checks[0].reason
    assert torch.is_grad_enabled() and not amp_fx.compat.autocast_depth()
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_a_value_too_large_for_memory_is_not_computed(checks, monkeypatch):
    monkeypatch.setattr(effects, "_SMALL_BYTES", 0)
    monkeypatch.setattr(effects, "_free_bytes", lambda device: 1e5)
    model = Offset()
    with torch.no_grad(), repairs():
        compiled(lambda x: ((y := model(x))[:, None] * y).sum(0))(far())
    assert "measured only up to mul" in checks[0].reason


def gradient_of_a_field(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)


def conditional(model, x):
    return torch.cond(x.sum() > 0, lambda x: model(x), lambda x: -model(x), (x,))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def custom_function(model, x):
    return Reversed.apply(model(x))


def nested_region(model, x):
    block = torch.compiler.nested_compile_region(lambda x: model(x))
    return block(block(x))


def checkpointed_dropout(model, x):
    return checkpoint(lambda x: F.dropout(model(x)), x, use_reentrant=False)


def attention_with_dropout(model, x):
    h = model(x)[None, None]
    return F.scaled_dot_product_attention(h, h, h, dropout_p=0.5) + torch.randn(8)


def only_writes(model, x):
    x.copy_(model(x).detach())


@pytest.mark.parametrize(
    "program",
    [
        *(gradient_of_a_field, conditional, custom_function, nested_region),
        *(checkpointed_dropout, attention_with_dropout, only_writes),
    ],
)
def test_these_are_measured(program, checks):
    compiled(program)(mlp(8, 8, 8), torch.randn(16, 8))
    measured = [each for each in checks if each.verdict != "off"]
    assert [(each.verdict, each.reason) for each in measured] == [("passed", "")]
    assert 1e-4 < measured[0].before < 0.02


# ---------------------------------------------------------------- warm-ups


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_the_first_real_call_after_a_warm_up_is_checked(inner, checks):
    model, x = Offset(), far()
    program = compiled(model, inner=inner)
    for _ in range(3):
        program(torch.zeros(32, 8))
    assert [each.verdict for each in checks] == ["pending"]
    with repairs() as said:
        first, second = program(x), program(x)
    assert len(said) == 1 and [each.verdict for each in checks] == ["repaired"] * 2
    assert model.norm.num_batches_tracked == 5
    assert metrics.error([first, second], [model(x)] * 2) < 0.01
    (first + second).sum().backward()
    assert matrix_dtypes(program, x) == [FP32, BF16]


def test_a_healthy_model_is_not_compiled_again_after_a_warm_up(checks):
    table, model = nn.Embedding(16, 8), Offset()
    program = compiled(lambda ids, positions: model(table(ids) + table(positions)))
    program(torch.ones(16, dtype=torch.long), torch.arange(16))
    assert checks[0].verdict == "pending"
    for _ in range(2):
        program(torch.randperm(16), torch.arange(16))
    assert [each.verdict for each in checks] == ["passed"]


def test_a_warm_up_does_not_blind_the_graph_after_a_break():
    stem, model = nn.Linear(8, 8), Offset()

    def program(x):
        h = x + stem(x / 300)
        torch._dynamo.graph_break()
        return model(h)

    compiled_program, x = compiled(program), far()
    compiled_program(torch.zeros(32, 8))
    with repairs():
        assert metrics.error(compiled_program(x), program(x)) < 0.02


@pytest.mark.parametrize("obstacle", ["stance", "checkpoint"])
def test_a_graph_that_may_not_be_compiled_again_keeps_running(obstacle):
    program = compiled(Offset(), inner="aot_eager")
    run = program
    if obstacle == "checkpoint":
        run = lambda x: checkpoint(program, x, use_reentrant=False)  # noqa: E731
    run(torch.zeros(32, 8))
    frozen = torch.compiler.set_stance("fail_on_recompile") if obstacle == "stance" else None
    with frozen or contextlib.nullcontext():
        with repairs("the graph is unchanged, .*module='first'"):
            run(far()).sum().backward()
        assert matrix_dtypes(run, far()) == [BF16, BF16]


def test_a_pending_check_keeps_no_model_alive(checks):
    model = Offset()
    compiled(model)(torch.zeros(32, 8))
    references = weakref.ref(model), weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert checks[0].verdict == "pending" and [each() for each in references] == [None, None]


# ---------------------------------------------------------------- the error


def test_the_error_is_over_the_spread_of_the_worst_output():
    want = torch.linspace(-1, 1, 101) - 20_000
    flat, ones = torch.full_like(want, -20_000), torch.ones(101)
    assert metrics.error([ones, flat], [ones, want]) == pytest.approx(1, rel=1e-3)
    assert metrics.error(flat[:4], want[:4]) == pytest.approx(1 / 20_000, rel=0.05)
    assert metrics.error(1.01 * ones, ones) == pytest.approx(0.01, rel=1e-3)
    assert metrics.error(ones * math.nan, ones) == math.inf
