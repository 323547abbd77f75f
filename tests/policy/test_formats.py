"""A number format is one row. These tests add rows, as docs/architecture.md describes."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx import Policy
from amp_fx.policy import formats
from amp_fx.policy.formats import Format, Scaling
from tests.support import BF16, error
from tests.support.no_cost_model import compiled, rewritten

E5M2 = Format("fp8_e5m2", torch.float8_e5m2, Scaling.ROW, aliases=("e5m2",))
H100 = {"target": "cuda:sm_90", "cost_model": False}


@pytest.fixture
def register(monkeypatch):
    return lambda row: monkeypatch.setitem(formats.FORMATS, row.name, row)


def in_e5m2(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 57344
    return (matrix * scales.reciprocal()).to(torch.float8_e5m2).float() * scales


def test_a_format_is_unknown_until_it_has_a_row():
    with pytest.raises(amp_fx.OptionError, match="dtype 'e5m2'"):
        amp_fx.explain(nn.Linear(8, 8), (torch.randn(2, 8),), dtype="e5m2")


@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_new_format_runs_forward_and_backward(register, inner):
    register(E5M2)
    layer, x = nn.Linear(64, 48), torch.randn(40, 64, requires_grad=True)
    got, want = compiled(layer, dtype="e5m2", inner=inner, **H100)(x), layer(x)
    quantized = F.linear(in_e5m2(x), in_e5m2(layer.weight), layer.bias)
    assert error(got, quantized.to(BF16)) < 1e-3
    assert 0.05 < error(got, want) < 0.1  # twice that of e4m3, for one bit less
    incoming, leaves = torch.randn(40, 48), (x, layer.weight)
    gradients = [torch.autograd.grad(y, leaves, incoming) for y in (got, want)]
    assert all(0.05 < error(*pair) < 0.1 for pair in zip(*gradients, strict=True))


def test_a_new_format_is_planned_and_reported(register, tmp_path):
    register(E5M2)
    model, x = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 32)), torch.randn(40, 64)
    Policy().with_rule(module="0", role="low", dtype="e5m2").save(tmp_path / "policy.toml")
    options = {"policy": tmp_path / "policy.toml", **H100}
    _, graphs = rewritten(model, x, **options)
    first, second = graphs.decisions("linear")
    assert (first.format, first.kernel, second.dtype) == (E5M2, "fp8_linear", BF16)

    report = amp_fx.explain(model, (x,), numerics=True, **options)
    assert [node.dtype for node in report.nodes if node.flops] == ["float8_e5m2", "bfloat16"]
    assert report.coverage == 1 and 0.05 < report.error < 0.1
    assert "fp8_e5m2" in str(report) and "float8_e5m2" in json.dumps(report.to_dict())


def test_the_cost_model_prices_the_kernel_that_runs(register):
    """Tensor cores multiply e4m3 as it is, but e5m2 only after an upcast."""
    register(E5M2)
    with torch.device("meta"):
        layer, x = nn.Linear(4096, 4096), torch.empty(8192, 4096)
    traced = torch.fx.symbolic_trace(nn.Sequential(layer.to_empty(device="cpu")))

    def planned(dtype):
        args = (torch.empty_like(x, device="cpu"),)
        gm = amp_fx.rewrite(traced, args, dtype=dtype, target="cuda:sm_90")
        return next(d for d in amp_fx.plan_of(gm).walk() if d.flops)

    assert planned("fp8").format is formats.find("fp8")
    with pytest.warns(amp_fx.AmpFxWarning, match="do not run in fp8_e5m2"):
        assert "does not pay" in planned("e5m2").reason


def test_formats_may_share_a_storage_dtype_and_need_a_kernel_for_their_scaling(register, tmp_path):
    register(row := Format("int8_groups", torch.int8, Scaling.GROUP))
    policy = Policy().with_rule(role="low", dtype="int8_groups")
    policy.save(tmp_path / "policy.toml")
    assert Policy.load(tmp_path / "policy.toml").rules[0].format is row
    assert policy != Policy().with_rule(role="low", dtype=torch.int8)
    with pytest.warns(amp_fx.AmpFxWarning, match="has no int8_groups path.*It has int8"):
        _, graphs = rewritten(nn.Linear(64, 48), torch.randn(4, 64), policy=policy, **H100)
    assert graphs.dtypes("linear") == [BF16]


def test_a_format_for_saved_tensors_is_no_format_to_compute_in():
    (row,) = formats.SAVE_FORMATS
    assert row.scaling is Scaling.GROUP and row not in formats.low()
    assert formats.parse("int8", amp_fx.OptionError).scaling is Scaling.ROW
