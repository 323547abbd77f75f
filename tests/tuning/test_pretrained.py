"""Pretrained models, tuned on one text and judged on another."""

import pytest
import torch

pytestmark = pytest.mark.long


def judged(name):
    pytest.importorskip("transformers")
    from benchmarks.tuning import CASES, measure

    report = measure(CASES[name], torch.device("cpu"), 0, inner="eager", cost_model=False)
    return report["results"]["tuned"], report["results"]["autocast"]


@pytest.mark.parametrize(("name", "share"), [("gpt2", 0.6), ("flan-t5", 0.7)])
def test_most_matrix_work_stays_in_16_bits_where_autocast_fails(name, share):
    tuned, autocast = judged(name)
    assert tuned["kl"] < 1e-3 and tuned["low_share"] >= share
    assert not autocast["kl"] < 1e-3


def test_smollm2_has_at_most_half_of_autocasts_error():
    tuned, autocast = judged("smollm2")
    assert tuned["kl"] <= autocast["kl"] / 2 and tuned["low_share"] > 0.25
