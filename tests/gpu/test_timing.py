"""The autotuning that kernels="auto" does on a GPU, here at tiny sizes and on any device."""

import pytest
import torch
import torch.nn.functional as F

import amp_fx
from amp_fx.passes.gpu import timing, triton_ops
from tests.support import assert_rounded
from tests.support.no_cost_model import rewritten


@pytest.fixture(autouse=True)
def every_match_is_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("AMP_FX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "MIN_FLOPS", 4096)
    monkeypatch.setattr(timing, "MIN_ELEMENTS", 64)
    monkeypatch.setattr("amp_fx.autotune.benchmarking._recently_spent", lambda: 0)
    monkeypatch.setattr(
        triton_ops, "_judge", lambda found, read, _: timing.benchmark(found, read, None)
    )


def decide(monkeypatch, winner, program, *inputs):
    def times(candidates, inputs, device):
        return {name: 1.0 if name == winner else 2.0 for name in candidates}

    monkeypatch.setattr("amp_fx.autotune.benchmarking._time", times)
    options = {"kernels": "triton", "target": "cuda:sm_90", "dtype": "bf16"}
    got, (gm,) = rewritten(program, *inputs, **options)
    assert got.requires_grad
    return got, next(d for d in amp_fx.plan_of(gm).walk() if d.kernel_reason)


def attend(q):
    visible = torch.ones(12, 12, dtype=torch.bool, device=q.device).tril()
    return (q @ q.mT / 4).masked_fill(~visible, torch.finfo(q.dtype).min).softmax(-1) @ q


@pytest.fixture
def q(device):
    return torch.randn(1, 2, 12, 16, device=device, requires_grad=True)


@pytest.mark.parametrize(("winner", "kernel"), [("amp_fx", "triton_attention"), ("stock", "")])
def test_the_faster_attention_runs(monkeypatch, q, winner, kernel):
    got, decision = decide(monkeypatch, winner, attend, q)
    assert_rounded(got, attend(q))
    assert decision.kernel == kernel
    assert "timed on this device" in decision.kernel_reason
    assert "dropped" not in decision.kernel_reason


def test_a_wrong_kernel_is_dropped_however_fast(monkeypatch, q):
    right = timing._ours
    monkeypatch.setattr(timing, "_ours", lambda op, **arguments: right(op, **arguments) * 1.1)
    with pytest.warns(amp_fx.AmpFxWarning, match="differed from the stock kernel"):
        assert decide(monkeypatch, "amp_fx", attend, q)[1].kernel == ""


def test_a_benchmark_that_fails_leaves_the_program_running(monkeypatch, q):
    monkeypatch.setattr(timing, "_stock_attention", None)
    with pytest.warns(amp_fx.AmpFxWarning, match="the timing failed with TypeError"):
        got, _ = decide(monkeypatch, "amp_fx", attend, q)
    assert_rounded(got, attend(q))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), "with dropout"),
        (lambda q: F.scaled_dot_product_attention(q[:, :, :2], q, q), "too small"),
        (lambda q: F.layer_norm(q.sin(), (16,)) @ q.mT, "Inductor fuses it"),
        (lambda q: F.layer_norm(q, (16,)).relu() @ q.mT, "Inductor fuses it"),
    ],
)
def test_what_a_timing_cannot_judge_stays_stock(monkeypatch, q, program, reason):
    _, decision = decide(monkeypatch, "amp_fx", program, q)
    assert decision.kernel == ""
    assert reason in decision.kernel_reason
