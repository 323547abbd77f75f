import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import amp_fx
from amp_fx import triton_kernels
from tests.support import BF16, FP16, FP32, error
from tests.triton_kernels.accuracy import (
    assert_as_accurate,
    floats,
    layouts,
    random,
    seeded,
    with_gradients,
)

EPS = 1e-5


def ours(centers, x, weight=None, bias=None, **kwargs):
    if centers:
        return triton_kernels.layer_norm(x, weight, bias, EPS, **kwargs)
    return triton_kernels.rms_norm(x, weight, EPS, **kwargs)


def plain(centers, x, weight=None, bias=None, residual=None, out_dtype=None):
    total = x if residual is None else x + residual
    wide = torch.promote_types(total.dtype, FP32)
    shape = x.shape[-1:] if weight is None else weight.shape
    weight, bias = (t if t is None else t.to(wide) for t in (weight, bias))
    norm = functools.partial(F.layer_norm, bias=bias) if centers else F.rms_norm
    out = norm(total.to(wide), shape, weight, eps=EPS).to(out_dtype or total.dtype)
    return out if residual is None else (out, total)


def check(centers, tensors, out_dtype=None):
    def by_position(function, out_dtype):
        return lambda *inputs: function(
            centers, **dict(zip(tensors, inputs, strict=True)), out_dtype=out_dtype
        )

    versions = [(ours, out_dtype), (plain, out_dtype), (plain, None)]
    assert_as_accurate(*(by_position(*version) for version in versions), list(tensors.values()))


@st.composite
def cases(draw):
    centers = draw(st.booleans())
    width = draw(st.integers(8, 1100) | st.sampled_from([64, 768, 4096, 8192, 8193, 20000]))
    shape = (*draw(st.lists(st.integers(1, 5), max_size=2)), width)
    optional = {"weight": shape[-1:], "residual": shape} | ({"bias": shape[-1:]} if centers else {})
    shapes = {"x": shape} | {name: size for name, size in optional.items() if draw(st.booleans())}
    tensors = {name: (size, draw(floats), draw(layouts)) for name, size in shapes.items()}
    return centers, tensors, draw(st.none() | floats)


@pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.long)])
def test_any_shape_stride_and_dtype_is_as_accurate_as_pytorch(device, examples):
    @seeded(examples)
    @given(cases())
    def run(case):
        torch.manual_seed(0)
        centers, tensors, out_dtype = case
        made = {name: random(s, dtype, device, how) for name, (s, dtype, how) in tensors.items()}
        check(centers, made, out_dtype)

    run()


@pytest.mark.parametrize("width", [300, 9000])
def test_statistics_survive_a_large_mean_and_large_values(device, width):
    x, weight = random((4, width), FP32, device), random((width,), FP32, device)
    want = plain(True, (x + 1e4).double(), weight)
    assert error(ours(True, x + 1e4, weight), want) < 3e-3  # float32's spacing there is 1e-3
    check(False, {"x": (x * 1e4).to(FP16), "weight": weight})


def test_more_rows_than_programs(device, monkeypatch):
    monkeypatch.setattr("amp_fx.triton_kernels.norms._MAX_SHARES", 3)
    shapes = {"x": (150, 100), "weight": (100,), "bias": (100,), "residual": (150, 100)}
    check(True, {name: random(shape, FP32, device) for name, shape in shapes.items()}, BF16)


def test_a_weight_of_two_dimensions_and_rows_of_one_element(device):
    check(True, {"x": random((3, 4, 5), BF16, device), "weight": random((4, 5), FP32, device)})
    assert not ours(True, random((3, 1), FP32, device)).any()


def test_no_rows(device):
    inputs = [random(shape, FP32, device) for shape in ((0, 8), (8,))]
    out, dx, dweight = with_gradients(functools.partial(ours, True), inputs)
    assert out.shape == dx.shape == (0, 8)
    assert torch.equal(dweight, torch.zeros_like(inputs[1]))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("learned", ["x", "residual", "weight"])
def test_one_output_used_and_one_input_learned(device, used, learned):
    shapes = {"x": ((3, 20), BF16), "residual": ((3, 20), FP32), "weight": ((20,), FP32)}
    tensors = {name: random(*kind, device) for name, kind in shapes.items()}
    leaf = tensors[learned].requires_grad_()
    got, want = (
        torch.autograd.grad((f(True, **tensors)[used].sin().sum() + leaf.sum()), leaf)
        for f in (ours, plain)
    )
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)


def test_offsets_past_32_bits(device):
    memory = torch.empty((1 << 31) + 4096, dtype=BF16, device=device)  # mostly never touched
    x = memory.as_strided((5, 100), (1 << 29, 1)).normal_()
    got, want = (with_gradients(functools.partial(ours, True), [t]) for t in (x, x.clone()))
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 8).double()}, "x must be float32, bfloat16 or float16, not float64"),
        ({"x": torch.ones(())}, "at least one dimension"),
        ({"x": torch.ones(2, 8).to_sparse()}, "x must be a dense tensor"),
        ({"weight": torch.ones(7)}, r"weight of shape \[7\] does not match"),
        ({"bias": 1.0}, "bias must be a tensor"),
        ({"residual": torch.ones(8)}, "residual and x differ in shape"),
        ({"eps": -1.0}, "eps must be"),
        ({"out_dtype": torch.float64}, "out_dtype must be"),
    ],
)
def test_unsupported_arguments_are_named(device, changes, message):
    arguments = {"x": torch.ones(2, 8), "weight": torch.ones(8), "bias": None, "eps": EPS}
    with pytest.raises(amp_fx.OptionError, match=message):
        triton_kernels.layer_norm(**arguments | changes)
