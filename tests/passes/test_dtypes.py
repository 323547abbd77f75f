"""Which follow nodes run in 16 bits, and the norms."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    BF16,
    FP16,
    FP32,
    Kernels,
    assert_no_spare_casts,
    assert_rounded,
    casts,
    error,
)
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import long


def between_matmuls(middle, **options):
    def program(x, w):
        return middle(x @ w, x) @ w

    x, w = torch.randn(2, 8, 8)
    got, graphs = rewritten(program, x, w, **options)
    assert_rounded(got, program(x, w))
    assert_no_spare_casts(graphs[0])
    return graphs


@pytest.mark.parametrize(
    "middle",
    [
        lambda h, x: F.gelu(h),
        lambda h, x: h.relu_(),
        lambda h, x: F.silu(h) * h,
        lambda h, x: torch.cat(h.t().chunk(2)[::-1]) / 8,
        lambda h, x: h.to(x.dtype),
    ],
)
def test_a_chain_between_low_ops_needs_no_casts(middle):
    assert len(casts(between_matmuls(middle)[0])) == 3  # x, w and the result


@pytest.mark.parametrize(
    ("op", "middle"),
    [
        ("add", lambda h, x: h + x),
        ("add", lambda h, x: (h + 1000) - 1000),
        ("mul", lambda h, x: h * 1e4 * 1e-4),
        ("mul", lambda h, x: h * 1e6 / 1e6),
        ("add", lambda h, x: h + torch.arange(8) * 3),
        ("clamp", lambda h, x: h.clamp(min=-1e9)),
        ("sigmoid", lambda h, x: 1 - (h / 8 + 7).sigmoid() * 1.0 + h),
        ("softmax", lambda h, x: (h / 8).softmax(-1)),
    ],
)
def test_what_16_bits_would_harm_stays_float32(op, middle):
    assert between_matmuls(middle, dtype=FP16).dtypes(op)[0] == FP32


def test_nothing_is_rounded_between_two_float32_nodes():
    def program(x, w):
        h = F.gelu(F.layer_norm(x, (8,))) * 3
        return h @ w, h

    x, w = torch.randn(2, 8, 8)
    got, _ = rewritten(program, x, w)
    assert torch.equal(got[1], program(x, w)[1])
    assert_rounded(got, program(x, w))


def test_a_long_sum_is_kept_in_float32():
    def program(steps, w):
        return sum(step @ w for step in steps.unbind(0)) @ w

    steps, w = torch.rand(300, 1, 8), torch.rand(8, 8)
    assert_rounded(compiled(program)(steps, w), program(steps, w), 5e-3)


def test_a_resnets_stream_is_stored_in_16_bits():
    model = pytest.importorskip("torchvision").models.resnet18()
    # The last batch norms see only two values each, which the check would repair.
    _, graphs = rewritten(model, torch.randn(2, 3, 32, 32), check=False)
    assert graphs.dtypes("conv2d") == [BF16] * 20
    assert graphs.dtypes("add")[-1] == FP32  # pooled, not convolved
    assert graphs.dtypes("batch_norm").count(BF16) == 19
    assert len(casts(graphs[0])) == 22 + 4  # the parameters, and around the input and the last sum
    assert_no_spare_casts(graphs[0])


NORMS = {
    "batch_norm": lambda: nn.BatchNorm1d(8),
    "layer_norm": lambda: nn.LayerNorm(16),
    "group_norm": lambda: nn.GroupNorm(2, 8),
    "instance_norm": lambda: nn.InstanceNorm1d(8, affine=True, track_running_stats=True),
    "rms_norm": lambda: nn.RMSNorm(16),
}


def around(norm):
    return nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), norm, nn.Conv1d(8, 8, 1))


def test_a_group_norm_and_its_activation_stay_16_bit_between_convolutions():
    model = around(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()))
    x = torch.randn(4, 8, 16)
    got, graphs = rewritten(model, x)
    assert graphs.dtypes("group_norm") == graphs.dtypes("silu") == [BF16]
    assert error(got, model(x)) <= 1.1 * error(torch.autocast("cpu")(model)(x), model(x))


def norm_cases():
    for name, dtype in itertools.product(NORMS, (BF16, FP16)):
        yield name, dtype, "eager"
        yield (pytest.param if dtype == BF16 else long)(name, dtype, "aot_eager")
        yield (pytest.param if (name, dtype) == ("group_norm", FP16) else long)(
            name, dtype, "inductor"
        )


@pytest.mark.parametrize(("name", "dtype", "inner"), list(norm_cases()))
def test_norms_train_with_float32_weights_and_statistics(name, dtype, inner):
    model, x, probe = around(NORMS[name]()), torch.randn(4, 8, 16) + 1, torch.randn(4, 8, 16)
    reference, buffers = copy.deepcopy(model), list(model.buffers())
    got, want = compiled(model, dtype=dtype, inner=inner)(x), reference(x)
    assert_rounded(got, want)
    grads = [
        torch.autograd.grad(y, list(m.parameters()), probe)
        for y, m in ((got, model), (want, reference))
    ]
    assert_rounded(*grads)
    for buffer, expected in zip(buffers, reference.buffers(), strict=True):
        torch.testing.assert_close(buffer, expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_norms_read_16_bit_activations_where_the_kernel_can(name, target):
    _, graphs = rewritten(around(NORMS[name]()), torch.randn(4, 8, 16), target=target, dtype=BF16)
    mixed = name in ("batch_norm", "instance_norm") or (target == "cpu" and name != "rms_norm")
    assert graphs.dtypes(name) == [BF16 if mixed else FP32]
    assert len(casts(graphs[0])) == (5 if mixed else 7)
    assert_no_spare_casts(graphs[0])


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_running_statistics_take_updates_too_small_for_16_bits(inner):
    model = around(nn.BatchNorm1d(8, momentum=1e-4))
    model[1].running_mean.fill_(1)
    reference, x = copy.deepcopy(model), torch.randn(4, 8, 16)
    compiled(model, inner=inner)(x)
    reference(x)
    assert error(model[1].running_mean - 1, reference[1].running_mean - 1) < 1e-2


def test_the_kernel_gets_float32_statistics_beside_16_bit_activations():
    program, x = compiled(around(nn.BatchNorm1d(8))), torch.randn(4, 8, 16)
    program(x)
    with Kernels() as kernels:
        program(x)
    assert kernels.calls["native_batch_norm"] == [[BF16, FP32, FP32, FP32, FP32]]
