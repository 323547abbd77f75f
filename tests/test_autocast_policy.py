"""With policy="autocast", forward values equal torch.autocast's bit for bit."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.support import BF16, FP16, error, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.slices import long


def language_model(name, **shape):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(name, **sizes, **shape)
    model = transformers.AutoModel.from_config(config).eval()
    return lambda x: model(x, use_cache=False)[0], torch.randint(64, (2, 8))


def attention(**keywords):
    layer = nn.MultiheadAttention(256, 2, batch_first=True)
    nn.init.normal_(layer.in_proj_bias)
    return lambda x: layer(x, x, x, x[..., 0].floor(), **keywords), torch.randn(3, 6, 256)


def cell(kind):
    layer = kind(8, 8)
    return lambda x: layer(x, layer(x)), torch.randn(4, 8)


def in_place(x):
    h = x @ x
    h += x
    h[0] = 1.2345
    h.t().mul_(3)
    return h, h[1:]


def composites(x):
    h = x @ x
    padded = F.pad(h[None], (1, 1), "reflect")
    return torch.einsum("ij,kj->ik", h, x), F.normalize(h), padded * 3, F.cosine_similarity(h, x)


PROGRAMS = {
    "bert": lambda: language_model("bert", intermediate_size=64),
    "gpt2": lambda: language_model("gpt2"),
    "llama": lambda: language_model("llama", intermediate_size=64),
    "resnet": lambda: (
        pytest.importorskip("torchvision").models.resnet18(),
        torch.randn(2, 3, 32, 32),
    ),
    "attention": lambda: attention(need_weights=False),
    "attention_weights": attention,
    "lstm_cell": lambda: cell(nn.LSTMCell),
    "gru_cell": lambda: cell(nn.GRUCell),
    "in_place": lambda: (in_place, torch.randn(8, 8)),
    "composites": lambda: (composites, torch.randn(8, 8)),
    "scalar_tensor": lambda: (lambda x: (x @ x * x[0, 0]).exp().sum(0), torch.randn(8, 8) / 4),
    "type_as": lambda: (lambda x: x.type_as(x @ x) * 3 + torch.ones_like(x @ x), torch.randn(8, 8)),
}


def cases():
    """A whole model runs in one setting by default."""
    settings = [(BF16, True), (BF16, False), (FP16, True)]
    default = {
        "bert": settings[2],
        "gpt2": settings[1],
        "llama": settings[0],
        "resnet": settings[0],
    }
    for name, setting in itertools.product(PROGRAMS, settings):
        yield (name, *setting) if default.get(name, setting) == setting else long(name, *setting)


@pytest.mark.parametrize(("name", "dtype", "grad"), list(cases()))
def test_forward_values_equal_autocasts(name, dtype, grad):
    program, x = PROGRAMS[name]()
    with torch.set_grad_enabled(grad):
        exact = program(x)
        got = compiled(program, policy="autocast", dtype=dtype, fullgraph=True)(x)
        with torch.autocast("cpu", dtype):
            want = program(x)
    want = [t if t is None else t.float() for t in tree_leaves(want)]
    torch.testing.assert_close(tree_leaves(got), want, rtol=0, atol=0)
    assert error(got, exact) > 1e-6


@pytest.mark.parametrize("policy", ["default", "autocast"])
def test_a_transposed_input_still_meets_its_weight_in_one_matmul(policy):
    program, x = compiled(nn.Linear(8, 8), policy=policy), torch.randn(5, 3, 8).transpose(0, 1)
    with torch.no_grad():
        program(x)
        with torch.profiler.profile() as profile:
            assert matrix_dtypes(program, x) == [BF16]
    assert "aten::bmm" not in {event.name for event in profile.events()}
