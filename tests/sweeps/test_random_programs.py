"""Random programs keep their meaning under random policies."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from torch import fx

import amp_fx
from tests.support import FP32, error, matrix_dtypes, strides
from tests.support.no_cost_model import compiled
from tests.support.slices import long
from tests.sweeps import programs

pytestmark = pytest.mark.filterwarnings("ignore")
SOMETIMES = st.sampled_from([False, False, True])
CASES = {
    "source": programs.sources(),
    "policy": programs.policies(),
    "dtype": st.sampled_from(["bf16", "fp16"]),
    "training": st.booleans(),
    "ambient": SOMETIMES,
    "dynamic": SOMETIMES,
}


def for_all(check, examples, **strategies):
    fixed = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a program is short already, and each attempt is a compile
        suppress_health_check=list(HealthCheck),
    )
    fixed(given(**CASES, **strategies)(check))()


def run(program, size, training, ambient):
    torch.manual_seed(0)
    x, w = torch.randn(size, size), (torch.randn(size, size) / 3).requires_grad_(training)
    with torch.enable_grad():
        with torch.autocast("cpu", cache_enabled=False) if ambient else contextlib.nullcontext():
            outputs = [*program(x, w), x]
        return outputs, torch.autograd.grad(outputs[0].sum(), w) if training else ()


def valid_run(*args):
    """Rejects what is no valid program: one that writes to an expanded tensor, say."""
    try:
        return run(*args)
    except RuntimeError:
        assume(False)


def described(tensors):
    storages = [t.untyped_storage().data_ptr() for t in tensors]
    aliases = [a == b for a, b in itertools.combinations(storages, 2)]
    return [(t.dtype, strides(t), t.requires_grad) for t in tensors], aliases


def is_close(got, want, tolerance):
    """A NaN is close only to a NaN, and zeros only to zeros."""
    finite = want.isfinite()
    got, want, same = got[finite], want[finite], torch.equal(got.isfinite(), finite)
    return same and (torch.equal(got, want) or error(got, want) < tolerance)


def keeps_its_meaning(source, policy, dtype, training, ambient, dynamic, inner):
    torch.compiler.reset()
    program, sizes = programs.load(source), (6, 8) if dynamic else (6,)
    valid_run(program, 6, training, ambient)
    plain = torch.compile(programs.load(source), backend=inner, dynamic=dynamic)
    wanted = [valid_run(plain, size, training, ambient) for size in sizes]
    ours = compiled(program, policy=policy, dtype=dtype, dynamic=dynamic, inner=inner)
    for size, (want, want_grad) in zip(sizes, wanted, strict=True):
        got, got_grad = run(ours, size, training, ambient)
        assert described(got) == described(want)
        assert all(is_close(*pair, 5e-2) for pair in zip(got, want, strict=True))
        assert not training or is_close(*got_grad, *want_grad, 0.25)  # rounding moves relu's kink
    if not policy.rules:  # the last matmul is lowered, where the first may be dead code
        assert {*matrix_dtypes(run, ours, 6, training, ambient)} - {FP32}


def listing(gm):
    """The nodes of a graph and of its subgraphs, without their names."""
    lines = []
    for graph in (m.graph for m in gm.modules() if isinstance(m, fx.GraphModule)):
        number = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
        lines += [f"{n.target} {fx.map_arg((n.args, n.kwargs), number.get)}" for n in graph.nodes]
    return "\n".join(lines)


def is_rewritten_once(source, policy, dtype, training, ambient, dynamic):
    codes, options = [], {"policy": policy, "dtype": dtype, "cost_model": False}

    def twice(gm, args):
        once = amp_fx.rewrite(gm, args, **options)
        codes.append((listing(amp_fx.rewrite(once, args, **options)), listing(once)))
        return once.forward

    torch.compiler.reset()
    program = programs.load(source)
    valid_run(program, 6, training, ambient)
    run(torch.compile(program, backend=twice, dynamic=dynamic), 6, training, ambient)
    assert codes
    for second, first in codes:
        assert second == first


@pytest.mark.parametrize(
    ("inner", "examples"), [("eager", 40), long("eager", 1000), long("aot_eager", 300)]
)
def test_a_program_keeps_its_meaning(inner, examples):
    for_all(keeps_its_meaning, examples, inner=st.just(inner))


@pytest.mark.parametrize("examples", [25, long(500)])
def test_rewriting_twice_changes_nothing_more(examples):
    for_all(is_rewritten_once, examples)
