"""The generated class. tests/sweeps/test_lifecycles.py has copies, hooks and exports at random."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from amp_fx import compile
from tests.support import BF16, EAGER, FP32, HAS_TORCHSCRIPT, assert_rounded, matrix_dtypes
from tests.sweeps.lifecycles import COPIES, MODULES, WIDTH, Scaled

X = torch.linspace(-1, 1, WIDTH * WIDTH).view(WIDTH, WIDTH).sin()


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())


@pytest.mark.parametrize("clone", [COPIES[0], COPIES[2]], ids=["deepcopy", "pickle"])
@pytest.mark.parametrize("kind", [1, 8, 13], ids=["own state", "LSTM", "GraphModule"])
def test_a_copy_runs_its_own_weights(kind, clone):
    model = MODULES[kind]()
    plain, duplicate = clone(model), clone(compile(model, **EAGER))
    with torch.no_grad():
        for weight in (*plain.parameters(), *duplicate.parameters()):
            weight.mul_(-0.5)
    assert_rounded(duplicate(X), plain(X), tolerance=5e-2)


def test_a_shallow_copy_reads_its_own_attributes():
    want = (model := Scaled())(X) * 4
    duplicate = copy.copy(compile(model, **EAGER))
    duplicate.scale = 4.0
    assert_rounded(duplicate(X), want)


def test_a_parametrization_can_be_copied_and_removed():
    model = compile(parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), **EAGER)
    assert matrix_dtypes(copy.deepcopy(model), X) == [BF16]
    parametrize.remove_parametrizations(model, "weight")
    assert matrix_dtypes(model, X) == [BF16]


def test_many_classes_and_models_are_all_compiled(set_up):
    for number in range(40):
        kind = type(f"Net{number % 10}", (Scaled,), {}) if number % 2 else Scaled
        graphs = set_up(model := kind(), autocast=False)
        assert matrix_dtypes(model, X) == [BF16] and len(graphs) == 1


def test_accelerates_hook_can_come_and_go():
    accelerate = pytest.importorskip("accelerate")
    accelerate.cpu_offload_with_hook(model := network(), "cpu")
    compile(model, **EAGER)
    for _ in range(2):
        assert matrix_dtypes(model, X) == [BF16]
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert matrix_dtypes(model, X) == [BF16]
        accelerate.cpu_offload_with_hook(model, "cpu")


@pytest.mark.parametrize(
    "export",
    [
        lambda model: torch.export.export(model, (X,), strict=True).module(),
        torch.fx.symbolic_trace,
        *[torch.jit.script, lambda model: torch.jit.trace(model, X)] * HAS_TORCHSCRIPT,
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_export_is_the_plain_model(export):
    want = (model := network())(X)
    assert torch.equal(export(compile(model, **EAGER))(X), want)
    assert_rounded(model(X), want)


def test_new_models_of_its_class_are_plain():
    model = compile(network(), **EAGER)
    assert type(model[:1]) is nn.Sequential and matrix_dtypes(model[:1], X) == [FP32]
