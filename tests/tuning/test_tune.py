"""`tune` as a user calls it. Each policy is judged by compiling with it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import amp_fx
from amp_fx import AmpFxWarning, OptionError, Policy, Role, TuneError
from tests.support import BF16, FP16, FP32, Graphs, Kernels, error, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.trouble import CASES

H100 = "cuda:sm_90"


def tune(model, batches, *args, **options):
    options = {"cost_model": False, "inner": "eager", "progress": False} | options
    return amp_fx.tune(model, batches, *args, **options)


def matched(result):
    return [(rule.module, rule.op, rule.role) for rule in result.policy.rules]


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(16, 16), nn.Linear(16, 16), breaks

    def forward(self, x):
        hidden = self.up(x).tanh()
        if self.breaks:
            torch._dynamo.graph_break()
        return x + 0.1 * (self.down(hidden) - self.down.bias)


class Model(nn.Module):
    """A large bias that is taken out again makes the `down` layer of some blocks lose its bits."""

    def __init__(self, depth=3, fragile=(1,), breaks=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(breaks) for _ in range(depth)))
        for index in fragile:
            self.blocks[index].down.bias.data += 300

    def forward(self, x):
        return self.blocks(x)


class Shifted(nn.Linear):
    """With a large bias that 16 bits hold exactly, only the rounding of the result does harm."""

    def forward(self, x):
        return super().forward(x) - self.bias


def data(count=2, rows=8):
    return list(torch.randn(count, rows, 16))


def test_the_fragile_layers_are_found_and_the_policy_holds_for_other_shapes(tmp_path):
    model = Model(depth=12, fragile=(2, 3, 10))
    result = tune(model, data(), 5e-3)
    assert matched(result) == [
        ("blocks.[23].down", "linear", Role.FP32),
        ("blocks.10.down", "linear", Role.FP32),
    ]
    assert "bfloat16 adds about" in result.policy.rules[0].reason
    assert result.confirmed and result.stopped is None and 1e-5 < result.error <= 5e-3
    assert result.low_share == pytest.approx(21 / 24)

    result.policy.save(tmp_path / "policy.toml")
    assert Policy.load(tmp_path / "policy.toml") == result.policy
    program, x = compiled(model, policy=tmp_path / "policy.toml"), torch.randn(3, 5, 16)
    assert error(program(x), model(x)) < 5e-3 < error(compiled(model)(x), model(x))
    assert matrix_dtypes(program, x).count(BF16) == 21


def test_the_curve_runs_from_float32_to_the_untuned_policy():
    model, batches = Model(), data(1)
    result = tune(model, batches, 5e-3, target=H100, dtype="bf16")
    first, *_, last = result.curve
    assert (first.label, first.error, first.low_share, first.speedup) == ("float32", 0, 0, 1)
    assert (last.label, last.low_share, last.policy) == ("untuned", 1, Policy())
    assert [point.policy for point in result.curve if point.label == "chosen"] == [result.policy]
    errors = [point.error for point in result.curve]
    assert errors == sorted(errors)
    for point in result.curve:
        got = compiled(model, **result.options | {"policy": point.policy})(*batches)
        assert error(got, model(*batches)) == pytest.approx(point.error, rel=1e-3)
        assert f"{point.error:.2e}" in result.table()
    assert result.table() in str(result)
    report = result.report(amp_fx.explain(model, batches, **result.options))
    assert [point["error"] for point in report.curve] == errors
    assert "blocks.1.down" in report.to_html() and "untuned" in result.to_html()
    assert max(map(len, str(result).splitlines())) <= 100


def test_a_budget_that_the_default_meets_needs_no_rule_and_no_search():
    result = tune(Model(fragile=()), data(), 1e-2)
    assert (result.policy, result.low_share) == (Policy(), 1)
    assert result.passes == 4 * 2  # the reference, the ranges, the default and the confirmation


@pytest.mark.parametrize("name", ["batchnorm_poisoned_stats", "ffn_output_overflow"])
@pytest.mark.parametrize("inner", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_the_fp16_overflow_cases_pass_after_tuning(name, inner):
    (model, args), (untouched, _) = CASES[name](), CASES[name]()
    result = tune(model, [args], dtype="fp16", inner=inner)
    assert "past float16's limit" in result.policy.rules[0].reason
    got = torch.compile(model, backend="amp_fx", options=result.options)(*args)
    assert error(got, untouched(*args)) < 2e-2
    assert result.low_share == (0.5 if name == "ffn_output_overflow" else 0)


@pytest.mark.parametrize(
    ("options", "roles"),
    [({}, [Role.FP32]), ({"target": H100}, [Role.LOW_INPUTS]), ({"headroom": 1}, [])],
)
def test_a_result_near_overflow_gets_headroom_for_unseen_data(options, roles):
    model, x = nn.Linear(16, 16), torch.randn(8, 16)
    model.weight.data *= 40_000 / model(x).abs().max()
    result = tune(model, [x], dtype="fp16", **options)
    assert [rule.role for rule in result.policy.rules] == roles
    assert compiled(model, **result.options)(3 * x).isfinite().all() == bool(roles)


def test_a_gpu_gets_low_inputs_where_only_the_result_needs_float32():
    model = Shifted(16, 16)
    model.bias.data.fill_(256)
    assert matched(tune(model, data(), target=H100, dtype="bf16")) == [
        (None, "linear", "low_inputs")
    ]
    assert matched(tune(model, data())) == [(None, "linear", "fp32")]


def test_a_slow_dtype_is_emulated(monkeypatch):
    model, x = Model(fragile=()), torch.randn(8, 16)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    with Kernels() as kernels:
        result = tune(model, [x], dtype="fp16")
    assert set(kernels.matrix) == {FP32}
    assert set(matrix_dtypes(compiled(model, dtype="fp16"), x)) == {FP16}
    assert result.error == pytest.approx(error(compiled(model, dtype="fp16")(x), model(x)), rel=0.2)


def test_a_policy_does_not_count_on_the_cost_models_vetoes():
    result = tune(Model(), data(), 5e-3, cost_model=True, target=H100, dtype="bf16")
    assert ("blocks.1.down", "linear", Role.FP32) in matched(result)


def test_a_loss_puts_the_gradients_in_the_budget():
    model, (x,), tiny = nn.Linear(16, 8), data(1), lambda y: y.sum() * 1e-8
    assert tune(model, [x], dtype="fp16").low_share == 1
    result = tune(model, [x], dtype="fp16", loss=tiny)
    tiny(compiled(model, **result.options)(x)).backward()
    assert result.low_share == 0 and model.weight.grad.abs().min() > 0
    loose = tune(model, [x], dtype="fp16", loss=tiny, gradient_tolerance=2)
    assert loose.policy == Policy()


def test_a_data_loader_with_labels_and_a_shorter_last_batch():
    loader = DataLoader(TensorDataset(torch.randn(13, 16), torch.arange(13)), 8, shuffle=True)
    result = tune(
        Model(),
        loader,
        inputs=lambda batch: batch[0],
        loss=lambda out, batch: F.cross_entropy(out, batch[1]),
    )
    assert matched(result) == [("blocks.1.down", "linear", Role.FP32)]


@pytest.mark.parametrize(
    ("metric", "tolerance"),
    [
        ("kl", 1e-5),
        ("top-1", 0),
        (lambda got, want: (got - want).abs().max(), 2e-2),
        (lambda got, want: float((got - want).abs().max() > 2e-2), 0),
    ],
    ids=["kl", "top1", "smooth", "in steps"],
)
def test_each_kind_of_metric_finds_the_fragile_layer(metric, tolerance):
    result = tune(Model(), [{"x": x} for x in data(1, 64)], tolerance, metric)
    assert ("blocks.1.down", "linear", Role.FP32) in matched(result)
    assert result.error <= tolerance and result.low_share >= 0.5


def test_blocks_that_share_a_graph_after_a_break_get_one_rule(recwarn):
    model, x = Model(breaks=True), torch.randn(8, 16)
    result = tune(model, data(), 5e-3)
    assert matched(result) == [("blocks.*.down", "linear", Role.FP32)]
    assert matrix_dtypes(compiled(model, policy=result.policy), x) == [BF16, FP32] * 3
    assert not [w for w in recwarn if w.category is AmpFxWarning]


def test_a_rule_for_a_modules_own_op_spares_its_children():
    class Outer(nn.Linear):
        def forward(self, x):
            return super().forward(self.inner(x)) - self.bias

    model, x = Outer(16, 16), torch.randn(8, 16)
    model.inner = nn.Linear(16, 16)
    model.bias.data += 300
    assert matrix_dtypes(compiled(model, policy=tune(model, [x]).policy), x) == [BF16, FP32]


def test_ranges_are_seen_inside_a_checkpoint_and_a_function_may_be_tuned():
    model, (x,) = CASES["ffn_output_overflow"]()
    result = tune(lambda x: checkpoint(model, x, use_reentrant=False), [x], dtype="fp16")
    assert matched(result) == [("down", "linear", Role.FP32)]
    assert "reaches" in result.policy.rules[0].reason


def test_names_start_at_the_model_even_if_its_parent_calls_tune():
    class Trainer(nn.Module):
        def tuned(self):
            return tune(torch.compile(self.net), data())

    trainer = Trainer()
    trainer.net = Model()
    assert matched(trainer.tuned()) == [("blocks.1.down", "linear", Role.FP32)]


def test_blocks_that_the_user_compiled_are_tuned_too():
    model = Model(fragile=(0, 1, 2), breaks=True)
    for block in model.blocks:
        block.compile(backend="eager")
    assert matched(tune(model, data(1))) == [("blocks.*.down", "linear", Role.FP32)]


def test_the_users_rules_are_the_start_and_an_idle_one_is_reported():
    start = Policy().with_rule(module="blocks.0", role="fp32").with_rule(module="no", role="fp32")
    with pytest.warns(AmpFxWarning, match="module='no'.*decides no node"):
        result = tune(Model(), data(), policy=start)
    assert result.policy.rules[:2] == start.rules
    assert result.low_share == pytest.approx(0.5)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.norm = Model(), nn.BatchNorm1d(16)
        self.attention = nn.MultiheadAttention(16, 2, dropout=0.5)
        self.average, self.calls = nn.Parameter(torch.zeros(16)), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen = self.seen + 1
        x.mul_(0.5)
        self.average.data.add_(x.mean(0))
        x = x + 0.01 * (self.attention(x, x, x)[0] + torch.randn_like(x))
        return F.dropout(self.norm(self.model(x)), 0.5)


@pytest.mark.parametrize("inner", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_training_model_with_dropout_is_left_as_it_was(inner):
    model, batches = Restless(), data(1)
    model.norm.weight.grad = gradient = torch.ones(16)
    before = copy.deepcopy((model.state_dict(), batches, torch.get_rng_state()))
    python_state, seen = random.getstate(), model.seen
    result = tune(model, batches, 2e-2, loss=lambda out: out.sin().sum(), inner=inner)
    assert result.confirmed and result.error > 1e-5 and result.low_share > 0.5
    after = (model.state_dict(), batches, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert (model.calls, model.training, random.getstate()) == (0, True, python_state)
    assert model.seen is seen
    assert [p.grad for p in model.parameters() if p.grad is not None] == [gradient]
    assert torch.equal(gradient, torch.ones(16))


def test_a_rule_for_attention_holds_with_dropout_and_without():
    def attend(x, dropout):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    x = torch.randn(1, 2, 8, 16)
    result = tune(attend, [(x, 0.1)], 1e-5)
    assert matched(result) == [(None, "scaled_dot_product_attention", Role.FP32)]
    for dropout in (0.1, 0.0):
        assert set(matrix_dtypes(compiled(attend, policy=result.policy), x, dropout)) == {FP32}


def test_the_cost_model_prices_low_inputs_only_where_it_has_a_kernel():
    model, x = Shifted(2048, 2048), torch.randn(256, 2048)
    model.bias.data.fill_(256)
    on_gpu = tune(model, [x], cost_model=True, target=H100, dtype="bf16", confirm=False)
    assert matched(on_gpu) == [(None, "linear", Role.LOW_INPUTS)] and on_gpu.speedup > 1
    assert matched(tune(model, [x], cost_model=True, confirm=False)) == [(None, "linear", "fp32")]


def test_tuning_uses_up_none_of_the_users_recompiles():
    model, graphs = nn.Sequential(nn.Linear(16, 16)), Graphs()
    with torch._dynamo.config.patch(recompile_limit=2):
        tune(model, [torch.randn(rows, 16) for rows in (4, 5)])
        tune(model, data(1))
        compiled(model, inner=graphs)(torch.randn(6, 16))
    (gm,) = graphs
    assert "s0" not in gm.code and "SymInt" not in gm.code


def test_a_backend_that_errs_more_than_the_search_saw_gets_a_stricter_policy():
    model, (x,) = Model(fragile=()), data(1)
    want = model(x).detach()

    def sloppy(gm, inputs):
        return lambda *args: [want + 2 * (out - want) for out in gm(*args)]

    tolerance = 1.2 * error(compiled(model)(x), want)
    result = tune(model, [x], tolerance, inner=sloppy)
    assert result.confirmed and result.error <= tolerance and 0 < result.low_share < 1
    assert result.error == pytest.approx(
        2 * error(compiled(model, policy=result.policy)(x), want), 0.01
    )


def test_an_interrupt_gives_the_best_policy_so_far():
    def interrupted(gm, inputs):
        raise KeyboardInterrupt

    with pytest.warns(AmpFxWarning, match="stopped early"):
        result = tune(Model(), data(), inner=interrupted)
    assert (result.stopped, result.confirmed) == ("interrupt", False)
    assert matched(result) == [("blocks.1.down", "linear", Role.FP32)]


@pytest.mark.parametrize("calls", [1, 5])
def test_an_early_interrupt_gives_float32(calls):
    answers = iter([error] * calls)

    def metric(got, want):
        if (distance := next(answers, None)) is None:
            raise KeyboardInterrupt
        return distance(got, want)

    model, batches = Model(), data()
    with pytest.warns(AmpFxWarning, match="interrupt"):
        result = tune(model, batches, 1e-3, metric)
    assert set(matrix_dtypes(compiled(model, policy=result.policy), batches[0])) == {FP32}


def test_with_no_time_the_answer_is_float32_and_the_bar_says_why(capsys):
    with pytest.warns(AmpFxWarning, match="time limit"):
        result = tune(Model(), data(), time_limit=0, progress=True)
    assert (result.stopped, result.error, result.low_share) == ("time limit", 0, 0)
    assert "amp_fx.tune: time limit" in capsys.readouterr().err


def test_an_endless_loader_is_cut_and_a_model_with_no_matrix_work_is_named():
    with pytest.warns(AmpFxWarning) as caught:
        result = tune(nn.Tanh(), iter(lambda: data(1), None), max_batches=2)
    text = " ".join(str(warning.message) for warning in caught)
    assert "first 2 batches" in text and "nothing to tune" in text
    assert result.policy == Policy()


X = torch.ones(2, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": X}, r"pass \[batch\]"),
        ({"batches": [X, X / 0]}, "not finite: its outputs for batch 1"),
        ({"batches": [(X, X)]}, "fails on batch 0"),
        ({"metric": lambda got, want: 1.0}, "Even float32 misses the budget"),
        ({"metric": lambda got, want: got - want}, "one number"),
        ({"metric": "top2"}, "Did you mean 'top1'"),
        ({"tolerance": -1}, "at least 0"),
        ({"tolerance": float("nan")}, "finite"),
        ({"tolerance": "1e-3"}, "must be a number"),
        ({"loss": lambda out: out}, "one element"),
        ({"loss": lambda out: (out * 0).sum().sqrt()}, "not finite: its gradients"),
        ({"loss": lambda out, batch: batch.labels}, r"loss\(output, batch\)"),
        ({"gradient_tolerance": 1e-2}, "needs loss"),
        ({"model": nn.Linear(16, 4, device="meta")}, "no values"),
        ({"model": lambda x: x.argmax()}, "no floating-point tensor"),
        ({"model": "gpt2"}, "module or a function"),
    ],
)
@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
def test_bad_input_gets_a_clear_error(arguments, message):
    with pytest.raises(TuneError, match=message):
        tune(**{"model": nn.Linear(16, 4), "batches": [X]} | arguments)


@pytest.mark.parametrize("loss", [None, lambda y: y.float().square().mean()])
def test_inside_an_autocast_block_it_tunes_for_that_block(loss):
    model, batches = Model(), data()
    with torch.autocast("cpu", FP16):
        result = tune(model, batches, 2e-3, loss=loss)
        program = compiled(model, **result.options)
        assert matrix_dtypes(program, batches[0]) == [FP16] * 3 + [FP32] + [FP16] * 2
    assert result.confirmed and 1e-5 < result.error <= 2e-3


def test_an_unknown_option_is_refused():
    with pytest.raises(OptionError, match="dtype"):
        tune(Model(), [X], dtyp="bf16")
