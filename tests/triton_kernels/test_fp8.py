"""The kernels that end in fp8, against plain ops, and the graphs that they are put into."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.custom_ops import fp8_quantize
from amp_fx.custom_ops.quantize import pad_rows, padded_size, quantize_rows
from tests.support import BF16, Graphs, error
from tests.support.no_cost_model import compiled
from tests.triton_kernels.accuracy import floats, layouts, random, seeded

fp8 = pytest.importorskip("amp_fx.triton_kernels.fp8")
FP8 = torch.float8_e4m3fn
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
activations = st.sampled_from(list(ACTIVATIONS))
widths = st.sampled_from([16, 48, 64, 80, 144])


@pytest.fixture(autouse=True)
def needs_fp8(device):
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("needs an NVIDIA card with fp8")


def assert_quantizes(values, scales, exact):
    """As plain ops quantize `exact`, but for a value that float32's own error moves past a tie."""
    want = quantize_rows(exact, FP8)
    assert (values.dtype, values.stride()) == (FP8, want.values.stride())
    torch.testing.assert_close(scales, want.scales, rtol=1e-3, atol=0, equal_nan=True)
    live = ~scales[:, 0].isnan()
    got, want = values.float()[live], want.values.float()[live]
    torch.testing.assert_close(got, want, rtol=1 / 7, atol=2**-8)
    assert (got != want).sum() <= 1 + got.numel() / 50


def with_bad_rows(x):
    x[0], x[1, 3], x[2, 5], x[3, 0] = 0, torch.nan, torch.inf, -torch.inf
    return x


@seeded(10)
@given(st.integers(1, 40), widths, floats, st.booleans(), st.booleans())
def test_a_norm_ends_in_fp8(device, rows, width, dtype, centers, adds):
    x, weight = random((rows, width), dtype, device), random((width,), torch.float32, device)
    residual, bias = x.flip(0).float() if adds else None, weight.flip(0) if centers else None
    _, values, scales, total = fp8.quantize_normalized(
        x, residual, weight, bias, 1e-5, centers, BF16
    )
    summed = x + residual if adds else x.float()
    assert not adds or torch.equal(total, summed)
    if centers:
        assert_quantizes(values, scales, F.layer_norm(summed, [width], weight, bias))
    else:
        assert_quantizes(values, scales, F.rms_norm(summed, [width], weight, 1e-5))


@seeded(10)
@given(st.integers(1, 40), widths | st.just(16400), floats, activations, st.booleans())
def test_a_gate_ends_in_fp8(device, rows, width, dtype, activation, keeps):
    gate, other = random((min(rows, 3) if width > 999 else rows, 2 * width), dtype, device).chunk(
        2, 1
    )
    exact = [ACTIVATIONS[activation](gate.float()) * other, *((gate, other) if keeps else ())]
    for parts in (fp8, fp8_quantize.Quantizer()):
        got = parts.quantize_gated(gate, other, activation, keeps)
        for values, scales, matrix in zip(got[::2], got[1::2], exact, strict=True):
            assert_quantizes(values, scales, matrix)


@seeded(5)
@given(st.integers(1, 200), widths)
def test_a_transpose_is_exact_and_padded_with_zeros(device, rows, width):
    values = random((rows, width), FP8, device)
    got, want = fp8.transpose(values, padded_size(rows, 16)), fp8_quantize.transpose([values])
    assert got.is_contiguous() and torch.equal(got.float(), want.float())


def assert_rounds_gradients(parts, exact, activation=None, gate=0, wanted=(True, True)):
    rows, width = exact.shape
    of_weights, of_x = (
        torch.rand(size, 1, device=exact.device).mul(8).exp() if is_wanted else None
        for size, is_wanted in zip((width, rows), wanted, strict=True)
    )
    got = fp8.quantize_gradients(parts, of_weights, of_x, padded_size(rows, 16), activation, gate)
    if of_weights is not None:
        assert_quantizes(*got[:2], exact * of_weights.T)
    if of_x is not None:
        assert_quantizes(*got[2:], pad_rows(exact * of_x, 16).T)


@seeded(12)
@given(
    st.integers(2, 140),
    st.lists(widths, min_size=1, max_size=3),
    floats,
    layouts,
    st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_gradients_are_quantized_both_ways(device, rows, sizes, dtype, layout, wanted):
    parts = [random((rows, size), dtype, device, layout) for size in sizes]
    assert_rounds_gradients(parts, torch.cat(parts, 1).float(), wanted=wanted)


@seeded(8)
@given(st.integers(2, 90), widths, floats, activations, st.integers(0, 1))
def test_a_gates_gradients_end_in_fp8(device, rows, width, dtype, activation, half):
    parts = [random((rows, width), dtype, device) for _ in range(3)]
    kept = [quantize_rows(part, FP8) for part in parts[1:]]
    gate, other = ((values.float() * scales).requires_grad_() for values, scales in kept)
    out = ACTIVATIONS[activation](gate) * other
    exact = torch.autograd.grad(out, (other, gate) if half else (gate, other), parts[0].float())
    assert_rounds_gradients([parts[0], *kept[0], *kept[1]], torch.cat(exact, 1), activation, half)


def test_the_scales_carry_nan_and_infinity_and_a_row_of_zeros_stays_zero(device):
    x, gate = with_bad_rows(torch.randn(6, 48, device=device)), torch.ones(6, 48, device=device)
    assert_quantizes(*fp8.quantize_gated(gate, x, "silu", False), F.silu(gate) * x)
    assert_rounds_gradients([x], x)
    _, values, scales, _ = fp8.quantize_normalized(x, None, None, None, 1e-5, False, BF16)
    assert_quantizes(values, scales, F.rms_norm(x, [48], eps=1e-5))


class Layer(nn.Module):
    """A residual sum, a norm and a gated MLP, with one of its lines spelled in another way."""

    def __init__(self, way):
        super().__init__()
        self.way, self.weight = way, nn.Parameter(torch.rand(32) + 0.5)
        self.first, self.down = nn.Linear(32, 32), nn.Linear(48, 32)
        self.gate, self.up = (nn.Linear(32, 48, bias=way == "bias") for _ in range(2))
        self.both = nn.Linear(32, 96, bias=False)

    def forward(self, x):
        x = x + self.first(x)
        if self.way == "layer_norm":
            normal = F.layer_norm(x, [32], self.weight, self.weight)
        else:
            normal = self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        if self.way == "chunks":
            up, gate = self.both(normal).chunk(2, -1)
        else:
            up, gate = self.up(normal), self.gate(normal)
        gate = F.gelu(gate, approximate="tanh") if self.way == "layer_norm" else F.silu(gate)
        x = x.view(*normal.size()) + self.down(up * gate)
        return x + {"reads_norm": normal, "reads_gate": gate[..., :32]}.get(self.way, 0)


def assert_trains_as_plain_ops(model, x, fused, inner=None, call=lambda m, x: m(x), **settings):
    graphs, results = Graphs(), []
    options = {"dtype": "fp8", "target": "cuda:sm_90", **settings}
    for kernels in ("triton", "inductor", None):
        chosen = inner if inner and kernels == "triton" else graphs
        run = compiled(call, kernels=kernels, inner=chosen, **options) if kernels else call
        with amp_fx.collect() as collected:
            out = run(model, x)
        if kernels == "triton":
            reasons = [n.kernel_reason for n in collected.report.nodes if n.flops]
            assert reasons[-2].partition("its op fuses ")[2] == fused
        leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
        grads = torch.autograd.grad(out, leaves, x.detach().flip(-1), allow_unused=True)
        results.append([out, *(grad for grad in grads if grad is not None)])
    for got, plain, want in zip(*results, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert error(got, want) < 1.5 * error(plain, want) + 1e-3 < 0.2


@pytest.mark.parametrize(
    ("way", "fused"),
    [
        ("plain", "rms_norm and the silu gate"),
        ("layer_norm", "layer_norm and the gelu_tanh gate"),
        ("chunks", "rms_norm and the silu gate"),
        ("bias", "rms_norm"),
        ("reads_gate", "rms_norm"),
        ("reads_norm", "the silu gate"),
    ],
)
def test_a_graph_takes_the_kernels_where_nothing_else_reads_between(device, way, fused):
    x = torch.randn(2, 21, 32, device=device, requires_grad=True)
    assert_trains_as_plain_ops(Layer(way).to(device), x, fused)


@pytest.mark.long
def test_the_kernels_train_under_checkpointing_with_dynamic_rows_and_frozen_layers(device):
    model = Layer("plain").to(device)
    model.gate.requires_grad_(False), model.down.requires_grad_(False)
    assert_trains_as_plain_ops(
        model,
        torch.randn(3, 13, 32, device=device, requires_grad=True),
        "rms_norm and the silu gate",
        "aot_eager",
        lambda m, x: checkpoint(m, x, use_reentrant=False),
        dynamic=True,
    )
