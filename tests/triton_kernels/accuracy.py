"""The tolerance of a kernel: twice the error of a plain version, both against float64."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.support import BF16, FP16, FP32

floats = st.sampled_from([FP32, BF16, FP16])
layouts = st.sampled_from(["dense", "swapped", "padded", "stepped", "transposed"])


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def random(shape, dtype, device, layout="dense"):
    values = torch.randn(shape).to(device, dtype)
    if layout == "swapped" and values.dim() > 2:
        return values.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "transposed" and values.dim() > 1:
        return values.mT.contiguous().mT
    if layout == "padded":
        return torch.nn.functional.pad(values, (1, 2), value=torch.nan)[..., 1:-2]
    if layout == "stepped":
        return values.repeat_interleave(2, -1)[..., ::2]
    return values


def with_gradients(function, inputs, *, in_float64=False):
    """The outputs, then the gradients of the floating inputs, for a fixed output gradient."""
    leaves = [t.detach() for t in inputs]
    leaves = [(t.double() if in_float64 else t).requires_grad_() for t in leaves]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16, which every dtype holds exactly.
    probes = [(torch.randn(t.shape, generator=generator) * 16).round().to(t) / 16 for t in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, probes)]


def assert_as_accurate(kernel, plain, exact, inputs):
    results = zip(
        with_gradients(kernel, inputs),
        with_gradients(plain, inputs),
        with_gradients(exact, inputs, in_float64=True),
        strict=True,
    )
    for index, (got, peer, want) in enumerate(results):
        assert (got.dtype, got.shape) == (peer.dtype, peer.shape), index
        # Where the plain version is exact by luck, allow for float32 sums in another order.
        floor = 8 * torch.finfo(FP32).eps * (want.norm() + want.numel() ** 0.5)
        assert (got - want).norm() <= 2 * (peer - want).norm() + floor, index
