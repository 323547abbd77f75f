import operator

import pytest
import torch
import torch.nn.functional as F

from amp_fx import PolicyError
from amp_fx.policy import ops, tables
from tests.support import Kernels

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("linear", [F.linear, aten.linear, aten.linear.default, "F.linear", "aten.linear"]),
        ("linear", ["aten::linear", "torch.ops.aten.linear.default", " Linear "]),
        ("matmul", [torch.matmul, torch.Tensor.matmul, operator.matmul, torch.linalg.matmul]),
        ("matmul", ["__rmatmul__", "Tensor.matmul", "torch.linalg.matmul"]),
        ("cross_entropy_loss", [F.cross_entropy, "cross_entropy"]),
        ("linalg_svd", [torch.linalg.svd, "linalg.svd"]),
        ("relu", [F.relu, torch.relu, torch.relu_, aten.relu_.default]),
        ("im2col", [F.unfold, "F.unfold"]),
        ("unfold", [torch.Tensor.unfold, "unfold"]),
    ],
)
def test_every_spelling_has_one_name(name, spellings):
    assert [ops.canonical(spelling) for spelling in spellings] == [name] * len(spellings)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (F.linear, 2),
        (operator.matmul, 2),
        (operator.truediv, 2),
        (operator.mod, 2),
        (F.cross_entropy, 2),
        (F.logsigmoid, 1),
        (torch.arctan, 1),
        (torch.special.expit, 1),
        (torch.linalg.vector_norm, 1),
        (F.softplus, 1),
    ],
)
def test_lookup_agrees_with_the_dispatcher(function, args):
    with torch.inference_mode():
        inputs = [torch.rand(3, 3) for _ in range(args)]
        with Kernels() as kernels:
            function(*inputs)
    assert ops.from_callable(function).name == ops.from_name(next(iter(kernels.calls))).name


def test_in_place_spellings_are_marked():
    writers = [operator.iadd, operator.setitem, torch.Tensor.add_, aten.add_.Tensor]
    assert all(ops.from_callable(writer).in_place for writer in writers)
    assert not any(ops.from_name(n).in_place for n in ("index", "__add__", "inner", "__and__"))


def test_a_users_function_is_not_taken_for_the_op_of_that_name():
    def linear(x):
        return x

    assert ops.from_callable(linear) is None
    with pytest.raises(PolicyError, match="no torch op"):
        ops.canonical(linear)


@pytest.mark.parametrize("name", ["default", *tables.AUTOCAST_TABLES])
def test_rows_use_canonical_names(name):
    assert all(ops.from_name(op).name == op for op in tables.table(name))
