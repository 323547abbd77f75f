"""The `low_inputs` role. CUDA's path is checked here on CPU and fake tensors."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import Policy, Role
from amp_fx.custom_ops import float32_matmul
from tests.support import BF16, FP16, FP32, HAS_TORCHSCRIPT, Graphs, Kernels, error, python
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import sliced
from tests.support.trouble import CASES

H100 = "cuda:sm_90"
WIDE = Policy().with_rule(role="low_inputs")
SERVED = {
    "linear": (F.linear, [(2, 5, 8), (4, 8), (4,)]),
    "linear_of_a_vector": (F.linear, [(8,), (4, 8)]),
    "keywords": (lambda x, w: F.linear(input=x, weight=w, bias=None), [(5, 8), (4, 8)]),
    "addmm": (torch.addmm, [(4,), (5, 8), (8, 4)]),
    "method": (lambda a, b: a.mm(b), [(5, 1), (1, 4)]),
    "square": (lambda a: a @ a, [(8, 8)]),
    "heads": (lambda q, k: q.transpose(1, 2) @ k.mT, [(2, 5, 3, 8), (2, 3, 4, 8)]),
    "baddbmm": (torch.baddbmm, [(1, 5, 4), (2, 5, 8), (2, 8, 4)]),
    "checkpoint": (lambda a, b: checkpoint(torch.mm, a, b, use_reentrant=False), [(5, 8), (8, 4)]),
}
WIDENED = {
    "scaled": (lambda c, a, b: torch.addmm(c, a, b, alpha=2), [(4,), (5, 8), (8, 4)]),
    "broadcast": (torch.matmul, [(1, 5, 8), (3, 8, 4)]),
    "vector": (torch.matmul, [(5, 8), (8,)]),
    "convolution": (F.conv1d, [(2, 3, 8), (4, 3, 3)]),
    "vmap": (lambda a, b: torch.vmap(torch.mm)(a, b), [(2, 5, 8), (2, 8, 4)]),
}


def uses_op(graphs):
    bodies = [m for gm in graphs for m in gm.modules() if isinstance(m, torch.fx.GraphModule)]
    return any("amp_fx.wide_matmul" in gm.code for gm in bodies)


@pytest.mark.parametrize("name", SERVED | WIDENED)
def test_operands_are_rounded_and_the_result_is_not(name):
    program, shapes = (SERVED | WIDENED)[name]
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got, graphs = rewritten(program, *args, policy=WIDE, target=H100, dtype="bf16")
    want = program(*(arg.bfloat16().float() for arg in args))
    assert uses_op(graphs) == (name in SERVED)
    assert (got.dtype, got.stride()) == (FP32, want.stride())
    assert error(got, want) < 1e-6
    probe = torch.randn_like(want)
    gradients = torch.autograd.grad(got, args, probe)
    assert max(map(error, gradients, torch.autograd.grad(want, args, probe))) < 1e-2


def test_backward_is_16_bit_and_skips_a_frozen_operand():
    x, w = torch.randn(3, 5, 8, requires_grad=True), torch.randn(4, 8)
    program = compiled(
        F.linear, policy=WIDE, target=H100, dtype="fp16", inner="aot_eager", dynamic=True
    )
    for rows in (x, x[:2]):
        out = program(rows, w)
        with Kernels() as kernels:
            (gradient,) = torch.autograd.grad(out.sum(), x)
        assert kernels.matrix == [FP16]
        assert error(gradient[0], w.sum(0).expand(5, 8)) < 2e-3


def test_the_op_passes_opcheck():
    left, right = (torch.randn(s, dtype=BF16, requires_grad=True) for s in [(2, 3, 8), (4, 8)])
    torch.library.opcheck(float32_matmul.OP, (left, right, True, ""))


@pytest.mark.parametrize(
    "options",
    [{"target": t} for t in ("cpu", "mps", "xla", "cuda:gfx942", "cuda:sm_75")]
    + [{"target": H100, "inner": "openxla"}],
    ids=str,
)
def test_elsewhere_the_graph_holds_only_aten_ops_and_casts(options, monkeypatch):
    graphs, x = Graphs(), torch.randn(8, 8)
    monkeypatch.setattr(amp_fx.compat, "lookup_backend", lambda name: graphs)
    got = compiled(lambda x: x @ x, policy=WIDE, dtype="bf16", **options)(x)
    assert graphs and not uses_op(graphs)
    assert torch.equal(got, x.bfloat16().float() @ x.bfloat16().float())


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulate_in_fp16", "operands"),
    [
        (BF16, (9, 0), False, BF16),
        (FP16, (7, 5), False, FP16),
        (BF16, (7, 5), False, FP32),
        (FP16, (9, 0), True, FP32),
    ],
)
@pytest.mark.parametrize(("kernel", "right"), [("mm", (8, 4)), ("bmm", (2, 3, 8, 4))])
def test_cuda_tensors_reach_out_dtype_where_torch_has_it(
    dtype, capability, accumulate_in_fp16, operands, kernel, right, monkeypatch
):
    monkeypatch.setattr(float32_matmul, "_capability", lambda device: capability)
    monkeypatch.setattr(torch._C, "_get_cublas_allow_fp16_accumulation", lambda: accumulate_in_fp16)
    with FakeTensorMode(), Kernels() as kernels:
        a, b = (torch.empty(s, dtype=dtype, device="cuda") for s in [(2, 3, 5, 8), right])
        result = float32_matmul.matmul(a, b, False, "")
    assert kernels.calls[kernel] == [[operands] * 2]
    assert (result.shape, result.dtype, result.is_cuda) == ((2, 3, 5, 4), FP32, True)


def test_the_default_policy_keeps_an_fp16_residual_write_finite_on_cuda():
    model, args = CASES["ffn_output_overflow"]()
    got, graphs = rewritten(model, *args, target=H100, dtype="fp16")
    up, down = graphs.decisions("linear")
    assert (up.role, down.role, down.kernel) == (Role.LOW, Role.LOW_INPUTS, "wide_matmul")
    assert 1e-5 < error(got, model(*args)) < 2e-3
    with torch.autocast("cpu", FP16):
        assert not model(*args).isfinite().all()
        got = compiled(model, target=H100)(*args)
    assert got.isfinite().all()


@pytest.mark.parametrize("inner", ["eager", "inductor"])
@pytest.mark.parametrize(
    "name", sliced(["linear", "addmm", "method", "heads", "baddbmm"], {"linear"})
)
def test_the_cost_model_gives_a_residual_write_its_range(name, inner):
    product, shapes = SERVED[name]
    args = [torch.randn(shape).mul(250).requires_grad_() for shape in shapes]

    def program(*args):
        with torch.autocast("cpu", FP16):  # or so small a product would stay float32
            result = product(*args)
        return result + stream

    want = product(*args)
    stream, options = torch.zeros_like(want), {"target": H100, "cost_model": True}
    assert want.abs().max() > torch.finfo(FP16).max
    with amp_fx.collect() as collected:
        got = compiled(program, inner=inner, **options)(*args)
    assert "wide_matmul" in {node.kernel for node in collected.report.nodes}
    assert 1e-5 < error(got, want) < 2e-3
    probe = torch.randn_like(want) / 64
    assert max(map(error, *(torch.autograd.grad(out, args, probe) for out in (got, want)))) < 2e-3


def test_a_small_residual_write_is_no_worse_than_under_autocast():
    def block(stream, x, weight):
        return F.rms_norm(stream + F.linear(x, weight), (256,), eps=1e-14)

    args = 2e-6 * torch.randn(512, 256), 3e-4 * torch.randn(512, 512), 3e-4 * torch.randn(256, 512)
    with torch.autocast("cpu", FP16):
        theirs = block(*args)
    got = compiled(block, target=H100, dtype="fp16", cost_model=True)(*args)
    assert 1e-5 < error(got, block(*args)) < error(theirs, block(*args))


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, None], ids=["symbolic", "export"])
def test_rewrite_uses_the_op_too(trace):
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(5, 8)
    gm = trace(model) if trace else torch.export.export(model, (x,)).module()
    result = amp_fx.rewrite(gm, (x,), policy=WIDE, target=H100, dtype="fp16")
    assert uses_op([result])
    assert 1e-5 < error(result(x), model(x)) < 2e-3
    if trace and HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.script(result)(x), result(x))


ON_A_FAKE_H100 = """
import json, torch
from tests.gpuless import fake_h100, interpreter
from tests.support import error
from tests.support.trouble import CASES
interpreter.install()
fake_h100.install()
model, args = CASES["ffn_output_overflow"]()
options = {"target": "cuda:sm_90", "dtype": "fp16", "cost_model": False}
got = torch.compile(model, backend="amp_fx", options=options)(*args)
want, probe, weights = model(*args), torch.randn(4, 16) * 2**12, list(model.parameters())
gradients = [torch.autograd.grad(out, weights, probe) for out in (got, want)]
print(json.dumps([error(got, want), max(map(error, *gradients)), len(interpreter.launches)]))
"""


@pytest.mark.long
def test_inductors_h100_code_runs_the_op_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    printed = python("-c", ON_A_FAKE_H100, TORCHINDUCTOR_CACHE_DIR=tmp_path)
    output, gradients, launches = json.loads(printed.splitlines()[-1])
    assert 1e-5 < output < 2e-3
    assert 1e-5 < gradients < 2e-2
    assert launches
