"""Time transformers' models through `amp_fx.compile`, beside the stock set-up, with random weights.

The stock set-up is bf16 autocast + Inductor, or for `generate`, transformers' own static cache,
which it compiles with CUDA graphs. Errors are differences from the stock set-up's results.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from benchmarks import gpu_timing, library_models
from benchmarks.common import PEER, sharing_weights
from benchmarks.gpu_timing import Case, Step

BF16 = torch.bfloat16
NO_SLOWER = 0.98
PROMPT, NEW_TOKENS = 128, 128
# The arguments of `amp_fx.compile`.
SET_UPS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": "bf16"},
    "fp8": {"dtype": "fp8"},
    "reduce_overhead": {"dtype": "bf16", "mode": "reduce-overhead"},
    "loss_only": {"dtype": "bf16", "loss_only": True},
    "save_dtype": {"dtype": "bf16", "save_dtype": "int8"},
    "loss_only_save_dtype": {"dtype": "bf16", "loss_only": True, "save_dtype": "int8"},
}
Targets = Mapping[str, float | None]  # the set-ups to run, each with the speed-up that it aims for


def _built(name: str, layers: int, dtype: torch.dtype, device: torch.device, **changes: Any) -> Any:
    shape = dataclasses.replace(library_models.SHAPES[name], **changes)
    if device.type != "cuda":
        shape, layers = library_models.tiny(shape), 1
    with device:
        return library_models.build(shape, layers, dtype), library_models.batch(shape)


def _ours(
    model: Any, targets: Targets, device: torch.device, infers: bool = False
) -> dict[str, Any]:
    """Return a compiled copy of `model` for each set-up that this device has.

    For inference fp8 is frozen, since otherwise each call would quantize the weights.
    """
    on_gpu, found = device.type == "cuda", {}
    emulated = {"target": "cuda:sm_90", "cost_model": False, "inner": "aot_eager", "mode": None}
    for name in targets:
        if name != "fp8" or not on_gpu or gpu_timing.has_fp8():
            options = SET_UPS[name] | ({} if on_gpu else emulated)
            freeze = infers and name == "fp8"
            found[name] = amp_fx.compile(sharing_weights(model), freeze=freeze, **options)
    return found


def _stock(model: Any, device: torch.device) -> Callable[..., Any]:
    compiled = torch.compile(model, backend="inductor" if device.type == "cuda" else "eager")
    return torch.autocast(device.type, BF16)(lambda **inputs: compiled(**inputs))


def _aims(targets: Targets, steps: Mapping[str, Step]) -> dict[str, float]:
    return {name: least for name, least in targets.items() if least and name in steps}


def train(
    device: torch.device, name: str, layers: int, targets: Targets, lora: bool = False
) -> dict[str, Any]:
    """Forward with labels, and backward. LoRA has float32 adapters on bf16 weights."""
    model, inputs = _built(name, layers, BF16 if lora else torch.float32, device)
    if lora:
        import peft

        settings = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def step(run: Callable[..., Any]) -> Step:
        return lambda: torch.autograd.grad(run(**inputs, use_cache=False).loss, weights)

    programs = {PEER: _stock(model, device)} | _ours(model, targets, device)
    steps = {each: step(run) for each, run in programs.items()}
    return gpu_timing.compare(steps, steps[PEER], device, _aims(targets, steps))


def prefill(device: torch.device, targets: Targets) -> dict[str, Any]:
    """The logits of the last token of 8 prompts, from 4 layers in bf16."""
    model, inputs = _built("llama", 4, BF16, device, batch=(8, 1024))
    del inputs["labels"]

    def step(run: Callable[..., Any]) -> Step:
        return lambda: run(**inputs, use_cache=False, logits_to_keep=1).logits

    programs = {PEER: _stock(model.eval(), device)} | _ours(model, targets, device, True)
    steps = {each: torch.no_grad()(step(run)) for each, run in programs.items()}
    return gpu_timing.compare(steps, steps[PEER], device, _aims(targets, steps))


def generate(device: torch.device, targets: Targets) -> dict[str, Any]:
    """One sequence with a static cache, from 6 layers in bf16. The time includes the prompt's."""
    model, inputs = _built("llama", 6, BF16, device, batch=(1, PROMPT))
    del inputs["labels"]
    tokens = NEW_TOKENS if device.type == "cuda" else 3
    inputs |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    inputs |= {"cache_implementation": "static", "pad_token_id": 0}

    def step(version: Any) -> Step:
        return lambda: version.generate(**inputs)

    versions = {PEER: model.eval()} | _ours(model, targets, device, True)
    steps = {each: step(version) for each, version in versions.items()}
    report = gpu_timing.compare(steps, None, device, _aims(targets, steps), synchronizes=True)
    return report | {"ms_per_token": {name: ms / tokens for name, ms in report["ms"].items()}}


def _case(measure: Callable[..., dict[str, Any]], gigabytes: float, **arguments: Any) -> Case:
    needs = ["transformers", *["peft"] * ("lora" in arguments)]
    return Case(functools.partial(measure, **arguments), gigabytes, needs)


_LLAMA = {"bf16": 1.08, "fp8": 1.35, "save_dtype": None}
_QWEN2 = {"bf16": NO_SLOWER, "loss_only": NO_SLOWER, "loss_only_save_dtype": None}
_BOTH = {"bf16": NO_SLOWER, "fp8": NO_SLOWER}
# Those that compile longest come first.
CASES = {
    "llama": _case(train, 17, name="llama", layers=2, targets=_LLAMA),
    "qwen2": _case(train, 22, name="qwen2", layers=4, targets=_QWEN2),
    "generate": _case(generate, 6, targets={"bf16": 1.0, "reduce_overhead": 1.0}),
    "generate_fp8": _case(generate, 9, targets={"fp8": 1.2}),
    "lora": _case(train, 12, name="llama", layers=2, targets=_BOTH, lora=True),
    "prefill": _case(prefill, 9, targets=_BOTH),
    "experts": _case(train, 12, name="experts", layers=2, targets={"bf16": NO_SLOWER}),
}

if __name__ == "__main__":
    sys.exit(gpu_timing.main(__doc__, CASES))
