"""Time `generate` and a LoRA step through Trainer, beside the stock set-ups, in paired rounds.

python -m benchmarks.library generate
python -m benchmarks.library lora --layers 8
"""

import argparse
import copy
import functools
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from amp_fx import compile, timing
from amp_fx.report.render.text import table
from benchmarks.common import OURS, round_count

STOCK = "bf16=True, torch_compile=True"
_WARM_UP_STEPS = 2


def load(args: argparse.Namespace) -> Any:
    """Load the model in the dtype of its checkpoint, unless float32 is asked for."""
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    dtype = torch.float32 if args.float32 else "auto"
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **layers)


def graphs_so_far() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def generate(args: argparse.Namespace) -> None:
    model = load(args)
    set_ups: dict[str, Callable[[Any], Any]] = {
        "eager": lambda model: None,
        "Inductor": lambda model: model.compile(),
        OURS: compile,
    }
    prompt = torch.randint(model.config.vocab_size, (1, args.prompt))
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    settings |= {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    steps, first, graphs = {}, {}, {}
    # Static first: the sizes that a dynamic cache changes would stay dynamic for stock Inductor.
    for cache, (name, set_up) in itertools.product(args.caches, set_ups.items()):
        set_up(own := copy.deepcopy(model))
        step = functools.partial(own.generate, prompt, cache_implementation=cache, **settings)
        steps[key := f"{name}, {cache} cache"] = step
        before = graphs_so_far()
        first[key] = timing.wall_seconds(step, model.device)
        graphs[key] = graphs_so_far() - before
    times = timing.wall_times(steps, model.device, args.rounds, repeats=1)
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min((name for name in steps if not name.startswith(OURS)), key=medians.__getitem__)
    rows = [["", "tokens/s", "speed-up", "graphs", "first call s"]]
    for name, seconds in medians.items():
        speedup = timing.speedup(times[name], over=times[best])
        rows.append(
            [name, f"{args.tokens / seconds:.1f}", speedup, graphs[name], round(first[name])]
        )
    print(table(rows))
    print(f"The speed-ups, with their quartiles, are over the best stock set-up: {best}.")


class SteppedByPipe(transformers.TrainerCallback):
    """Runs a step when told to, and answers with its seconds or, at the end, with its memory."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._profile = pipe, None

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._pipe.recv() == "memory":
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
            self._profile = torch.profiler.profile(profile_memory=True)
            self._profile.start()
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._profile is None:
            self._pipe.send(time.perf_counter() - self._start)
            return
        resident = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        self._pipe.send((max(itertools.accumulate(size for _, size in changes)), 1024 * resident))


def train(name: str, args: argparse.Namespace, pipe: Connection) -> None:
    """Train one set-up. It needs its own process, because accelerate keeps global settings."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    model = peft.get_peft_model(load(args), config)
    if name == OURS:
        compile(model)
    steps = _WARM_UP_STEPS + args.rounds + 1
    rows = torch.randint(model.config.vocab_size, (steps * args.batch, args.length))
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=args.batch,
            max_steps=steps,
            bf16=True,
            torch_compile=name == STOCK,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **{"activation_checkpointing" if is_renamed else "gradient_checkpointing": True},
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=dataset, callbacks=[SteppedByPipe(pipe)]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    pipe.send((loss, graphs_so_far()))


def lora(args: argparse.Namespace) -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in (STOCK, OURS):
        pipes[name], theirs = context.Pipe()
        context.Process(target=train, args=(name, args, theirs)).start()
        theirs.close()

    def step(name: str, kind: str = "time") -> Any:
        pipes[name].send(kind)
        return pipes[name].recv()

    timers = {name: functools.partial(step, name) for name in pipes}
    warm_up = timing.interleaved(timers, _WARM_UP_STEPS)
    times = timing.interleaved(timers, args.rounds)
    rows = [
        ["", "ms a step", "new tensors MB", "resident MB", "mean loss", "graphs", "first step s"]
    ]
    for name, seconds in times.items():
        peaks, (loss, graphs) = step(name, "memory"), pipes[name].recv()
        ms, megabytes = round(statistics.median(seconds) * 1e3), (round(p / 1e6) for p in peaks)
        rows.append([name, ms, *megabytes, f"{loss:.3f}", graphs, round(warm_up[name][0])])
    print(table(rows))
    print(f"Memory is at its peak. Speed-up: {timing.speedup(times[OURS], over=times[STOCK])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["generate", "lora"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--float32", action="store_true", help="load the weights in float32")
    parser.add_argument("--rounds", type=round_count, default=8)
    parser.add_argument("--caches", nargs="+", default=["static", "dynamic"])
    for name, default in {"prompt": 64, "tokens": 64, "batch": 4, "length": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    {"generate": generate, "lora": lora}[args.workload](args)


if __name__ == "__main__":
    main()
