"""Each layer of a KV cache has the dtype that its attention runs in."""

import copy

import pytest
import torch
import transformers

from amp_fx import AmpFxWarning, Policy
from tests.recipes.models import cache_of, llama, prompt, stored, text
from tests.support import BF16, FP16, FP32, error
from tests.support.slices import long

PROTECTED = Policy().with_rule(module="*.layers.0.self_attn", role="fp32")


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


def is_static(cache):
    """Whether all that decoding writes is marked as CUDA graphs need it to be."""
    tensors = [t for layer in cache.layers for t in vars(layer).values() if torch.is_tensor(t)]
    return all(hasattr(each, "_dynamo_static_input_type") for each in tensors)


@pytest.mark.parametrize(
    ("reading", "options", "want"),
    [
        long({}, {}, [BF16, BF16]),
        ({"prefill_chunk_size": 4}, {}, [BF16]),
        long({"prefill_chunk_size": 4}, {"cache_dtype": "fp16"}, [FP16]),
        long({"prefill_chunk_size": 4}, {"policy": PROTECTED}, [FP32, BF16]),
    ],
)
def test_a_static_cache_is_marked_and_16_bit_however_the_prompt_is_read(
    reading, options, want, set_up
):
    model = llama(len(want)).eval()
    inputs = prompt(8) | reading | {"cache_implementation": "static", "max_new_tokens": 2}
    logits = model.generate(**inputs).logits
    set_up(model, **options)
    got = model.generate(**inputs)
    assert dtypes(got) == want and is_static(cache_of(got)) and error(got.logits, logits) < 2e-2


@pytest.mark.long
def test_a_frozen_model_writes_each_generate_into_its_own_static_cache(set_up):
    set_up(model := llama().eval())
    inputs = prompt(8) | {"cache_implementation": "static", "max_new_tokens": 3}
    with torch._inductor.config.patch(freezing=True):
        first, second = (model.generate(**inputs) for _ in range(2))
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))
    assert torch.equal(cache_of(first).layers[0].keys, cache_of(second).layers[0].keys)


def test_a_static_cache_that_the_user_has_filled_keeps_its_memory(set_up):
    model, inputs = llama().eval(), prompt(8)
    want = model.generate(**inputs).logits
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        model(inputs["input_ids"][:, :4], past_key_values=cache)
    keys = cache.layers[0].keys
    set_up(model)
    assert error(model.generate(**inputs, past_key_values=cache).logits, want) < 2e-2
    assert cache.layers[0].keys is keys
