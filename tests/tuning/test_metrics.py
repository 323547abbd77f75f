import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from amp_fx.tuning import metrics


def test_the_named_metrics_are_the_usual_ones(monkeypatch):
    monkeypatch.setattr("amp_fx.observe.metrics.CHUNK", 16)
    monkeypatch.setattr("amp_fx.tuning.metrics.CHUNK", 16)
    got, want = torch.randn(2, 3, 5, 7)
    logs = [t.log_softmax(-1).flatten(0, 1) for t in (got, want)]
    kl = F.kl_div(*logs, reduction="batchmean", log_target=True)
    assert metrics.kl(got, want) == pytest.approx(kl.item())
    assert metrics.top1(got, want) == pytest.approx((got.argmax(-1) != want.argmax(-1)).sum() / 15)
    assert metrics.l2(got, want) == pytest.approx((got - want).norm() / (want - want.mean()).norm())


def test_logits_are_found_by_name_or_after_a_loss():
    @dataclasses.dataclass
    class Output:
        hidden: torch.Tensor
        logits: torch.Tensor

    hidden, got, want = torch.randn(3, 4, 7)
    for wrap in (
        lambda t: Output(hidden, t),
        lambda t: {"hidden": hidden, "logits": t},
        lambda t: (hidden.sum(), t),
    ):
        assert metrics.kl(wrap(got), wrap(want)) == metrics.kl(got, want)
        assert metrics.l2(wrap(got), wrap(want)) > 0


def test_zeros_and_other_shapes():
    zeros = torch.zeros(3)
    assert metrics.l2(zeros, zeros) == 0
    assert metrics.l2(zeros + 1, zeros) == math.inf
    assert metrics.l2(zeros[:2], zeros + 1) == math.inf
