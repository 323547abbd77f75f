"""Time whole pretrained models in int8, and from bf16 checkpoints, beside the stock set-ups.

The first contender is ours. Each other one is interleaved with it, and its row gives our speed-up.
The exit status is 1 if frozen int8 is not ahead of OpenVINO's int8 on an encoder.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from amp_fx import timing
from amp_fx.backend import amp_fx as backend
from amp_fx.observe.metrics import relative_l2
from amp_fx.report.render.text import table
from benchmarks import openvino_runner
from benchmarks.common import OURS, round_count
from benchmarks.pretrained import TASKS, Task

Program = Callable[..., torch.Tensor]
BF16, FP32 = torch.bfloat16, torch.float32
CPU = torch.device("cpu")
ENCODERS = ("minilm", "bert")


def ours(task: Task, **options: Any) -> Program:
    return torch.compile(task.workload.program, backend=backend, options=options)


def frozen(task: Task, **options: Any) -> Program:
    amp_fx.compile(task.workload.model, freeze=True, **options)
    return task.workload.program


def torchao(task: Task) -> Program:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = task.workload.model
    body = getattr(model, "model", model)  # as in amp_fx, a language model's head is left out
    quantize_(body, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return torch.compile(task.workload.program)


def tuned(task: Task) -> Program:
    """Tune on the first two batches only, so that the others are held out."""
    result = amp_fx.tune(
        task.workload.program, task.batches[:2], 1e-2, dtype="int8", progress=False, confirm=False
    )
    print(result)
    return ours(task, **result.options)


def packaged(task: Task) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        module = openvino_runner.Program(task.workload)
        path = amp_fx.package(module, task.workload.args, Path(folder, "model.pt2"))
        return torch._inductor.aoti_load_package(path)


# Each contender has the dtype that its model is loaded in, and a function that compiles it.
CONTENDERS: dict[str, tuple[torch.dtype, Callable[[Task], Program]]] = {
    "int8": (FP32, lambda task: ours(task, dtype="int8")),
    "frozen_int8": (FP32, lambda task: frozen(task, dtype="int8")),
    "tuned_int8": (FP32, tuned),
    "default": (FP32, ours),
    "package": (FP32, packaged),
    "checkpoint": (BF16, ours),
    "autocast_inductor": (
        FP32,
        lambda task: torch.autocast("cpu")(torch.compile(task.workload.program)),
    ),
    "fp32_inductor": (FP32, lambda task: torch.compile(task.workload.program)),
    "bf16_inductor": (BF16, lambda task: torch.compile(task.workload.program)),
    "torchao": (BF16, torchao),
    "openvino_int8": (
        FP32,
        lambda task: openvino_runner.quantized(task.workload, task.batches[:4]),
    ),
}


@torch.no_grad()
def measure(name: str, contenders: list[str], rounds: int, freezing: bool) -> dict[str, float]:
    exact = TASKS[name](FP32)
    want = [exact.workload.program(*batch) for batch in exact.batches]
    print(f"{name}: float32 has {exact.metric(want, want)}")
    steps, ratios, first = {}, {}, contenders[0]
    rows = [["", "error", "task metric", f"{first} ms", "its ms", "speed-up"]]
    for contender in contenders:
        dtype, build = CONTENDERS[contender]
        task = TASKS[name](dtype)
        with torch._inductor.config.patch(freezing=freezing and contender != "frozen_int8"):
            program = build(task)
            got = [program(*batch).clone() for batch in task.batches]
        steps[contender] = lambda p=program, t=task: [p(*t.workload.args)]
        rows.append([contender, f"{relative_l2(got, want):.1e}", task.metric(got, want)])
    for rival, row in zip(contenders[1:], rows[2:], strict=True):
        times = timing.wall_times({OURS: steps[first], rival: steps[rival]}, CPU, rounds)
        speedup = timing.speedup(times[OURS], over=times[rival])
        ratios[rival] = speedup.median
        row += [*(f"{statistics.median(each) * 1e3:.1f}" for each in times.values()), str(speedup)]
    print(table(rows), end="\n\n", flush=True)
    return ratios


def missed_marks(ours: str, freezing: bool, found: dict[str, dict[str, float]]) -> list[str]:
    """Return the encoders on which frozen int8 is not ahead of OpenVINO's."""
    if ours != "frozen_int8" and not (ours == "int8" and freezing):
        return []
    ratios = {name: found.get(name, {}).get("openvino_int8") for name in ENCODERS}
    return [name for name, ratio in ratios.items() if ratio is not None and ratio <= 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=round_count, default=8)
    parser.add_argument("--freezing", action="store_true", help="Inductor's, for all that use it")
    given, found = parser.parse_args(), {}
    for name in given.only:
        torch.compiler.reset()
        found[name] = measure(name, given.contenders, given.rounds, given.freezing)
    for rival in given.contenders[1:]:
        mean = statistics.geometric_mean(ratios[rival] for ratios in found.values())
        print(f"Geometric mean over {rival}: {mean:.2f}")
    if missed := missed_marks(given.contenders[0], given.freezing, found):
        sys.exit(f"Not ahead of OpenVINO's int8: {', '.join(missed)}")


if __name__ == "__main__":
    main()
