"""Programs on which autocast crashes or goes wrong meet their pass mark."""

import contextlib
import itertools

import pytest
import torch

from tests.support import BF16, FP16, FP32, Kernels, error
from tests.support.no_cost_model import compiled
from tests.support.slices import seeded
from tests.support.trouble import BEYOND_STATIC_FP16, CASES

# Nothing may be lowered in the first four. Dynamo does not capture a frame that calls an RNN.
EXACT = ("fp32_island_backward", "rope_matmul", "rope_guarded", "router_topk")
INNERS = ("eager", "aot_eager", "inductor")
UNCAPTURED = ("lstm", "gru_float_state")


def run(case, wrap):
    program, args = case()
    mode = getattr(case, "mode", "forward")
    with torch.set_grad_enabled(mode != "no_grad"):
        out = wrap(program)(*args)
    if mode != "backward":
        return [out]
    leaves = [*program.parameters()] if isinstance(program, torch.nn.Module) else []
    leaves += [arg for arg in args if arg.requires_grad]
    return [out, *torch.autograd.grad(out.sum(), leaves)]


def is_default(name, dtype, inner):
    """Every case runs eagerly. Compiling each of them again is left to `make test-long`."""
    if name == "shared_weight_grad":  # 512 unrolled steps
        return (dtype, inner) == ("bf16", "eager")
    if inner == "aot_eager":
        return dtype == "bf16" and getattr(CASES[name], "mode", None) == "backward"
    return inner == "eager" or (dtype == "bf16" and name in seeded(CASES, 4))


def runs():
    for name, dtype, inner in itertools.product(CASES, ("bf16", "fp16"), INNERS):
        if dtype == "bf16" or name not in BEYOND_STATIC_FP16:
            slow = not is_default(name, dtype, inner)
            yield pytest.param(name, dtype, inner, marks=[pytest.mark.long] * slow)


@pytest.mark.parametrize(("name", "dtype", "inner"), list(runs()))
def test_case_meets_its_pass_mark(name, dtype, inner):
    want = run(CASES[name], lambda program: program)
    # Inductor's code calls kernels that no mode sees, so only its error shows what it lowered.
    with contextlib.nullcontext() if inner == "inductor" else Kernels() as kernels:
        got = run(
            CASES[name], lambda program: compiled(program, dtype=dtype, inner=inner, check=False)
        )
    assert [t.dtype for t in got] == [t.dtype for t in want]
    worst = max(map(error, got, want))
    assert all(t.isfinite().all() for t in got)
    assert worst < (1e-4 if name in EXACT else 2e-2)
    if name not in EXACT + UNCAPTURED:
        assert worst > 1e-6, "nothing was lowered"
    if kernels is not None:
        half = set() if name in EXACT + UNCAPTURED else {BF16 if dtype == "bf16" else FP16}
        assert kernels.matrix and set(kernels.matrix) - {FP32} == half
