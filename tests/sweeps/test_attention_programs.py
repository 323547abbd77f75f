"""The rewrite of manual attention is an identity, whatever the program and its inputs."""

import contextlib
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp_fx
from amp_fx.passes.cpu.machine import Setup
from tests.support import FP32, error, hostile
from tests.support.no_cost_model import planned
from tests.support.slices import long
from tests.sweeps.attention_programs import example

SDPA = "scaled_dot_product_attention"
EXACT = amp_fx.Policy().with_rule(role="fp32")


def check(run, drawn, tolerance, shows_nan=False):
    """Eager mode's gradients are NaN if any key is, also a masked one. Ours need not be."""
    got, want = (hostile.written_then_differentiated(f, drawn.inputs) for f in (run, drawn.program))
    if not drawn.is_tame:  # PyTorch's CPU kernel can give zeros for a row that should be NaN
        for a, b in zip(got[0], want[0], strict=True):
            a.masked_fill_(~b.isfinite() & (not shows_nan), torch.nan)
    hostile.assert_same_meaning(got[0], want[0], tolerance)
    if all(each.isfinite().all() for each in (*want[0], *want[1])):
        size = max((each.float().norm() for each in want[1]), default=0)
        for name, a, b in zip("qkv", got[1], want[1], strict=False):
            is_noise = b.float().norm() < 0.1 * size and (a - b).float().norm() < tolerance * size
            assert is_noise or not (a.any() or b.any()) or error(a, b) < 2 * tolerance, name


@pytest.mark.parametrize("seed", [*range(60), *map(long, range(60, 3000))])
def test_the_rewritten_graph_means_the_same(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    drawn, target = example(draw), draw.choice(["cuda:sm_90", "cuda:sm_90", "cpu:avx2"])
    dtype, policy = draw.choice([("bf16", None), ("fp16", None), ("bf16", EXACT)])
    if drawn.inputs[1].abs().gt(65504).any() and not (drawn.is_fusable and "cuda" in target):
        dtype = "bf16"  # plain fp16 matmuls overflow on such keys, as under autocast
    dynamic = draw.random() < 0.2
    run, decisions = planned(drawn.program, dynamic, target=target, dtype=dtype, policy=policy)
    shows_nan = not drawn.is_tame and not any(t.abs().gt(1e4).any() for t in drawn.inputs[:2])
    with sdpa_kernel(SDPBackend.MATH) if shows_nan else contextlib.nullcontext():
        check(run, drawn, 2e-3 if policy and drawn.dtype == FP32 else 4e-2, shows_nan)
    if drawn.is_fusable and target != "cpu:avx2":
        (matmul,) = (d for d in decisions if d.flops)
        assert (matmul.op, matmul.dtype.itemsize) == (SDPA, 4 if policy else 2)


@pytest.mark.parametrize("seed", [*range(3), *map(long, range(3, 60))])
def test_inductors_code_means_the_same(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    drawn, target = example(draw), draw.choice(["cuda:sm_90", None])
    kernels = "amp_fx" if target is None and Setup.now().has_kernels else "inductor"
    options = {"cost_model": False, "kernels": kernels, "target": target}
    with amp_fx.collect() as collected:
        check(torch.compile(drawn.program, backend="amp_fx", options=options), drawn, 4e-2)
    assert any(n.flops and n.dtype != "float32" for n in collected.report.nodes)
