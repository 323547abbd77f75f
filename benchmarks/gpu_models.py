"""Time training steps under amp_fx beside autocast + Inductor, with random weights."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx.backend import amp_fx
from benchmarks import gpu_timing
from benchmarks.common import PEER
from examples.gpt import GPT, loss_of

Loss = Callable[[], torch.Tensor]
TARGET = 1.1  # times the peer's speed


def gpt(
    batch: int = 4, length: int = 512, heads: int = 12, depth: int = 4
) -> tuple[nn.Module, Loss]:
    model, text = GPT(64 * heads, heads, depth, length), torch.randint(256, (batch, length + 1))
    tokens = text[:, :-1].contiguous()
    return model, lambda: loss_of(model(tokens), text)


def llama(
    batch: int = 4, length: int = 512, heads: int = 12, depth: int = 2
) -> tuple[nn.Module, Loss]:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=64 * heads,
        intermediate_size=512 * heads // 3,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32000, (batch, length))
    return model.train(), lambda: model(tokens, labels=tokens, use_cache=False).loss


def gpt2_eager(batch: int, length: int, depth: int = 3) -> tuple[nn.Module, Loss]:
    """GPT-2 with manual attention. It has no dropout, so that gradients can be compared."""
    import transformers

    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(n_layer=depth, attn_implementation="eager", **no_dropout)
    model, tokens = transformers.GPT2Model(config), torch.randint(50000, (batch, length))
    return model.train(), lambda: model(tokens, use_cache=False)[0].pow(3).mean()


def resnet(batch: int = 32, side: int = 224) -> tuple[nn.Module, Loss]:
    import torchvision

    model = torchvision.models.resnet18()
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return model, lambda: F.cross_entropy(model(images), labels)


MODELS: dict[str, Callable[..., tuple[nn.Module, Loss]]] = {
    "gpt": gpt,
    "gpt_fp16": gpt,
    "llama": llama,
    "gpt2_eager": gpt2_eager,
    "resnet": resnet,
}
NEEDS = {"llama": ["transformers"], "gpt2_eager": ["transformers"], "resnet": ["torchvision"]}
# The first sizes keep a GPU busy. The second are for a dry run.
SIZES = {
    "gpt": ((32, 1024), (1, 8, 1, 1)),
    "gpt_fp16": ((32, 1024), (1, 8, 1, 1)),
    "llama": ((16, 1024), (1, 8, 3, 1)),
    "gpt2_eager": ((16, 1024), (1, 8, 1)),
    "resnet": ((256,), (2, 32)),
}


def measure(device: torch.device, name: str) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    dtype, scale = (torch.float16, 4096) if name.endswith("fp16") else (torch.bfloat16, 1)
    with device:
        model, loss = MODELS[name](*SIZES[name][not on_gpu])
    weights, inner = list(model.parameters()), "inductor" if on_gpu else "eager"
    options: dict[str, Any] = {"dtype": dtype, "inner": inner}
    if not on_gpu:
        options |= {"target": "cuda:sm_90", "cost_model": False}
    programs = {PEER: torch.autocast(device.type, dtype)(torch.compile(loss, backend=inner))}
    for kernels in ["auto", "triton"] if name == "gpt" else ["auto"]:
        chosen = options | {"kernels": kernels}
        programs[f"amp_fx_{kernels}"] = torch.compile(loss, backend=amp_fx, options=chosen)

    def step(program: Loss) -> gpu_timing.Step:
        return lambda: torch.autograd.grad(program() * scale, weights)

    steps = {name: step(program) for name, program in programs.items()}
    return gpu_timing.compare(steps, step(loss), device, {"amp_fx_auto": TARGET})


CASES = {
    name: gpu_timing.Case(functools.partial(measure, name=name), 14, NEEDS.get(name, ()))
    for name in MODELS
}

if __name__ == "__main__":
    sys.exit(gpu_timing.main(__doc__, CASES))
