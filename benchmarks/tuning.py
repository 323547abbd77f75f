"""Error and speed of autocast, the default policy and a tuned one, on pretrained language models.

Each model is tuned on one text and judged on another.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate
from torch.utils.flop_counter import flop_registry

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from amp_fx import compat, timing
from amp_fx.compat import KernelHook
from amp_fx.observe import emulate
from amp_fx.observe.metrics import is_finite
from amp_fx.policy import formats
from amp_fx.tuning import metrics
from benchmarks import common
from benchmarks.models import environment


class Case(NamedTuple):
    checkpoint: str
    dtype: torch.dtype
    tolerance: float  # of the KL divergence


CASES = {
    "gpt2": Case("openai-community/gpt2", torch.bfloat16, 5e-4),
    "flan-t5": Case("google/flan-t5-base", torch.float16, 5e-4),
    "smollm2": Case("HuggingFaceTB/SmolLM2-135M", torch.bfloat16, 5e-4),
}
TOKENS = 128
TUNING_TEXT = (
    "The ferry left the harbour at six, while the town was still asleep. Its captain had made the "
    "crossing for thirty years and could tell the depth of the channel from the colour of the "
    "water. Below deck, a farmer counted crates of apples, two students argued about a film, and a "
    "child pressed her face to the window to look for seals. Halfway across, the fog came down so "
    "thickly that the bow disappeared. The captain slowed the engines, sounded the horn every two "
    "minutes, and listened for the bell on the northern rock. When it finally rang, a little to "
    "the left of where he had expected it, he turned the wheel, poured himself some coffee, and "
    "told the mate that they would be late by a quarter of an hour."
)
JUDGING_TEXT = (
    "A hash table stores each key in a slot chosen by a hash function. When two keys fall into the "
    "same slot, the table can either chain them in a list or probe for the next free position. "
    "Probing is friendlier to the processor's cache, but it slows down sharply once the table is "
    "more than about 70% full, so most implementations double their size before that point. "
    "Deleting a key is harder than it looks: an empty slot would end later searches too early, so "
    "the entry is replaced by a marker instead. Why not use a balanced tree? It keeps the keys in "
    "order and has no bad worst case, yet each lookup follows many pointers. In practice, measure "
    "both on your own data before you decide, and write down what you found."
)


def load(case: Case, device: torch.device) -> tuple[torch.nn.Module, list[dict[str, Any]]]:
    """Return the model, and a batch of each text."""
    two_stacks = transformers.AutoConfig.from_pretrained(case.checkpoint).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if two_stacks else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(case.checkpoint, dtype=torch.float32).to(device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.checkpoint)
    batches = []
    for text in (TUNING_TEXT, JUDGING_TEXT):
        tokens = torch.tensor([tokenizer.encode(text)[:TOKENS]], device=device)
        batch = {"input_ids": tokens, "use_cache": False}
        if two_stacks:  # the second half of the text is the answer to the first
            question, answer = tokens.chunk(2, 1)
            start = torch.full_like(answer[:, :1], model.config.decoder_start_token_id)
            answer = torch.cat([start, answer[:, :-1]], 1)
            batch |= {"input_ids": question, "decoder_input_ids": answer}
        batches.append(batch)
    return model, batches


def programs_of(
    model: torch.nn.Module, case: Case, tuned: amp_fx.Policy, options: Mapping[str, Any]
) -> dict[str, Callable[..., Any]]:
    device = next(model.parameters()).device
    plain = torch.compile(model, backend=options["inner"])
    return {
        "autocast": torch.autocast(device.type, case.dtype)(plain),
        "default": torch.compile(model, backend="amp_fx", options=dict(options)),
        "tuned": torch.compile(model, backend="amp_fx", options={**options, "policy": tuned}),
    }


def judge(program: Callable[..., Any], batch: Any, want: Any, slow: Any) -> dict[str, float]:
    """Return the errors, and the share of matrix FLOPs whose operands really are 16-bit."""
    work = {True: 0, False: 0}

    def count(op: Any, args: Any, kwargs: Any) -> Any:
        out, name = op(*args, **kwargs), compat.qualified_name(op) or ""
        if "scaled_dot_product" in name:
            flops = 4 * args[0].numel() * args[1].shape[-2]
        elif getattr(op, "overloadpacket", None) in flop_registry:
            flops = flop_registry[op.overloadpacket](*args, out_val=out)
        elif name == "amp_fx::wide_matmul":
            flops = 2 * out.numel() * args[0].shape[-1]
        else:
            return out
        work[args[0].dtype in formats.HALF] += flops
        return out

    with emulate.emulating(slow), KernelHook(count):
        got = program(**batch).logits
    finite = is_finite(got)
    return {
        "kl": metrics.kl(got, want) if finite else math.nan,
        "top1": metrics.top1(got, want) if finite else math.nan,
        "low_share": work[True] / max(sum(work.values()), 1),
    }


@torch.no_grad()
def measure(case: Case, device: torch.device, rounds: int, **options: Any) -> dict[str, Any]:
    """Tune a model. Nothing is timed if `rounds` is 0, or if this CPU has to emulate the dtype."""
    model, (tuning, judging) = load(case, device)
    options, start = options | {"dtype": case.dtype}, time.process_time()
    result = amp_fx.tune(model, [tuning], case.tolerance, "kl", progress=False, **options)
    report = {"tuning": str(result), "passes": result.passes, "seconds": result.seconds}
    report["cpu_seconds"] = time.process_time() - start  # without the C++ compiler's

    want, slow = model(**judging).logits, emulate.slow_dtypes([device], [case.dtype])
    programs = programs_of(model, case, result.policy, options)
    results = {name: judge(program, judging, want, slow) for name, program in programs.items()}
    if options["inner"] == "inductor" and options["cost_model"]:
        for found in results.values():  # `judge` knows only the stock kernels
            del found["low_share"]
    if rounds and not slow:
        steps = {name: lambda p=program: p(**judging) for name, program in programs.items()}
        for name, times in timing.wall_times(steps, device, rounds).items():
            results[name]["ms"] = statistics.median(times) * 1e3
    return report | {"results": results}


def show(name: str, report: Mapping[str, Any]) -> None:
    print(f"\n{name}, tuned in {report['seconds']:.0f} s and {report['passes']} passes")
    print(report["tuning"])
    rows = [
        (name, found["kl"], found["top1"], found.get("low_share"), found.get("ms"))
        for name, found in report["results"].items()
    ]
    headers = ("on the other text", "KL", "top-1", "in 16 bits", "ms")
    table = tabulate(rows, headers, floatfmt=("", ".1e", ".1%", ".0%", ".1f"), missingval="-")
    print(f"\n{table}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--device", default=common.default_device())
    parser.add_argument("--eager", action="store_true", help="no Inductor, and so no timings")
    parser.add_argument("--rounds", type=common.round_count, default=16, help="timing rounds")
    parser.add_argument("--no-cost-model", action="store_true", help="pass cost_model=False")
    parser.add_argument("--json", type=common.output_path, help="where to write the figures too")
    arguments = parser.parse_args()
    device, rounds = torch.device(arguments.device), 0 if arguments.eager else arguments.rounds
    options = {"inner": "eager" if arguments.eager else "inductor"}
    options["cost_model"] = not arguments.no_cost_model
    report = environment(device) | {"settings": options, "models": {}}
    print(report["hardware"], options)
    for name in arguments.only:
        torch.compiler.reset()
        report["models"][name] = measure(CASES[name], device, rounds, **options)
        show(name, report["models"][name])
        common.write_json(arguments.json, report)


if __name__ == "__main__":
    main()
