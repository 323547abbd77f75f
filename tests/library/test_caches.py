"""Each layer of a KV cache has the dtype that its attention runs in."""

import copy

import pytest
import torch
import transformers

from amp_fx import AmpFxWarning, Policy
from tests.recipes.models import cache_of, llama, prompt, stored, text
from tests.support import BF16, FP16, FP32, error
from tests.support.slices import long


def dtypes(output):
    return [layer.keys.dtype for layer in cache_of(output).layers]


def guard(attention):
    class Careful(type(attention)):
        def forward(self, hidden_states, **others):
            with torch.autocast("cpu", enabled=False):
                return super().forward(hidden_states.float(), **others)

    attention.__class__ = Careful


@pytest.mark.parametrize("attention", ["sdpa", long("eager")])
@pytest.mark.parametrize("cache", ["dynamic", long("static")])
def test_blocks_and_rules_hold_layer_by_layer(attention, cache, set_up):
    model, inputs = llama(4).eval(), prompt() | {"cache_implementation": cache}
    model.set_attn_implementation(attention)
    guard(model.model.layers[0].self_attn)
    want = model.generate(**inputs).logits
    policy = Policy().with_rule(module="*.layers.1.self_attn", role="fp32")
    policy = policy.with_rule(module="*.layers.2", role="low", dtype="fp16")
    set_up(model, policy=policy.with_rule(module="*.mlp", role="fp32"))
    got = model.generate(**inputs)
    assert dtypes(got) == [FP32, FP32, FP16, BF16] and error(got.logits, want) < 2e-2


@pytest.mark.long
def test_layers_that_share_a_graph_are_all_downcast(set_up):
    model = llama(3).eval()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(torch.compiler.disable(lambda *_: None))
    set_up(model)
    assert dtypes(model.generate(**prompt())) == [BF16] * 3


def test_float64_is_untouched(set_up):
    model, inputs = llama().double().eval(), prompt() | {"max_new_tokens": 1}
    want = copy.deepcopy(model).generate(**inputs).logits
    set_up(model)
    got = model.generate(**inputs)
    assert dtypes(got) == [torch.float64] and error(got.logits, want) < 1e-6


@torch.no_grad()
def test_a_function_that_is_merely_named_generate_downcasts_nothing(set_up):
    def generate():
        return model(text()["input_ids"], past_key_values=transformers.DynamicCache())

    set_up(model := llama().eval())
    assert stored(cache_of(generate())) == {FP32}


def test_a_transformers_that_lacks_what_we_rely_on_warns_and_runs(set_up, monkeypatch):
    model, inputs = llama().eval(), prompt() | {"max_new_tokens": 2}
    want = model.generate(**inputs).logits
    monkeypatch.setattr("amp_fx.library.caches._PLAIN", ("RenamedLayer",))
    set_up(model)
    with pytest.warns(AmpFxWarning, match="transformers has no RenamedLayer") as warned:
        got = model.generate(**inputs)
    assert sum(each.category is AmpFxWarning for each in warned) == 1
    assert dtypes(got) == [FP32] and 1e-5 < error(got.logits, want) < 2e-2
