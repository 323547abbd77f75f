"""The kernels as Triton's compiler builds them for each GPU. They are compiled, and not run."""

import pytest
import torch

from amp_fx import triton_kernels
from tests.support import BF16, FP16, FP32

compiler = pytest.importorskip("tests.gpuless.compiler")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def attention(width, dtype, *, length=512, heads=4, mask=None, **settings):
    def program():
        q = torch.empty(2, heads, length, width, dtype=dtype, requires_grad=True)
        k = torch.empty(2, max(1, heads // 2), length, width, dtype=dtype, requires_grad=True)
        given = None if mask is None else torch.empty(length, length, dtype=mask)
        low = FP16 if dtype == FP16 else BF16
        out = triton_kernels.attention(
            q, k, k, given, enable_gqa=True, compute_dtype=low, **settings
        )
        out.backward(torch.empty_like(out))

    return program


def norms(width, rows=64):
    def program():
        x = torch.empty(rows, width, dtype=BF16, requires_grad=True)
        weight, residual = (torch.empty(s, requires_grad=True) for s in (width, x.shape))
        outputs = triton_kernels.layer_norm(x, weight, weight, 1e-5, residual=residual)
        outputs += (triton_kernels.rms_norm(x, weight, 1e-5, out_dtype=FP16),)
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])

    return program


def assert_fits(arch, kernels):
    assert kernels
    for kernel in kernels:
        assert kernel.shared_memory <= compiler.ALL_CARDS[arch][1], kernel
        if kernel.is_default and arch == "sm_80":  # it also serves sm_86 and sm_89
            assert kernel.shared_memory <= 99 << 10, kernel


@pytest.mark.parametrize(
    ("arch", "width", "dtype"),
    [
        (arch, *case) if (arch, *case) == ("sm_90", 64, FP32) else long(arch, *case)
        for arch in compiler.CARDS
        for case in [(64, FP32), (64, BF16), (128, FP32), (128, BF16)]
    ],
)
def test_attention_uses_matrix_instructions_and_does_not_spill(arch, width, dtype):
    kernels = compiler.build(arch, attention(width, dtype, is_causal=True))
    assert len(kernels) == 3
    assert_fits(arch, kernels)
    for kernel in kernels:
        assert kernel.uses_matrix_instruction, kernel
        assert not kernel.spills, kernel


@pytest.mark.long
@pytest.mark.parametrize("arch", compiler.CARDS)
@pytest.mark.parametrize("width", [64, 128, 256])
def test_every_attention_config_fits_with_the_largest_operands(arch, width):
    program = attention(width, FP32, mask=FP32)
    assert_fits(arch, compiler.build(arch, program, every_config=True))


@pytest.mark.long
@pytest.mark.parametrize("arch", compiler.CARDS)
def test_sizes_that_triton_turns_into_constants(arch):
    program = attention(1, FP16, length=1, heads=1, mask=torch.bool, is_causal=True, dropout_p=0.1)
    assert_fits(arch, compiler.build(arch, program))
    assert_fits(arch, compiler.build(arch, norms(1, rows=1)))


@pytest.mark.parametrize(
    ("arch", "width"),
    [
        (arch, width) if (arch, width) == ("sm_90", 768) else long(arch, width)
        for arch in compiler.CARDS
        for width in (64, 768, 4096, 8192, 20000)
    ],
)
def test_norms_do_not_spill(arch, width):
    kernels = compiler.build(arch, norms(width), every_config=width != 768)
    assert_fits(arch, kernels)
    assert not [kernel for kernel in kernels if kernel.spills and kernel.is_default]


def fp8_steps(width, hidden, activation):
    from amp_fx.triton_kernels import fp8

    def program():
        x, weight = torch.empty(64, width), torch.empty(width)
        fp8.quantize_normalized(x.to(BF16), x, weight, weight, 1e-5, True, BF16)
        gate, of_x = torch.empty(64, hidden, dtype=BF16), torch.empty(64, 1)
        values, _, *kept = fp8.quantize_gated(gate, gate, activation, True)
        fp8.transpose(values, 64)
        fp8.quantize_gradients([gate, *kept], torch.empty(2 * hidden, 1), of_x, 64, activation, 0)
        parts = [torch.empty(64, n, dtype=BF16) for n in (width, width // 4, width // 4)]
        fp8.quantize_gradients(parts, torch.empty(width * 3 // 2, 1), of_x, 64, None, 0)

    return program


@pytest.mark.parametrize(
    ("arch", "sizes"),
    [
        long("sm_90", (4096, 14336, "silu")),
        long("sm_89", (768, 2048, "gelu")),
        long("sm_100", (8192, 28672, "gelu_tanh")),
    ],
)
def test_fp8_kernels_do_not_spill(arch, sizes):
    kernels = compiler.build(arch, fp8_steps(*sizes))
    assert len(kernels) == 7
    assert_fits(arch, kernels)
    print(*kernels, sep="\n")
    assert not [kernel for kernel in kernels if kernel.spills]


@pytest.mark.parametrize(
    ("arch", "width", "dtype"),
    [
        (arch, *case) if (arch, *case) == ("sm_90", 64, BF16) else long(arch, *case)
        for arch in compiler.CARDS
        for case in [(64, BF16), (256, FP16), (256, FP32)]
    ],
)
def test_the_gradient_of_saturated_rows_fits(arch, width, dtype):
    def program():
        q, mask = (
            torch.empty(2, 4, 512, width, dtype=dtype),
            torch.empty(2, 1, 512, 512, dtype=dtype),
        )
        share = torch.empty(2, 1, 512, 1)
        triton_kernels.ops.module_of("saturated_rows").key_gradient(q, q, q, q, mask, share, 0.1)

    assert_fits(arch, compiler.build(arch, program))
