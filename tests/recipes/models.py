"""Small models, and inputs for them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn


class MLP(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


def llama(depth=1, width=32):
    sizes = {"hidden_size": width, "intermediate_size": width * 3 // 2, "vocab_size": 61}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=depth, eos_token_id=None)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, vocab_size=61, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def text(length=7):
    tokens = torch.randint(61, (2, length))
    return {"input_ids": tokens, "labels": tokens}


def prompt(length=7):
    settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    # Forced tokens, because a random model's near ties would let two runs part.
    settings |= {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens) % 50 + 2]}
    return {"input_ids": text(length)["input_ids"], "max_new_tokens": 3} | settings


def gradients(model, batch):
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(model(**batch).loss, weights)
