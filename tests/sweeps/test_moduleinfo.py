"""Each layer of PyTorch's ModuleInfo database, fed from a lowered matmul, keeps its meaning."""

import copy

import pytest
import torch
from torch.testing._internal.common_modules import module_db

from tests.support import FP32
from tests.support.slices import seeded, sliced
from tests.sweeps.harness import SETTINGS, check, onwards, spread, through_matmul, witness

MODULES = {info.name: info for info in module_db if FP32 in info.dtypes}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", sliced(MODULES, seeded(MODULES, 3)))
@pytest.mark.parametrize("setting_name", SETTINGS)
def test_module(name, setting_name):
    info, setting = MODULES[name], SETTINGS[setting_name]
    checked = 0
    for training in (True, False) if info.train_and_eval_differ else (True,):
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", FP32, training, training)
        for sample in spread((s for s in samples if s.forward_input), setting_name):
            given, call = sample.constructor_input, sample.forward_input
            layer = info.module_cls(*given.args, **given.kwargs).float().train(training)
            if info.is_lazy:
                layer(*call.args, **call.kwargs)

            def make(layer=layer, training=training):
                own = copy.deepcopy(layer).requires_grad_(training)

                def program(inputs, one):
                    args, kwargs = through_matmul(inputs, one, setting.transposed)
                    with torch.set_grad_enabled(training):
                        result = own(*args, **kwargs)
                    return witness(one), result, [*own.buffers()], onwards(result, one)

                return program, [*own.parameters()]

            checked += check(make, (call.args, call.kwargs), setting, layered=True)
    if not checked:
        pytest.skip("plain torch.compile captures none of these samples")
