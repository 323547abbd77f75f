"""Measure ``freeze=True``: the memory that a model holds, and its speed beside global freezing.

The exit status is 1 if a target is missed. The memory of a process is read on Linux only.
"""

import argparse
import concurrent.futures
import gc
import multiprocessing
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from amp_fx import timing
from amp_fx.compat.frozen_weights import is_freed, return_free_memory
from amp_fx.freezing.store import packed_tensors
from amp_fx.observe.metrics import relative_l2
from amp_fx.report.render.text import table
from benchmarks.common import round_count
from benchmarks.pretrained import BERT, MINILM, SMOLLM2, tokens

MODELS = {"smollm2": SMOLLM2, "bert": BERT, "minilm": MINILM}
SHAPES = ((1, 24), (4, 64), (2, 128), (8, 16))  # batch and length
MOST_MEMORY = {True: 1.35, False: 0.35}  # of the float32 weights', by keep_weights
LEAST_SPEED = 0.97  # of global freezing's, which allows for the noise of a timing
NEW_TOKENS = 16
CPU = torch.device("cpu")


def load(name: str, layers: int | None) -> Any:
    if name == "resnet18":
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    auto = transformers.AutoModelForCausalLM if name == "smollm2" else transformers.AutoModel
    cut = {"num_hidden_layers": layers} if layers else {}
    return auto.from_pretrained(MODELS[name], dtype=torch.float32, **cut).eval()


def generate(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(prompt, do_sample=False, pad_token_id=0, **counts)


def resident_bytes() -> int:
    """Return the memory of this process, with the files that it has mapped and read."""
    gc.collect()
    return_free_memory()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])


@torch.no_grad()
def memory(name: str, keep_weights: bool, given: argparse.Namespace) -> dict[str, float]:
    """Serve four shapes and generate, and return the bytes that the model then holds."""
    requests = [tokens(MODELS[name], 1, *shape)[0] for shape in SHAPES]
    model = load(name, given.layers)
    float32, want = sum(w.nbytes for w in model.parameters()), model(requests[0])[0]
    for weight in model.parameters():
        weight.sum()  # a checkpoint may be mapped, and then takes memory only where it is read
    del weight
    loaded = resident_bytes()
    amp_fx.compile(model, dtype=given.dtype, freeze=True, keep_weights=keep_weights)
    for request in requests:
        model(request)
    if name == "smollm2":
        generate(model, requests[0])
    error = relative_l2([model(requests[0])[0]], [want])
    held = [t for t in (*model.parameters(), *packed_tensors(model)) if not is_freed(t)]
    tensors = sum({t.data_ptr(): t.nbytes for t in held}.values())
    serving = resident_bytes()
    del model, held
    left = resident_bytes()
    found = {"tensors": tensors, "process": serving - left, "rest": left - (loaded - float32)}
    return found | {"float32": float32, "error": error}


def memory_rows(given: argparse.Namespace) -> tuple[list[list[str]], bool]:
    rows = [
        ["model", "keep_weights", "float32 MB", "tensors", "process", "the rest MB", "error", ""]
    ]
    spawn = multiprocessing.get_context("spawn")
    for name in given.only or ["smollm2", "bert"]:
        for keeps, most in MOST_MEMORY.items():
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as fresh:
                found = fresh.submit(memory, name, keeps, given).result()
            shares = [found[key] / found["float32"] for key in ("tensors", "process")]
            rows.append([name, str(keeps), f"{found['float32'] / 1e6:.0f}"])
            rows[-1] += [*(f"{each:.3f}x" for each in shares), f"{found['rest'] / 1e6:.0f}"]
            rows[-1] += [f"{found['error']:.1e}", "misses" * (max(shares) > most)]
    return rows, all(not row[-1] for row in rows)


def steps(name: str, model: Any) -> dict[str, Callable[[], Any]]:
    if name == "resnet18":
        images = torch.randn(8, 3, 224, 224, generator=torch.Generator().manual_seed(0))
        return {"8 images": lambda: model(images)}
    if name == "smollm2":
        (prompt,) = tokens(SMOLLM2, 1, 1, 24)
        return {f"generate {NEW_TOKENS}": lambda: generate(model, prompt)}
    small, large = (tokens(MODELS[name], 1, *shape)[0] for shape in ((1, 16), (8, 128)))
    return {"1x16": lambda: model(small), "8x128": lambda: model(large)}


@torch.no_grad()
def speed_rows(given: argparse.Namespace) -> tuple[list[list[str]], bool]:
    rows = [["model", "request", "freeze=True ms", "global ms", "speed-up", ""]]
    for name in given.only or ["smollm2", "minilm", "resnet18"]:
        options = {"dtype": given.dtype, "dynamic": None if name == "smollm2" else False}
        ours = steps(name, amp_fx.compile(load(name, given.layers), freeze=True, **options))
        theirs = steps(name, amp_fx.compile(load(name, given.layers), **options))
        for request in ours:
            globally = torch._inductor.config.patch(freezing=True)(theirs[request])
            contenders = {"ours": ours[request], "global": globally}
            for step in (*contenders.values(), *contenders.values()):
                step()
            times = timing.wall_times(contenders, CPU, given.rounds)
            speedup = timing.speedup(times["ours"], over=times["global"])
            medians = (f"{statistics.median(each) * 1e3:.2f}" for each in times.values())
            verdict = "misses" * (speedup.median < LEAST_SPEED)
            rows.append([name, request, *medians, str(speedup), verdict])
    return rows, all(not row[-1] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "resnet18"])
    parser.add_argument("--dtype", default="int8", help="the memory's targets are for int8")
    parser.add_argument("--layers", type=int, help="to keep; the memory's targets are for all")
    parser.add_argument("--rounds", type=round_count, default=12, help="of timing")
    given = parser.parse_args()
    if given.what == "memory" and "resnet18" in (given.only or ()):
        parser.error("memory is measured on the text models")
    rows, meets_targets = (memory_rows if given.what == "memory" else speed_rows)(given)
    print(table(rows))
    return not meets_targets


if __name__ == "__main__":
    sys.exit(main())
