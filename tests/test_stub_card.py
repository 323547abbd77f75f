"""What real CUDA programs launch, move and keep, on a card that runs no kernel."""

import json
import shutil

import pytest
import torch

from tests.support import python
from tests.support.slices import long

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13") or not shutil.which("gcc"),
    reason="the stub card needs gcc, and a build of torch for CUDA 13",
)


@pytest.mark.parametrize(
    ("name", "dtype", "use"),
    [
        long("manual_attention", "bf16", "training"),
        ("float_mask", "bf16", "inference"),
        long("gpt", "bf16", "training"),
        long("gpt2_eager", "bf16", "training"),
        long("llama_eager", "bf16", "training"),
    ],
)
def test_no_more_bytes_than_autocast(name, dtype, use):
    chosen = ("--only", name, "--dtype", dtype, "--use", use)
    (row,) = json.loads(python("benchmarks/gpu_structure.py", "--json", *chosen))
    assert row["meets"] and row["amp_fx"]["launches"] < row["autocast"]["launches"]


@pytest.mark.long
def test_an_fp8_layer_launches_moves_and_keeps_less_than_torchaos():
    chosen = ("--only", "amp_fx", "torchao")
    report = json.loads(python("benchmarks/gpu_fp8_structure.py", "--json", *chosen))
    assert report["meets"] and report["amp_fx"]["fp8_matmuls"] == 7 + 4 + 7


@pytest.mark.parametrize("name", ["qwen2", long("experts"), long("bert")])
def test_a_library_model_peaks_no_higher_than_autocast_and_a_decoder_is_only_causal(name):
    chosen = ("--only", name)
    (row,) = json.loads(python("benchmarks/gpu_library_structure.py", "--json", *chosen))
    assert row["meets"] and row["causal"] is (None if name == "bert" else True)
    assert row["autocast"]["attention"][0]["has_mask"]


@pytest.mark.parametrize(
    ("name", "card", "product", "products"),
    [
        long("fp8", 90, "_scaled_mm", 6),
        long("fp8", 89, "_scaled_mm", 6),
        long("int8", 80, "_int_mm", 4),
    ],
)
def test_8_bit_layers_pass_pytorchs_cuda_checks_at_any_size(name, card, product, products):
    printed = python("-m", "tests.gpuless.quantized_calls", name, STUB_SM=card)
    launches = json.loads(printed.splitlines()[-1])
    assert launches["training"].count(product) == products
    assert launches["decoding"].count(product) == 2
    assert any(each.startswith("norm_forward") for each in launches["decoding"]) == (name == "fp8")
