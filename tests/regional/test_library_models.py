"""The blocks of transformers' models are shared in training and in ``generate``."""

import copy

import pytest
import torch
import transformers

import amp_fx
from tests.support import PINNED, error

LAYERS = 5
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 99}
CONFIGS = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
    "qwen3_moe": {"num_key_value_heads": 2, "moe_intermediate_size": 16, "num_experts": 8},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 11},
}


def pair(name, **options):
    config = transformers.AutoConfig.for_model(
        name, num_hidden_layers=LAYERS, **SIZES, **CONFIGS[name]
    )
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain.loss_type = "ForCausalLM"
    return amp_fx.compile(copy.deepcopy(plain), cost_model=False, **PINNED | options), plain


def batch():
    tokens = torch.randint(3, 99, (2, 9))
    return {
        "input_ids": tokens,
        "attention_mask": (torch.arange(9) >= torch.tensor([[2], [0]])) * 1,
    }


def cases(*first):
    return [first[0], *(pytest.param(each, marks=pytest.mark.long) for each in first[1:])]


@pytest.mark.parametrize("name", cases(*CONFIGS))
def test_training(name, splits, no_codegen):
    inputs, gradients = batch(), []
    for model in pair(name):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert 1e-5 < error(*gradients) < 2e-2
    assert splits == [[1, LAYERS - 1, 1]]


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", CONFIGS)
def test_generate_under_inductor(name, cache, splits):
    inputs = batch() | {"cache_implementation": cache, "max_new_tokens": 5, "min_new_tokens": 5}
    inputs |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    inputs |= {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens)]}
    got, want = (model.generate(**inputs).logits for model in pair(name))
    assert 1e-5 < error(got, want) < 2e-2
    assert splits and all(each == [1, LAYERS - 1, 1] for each in splits)
