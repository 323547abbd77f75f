"""Each C++ kernel against float64, over seeded shapes, strides and dtypes."""

import ctypes
import math
import random

import pytest
import torch
import torch.nn.functional as F

from amp_fx import AmpFxError
from amp_fx.cpu_kernels import library
from amp_fx.cpu_kernels.attention import HEADS_INSIDE, attention
from amp_fx.cpu_kernels.convolution import convolution, input_gradient, weight_gradient
from amp_fx.cpu_kernels.matmul import ACTIVATIONS, matmul, pack
from amp_fx.cpu_kernels.pooling import unpool
from tests.support import BF16, FP32

pytestmark = pytest.mark.usefixtures("kernels")
SEEDS = [*range(25), *(pytest.param(n, marks=pytest.mark.long) for n in range(25, 300))]
SUMMING = 3e-6  # float32 sums of exact products


@pytest.fixture
def draw(kernels, seed):
    """A seeded generator. It also sets how work is cut: threads, AMX's padding, tile shapes."""
    before, rng = torch.get_num_threads(), random.Random(seed)
    whole_tiles = library.whole_tiles(library._load())
    has_amx = whole_tiles.value
    torch.set_num_threads(rng.choice([1, 2, 5, 64]))
    whole_tiles.value = has_amx or seed % 2
    own_shapes = ctypes.c_int.in_dll(library._load(), "amp_fx_own_shapes")
    allowed, own_shapes.value = own_shapes.value, own_shapes.value * (seed % 3 > 0)
    yield rng
    own_shapes.value = allowed
    whole_tiles.value = has_amx
    torch.set_num_threads(before)


def strided(draw, shape, dtype):
    """In a random order in memory, with gaps that hold NaN."""
    order = list(range(len(shape)))
    if draw.random() < 0.5:
        draw.shuffle(order)
    gap = draw.choice([0, 0, 1, 2])
    whole = torch.empty_permuted([n + gap for n in shape], order, dtype=dtype).fill_(math.nan)
    return whole[tuple(slice(gap, None) for _ in shape)].copy_(torch.randn(shape))


def assert_only_rounded(got, want):
    """As close as the exact result would be, stored in that dtype."""
    assert got.shape == want.shape
    assert (got - want).norm() <= 1.1 * (want.to(got.dtype) - want).norm() + SUMMING * want.norm()


@pytest.mark.parametrize("seed", SEEDS)
def test_matmul(draw):
    rows, k_size, columns = (draw.choice([1, 2, 5, 16, 33, 64, 97, 130, 384]) for _ in range(3))
    rows, k_size, columns = draw.choice(
        [
            (rows, k_size, columns),
            (rows, 3301, columns),
            (2100, k_size, columns),
            (rows, k_size, 1100),
        ]
    )
    batch = draw.choice([(), (), (), (3,)])
    of_a, of_b, of_bias, compute, result = (draw.choice([BF16, FP32]) for _ in range(5))
    a = strided(draw, (*batch, rows, k_size), of_a).mul_(k_size**-0.5)
    b = strided(draw, (*batch, k_size, columns), of_b)
    bias = draw.choice([None, strided(draw, (columns,), of_bias)])
    name = draw.choice(list(ACTIVATIONS))
    exact = a.to(compute).double() @ b.to(compute).double()
    want = ACTIVATIONS[name](exact if bias is None else exact + bias)
    assert_only_rounded(matmul(a, b, bias, compute, result, name), want)
    if not batch:
        assert_only_rounded(matmul(a, pack(b, compute), bias, compute, result, name, columns), want)


@pytest.mark.parametrize("seed", range(0, 20, 2))
def test_many_rows_on_a_small_packed_weight(draw):
    torch.set_num_threads(draw.choice([1, 2, 3]))
    rows, k_size = draw.choice([577, 1000, 3301]), draw.choice([2, 40, 96])
    columns, name = draw.choice([7, 40, 64, 80, 160, 250]), draw.choice(list(ACTIVATIONS))
    a = F.pad(torch.randn(rows, k_size, dtype=BF16), (0, draw.choice([0, 6])), value=math.nan)
    a, b, bias = a[:, :k_size], torch.randn(k_size, columns, dtype=BF16), torch.randn(columns)
    got = matmul(a, pack(b, BF16), bias, BF16, draw.choice([BF16, FP32]), name, columns)
    assert_only_rounded(got, ACTIVATIONS[name](a.double() @ b.double() + bias))


@pytest.mark.parametrize("rows", [1, 3, 5, 9, 16, 21, 32])
@pytest.mark.parametrize(("stored", "compute"), [(FP32, FP32), (FP32, BF16), (BF16, BF16)])
def test_a_linear_layer_with_few_rows(rows, stored, compute):
    for k_size in (132, 261):
        x, weight = torch.randn(rows, k_size), torch.randn(101, k_size).to(stored)
        want = x.to(compute).double() @ weight.to(compute).double().T
        assert_only_rounded(matmul(x, weight.T, None, compute, FP32, "none"), want)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(name):
    x = torch.cat([torch.linspace(-30, 30, 1001), torch.tensor([-3e38, -1e9, 1e9, 3e38, math.nan])])
    got = matmul(x[:, None], torch.ones(1, 1), None, FP32, FP32, name)[:, 0]
    want = ACTIVATIONS[name](x.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu_has_float32s_precision_in_every_interval(name):
    x = torch.cat([torch.linspace(-7, 7, 64 * 1024), torch.logspace(-30, 0, 1024)]).view(-1, 64)
    got, want = matmul(x, torch.eye(64), None, FP32, FP32, name), ACTIVATIONS[name](x.double())
    torch.testing.assert_close(got.double(), want, rtol=1.5e-7, atol=2.5e-7)
    torch.testing.assert_close(got[x > 0].double(), want[x > 0], rtol=4e-7, atol=0)
    odd = torch.tensor([[math.inf], [-math.inf]])
    assert not matmul(odd, torch.ones(1, 1), None, FP32, FP32, name).isfinite().any()


def test_empty_matmuls():
    bias = torch.randn(3)
    got = matmul(torch.ones(2, 0), torch.ones(0, 3), bias, BF16, FP32, "none")
    assert torch.equal(got, bias.expand(2, 3))
    assert matmul(torch.ones(0, 2), torch.ones(2, 3), None, BF16, FP32, "none").shape == (0, 3)


def test_an_empty_batch_of_images():
    x, weight, geometry = torch.ones(0, 2, 5), torch.ones(3, 2, 1), ([1], [0], [1])
    out = convolution(x, weight, [3, 2, 1], *geometry, False, None, None, None, "none", FP32)
    assert out.shape == (0, 3, 5) and input_gradient(out, weight, [5], [1], [0]).shape == x.shape
    assert torch.equal(weight_gradient(out, x, [1], *geometry, False), weight * 0)


def test_turning_onednn_off_is_a_clear_error(without_onednn, kernels):
    with without_onednn(), pytest.raises(AmpFxError, match="now off"):
        input_gradient(torch.ones(1, 3, 5), torch.ones(3, 2, 1), [5], [1], [0])
    if kernels == "native":
        with without_onednn(), pytest.raises((AmpFxError, RuntimeError), match="oneDNN"):
            matmul(torch.ones(2, 2), torch.ones(2, 2), None, BF16, FP32, "none")


def plain_attention(q, k, v, mask, causal, scale, kept=1):
    """Rounds the weights and the output to the dtype of q, as any 16-bit attention does.

    As in any flash kernel, PyTorch's included, softmax's backward reads that rounded output.
    """
    upcast = torch.promote_types(q.dtype, FP32)
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q.to(upcast) @ k.to(upcast).mT * (scale or q.shape[-1] ** -0.5)
    scores = scores if mask is None else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    out = (weights * kept).to(q.dtype).to(upcast) @ v.to(upcast)
    scores = scores.nan_to_num()
    zero = (weights.detach() * (scores - scores.detach())).sum(-1, True)  # it has a gradient
    return (out + zero * (out - out.to(q.dtype)).detach()).to(q.dtype)


def with_gradients(function, tensors, d_out):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype))


def assert_as_accurate(ours, plain, tensors, d_out):
    exact = with_gradients(plain, [t.double() for t in tensors], d_out)
    results = (with_gradients(function, tensors, d_out) for function in (ours, plain))
    for got, theirs, want in zip(*results, exact, strict=True):
        assert got.dtype == theirs.dtype
        size = want.norm() or exact[0].norm()  # a query that sees one key has no gradient
        assert (got - want).norm() <= 2.5 * (theirs - want).norm() + SUMMING * size


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(draw):
    batch, key_heads, group = draw.choice([1, 2]), draw.choice([1, 2]), draw.choice([1, 1, 3])
    queries, keys = draw.choice([3, 17, 48, 130, 600]), draw.choice([9, 31, 64, 257, 1100])
    width, dtype = draw.choice([7, 16, 40, 64, 96, 160]), draw.choice([BF16, BF16, FP32])
    q, d_out = (strided(draw, (batch, key_heads * group, queries, width), dtype) for _ in "qd")
    k, v = (strided(draw, (batch, key_heads, keys, width), dtype) for _ in "kv")
    causal, scale, mask = draw.random() < 0.4, draw.choice([None, 0.05, -0.1]), None
    if draw.random() < 0.6:
        shape = draw.choice([(queries, keys), (batch, 1, 1, keys), (1, q.shape[1], queries, keys)])
        mask = strided(draw, shape, draw.choice([dtype, FP32]))
        mask[..., 2:].masked_fill_(torch.rand(shape)[..., 2:] < 0.3, -math.inf)
        if draw.random() < 0.5:  # causal, or padding
            mask.masked_fill_(torch.ones(shape).triu(draw.choice([3, 40])).bool(), -math.inf)
        mask[..., 1:2, :] = -math.inf  # a fully masked row
        mask[..., 2:3, :520:2] = torch.finfo(mask.dtype).min
    assert_as_accurate(
        lambda *qkv: attention(*qkv, mask, None, 0.0, causal, scale, HEADS_INSIDE)[0],
        lambda *qkv: plain_attention(*qkv, mask, causal, scale),
        (q, k, v),
        d_out,
    )


@pytest.mark.parametrize("seed", range(4))
def test_attention_on_more_heads_than_tasks(draw):
    torch.set_num_threads(draw.choice([1, 2]))
    q, (k, v) = torch.randn(7, 9, 20, 8), torch.randn(2, 7, 3, draw.choice([20, 200]), 8)
    got = attention(q, k, v, None, None, 0.0, False, None, HEADS_INSIDE)[0]
    assert_only_rounded(got, plain_attention(q.double(), k, v, None, False, None))


def test_attention_passes_nan_on():
    q, k, v = torch.randn(3, 1, 1, 40, 16, dtype=BF16)
    q[0, 0, 3, 0] = math.nan
    out = attention(q, k, v, None, None, 0.0, False, None, HEADS_INSIDE)[0]
    assert out.isnan().any(-1).flatten().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_dropout_is_independent_and_the_same_in_backward(dtype):
    def kept(seed):
        zeros, eye = torch.zeros(2, 2, 600, 600), torch.eye(600).expand(2, 2, -1, -1)
        seed = torch.tensor(seed)
        return attention(zeros, zeros, eye, None, seed, 0.25, False, None, HEADS_INSIDE)[0] > 0

    mask = kept(7)
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.002)
    for other in (kept(8), *(mask.roll(1, dim) for dim in range(4))):
        assert (mask & other).float().mean().item() == pytest.approx(0.75**2, abs=0.003)
    q, k, v, d_out = torch.randn(4, 2, 2, 600, 32, dtype=dtype)
    assert_as_accurate(
        lambda *qkv: attention(*qkv, None, torch.tensor(7), 0.25, True, None, HEADS_INSIDE)[0],
        lambda *qkv: plain_attention(*qkv, None, True, None, mask / 0.75),
        (q, k, v),
        d_out,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(draw):
    rank, dtype, stored = draw.choice([1, 2, 2, 2]), *draw.choices([BF16, BF16, FP32], k=2)
    channels, columns = (draw.choice([1, 3, 8, 32, 33, 64, 96, 288]) for _ in range(2))
    kernel_size, stride = (
        draw.choices([1, 1, 2, 3, 3, 5], k=rank),
        draw.choices([1, 1, 2, 3], k=rank),
    )
    padding, dilation = draw.choices([0, 1, 3], k=rank), draw.choices([1, 1, 1, 1, 2], k=rank)
    sizes = [
        d * (t - 1) + draw.choice([1, 6, 23]) for t, d in zip(kernel_size, dilation, strict=True)
    ]
    x = strided(draw, (draw.choice([1, 3]), channels, *sizes), dtype)
    shape, geometry = [columns, channels, *kernel_size], (stride, padding, dilation)
    weight = strided(draw, shape, stored).mul_(math.prod(shape[1:]) ** -0.5)
    if last := draw.random() < 0.3:
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    leaves = [t.to(dtype).double().requires_grad_() for t in (x, weight)]
    exact = (F.conv1d, F.conv2d)[rank - 1](*leaves, None, *geometry)

    scale, bias = torch.randn(2, columns, *[1] * rank)
    residual, gradient = (strided(draw, exact.shape, dtype) for _ in range(2))
    after = (scale.flatten(), bias.flatten(), residual, "silu", FP32)
    want = F.silu(exact * scale + bias + residual)
    assert_only_rounded(convolution(x, weight, shape, *geometry, False, *after), want)
    packed = pack(weight.movedim(1, -1).flatten(1).T, dtype)
    assert_only_rounded(convolution(x, packed, shape, *geometry, True, *after), want)

    d_x, d_weight = (t + 1e-30 for t in torch.autograd.grad(exact, leaves, gradient.double()))
    if d_weight.norm() > 1e-20:  # unless every window lies in the padding
        assert_only_rounded(weight_gradient(gradient, x, kernel_size, *geometry, last), d_weight)
        if set(dilation) == {1}:
            assert_only_rounded(input_gradient(gradient, weight, sizes, stride, padding), d_x)


@pytest.mark.parametrize("seed", range(12))
def test_unpool(draw):
    kernel_size, stride = draw.choices([2, 3, 5], k=2), draw.choices([1, 2, 3], k=2)
    padding, size = draw.choices([0, 1], k=2), draw.choices([7, 12], k=2)
    x = torch.randn(2, draw.choice([1, 16, 35]), *size, requires_grad=True)
    out, at = F.max_pool2d(x, kernel_size, stride, padding, 1, draw.random() < 0.5, True)
    top, left = (torch.arange(out.shape[2 + i]) * stride[i] - padding[i] for i in (0, 1))
    chosen = (at // size[1] - top[:, None]) * kernel_size[1] + at % size[1] - left
    gradient = strided(draw, out.shape, draw.choice([BF16, FP32]))
    got = unpool(gradient, chosen.to(torch.int8), size, kernel_size, stride, padding, FP32)
    torch.testing.assert_close(got, torch.autograd.grad(out, x, gradient.float())[0])
