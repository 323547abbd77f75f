"""Measure the peak memory and the bytes moved of `save_dtype` and `loss_only`. Needs no GPU.

Each training step is compiled for a stub GPU, on which no kernel runs. Peaks come from CUDA's
allocator. They leave out the weights, and include the gradients. Bytes moved are Inductor's static
estimates. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import copy
import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.gpuless import stub_card

# isort: split
import torch
import torch._functorch.config
import torch._inductor.config
import transformers
from torch import nn
from tqdm.auto import tqdm

import amp_fx
from amp_fx.report.render.text import table

PEER = "autocast + Inductor"
# Inductor's own ways to save memory.
_FP8_ACTIVATIONS = {"activation_quantization_aten_pass": {"use_scaling": True}}
PEERS: dict[str, Callable[[], Any]] = {
    PEER: contextlib.nullcontext,
    "+ fp8 activations": lambda: torch._inductor.config.patch(
        post_grad_fusion_options=_FP8_ACTIVATIONS
    ),
    "+ memory budget 0.5": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
}
OURS: dict[str, dict[str, Any]] = {
    "amp_fx": {},
    "save_dtype": {"save_dtype": "int8"},
    "loss_only": {"loss_only": True},
    "both": {"save_dtype": "int8", "loss_only": True},
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A model, and the most that one of `OURS` may hold and move, as multiples of the peer's."""

    kind: Any
    config: Callable[..., Any]
    layers: int
    batch: tuple[int, int]
    setup: str
    peak: float
    moved: float | None


def _llama(**more: Any) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    return transformers.LlamaConfig(**sizes, use_cache=False, **more)


def _qwen(**more: Any) -> Any:
    """The shape of Qwen2.5-1.5B."""
    sizes = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    return transformers.Qwen2Config(
        **sizes, **heads, tie_word_embeddings=True, use_cache=False, **more
    )


_CAUSAL, _BARE = transformers.AutoModelForCausalLM, transformers.AutoModel
_CLASSIFIER = transformers.AutoModelForSequenceClassification
CASES = {
    "shallow": Case(_CAUSAL, _qwen, 2, (8, 1024), "loss_only", 0.35, 1.05),
    "decoder": Case(_BARE, _llama, 6, (8, 1024), "save_dtype", 0.65, 1.2),
    "encoder": Case(_CLASSIFIER, transformers.BertConfig, 6, (32, 512), "save_dtype", 0.75, 1.2),
    "whole": Case(_CAUSAL, _qwen, 28, (8, 1024), "both", 0.45, None),
}


def measure(model: nn.Module, inputs: Mapping[str, torch.Tensor], setup: str) -> dict[str, int]:
    """The peak and the bytes moved of one step."""
    program: Any
    if setup in PEERS:
        program = torch.autocast("cuda", torch.bfloat16)(torch.compile(model))
    else:
        # Nothing can be timed or checked on the stub GPU.
        program = amp_fx.compile(copy.copy(model), kernels="inductor", check=False, **OURS[setup])

    def step() -> None:
        output = program(**inputs)
        loss = output.loss if "labels" in inputs else output.last_hidden_state.sum()
        del output
        loss.backward()
        model.zero_grad()

    with PEERS.get(setup, contextlib.nullcontext)():
        found, peak = stub_card.measure_peak(step)
    return {"peak": peak, "moved": found.moved}


def compare(name: str, setups: list[str], layers: int | None) -> dict[str, Any]:
    case = CASES[name]
    with torch.device("cuda"):
        model = case.kind.from_config(case.config(num_hidden_layers=layers or case.layers)).train()
        inputs = {"input_ids": torch.zeros(case.batch, dtype=torch.long)}
    if case.kind is not _BARE:
        ids = inputs["input_ids"]
        inputs["labels"] = (ids if case.kind is _CAUSAL else ids[:, 0]).clone()
    setups = [
        each for each in setups if case.kind is _CAUSAL or "loss_only" not in OURS.get(each, ())
    ]
    bar = tqdm(dict.fromkeys([PEER, *setups, case.setup]), name, leave=False, disable=None)
    rows = {setup: measure(model, inputs, setup) for setup in bar}
    peak, moved = (rows[case.setup][key] / rows[PEER][key] for key in ("peak", "moved"))
    return {"rows": rows, "meets": peak <= case.peak and moved <= (case.moved or moved)}


def _cells(name: str, result: Mapping[str, Any]) -> list[list[Any]]:
    cells, peer = [[name, "peak MiB", "over peer", "bytes moved", ""]], result["rows"][PEER]
    for setup, row in result["rows"].items():
        ratios = (f"{row[key] / peer[key]:.3f}" for key in ("peak", "moved"))
        verdict = ("meets" if result["meets"] else "misses") if setup == CASES[name].setup else ""
        cells.append([setup, f"{row['peak'] >> 20:,}", *ratios, verdict])
    return cells


def main() -> int:
    parser, setups = argparse.ArgumentParser(description=__doc__), [*PEERS, *OURS]
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--setups",
        nargs="*",
        choices=setups,
        default=setups,
        help="the rows besides the peer's and the one with a target",
    )
    parser.add_argument("--layers", type=int, help="another depth, for a quick look")
    arguments, results = parser.parse_args(), {}
    for name in arguments.only:
        results[name] = compare(name, arguments.setups, arguments.layers)
        if not arguments.json:
            print(table(_cells(name, results[name])), end="\n\n", flush=True)
    if arguments.json:
        print(json.dumps(results))
    return not all(result["meets"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
