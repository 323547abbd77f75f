"""Ways to compile a test's program and to see what it really ran."""

import collections
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import amp_fx
from amp_fx.options import Options
from amp_fx.passes import pipeline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROOT = Path(__file__).parents[2]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # until torch 2.15
MATRIX_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution")

# The cost model is on, as it is for a user. The target is pinned so that every CPU gets one plan,
# and no kernel is built or autotuned. It is fast in both 16-bit types, and a matmul of two graph
# inputs pays from about 100 rows and columns.
TARGET = "cpu:amx_fp16"
PINNED = {"target": TARGET, "kernels": "inductor"}
EAGER = PINNED | {"inner": "eager"}


def compiled(program, *, dynamic=None, fullgraph=False, **options):
    """`program` under amp_fx, planned for `TARGET`, and run eagerly unless `inner` is given."""
    options = EAGER | options
    return torch.compile(
        program, backend="amp_fx", options=options, dynamic=dynamic, fullgraph=fullgraph
    )


class Graphs(list):
    """An inner backend that keeps the rewritten graphs and runs them eagerly."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __call__(self, gm, example_inputs):
        self.append(gm)
        return gm.forward

    def decisions(self, op):
        return [d for gm in self for d in amp_fx.plan_of(gm).walk() if d.op == op]

    def dtypes(self, op):
        return [decision.dtype for decision in self.decisions(op)]


def rewritten(program, *args, **options):
    """The result of `program`, and its rewritten graphs."""
    graphs = Graphs()
    return compiled(program, inner=graphs, **options)(*args), graphs


def planned(program, dynamic=None, **options):
    """`program`, planned as for Inductor but run eagerly, and a list that gets its decisions."""
    parsed, decisions = Options.parse(PINNED | {"dtype": "bf16"} | options), []

    def backend(gm, inputs):
        rehearsal = dataclasses.replace(parsed, inner="eager", emulated_options=parsed)
        decisions.extend(pipeline.run(gm, rehearsal).walk())
        return gm.forward

    return torch.compile(program, backend=backend, dynamic=dynamic), decisions


class Kernels(TorchDispatchMode):
    """Records the dtypes of the floating inputs of each kernel that runs."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)
        self.matrix = []  # the first operand's dtype, for each matmul, convolution and attention

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        dtypes = [t.dtype for t in tensors if t.is_floating_point()]
        self.calls[name].append(dtypes)
        if name in MATRIX_KERNELS or name.startswith("_scaled_dot_product"):
            self.matrix.append(dtypes[0])
        return func(*args, **(kwargs or {}))


def matrix_dtypes(function, *args, **kwargs):
    """The dtype of each matrix kernel that a call really runs, in order."""
    with Kernels() as kernels:
        function(*args, **kwargs)
    return kernels.matrix


def error(got, want):
    """Relative L2 error over all the tensors of a result."""
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    pairs = [(a.detach().double(), b.detach().double()) for a, b in pairs if torch.is_tensor(b)]
    distance = sum((a - b).square().sum() for a, b in pairs).sqrt()
    return (distance / sum(b.square().sum() for _, b in pairs).sqrt()).item()


def assert_rounded(got, want, tolerance=2e-2):
    """`got` has the dtypes and strides of `want`, and differs from it by rounding, but differs."""
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if torch.is_tensor(b):
            assert (a.dtype, a.shape, strides(a)) == (b.dtype, b.shape, strides(b))
    assert 1e-5 < error(got, want) < tolerance


def strides(tensor):
    """The strides that mean something: those of a size-1 dimension do not."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [stride for stride, size in pairs if size > 1 and tensor.numel()]


def casts(gm):
    return [n for n in gm.graph.nodes if n.op == "call_method" and n.target in ("to", "float")]


def assert_no_spare_casts(gm):
    """No cast gives a value the dtype that it has, and none reads another cast."""
    for cast in casts(gm):
        source = cast.args[0]
        assert source not in casts(gm), gm.code
        assert source.meta["example_value"].dtype != cast.meta["example_value"].dtype, gm.code


def python(*args, cwd=ROOT, **environment):
    """Run another Python process and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
