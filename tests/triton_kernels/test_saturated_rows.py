"""The keys' gradient from saturated rows, against autograd."""

import random

import pytest
import torch

from amp_fx.triton_kernels import ops
from tests.support import BF16, FP16, FP32, error
from tests.support.slices import long


@pytest.mark.parametrize("seed", [*range(4), *map(long, range(4, 40))])
def test_the_kernel_and_its_plain_version_agree_with_autograd(seed, device):
    draw = random.Random(seed)
    dtype, queries, keys = (
        draw.choice([BF16, FP16, FP32]),
        draw.choice([1, 50]),
        draw.choice([5, 70]),
    )
    width, v_width = draw.choice([8, 40]), draw.choice([8, 40])
    q, grad = (torch.randn(2, queries, 3, n).to(dtype).transpose(1, 2) for n in (width, v_width))
    v, k = torch.randn(2, 3, keys, v_width).to(dtype), torch.zeros(2, 3, keys, width)
    shape = [draw.choice([size, 1]) for size in (2, 3, queries)]
    mask = torch.zeros(*shape, keys).masked_fill(torch.rand(*shape, keys) < 0.3, -torch.inf)
    mask[..., 0], saturated = 0, torch.rand(*shape, 1) < 0.4
    saturated.view(-1)[0] = True
    out = (0.3 * q.float() @ k.requires_grad_().mT + mask).softmax(-1) @ v.float()
    (want,) = torch.autograd.grad(out, k, grad.float() * saturated)
    share = saturated / mask.exp().sum(-1, True)
    given = [t.to(device) for t in (grad, out.detach().to(dtype), q, v, mask.to(dtype), share)]
    for function in (
        ops.module_of("saturated_rows").key_gradient,
        torch.ops.amp_fx.saturated_rows_backward,
    ):
        got = function(*given, 0.3)
        assert got.dtype == dtype and error(got.cpu(), want) < (1e-5 if dtype == FP32 else 1e-2)
        assert not function(*given[:-1], torch.zeros_like(given[-1]), 0.3).any()
