"""Architectures of transformers and timm, built small from their configs, with inputs."""

import pytest
import torch
import transformers
from torch import nn

VOCABULARY = 96
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
_T5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 0}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_VISION = {"image_size": 32, "patch_size": 8, "hidden_size": 96}

DECODERS = {
    "bloom": {},
    "cohere": {},
    "deepseek_v3": _EXPERTS | _LATENT | _ROUTED | {"v_head_dim": 8, "num_key_value_heads": 4},
    "falcon": {},
    "gemma2": {"head_dim": 8},
    "gemma3_text": {"head_dim": 8},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "head_dim": 8},
    "gptj": {"rotary_dim": 4},
    "granitemoe": _EXPERTS | {"num_local_experts": 4},
    "llama": {},
    "mamba": {"state_size": 4},
    "mistral": {"sliding_window": 4},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "mpt": {},
    "olmo2": {},
    "olmoe": _EXPERTS | {"num_experts": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "phi": {},
    "phi3": {},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3": {"head_dim": 8},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
}
ENCODERS = {
    "albert": {"embedding_size": 16},
    "bert": {},
    "convbert": {"embedding_size": 32},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "mpnet": {},
    "roberta": {},
}
ENCODER_DECODERS = {
    "bart": _SEQ2SEQ,
    "m2m_100": _SEQ2SEQ,
    "pegasus": _SEQ2SEQ,
    "switch_transformers": _T5
    | {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": _T5,
}
IMAGE_MODELS = {
    "beit": _VISION | {"use_relative_position_bias": True},
    "clip_vision_model": _VISION,
    "dinov2": _VISION,
    "vit": _VISION,
}
_CONVOLUTIONS = {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
SOUND_MODELS = {
    "wav2vec2": _CONVOLUTIONS | {"num_conv_pos_embeddings": 8, "mask_time_prob": 0.0},
    "whisper": _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8},
}
_STAGES = {"img_size": 32, "patch_size": 4, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2)}
TIMM = {
    "cait_xxs24_224": {"img_size": 32, "patch_size": 8, "embed_dim": 96, "depth": 1},
    "densenet121": {"block_config": (2, 2), "growth_rate": 8},
    "eva02_tiny_patch14_224": {"img_size": 56, "embed_dim": 96, "depth": 1},
    "swin_tiny_patch4_window7_224": _STAGES | {"window_size": 4},
    "swinv2_tiny_window8_256": _STAGES | {"window_size": 4},
    "test_byobnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_efficientnet_evos": {},
    "test_mambaout": {},
    "test_nfnet": {},
    "test_resnet": {},
    "xcit_nano_12_p8_224": {"embed_dim": 32, "depth": 1},
}
NAMES = [*DECODERS, *ENCODERS, *ENCODER_DECODERS, *IMAGE_MODELS, *SOUND_MODELS, *TIMM]


def build(name, batch=2):
    """The model, and a call of it that gives one tensor."""
    if name in TIMM:
        return _from_timm(name, max(batch // 2, 4))
    tokens = torch.randint(3, VOCABULARY, (batch, 8))
    mask = torch.tensor([[1] * 8, [1] * 6 + [0] * 2]).repeat(batch // 2, 1)
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if name in DECODERS:
        kind, sizes = transformers.AutoModelForCausalLM, DECODERS[name]
    elif name in ENCODERS:
        kind, sizes = transformers.AutoModelForMaskedLM, ENCODERS[name]
    elif name in ENCODER_DECODERS:
        kind, sizes = transformers.AutoModelForSeq2SeqLM, ENCODER_DECODERS[name]
        inputs["decoder_input_ids"] = tokens[:, :5]
    else:
        kind, sizes = transformers.AutoModel, (IMAGE_MODELS | SOUND_MODELS)[name]
        inputs = {
            "wav2vec2": {"input_values": torch.randn(batch, 100)},
            "whisper": {"input_features": torch.randn(batch, 8, 16), "decoder_input_ids": tokens},
        }.get(name, {"pixel_values": torch.randn(batch, 3, 32, 32)})
    model = kind.from_config(transformers.AutoConfig.for_model(name, **_TEXT | sizes))
    return model, lambda: model(**inputs)[0]


def _from_timm(name, batch):
    model = pytest.importorskip("timm").create_model(name, num_classes=32, **TIMM[name])
    for weight in model.parameters():
        if weight.abs().max() < 1e-4:  # a branch that starts switched off would test nothing
            nn.init.normal_(weight, std=0.1)
    size = TIMM[name].get("img_size", 64)
    images = torch.randn(batch, 3, size, size)
    return model, lambda: model(images)
