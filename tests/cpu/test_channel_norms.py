"""An image stays channels-last where a norm reads it through a permute, as in ConvNeXt."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.cpu.compiling import build
from tests.support import BF16, FP32, hostile
from tests.support.slices import long

NORMS = [
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.layer_norm(x.contiguous(), x.shape[-1:]),
    lambda x: (wide := x.float()) * (wide.square().mean(-1, True) + 1e-6).rsqrt(),
]


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 12))])
def test_a_long_residual_sum_is_not_transposed_for_its_norm(seed):
    draw = random.Random(seed)
    shape = (2, draw.choice([24, 40]), draw.choice([5, 9]), draw.choice([7, 18]))
    norm, trains, dtype = NORMS[seed % 3], seed % 4 == 3, (FP32, BF16)[seed // 6]
    returns_pixels = seed % 5 == 4

    def program(x, weight, *terms):  # Inductor stores a reused sum of more than four
        pixels = sum(terms, x).permute(0, 2, 3, 1)
        image = norm(pixels).permute(0, 3, 1, 2).to(dtype)
        return F.conv2d(image, weight / 4, groups=shape[1]), *[pixels] * returns_pixels

    x, *terms = (torch.randn(shape).to(memory_format=torch.channels_last) for _ in range(6))
    inputs = [x, torch.randn(shape[1], 1, 3, 3), *terms]
    inputs = [each.to(dtype).requires_grad_(trains) for each in inputs]
    run, seen = build(program, cost_model=False)
    got, code = run_and_get_code(hostile.written_then_differentiated, run, inputs)
    for pair in zip(got, hostile.written_then_differentiated(program, inputs), strict=True):
        hostile.assert_same_meaning(*pair, 2e-2)
    assert seen.args("convolution")[0][0].meta["val"].dtype == BF16
    transposed = rf"empty_strided_cpu\(\(2, {shape[2]}, {shape[3]}, {shape[1]}\), \(\d+, 1,"
    assert "empty_strided_cpu" in code[0] and (trains or not re.search(transposed, code[0]))
