import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import amp_fx
from amp_fx import triton_kernels
from tests.support import BF16, FP16, FP32, error, python
from tests.triton_kernels.accuracy import (
    assert_as_accurate,
    floats,
    layouts,
    random,
    seeded,
    with_gradients,
)

LOWEST = torch.finfo(FP32).min


def attention(*args, compute_dtype=BF16, **kwargs):
    return triton_kernels.attention(*args, compute_dtype=compute_dtype, **kwargs)


def plain(q, k, v, attn_mask=None, *, low, out, is_causal=False, scale=None, kept=None):
    """Matmuls in `low`, and the mask and softmax in at least float32."""
    upcast = torch.promote_types(low, FP32)
    k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = (q.to(low) @ k.to(low).mT).to(upcast) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return ((weights if kept is None else weights * kept).to(low) @ v.to(low)).to(out)


def check(inputs, mask=None, low=BF16, out=None, **kwargs):
    kwargs |= {} if mask is None else {"attn_mask": mask}
    assert_as_accurate(
        functools.partial(attention, compute_dtype=low, out_dtype=out, enable_gqa=True, **kwargs),
        functools.partial(plain, low=low, out=out or low, **kwargs),
        functools.partial(plain, low=torch.float64, out=torch.float64, **kwargs),
        inputs,
    )


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    batch, shared, group = one_of(1, 2), one_of(1, 2), one_of(1, 1, 3)
    queries, keys = draw(st.integers(3, 140)), draw(st.integers(8, 140))
    width = one_of(8, 16, 24, 40, 64, 80, 128, 200, 256)
    shapes = [(batch, shared * group, queries, width), (batch, shared, keys, width)]
    shapes.append((batch, shared, keys, one_of(width, width, 20)))
    return {
        "operands": [(shape, draw(floats), draw(layouts)) for shape in shapes],
        "mask": one_of(None, torch.bool, FP32, BF16),
        "mask_shape": [*(one_of(1, n) for n in shapes[0][:3]), keys][one_of(0, 1, 2) :],
        "settings": {"low": one_of(BF16, FP16), "out": one_of(None, FP32)}
        | {"is_causal": draw(st.booleans()), "scale": one_of(None, None, 0.07, -0.1)},
    }


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.long)])
def test_any_shape_stride_and_dtype_is_as_accurate_as_pytorch(device, examples):
    @seeded(examples)
    @given(cases())
    def run(case):
        torch.manual_seed(0)
        inputs = [random(shape, dtype, device, layout) for shape, dtype, layout in case["operands"]]
        mask = random(case["mask_shape"], FP32, device)
        if case["mask"] in (FP32, BF16):
            inputs.append(mask.to(case["mask"]))
        check(inputs, mask > -0.5 if case["mask"] == torch.bool else None, **case["settings"])

    run()


def test_one_query_and_one_key(device):
    check([random((2, 1, length, 16), FP32, device) for length in (1, 40, 40)])
    q, k, v = (random((1, 2, length, 16), BF16, device) for length in (5, 1, 1))
    assert torch.equal(attention(q, k, v), v.expand(1, 2, 5, 16))


@pytest.mark.parametrize("low", [BF16, FP16])
def test_fully_masked_rows_come_out_as_in_float32(device, low):
    inputs = [random((1, 2, 70, 16), FP32, device) for _ in range(3)]
    mask = torch.zeros(70, 70, device=device)
    mask[0], mask[1], mask[2, :66], mask[3, 5:] = -math.inf, LOWEST, -math.inf, LOWEST
    check(inputs, mask, low)
    check(inputs, mask == 0, low)
    out = attention(*inputs, mask, compute_dtype=low)
    assert not out[:, :, 0].any()
    assert error(out[:, :, 1], inputs[2].mean(2)) < 1e-2


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_uses_one_pattern_forward_and_backward(device, rate):
    q, k, v = (random((2, 2, length, 48), FP32, device) for length in (70, 48, 48))

    def dropped(q, k, v):
        torch.manual_seed(3)
        return attention(q, k, v, dropout_p=rate)

    kept = dropped(q * 0, k, torch.eye(48, device=device).expand_as(v)) != 0
    assert kept.float().mean().item() == pytest.approx(1 - rate, abs=0.02)
    factors = kept / (1 - rate or 1)
    peer = functools.partial(plain, low=BF16, out=BF16, kept=factors)
    exact = functools.partial(plain, low=torch.float64, out=torch.float64, kept=factors)
    assert_as_accurate(dropped, peer, exact, [q, k, v])
    if rate < 1:
        assert len(kept.flatten(0, 2).unique(dim=0)) == 2 * 2 * 70  # no two rows share a pattern
        assert not torch.equal(dropped(q, k, v), attention(q, k, v, dropout_p=rate))


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((9, 16), (7, 16), (7,)),
        ((3, 9, 16), (3, 7, 16), (3, 1, 7)),
        ((2, 3, 9, 16), (1, 1, 7, 16), ()),
        ((2, 1, 9, 16), (3, 7, 16), (9, 1)),
        ((2, 2, 2, 9, 16), (2, 1, 2, 7, 16), (2, 1, 9, 7)),
        ((0, 2, 9, 16), (0, 2, 7, 16), (9, 7)),
        ((1, 2, 9, 16), (1, 2, 0, 16), (9, 0)),
    ],
)
def test_dimensions_broadcast_as_in_sdpa(device, query, key, mask):
    inputs = [random(shape, FP32, device) for shape in (query, key, key)]
    mask = random(mask, FP32, device)
    got = with_gradients(lambda *qkv: attention(*qkv, mask, out_dtype=FP32), inputs)
    want = with_gradients(lambda q, k, v: (q @ k.mT / 4 + mask).softmax(-1) @ v, inputs)
    torch.testing.assert_close(got, want, atol=5e-2, rtol=2e-2)


def test_what_is_saved_for_backward_is_linear_in_length(device):
    inputs, saved = [random((1, 1, 256, 16), FP32, device).requires_grad_() for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        attention(*inputs, is_causal=True)
    assert max(t.numel() for t in saved) == 256 * 16


def test_offsets_past_32_bits(device):
    memory = torch.empty((1 << 31) + 4096, dtype=BF16, device=device)  # mostly never touched
    q = memory.as_strided((1, 1, 9, 16), (0, 0, 1 << 28, 1)).normal_()
    k = memory.as_strided((2, 1, 9, 16), (1 << 31, 0, 16, 1), 16).normal_()
    got = with_gradients(attention, [q, k, k])
    assert all(map(torch.equal, got, with_gradients(attention, [q.clone(), k.clone(), k.clone()])))


def test_interleaved_heads_stay_interleaved(device):
    q = random((2, 3, 9, 16), FP32, device, "swapped")
    assert attention(q, q, q).transpose(1, 2).is_contiguous()
    assert attention(q.contiguous(), q, q).is_contiguous()
    assert error(attention(q, q, q), F.scaled_dot_product_attention(q, q, q)) < 1e-2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(1, 4, 5, 8).double()}, "q must be float32, bfloat16 or float16"),
        ({"q": torch.ones(1, 4, 5, 9)}, "differ in head size: 9 and 8"),
        ({"q": torch.ones(8)}, "at least 2 dimensions"),
        ({"v": torch.ones(1, 4, 6, 8)}, "differ in length: 5 and 6"),
        ({"v": torch.ones(1, 4, 5, 257)}, "between 1 and 256, not 257"),
        ({"v": torch.ones(1, 4, 5, 8, device="meta")}, "v is on device meta"),
        ({"k": torch.ones(1, 2, 5, 8)}, "need enable_gqa=True"),
        ({"k": torch.ones(1, 3, 5, 8), "enable_gqa": True}, "no multiple of the 3 key heads"),
        ({"attn_mask": torch.ones(4, 5)}, "does not broadcast"),
        ({"attn_mask": torch.ones(5, 5).long()}, "attn_mask must be bool"),
        ({"dropout_p": 1.5}, "dropout_p must be between 0 and 1"),
        ({"compute_dtype": FP32}, "compute_dtype must be"),
        ({"out_dtype": torch.int8}, "out_dtype must be"),
    ],
)
def test_unsupported_arguments_are_named(device, changes, message):
    with pytest.raises(amp_fx.OptionError, match=message):
        attention(**dict.fromkeys("qkv", torch.ones(1, 4, 5, 8)) | changes)


@pytest.mark.long
def test_cpu_tensors_without_the_interpreter_get_a_clear_error():
    program = """
import pytest, torch, amp_fx
with pytest.raises(amp_fx.AmpFxError, match="need tensors on a GPU"):
    amp_fx.triton_kernels.attention(*torch.ones(3, 4, 8), compute_dtype=torch.float16)
"""
    python("-c", program)
