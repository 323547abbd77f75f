"""Varied modules, and what programs do to a model between its calls."""

import copy
import io
import pickle
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

WIDTH = 128  # with as many rows, every matmul pays for its casts


class Scaled(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, shift=0.0):
        return self.layer(x) * self.scale + shift


class OwnState(Scaled):
    def __getstate__(self):
        return {**self.__dict__, "logger": None}


class OwnCopies(Scaled):
    def __deepcopy__(self, memo):
        new = OwnCopies()
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new

    def __copy__(self):
        new = type(self)()
        vars(new).update(vars(self))
        return new


class OwnReduce(Scaled):
    def __reduce__(self):
        return type(self), (), self.__getstate__()


class Registered(Scaled):
    def __init_subclass__(cls, *, name):
        super().__init_subclass__()


class Named(Registered, name="named"):
    pass


class Looping(Scaled):
    def forward(self, x):
        for _ in range(2):
            x = self.layer(x) * self.scale
            if x.abs().max() < 1e-9:
                break
        return x


def forward(self, x):
    return self.layer(x).tanh()


def _patched():
    model = Scaled()
    model.forward = types.MethodType(forward, model)
    return model


def _layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())


MODULES = [
    *(Scaled, OwnState, OwnCopies, OwnReduce, Named, Looping, _patched, _layers),
    lambda: nn.LSTM(WIDTH, WIDTH),
    lambda: nn.GRUCell(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.LazyLinear(WIDTH),
    lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: torch.fx.symbolic_trace(_layers()),
    lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0),
]


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
def _write(model):
    for weight in model.parameters():
        weight.mul_(-0.9)


def _reload(model):
    state = {name: value.roll(1) for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def _halve(module, inputs):
    return inputs[0] / 2


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def _parametrize(model):
    if parametrize.is_parametrized(model, "weight"):
        parametrize.remove_parametrizations(model, "weight")
    else:
        parametrize.register_parametrization(model, "weight", Doubled())


def _offload(model):
    from accelerate import cpu_offload_with_hook

    if not isinstance(model, torch.fx.GraphModule):  # Dynamo itself raises on that pair
        cpu_offload_with_hook(model, "cpu")


def _take_off_hooks(model):
    from accelerate.hooks import remove_hook_from_module

    remove_hook_from_module(model, recurse=True)


def _edit_graph(model):
    output = model.graph.output_node()
    with model.graph.inserting_before(output):
        output.args = (model.graph.call_function(torch.neg, output.args),)
    model.recompile()


COPIES = [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model)), _saved]
CHANGES = [
    *(_write, _write, _reload, _parametrize, _offload, _take_off_hooks, _edit_graph),
    lambda model: model.register_forward_pre_hook(_halve),
    lambda model: setattr(model, "scale", -1.5 * getattr(model, "scale", 1)),
    lambda model: model.double().float(),
    lambda model: model.to("cpu").train(not model.training),
]
EXPORTS = [
    lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    lambda model, x: torch.fx.symbolic_trace(model),
]
