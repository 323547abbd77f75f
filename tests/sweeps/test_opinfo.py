"""Each op of PyTorch's OpInfo database, fed from a lowered matmul, keeps its dtypes and strides."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import BF16, FP16, FP32, compiled, matrix_dtypes, strides

OPS = [op for op in op_db if FP32 in op.supported_dtypes("cpu")]
IN_CI = {op.full_name for op in random.Random(0).sample(OPS, 50)}
pytestmark = pytest.mark.filterwarnings("ignore")


def dense_floats(function, tree):
    def visit(t):
        return function(t) if t.dtype == FP32 and t.layout == torch.strided else t

    return tree_map_only(torch.Tensor, visit, tree)


def described(result):
    dense = (t for t in tree_leaves(result) if torch.is_tensor(t) and t.layout == torch.strided)
    return [(t.dtype, t.shape, strides(t)) for t in dense]


@pytest.mark.parametrize(("policy", "dtype"), [("default", FP16), ("autocast", BF16)])
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=op.full_name, marks=[pytest.mark.long] * (op.full_name not in IN_CI))
        for op in OPS
    ],
)
def test_op(op, policy, dtype):
    samples = list(itertools.islice(op.sample_inputs("cpu", FP32), 30))
    checked = 0
    for sample, function in itertools.product(
        samples[len(samples) // 2 :][:2], (op.op, op.inplace_variant)
    ):
        # Rounded beforehand, so that both runs see the same values, and sizes that depend on them.
        inputs = dense_floats(
            lambda t: t.to(dtype).float(), (sample.input, sample.args, sample.kwargs)
        )

        def program(inputs, one, function=function):
            first, args, kwargs = dense_floats(
                lambda t: F.linear(t[..., None], one)[..., 0].clone(), inputs
            )
            return one @ one, function(first, *args, **kwargs)

        want = None
        torch.compiler.reset()
        with contextlib.suppress(Exception):  # what plain torch.compile cannot run is no test
            want = torch.compile(program, backend="eager", fullgraph=True)(inputs, torch.ones(1, 1))
        if want is not None:
            ours = compiled(program, policy=policy, dtype=dtype, fullgraph=True)
            assert described(ours(inputs, torch.ones(1, 1))) == described(want)
            assert dtype in matrix_dtypes(ours, inputs, torch.ones(1, 1))
            checked += 1
    if not checked:
        pytest.skip("plain torch.compile captures none of these samples")
