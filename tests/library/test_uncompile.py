"""`amp_fx.uncompile` gives back the plain model."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import amp_fx
from tests.recipes.models import llama, with_lora
from tests.support import BF16, FP32, matrix_dtypes


def test_the_model_is_plain_again_and_its_copies_are_not(set_up):
    model, x = nn.Linear(128, 128), torch.randn(128, 128)
    set_up(model, inner="eager")
    clone = copy.deepcopy(model)
    assert amp_fx.uncompile(model) is model and type(model) is nn.Linear
    assert b"amp_fx" not in pickle.dumps(model)
    assert (matrix_dtypes(model, x), matrix_dtypes(clone, x)) == ([FP32], [BF16])
    assert type(amp_fx.uncompile(model)) is nn.Linear


def test_every_part_of_a_library_model_gets_its_class_back(set_up):
    model = with_lora(llama())
    kinds = [type(module) for module in model.modules()]
    set_up(model)
    assert [type(module) for module in amp_fx.uncompile(model).modules()] == kinds


def test_a_forward_that_accelerate_has_kept_is_plain_again(set_up):
    model = nn.Linear(2, 2)
    model._old_forward = types.MethodType(nn.Linear.forward, model)
    set_up(model)
    assert amp_fx.uncompile(model)._old_forward.__func__ is nn.Linear.forward


@pytest.mark.parametrize("compile_first", [False, True])
def test_a_parametrization_stays_and_can_be_removed(compile_first, set_up):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    steps = [set_up, parametrizations.weight_norm]
    for step in steps if compile_first else reversed(steps):
        step(model)
    assert matrix_dtypes(amp_fx.uncompile(model), x) == [FP32]
    assert type(parametrize.remove_parametrizations(model, "weight")) is nn.Linear


def test_it_takes_only_models():
    with pytest.raises(amp_fx.OptionError, match="not int"):
        amp_fx.uncompile(3)
