"""Our kernels in graphs that we did not write."""

import functools
import itertools

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import amp_fx
from amp_fx.passes.cpu import convolutions, matmuls
from tests.support import FP32, error, strides
from tests.support.slices import long
from tests.sweeps.architectures import NAMES, TIMM, build

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore")]
OPS = {
    *("addmm", "baddbmm", "bmm", "einsum", "matmul", "mm", "tensordot", "nn.functional.linear"),
    *("nn.functional.conv1d", "nn.functional.conv2d"),
    "nn.functional.scaled_dot_product_attention",
}


@pytest.fixture
def ours(request, winner, monkeypatch):
    """Collects the calls of our ops, which take every node that they can, however small.

    Inductor's passes run. Unless code is asked for, its graphs then run eagerly, which is quick,
    and stricter about strides.
    """
    winner("amp_fx")
    calls = []

    def finish(gm, *args, **kwargs):
        calls.extend(n for n in gm.graph.nodes if getattr(n.target, "namespace", "") == "amp_fx")
        if getattr(request, "param", None) == "code":
            return compile_fx.compile_fx_inner(gm, *args, **kwargs)
        return make_boxed_func(gm.forward)

    inner = functools.partial(compile_fx.compile_fx, inner_compile=finish)
    monkeypatch.setattr(compile_fx, "compile_fx", inner)
    for module in (matmuls, convolutions):
        monkeypatch.setattr(module, "_MIN_WORK", 0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield calls


def everything(role):
    return {"policy": amp_fx.Policy().with_rule(role=role)}


def with_gradients(program, leaves):
    out = program()
    probe = torch.arange(out.numel()).view(out.shape).sin()
    return out, torch.autograd.grad((out * probe).sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("name", [n if n == "convbert" else long(n) for n in NAMES])
def test_architecture(ours, name):
    model, forward = build(name)
    weights = [weight for weight in model.eval().parameters() if weight.requires_grad]
    want = with_gradients(forward, weights)
    got = with_gradients(
        torch.compile(forward, backend="amp_fx", options=everything("fp32")), weights
    )
    assert ours and error(got[0], want[0]) < 1e-4 and error(got[1], want[1]) < 1e-3
    assert list(map(strides, tree_leaves(got))) == list(map(strides, tree_leaves(want)))
    ours.clear()
    with torch.no_grad():
        served = torch.compile(forward, backend="amp_fx", options=everything("low"))()
    assert ours and 1e-5 < error(served, want[0]) < 5e-2 and strides(served) == strides(want[0])


@pytest.mark.long
@pytest.mark.parametrize("ours", ["code"], indirect=True)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("use", ["training", "frozen"])
def test_architecture_in_generated_code(ours, name, use):
    model, forward = build(name)
    model.train(use == "training" and name in TIMM)  # these have batch norms, and no dropout
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def step(program):
        if use == "training":
            return with_gradients(program, weights)
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            return (program(),)

    want, peer = step(forward), step(torch.autocast("cpu")(forward))
    got = step(torch.compile(forward, backend="amp_fx", options=everything("low")))
    assert ours and list(map(strides, tree_leaves(got))) == list(map(strides, tree_leaves(want)))
    for mine, theirs, exact in zip(got, peer, want, strict=True):
        assert 1e-5 < error(mine, exact) < 2 * error(theirs, exact)  # one draw, so a wide margin


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "op", [op for op in op_db if op.full_name in OPS], ids=lambda op: op.full_name
)
def test_op(ours, op, dynamic):
    samples = [s for s in op.sample_inputs("cpu", FP32, True) if not s.kwargs.get("dropout_p")]
    function = op.op
    if "attention" in op.name:  # Dynamo skips OpInfo's wrapper, and only 4-d inputs are fused
        function = torch.nn.functional.scaled_dot_product_attention
        samples = [s for s in samples if s.input.dim() == 4]
    for sample in itertools.islice(samples, 0, None, 1 + len(samples) // 12):
        given = tree_leaves((sample.input, sample.args, sample.kwargs))
        leaves = [t for t in given if torch.is_tensor(t) and t.requires_grad]

        def program(sample=sample):
            return function(sample.input, *sample.args, **sample.kwargs)

        torch.compiler.reset()
        run = torch.compile(program, backend="amp_fx", options=everything("fp32"), dynamic=dynamic)
        got, want = with_gradients(run, leaves), with_gradients(program, leaves)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-3)
        assert strides(got[0]) == strides(want[0])
    assert ours or (dynamic and "conv" in op.name)  # our convolution needs fixed shapes
