"""Where the cost model quantizes on a GPU, beside what an H200 has measured."""

import sys
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import amp_fx
from amp_fx import compat
from amp_fx.compat import gpu
from amp_fx.custom_ops import fp8_linear, quantize
from amp_fx.policy.hardware import Target
from tests.support import BF16, FP16, Kernels, error
from tests.support.no_cost_model import rewritten


class Layers(nn.Module):
    """The three shapes of a transformer block's linear layers."""

    def __init__(self, width, hidden, dtype):
        super().__init__()
        shapes = [(width, width), (width, hidden), (hidden, width)]
        self.layers = nn.ModuleList(nn.Linear(*shape, bias=False, dtype=dtype) for shape in shapes)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def plan(width, hidden, rows, *, trains=True, frozen=False, **options):
    """The format of each layer, and the warnings. No memory is allocated."""
    options = {"dtype": "fp8", "target": "cuda:sm_90"} | options
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.set_grad_enabled(trains),
        torch._inductor.config.patch(freezing=frozen),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", amp_fx.AmpFxWarning)
        dtype = torch.float32 if trains else BF16
        model, x = Layers(width, hidden, dtype), torch.empty(rows, width, dtype=dtype)
        _, graphs = rewritten(model, x, cost_model=True, **options)
    formats = [str(d.format or "16 bits") for d in graphs.decisions("linear")]
    return formats, [str(w.message) for w in caught if w.category is amp_fx.AmpFxWarning]


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_89", "cuda:sm_100"])
def test_a_wide_model_trains_in_fp8(target):
    assert plan(8192, 28672, 8192, target=target) == (["fp8"] * 3, [])


@pytest.mark.parametrize("trains", [True, False])
def test_the_llama_that_gained_on_an_h200_runs_in_fp8(trains):
    assert plan(4096, 14336, 8192, trains=trains, frozen=not trains) == (["fp8"] * 3, [])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((768, 3072, 16384), {}),
        ((1024, 4096, 25216), {}),
        ((4096, 14336, 8192), {"dtype": "int8"}),
        ((4096, 14336, 8192), {"dtype": "int8", "trains": False, "frozen": True}),
        ((8192, 28672, 8192), {"dtype": "int8", "target": "cuda:sm_103"}),
    ],
)
def test_a_request_that_pays_nowhere_warns_once(sizes, options):
    formats, (message,) = plan(*sizes, **options)
    assert formats == ["16 bits"] * 3
    assert "costs about as much as it saves" in message and "freez" not in message


def test_decoding_gains_only_from_large_frozen_weights():
    assert plan(4096, 14336, 1, trains=False, frozen=True) == (["fp8"] * 3, [])
    assert plan(1024, 4096, 1, trains=False, frozen=True)[0] == ["16 bits"] * 3
    formats, (message,) = plan(4096, 14336, 1, trains=False)
    assert formats == ["16 bits"] * 3 and "freeze=True" in message


def test_a_matmul_gets_the_rate_of_the_nearest_measured_shape():
    h200, a100 = Target.parse("cuda:sm_90"), Target.parse("cuda:sm_80")
    assert h200.matmul_rate("half", (8192, 4096, 14336)) == pytest.approx(794e12)
    assert h200.matmul_rate("fp8", (20000, 700, 800)) == pytest.approx(524e12)
    assert a100.matmul_rate("half", (8192, 4096, 14336)) == pytest.approx(312e12 * 794 / 989)


def test_fp8_is_declined_on_windows(monkeypatch):
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    monkeypatch.setattr("amp_fx.passes.gpu.quantized_linears.sys", type(sys)("sys"))
    amp_fx.passes.gpu.quantized_linears.sys.platform = "win32"
    with pytest.warns(amp_fx.AmpFxWarning, match="no row-wise fp8 kernel on Windows"):
        _, graphs = rewritten(layer, x, dtype="fp8", target="cuda:sm_90")
    assert graphs.dtypes("linear") == [BF16]


@pytest.fixture
def matmuls(monkeypatch):
    """The dimensions of the left scale, and the result dtype, of each fp8 matmul."""
    calls, scaled_mm = [], gpu.scaled_mm

    def recording(*args):
        calls.append((args[2].dim(), args[5]))
        return scaled_mm(*args)

    monkeypatch.setattr(gpu, "scaled_mm", recording)
    return calls


def test_few_rows_take_the_tensorwise_kernel_and_keep_their_row_scales(matmuls):
    x, weight = torch.randn(40, 64) * torch.logspace(-3, 3, 40)[:, None], torch.randn(48, 64)
    x[3, 5], bias = torch.inf, torch.randn(48)
    many, few = (fp8_linear.OP(rows, [weight], [bias], BF16, "")[0] for rows in (x, x[:16]))
    assert [dims for dims, _ in matmuls] == [2, 0]
    torch.testing.assert_close(few, many[:16], rtol=2**-7, atol=2**-7, equal_nan=True)


@pytest.mark.parametrize(("version", "written"), [((2, 13), BF16), ((2, 14), FP16)])
def test_float16_without_a_bias_avoids_the_faulty_kernel(monkeypatch, matmuls, version, written):
    monkeypatch.setattr(compat, "TORCH_VERSION", version)
    x, weight = torch.randn(40, 64), torch.randn(48, 64)
    (got,) = fp8_linear.OP(x, [weight], [None], FP16, "")
    assert matmuls == [(2, written)] and got.dtype == FP16 and error(got, x @ weight.T) < 0.05


def test_quantizing_clamps_no_values_and_passes_nan_on():
    matrix = torch.tensor([[1.0, torch.nan], [torch.inf, -2.0], [0.0, 0.0]])
    with Kernels() as kernels:
        values, scales = quantize.quantize_rows(matrix, torch.float8_e4m3fn)
    assert "where" in kernels.calls and "clamp" not in kernels.calls
    assert (
        scales[0].isnan() and values[1].float().tolist() == [448, 0] and not values[2].float().any()
    )
