"""Small models, and inputs for them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

WIDTH = 128  # with as many rows, every matmul pays for its casts
BATCH = 128  # so many sequences pay for the casts of a small model's weights, even in decoding


class MLP(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


def llama(depth=1, width=32):
    sizes = {"hidden_size": width, "intermediate_size": width * 3 // 2, "vocab_size": 61}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=depth, eos_token_id=None)
    return transformers.LlamaForCausalLM(config)


def t5(width=32):
    sizes = {"d_model": width, "d_kv": width // 4, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, vocab_size=61, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def text(length=7, batch=BATCH):
    tokens = torch.randint(61, (batch, length))
    return {"input_ids": tokens, "labels": tokens}


def prompt(length=7, batch=BATCH):
    settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    # Forced tokens, because a random model's near ties would let two runs part.
    settings |= {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens) % 50 + 2]}
    return {"input_ids": text(length, batch)["input_ids"], "max_new_tokens": 3} | settings


def gradients(model, batch):
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(model(**batch).loss, weights)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def stored(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    return {t.dtype for layer in layers for t in (layer.keys, layer.values)}


def checkpointed(model):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()
    return model.train()


def stable_diffusion():
    diffusers = pytest.importorskip("diffusers")
    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        **small,
        sample_size=8,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(**sizes, num_hidden_layers=1, vocab_size=61)
    made = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**small),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )
    made.set_progress_bar_config(disable=True)
    return made


@torch.no_grad()
def draw(pipeline, call=None):
    embeds = pipeline.text_encoder(torch.arange(6)[None])[0]
    settings = {"num_inference_steps": 2, "guidance_scale": 1.0, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    call = call or (lambda **inputs: pipeline(**inputs).images)
    return call(prompt_embeds=embeds, generator=generator, **settings)
