"""Library models on the stub GPU: the peak of a training step, and CUDA graphs in `generate`."""

import json

import pytest

from tests.support import python
from tests.test_stub_card import pytestmark as needs_stub

pytestmark = [needs_stub, pytest.mark.long]


def run(script, *arguments):
    return json.loads(python("-m", f"tests.gpuless.{script}", *arguments).splitlines()[-1])


def test_float32_logits_cost_no_more_at_the_peak_than_autocasts():
    peaks = run("logits_peak")
    assert peaks["amp_fx"] <= 1.05 * peaks["autocast"]


@pytest.mark.parametrize("case", ["fp32", "bf16", "fp8", "static, reduce-overhead"])
def test_each_decoding_step_is_one_cuda_graph(case):
    found = run("decoding", case)
    assert found["replays"] == [5, 6]  # of six steps, the very first warms up
    assert found["partitions"] == [0, 1] and not found["skips"] and not found["outside"]
    assert found["scaled_mm"] == (case == "fp8")


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 2.0), ("fp8", 1.32), ("int8", 1.32)])
def test_a_frozen_model_decodes_under_cuda_graphs_from_one_copy(dtype, size):
    found = run("decoding", f"frozen {dtype}")
    assert found["replays"] == [5, 6] and not found["skips"] and not found["outside"]
    assert found["scaled_mm"] == (dtype == "fp8")
    # The table and the head, which are 31% of these weights, stay in 16 bits.
    assert found["bytes_per_weight"] == pytest.approx(size, rel=0.02) and not found["copies_left"]


def test_a_prompt_in_chunks_gets_cuda_graphs_from_its_second_chunk_on():
    found = run("decoding", "chunks")
    assert found["replays"] == [5, 7] and found["partitions"] == [0, 1, 1] and not found["skips"]


def test_a_dynamic_cache_gets_no_cuda_graphs():
    found = run("decoding", "dynamic, reduce-overhead")
    assert found["replays"] == [0, 0] and not any(found["partitions"])
