"""Count the graphs of text models over requests of many sizes, beside stock ``torch.compile``.

    python benchmarks/graphs.py [--inner inductor] [--no-stock] [model ...]

The models have random weights and one small layer, since the counts depend on neither. It exits
with 1 if amp_fx takes more graphs than it promises, or if a result is not eager's.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn

import amp_fx

# The batch size, the length, and whether a row is padded.
REQUESTS = [
    *[(2, 7, False), (1, 1, False), (3, 3, True), (1, 5, False), (4, 1, False)],
    *[(2, 7, True), (2, 2, False), (18, 33, True), (2, 7, False)],
]
JOBS = {
    "bert": ["forward", "training"],
    "llama": [
        *["forward", "forward without a mask", "training"],
        *["generate", "generate with a static cache"],
    ],
    "gpt2": ["training", "generate"],
    "qwen2": ["generate"],
    "mistral": ["generate"],
    "lora": ["training", "generate"],
    "t5": ["forward", "training", "generate"],
    "whisper": ["generate"],
}
_WORDS, _MELS, _FRAMES = 61, 8, 40


def build(name: str) -> Any:
    """Return a small model, in evaluation mode so that it has no dropout."""
    if name == "lora":
        import peft

        adapters = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(build("llama"), adapters).eval()
    sizes: dict[str, Any] = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    sizes |= {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    kind: Any = transformers.AutoModelForCausalLM
    if name == "bert":
        kind, sizes = transformers.AutoModelForMaskedLM, sizes | {"intermediate_size": 48}
    elif name == "t5":
        kind = transformers.AutoModelForSeq2SeqLM
        sizes |= {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    elif name == "whisper":
        kind = transformers.AutoModelForSpeechSeq2Seq
        sizes |= {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
        sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "begin_suppress_tokens": None}
        sizes |= {"num_mel_bins": _MELS, "max_source_positions": _FRAMES // 2}
    elif name != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    model = kind.from_config(transformers.AutoConfig.for_model(name, **sizes)).eval()
    if name == "whisper":  # it then detects the language, as a multilingual checkpoint does
        model.generation_config.lang_to_id = {"<|en|>": 3}
        model.generation_config._from_model_config = False
    return model


def results(model: Any, job: str) -> Iterator[Tensor]:
    """Run `job` on each request, in turns under ``no_grad`` and ``inference_mode``."""
    for index, (batch, length, is_padded) in enumerate(REQUESTS):
        torch.manual_seed(index)
        modes = [torch.enable_grad] if job == "training" else [torch.no_grad, torch.inference_mode]
        with modes[index % len(modes)]():
            tokens = torch.randint(3, _WORDS, (batch, length + 2))[:, 1:-1]
            mask = torch.ones(batch, length, dtype=torch.int64)
            mask[0, : length // 2 * is_padded] = 0
            inputs = {"input_ids": tokens, "attention_mask": mask}
            run = {"forward": _forward, "training": _train, "generate": _generate}[job.split()[0]]
            result = run(model, inputs, job, index)
        yield result


def _forward(model: Any, inputs: dict[str, Tensor], job: str, index: int) -> Tensor:
    if job == "forward without a mask":
        return model(inputs["input_ids"]).logits
    if model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=inputs["input_ids"][:, : 1 + index % 3]).logits
    return model(**inputs).logits[inputs["attention_mask"] == 1]


def _train(model: Any, inputs: dict[str, Tensor], job: str, index: int) -> Tensor:
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    output = model(**inputs, labels=labels, num_items_in_batch=(labels >= 0).sum())
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output.loss + output.logits[:, -1].mean(), weights)
    return torch.cat([each.flatten() for each in gradients])


def _generate(model: Any, inputs: dict[str, Tensor], job: str, index: int) -> Tensor:
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(len(inputs["input_ids"]), _MELS, _FRAMES)}
    elif index == 4:
        del inputs["attention_mask"]
    settings: dict[str, Any] = {"max_new_tokens": 3 + index % 2, "do_sample": index == 1}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    # Forced tokens, because a random model's near ties would let two runs part.
    settings["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens) % 50 + 3]
    if "static" in job:
        settings["cache_implementation"] = "static"
    elif index == 3:
        settings["num_beams"] = 2
    return torch.stack(model.generate(**inputs, **settings).logits)


def counted(model: nn.Module, job: str) -> tuple[int, list[Tensor]]:
    """Return the number of graphs that `job` takes, and its results."""
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before, found = counts["unique_graphs"], list(results(model, job))
    return counts["unique_graphs"] - before, found


def _stock(model: Any, inner: str) -> nn.Module:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    for module in [base, *([base.get_encoder()] if base.config.is_encoder_decoder else [])]:
        module.forward = torch.compile(module.forward, backend=inner)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(JOBS), metavar="|".join(JOBS))
    parser.add_argument("--inner", default="eager", help="the backend that compiles the graphs")
    parser.add_argument("--no-stock", action="store_true", help="leave out torch.compile")
    given, rows = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    for name in given.models:
        for job in JOBS[name]:
            plain = build(name)
            count, got = counted(amp_fx.compile(copy.deepcopy(plain), inner=given.inner), job)
            pairs = zip(got, results(plain, job), strict=True)
            error = max(((a - b).norm() / b.norm()).nan_to_num(1).item() for a, b in pairs)
            limit = 2 if "generate" not in job else 4 + 2 * plain.config.is_encoder_decoder
            with torch._dynamo.config.patch(recompile_limit=64):
                stock = None if given.no_stock else counted(_stock(plain, given.inner), job)[0]
            verdict = "ok" if count <= limit and error < 2e-2 else "MISS"
            rows.append([name, job, stock, count, limit, f"{error:.1e}", verdict])
    print(tabulate(rows, ["Model", "Job", "torch.compile", "amp_fx", "Limit", "Error", ""]))
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
