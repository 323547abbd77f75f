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


def test_the_benchmark_times_a_small_model_through_inductor(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from benchmarks import tuning

    config = transformers.GPT2Config(n_embd=256, n_layer=1, n_head=4, vocab_size=512)
    batches = [{"input_ids": x, "use_cache": False} for x in torch.randint(512, (2, 1, 128))]
    model = transformers.GPT2LMHeadModel(config).eval()
    monkeypatch.setattr(tuning, "load", lambda case, device: (model, batches))
    case = tuning.Case("", torch.bfloat16, 1e-6)
    report = tuning.measure(case, torch.device("cpu"), 2, inner="inductor", cost_model=True)
    tuning.show("small", report)
    assert report["results"]["tuned"]["kl"] < 2e-6
    is_timed = not tuning.emulate.slow_dtypes([torch.device("cpu")], [case.dtype])
    assert all(("ms" in found) == is_timed for found in report["results"].values())
