"""`generate` and a LoRA step through Trainer, beside the stock set-ups, in paired rounds.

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

from amp_fx import compile
from benchmarks import measure
from benchmarks.measure import OURS

STOCK = "bf16=True, torch_compile=True"
_WARM_UP_STEPS = 2


def load(args: argparse.Namespace) -> Any:
    """In the dtype of the checkpoint, unless float32 is asked for."""
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    dtype = torch.float32 if args.float32 else "auto"
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **layers)


def graphs_so_far() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def ratio(theirs: list[float], ours: list[float]) -> str:
    found = measure.speedup({"theirs": theirs, OURS: ours}, "theirs")
    return f"{found['median']:.2f}x (quartiles {found['q1']:.2f} to {found['q3']:.2f})"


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
        first[key] = measure.seconds(step, model.device)
        graphs[key] = graphs_so_far() - before
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(args.rounds):
        for name in list(steps)[:: -1 if number % 2 else 1]:
            times[name].append(measure.seconds(steps[name], model.device))
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min((name for name in steps if not name.startswith(OURS)), key=medians.__getitem__)
    for name, seconds in medians.items():
        print(
            f"{name:26}{args.tokens / seconds:7.1f} tokens/s  {ratio(times[best], times[name])}"
            f"  {graphs[name]} graphs, first call {first[name]:.0f} s"
        )
    print(f"The ratios are to the best stock set-up: {best}.")


class Turns(transformers.TrainerCallback):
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
    """In a process of its own, because accelerate keeps its settings in singletons."""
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
            model, settings, train_dataset=dataset, callbacks=[Turns(pipe)]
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

    times: dict[str, list[float]] = {name: [] for name in pipes}
    for number in range(_WARM_UP_STEPS + args.rounds):
        for name in list(pipes)[:: -1 if number % 2 else 1]:
            times[name].append(step(name))
    for name, seconds in times.items():
        (tensors, resident), (loss, graphs) = step(name, "memory"), pipes[name].recv()
        print(
            f"{name:31}{statistics.median(seconds[_WARM_UP_STEPS:]) * 1e3:7.0f} ms a step, "
            f"peak {tensors / 1e6:.0f} MB of new tensors and {resident / 1e6:.0f} MB resident, "
            f"mean loss {loss:.3f}, {graphs} graphs, first step {seconds[0]:.0f} s"
        )
    print(ratio(*(seconds[_WARM_UP_STEPS:] for seconds in times.values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["generate", "lora"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--float32", action="store_true", help="load the weights in float32")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--caches", nargs="+", default=["static", "dynamic"])
    for name, default in {"prompt": 64, "tokens": 64, "batch": 4, "length": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    {"generate": generate, "lora": lora}[args.workload](args)


if __name__ == "__main__":
    main()
