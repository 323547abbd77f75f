"""Runs a call from PyTorch's test databases between two lowered matmuls, and judges the result."""

import contextlib
import dataclasses
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import BF16, FP16, FP32, strides
from tests.support.no_cost_model import compiled  # the samples have a few elements each

SAMPLES = int(os.environ.get("AMP_FX_SWEEP_SAMPLES", "1"))  # for each setting of each op or module
_EPSILONS = 4  # the error allowed, in units of the 16-bit type's precision
_DYNAMO = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "run_gc_after_compile": False,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    policy: str = "default"
    inner: str = "eager"  # it shows every dtype mistake, and takes half the time
    ambient: bool = False  # called under torch.autocast
    transposed: bool = False  # the inputs are not contiguous


SETTINGS = {
    "bf16": Setting(BF16, inner="aot_eager"),
    "fp16": Setting(FP16, transposed=True),
    "autocast_policy": Setting(BF16, policy="autocast"),
    "under_autocast": Setting(BF16, ambient=True),
}


def is_dense_float(t):
    return t.dtype in (FP32, BF16, FP16) and t.layout == torch.strided and not t.is_nested


def through_matmul(tree, one, transposed=False):
    """The same values, as results of a matmul, which is exact for values that 16 bits hold.

    This and `onwards` do without pytree, which Dynamo is slow to trace.
    """
    if isinstance(tree, torch.Tensor):
        if tree.dtype != FP32 or tree.layout != torch.strided or tree.is_nested:
            return tree
        if transposed and tree.dim() > 1:
            return through_matmul(tree.mT, one).mT
        return F.linear(tree.unsqueeze(-1), one).squeeze(-1).clone()
    if type(tree) is dict:
        return {key: through_matmul(value, one, transposed) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([through_matmul(value, one, transposed) for value in tree])
    return tree


def witness(one):
    """Exactly 1 if the program's matmuls are lowered."""
    return F.linear(one + 2**-12, one) * ((one + 2**-12) @ one)


def onwards(result, one):
    """Matmuls that read the result, so that storing it in 16 bits pays."""
    if isinstance(result, tuple | list):
        return [onwards(part, one) for part in result]
    if isinstance(result, torch.Tensor) and is_dense_float(result):
        return result.unsqueeze(-1) @ (one if result.dtype == FP32 else one.to(result.dtype))
    return None


def tensors(tree):
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]


def spread(samples, name):
    """Samples from all over the list, other ones for each setting."""
    samples, offset = list(samples), list(SETTINGS).index(name) + 1
    count = SAMPLES * len(SETTINGS) + 1
    chosen = {(offset + n * len(SETTINGS)) * len(samples) // count for n in range(SAMPLES)}
    return [samples[index] for index in sorted(chosen) if samples]


def _run(program, inputs, setting, weights, seed=0):
    """The program's results, its inputs afterwards, and the gradients."""

    def fresh(t):  # rounded, so that both runs see the same values, and sizes that depend on them
        return t.detach().to(setting.dtype).to(t.dtype, copy=True).requires_grad_(t.requires_grad)

    inputs = tree_map_only(
        torch.Tensor, lambda t: fresh(t) if is_dense_float(t) else t.detach().clone(), inputs
    )
    torch.manual_seed(seed)
    with torch.autocast("cpu", setting.dtype) if setting.ambient else contextlib.nullcontext():
        results = tensors(program(inputs, torch.ones(1, 1)))
    leaves = [t for t in (*tensors(inputs), *weights) if t.requires_grad]
    outputs = [t for t in results if t.requires_grad and is_dense_float(t)]
    if not (leaves and outputs):
        return results, tensors(inputs), []
    probes = [(torch.arange(t.numel()).view(t.shape) % 5 + 1).to(t.dtype) / 8 for t in outputs]
    grads = torch.autograd.grad(outputs, leaves, probes, allow_unused=True)
    return results, tensors(inputs), tensors(grads)


def _described(t):
    dense = t.layout == torch.strided and not t.is_nested
    return t.dtype, t.layout, t.requires_grad, dense and (t.shape, strides(t))


def _distance(got, want, dtype):
    """Relative L2 error, in units of `dtype`'s precision, over the values that it can hold."""
    got, want = (t.detach().to_dense().to(torch.complex128) for t in (got, want))
    held = want.abs() < torch.finfo(dtype).max / 2
    size = want[held].norm() + 1e-3 * held.sum().sqrt() + 1e-30
    return ((got - want)[held].norm() / size).item() / torch.finfo(dtype).eps


def _fault(got, want, dtype, limits, others=()):
    """The first difference. `limits` gives the distance allowed to each tensor, if it is judged.

    A tensor may be that close to its like in `others` instead.
    """
    limits, others = iter(limits), iter(tensors(others))
    for part, ours, theirs in zip(("result", "input", "gradient"), got, want, strict=True):
        if (a := [*map(_described, ours)]) != (b := [*map(_described, theirs)]):
            return f"{part}s are {a}, and not {b}"
        for index, (a, b, most) in enumerate(zip(ours, theirs, limits, strict=False)):
            distance, other = _distance(a, b, dtype), next(others, b)
            if not (distance <= most or _distance(a, other, dtype) <= most):
                return f"{part} {index} is off by {distance:.1f} epsilons:\n{a}\n{b}"
    return None


def check(make, inputs, setting, *, determined=True, layered=False):
    """Whether the call could be checked. `make()` gives `program(inputs, one)` and its weights.

    The program's first result is a `witness`. The reference is the inner backend on its own, which
    is compiled only where amp_fx differs from eager mode. The roundings of a `layered` program
    compound, so it is allowed twice autocast's own error on top. Values may be autocast's
    under the policy that copies it, and float32's where the reference ran under autocast.
    """

    def run(wrap=lambda program: program, seed=0, **changes):
        program, weights = make()
        return _run(wrap(program), inputs, dataclasses.replace(setting, **changes), weights, seed)

    try:
        want, again = run(), run(seed=1)
    except Exception:
        return False
    determined = determined and not _fault(again, want, setting.dtype, itertools.repeat(0))
    limits = [_EPSILONS] * len(tensors(want)) if determined else []
    if layered and determined:
        with contextlib.suppress(RuntimeError):  # where autocast raises, nothing is added
            pairs = zip(tensors(run(ambient=True)), tensors(run(ambient=False)), strict=True)
            errors = torch.tensor([_distance(*pair, setting.dtype) for pair in pairs])
            limits = (_EPSILONS + 2 * errors.nan_to_num(0, 0)).tolist()
    others = ()
    if setting.policy == "autocast" or setting.ambient:
        with contextlib.suppress(RuntimeError):
            others = run(ambient=not setting.ambient)
    options, failure = {"policy": setting.policy, "dtype": setting.dtype}, None
    torch.compiler.reset()
    with torch._dynamo.config.patch(_DYNAMO):
        try:
            got = run(lambda program: compiled(program, inner=setting.inner, **options))
        except Exception as error:
            failure = error
        if failure or _fault(got, want, setting.dtype, limits, others):
            try:
                want = run(lambda program: torch.compile(program, backend=setting.inner))
            except Exception:
                return False
            if failure:
                raise failure
            if fault := _fault(got, want, setting.dtype, limits, others):
                pytest.fail(fault)
    # Where Dynamo gives up on the whole program, the witness is in no graph.
    is_lowered = got[0][0].item() == 1
    assert is_lowered or not _captures_witness(run), "nothing was lowered"
    return is_lowered


def _captures_witness(run):
    traces = []

    def backend(gm, inputs):
        traces.extend(node.stack_trace or "" for node in gm.graph.nodes)
        return gm.forward

    torch.compiler.reset()
    with torch._dynamo.config.patch(_DYNAMO):
        run(lambda program: torch.compile(program, backend=backend))
    return any(", in witness\n" in trace for trace in traces)
