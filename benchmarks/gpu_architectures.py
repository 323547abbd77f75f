"""Models of real widths and two layers, with random weights, for counting what they launch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.gpt import GPT, loss_of

# A model, and a call that gives a scalar, so that no large float32 result is returned.
Built = tuple[nn.Module, Callable[[], Tensor]]
BATCH, LENGTH = 8, 512


class Block(nn.Module):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend, self.out = attend, nn.Linear(768, 768)
        self.qkv = nn.ModuleList(nn.Linear(768, 768) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(768) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        normal = self.norms[0](x)
        q, k, v = (layer(normal).unflatten(-1, (12, 64)).transpose(1, 2) for layer in self.qkv)
        x = x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def _blocks(attend: Callable[..., Tensor]) -> Built:
    model = nn.ModuleList(Block(attend) for _ in range(2))
    x, mask = torch.empty(BATCH, LENGTH, 768), torch.empty(BATCH, 1, 1, LENGTH)
    return model, lambda: model[1](model[0](x, mask), mask).square().mean()


def _manual_attention(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


def _manual_attention_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)) + mask).softmax(-1) @ v


def _gpt() -> Built:
    model, text = GPT(768, 12, 2, LENGTH), torch.zeros(BATCH, LENGTH + 1, dtype=torch.long)
    return model, lambda: loss_of(model(text[:, :-1]), text)


def _transformer(name: str, head: str, **sizes: Any) -> Built:
    import transformers

    config = transformers.AutoConfig.for_model(name, num_hidden_layers=2, **sizes)
    model = getattr(transformers, head).from_config(config)
    model.loss_type = "ForCausalLM"  # left unset, GPT-2 logs a warning, which breaks the graph
    tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    given = {"use_cache": False} if "Causal" in head else {"attention_mask": tokens + 1}
    if head == "AutoModelForSeq2SeqLM":
        given |= {"use_cache": False, "decoder_input_ids": tokens}
    return model, lambda: model(tokens, labels=tokens, **given).loss


def _images(name: str, **sizes: Any) -> Built:
    import timm

    with torch.device("cpu"):  # its initialization needs a kernel that is compiled at run time
        model = timm.create_model(name, **sizes)
    model.to(torch.get_default_device())
    images, labels = torch.empty(32, 3, 224, 224), torch.zeros(32, dtype=torch.long)
    return model, lambda: F.cross_entropy(model(images), labels)


_decoder = functools.partial(_transformer, head="AutoModelForCausalLM")
_GROUPED = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "gpt": _gpt,
    "manual_attention": functools.partial(_blocks, _manual_attention),
    "manual_attention_masked": functools.partial(_blocks, _manual_attention_masked),
    "float_mask": functools.partial(_blocks, F.scaled_dot_product_attention),
    "gpt2": functools.partial(_decoder, "gpt2"),
    "gpt2_eager": functools.partial(_decoder, "gpt2", attn_implementation="eager"),
    "llama": functools.partial(_decoder, "llama", **_GROUPED),
    "llama_eager": functools.partial(_decoder, "llama", attn_implementation="eager", **_GROUPED),
    "qwen3": functools.partial(_decoder, "qwen3", head_dim=128, **_GROUPED),
    "bert": functools.partial(_transformer, "bert", "AutoModelForMaskedLM"),
    "t5": functools.partial(_transformer, "t5", "AutoModelForSeq2SeqLM", num_decoder_layers=1),
    "vit": functools.partial(_images, "vit_base_patch16_224", depth=2),
    "swin": functools.partial(_images, "swin_tiny_patch4_window7_224", depths=(2, 1, 1, 1)),
    "convnext": functools.partial(_images, "convnext_tiny", depths=(1, 1, 1, 1)),
    "resnet": functools.partial(_images, "resnet10t"),
}
