"""transformers' models at the sizes that the GPU benchmarks use, with random weights."""

import dataclasses
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Shape:
    model_type: str
    head: str  # the end of the name of an ``AutoModelFor...`` class
    batch: tuple[int, ...]  # the shape of its tokens or images
    config: dict[str, Any]


def _decoder(
    width: int, hidden: int, heads: int, groups: int, words: int = 32000
) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": words}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups}


_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
_VIT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
SHAPES = {
    "llama": Shape("llama", "CausalLM", (4, 2048), _decoder(4096, 14336, 32, 8)),
    "qwen2": Shape("qwen2", "CausalLM", (8, 1024), _decoder(1536, 8960, 12, 2, 151936)),
    "experts": Shape("qwen3_moe", "CausalLM", (4, 2048), _decoder(2048, 6144, 16, 4) | _EXPERTS),
    "gpt2": Shape("gpt2", "CausalLM", (16, 1024), {}),
    "bert": Shape("bert", "MaskedLM", (128, 256), {}),
    "t5": Shape("t5", "Seq2SeqLM", (32, 512), {"decoder_start_token_id": 0}),
    "vit": Shape("vit", "ImageClassification", (128, 3, 224, 224), _VIT_LARGE),
}


def tiny(shape: Shape) -> Shape:
    """Return a decoder's shape at the size of a dry run."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = _decoder(32, 48, 2, 1, 64) | (experts if "num_experts" in shape.config else {})
    return dataclasses.replace(shape, batch=(2, 16), config=config)


def build(shape: Shape, layers: int, dtype: torch.dtype = torch.float32) -> Any:
    """Return the model, in training mode, on the default device."""
    import transformers

    depth = {"num_hidden_layers": layers}
    if shape.head == "Seq2SeqLM":
        depth = {"num_layers": layers, "num_decoder_layers": layers}
    config = transformers.AutoConfig.for_model(shape.model_type, **depth, **shape.config)
    model = getattr(transformers, f"AutoModelFor{shape.head}").from_config(config, dtype=dtype)
    if shape.head == "CausalLM":
        model.loss_type = "ForCausalLM"  # left unset, GPT-2 logs a warning, which breaks the graph
    return model.train()


def batch(shape: Shape, with_mask: bool = True) -> dict[str, Tensor]:
    """Return the inputs and labels of a training step, as a collator would with no padding."""
    if shape.head == "ImageClassification":
        return {
            "pixel_values": torch.randn(shape.batch),
            "labels": torch.randint(2, shape.batch[:1]),
        }
    tokens = torch.randint(shape.config.get("vocab_size", 30000), shape.batch)
    mask = {"attention_mask": torch.ones_like(tokens)} if with_mask else {}
    return {"input_ids": tokens, "labels": tokens.clone()} | mask
