"""Run what a GPU decides by timing, with the timing replaced, and print what happened as JSON."""

import json
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch._inductor import select_algorithm, utils
from torch._inductor.kernel import mm

import amp_fx
from amp_fx.passes.gpu import timing, triton_ops
from tests.gpuless import fake_h100, interpreter
from tests.support import error

OPTIONS = {"target": "cuda:sm_90", "dtype": "bf16", "cost_model": False}


def max_autotune():
    """A weight gradient from one of Inductor's templates, which the timing could choose."""
    offered = []

    def pick(name, choices, inputs, layout, **kwargs):
        is_gradient = layout.dtype == torch.float32
        offered.extend(type(choice).__name__ for choice in choices if is_gradient)
        best = choices[-1 if is_gradient else 0]
        return (best.output_node(), best) if torch.__version__ >= "2.12" else best.output_node()

    select_algorithm.autotune_select_algorithm = mm.autotune_select_algorithm = pick
    utils.is_big_gpu = lambda *args: True
    x, weight, grad = torch.randn(48, 32), torch.randn(64, 32).requires_grad_(), torch.randn(48, 64)
    options = OPTIONS | {"max_autotune_gemm": True}
    out = torch.compile(lambda x, w: F.linear(x, w), backend="amp_fx", options=options)(x, weight)
    (got,) = torch.autograd.grad(out, weight, grad)
    want = grad.bfloat16().float().T @ x.bfloat16().float()
    return {"offered": sorted(set(offered)), "error": error(got, want)}


def norm_contest():
    """Inductor compiles both candidates in the middle of the compile that asked for them."""

    def program(x, matrix, weight):
        x = x + x @ matrix
        return F.layer_norm(x, (32,), weight, weight) @ matrix + x

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((8, 32), (32, 32), (32,))]
    with (
        mock.patch.object(timing, "MIN_ELEMENTS", 1),
        mock.patch.object(
            triton_ops, "_judge", lambda m, reader, _: timing.benchmark(m, reader, None)
        ),
        amp_fx.collect() as collected,
    ):
        options = OPTIONS | {"kernels": "triton"}
        got = torch.compile(program, backend="amp_fx", options=options)(*inputs)
    grads = [torch.autograd.grad(out.sum(), inputs) for out in (got, program(*inputs))]
    return {"report": collected.report.to_json(), "error": error(*grads)}


if __name__ == "__main__":
    interpreter.install()
    fake_h100.install()
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]]()))
