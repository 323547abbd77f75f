"""Measure what `save_dtype` and `loss_only` cost on pretrained SmolLM2-135M, beside the default.

``gradients`` is the error against float32, ``tuning`` the held-out loss after a fine-tune, and
``speed`` the time of forward and backward. The exit status is 1 if a target is missed.
"""

import argparse
import copy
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
from amp_fx.observe.metrics import relative_l2
from amp_fx.report.render.text import table
from benchmarks.common import default_device
from benchmarks.pretrained import SMOLLM2, tokens

SETUPS: dict[str, dict[str, Any]] = {
    "default": {},
    "loss_only": {"loss_only": True},
    "save_dtype": {"save_dtype": "int8"},
    "both": {"loss_only": True, "save_dtype": "int8"},
}
# The largest ratio to the default that meets each target.
TARGETS = {
    "gradients": {"loss_only": 1.1, "save_dtype": 1.25},
    "tuning": {"both": 1.01},
    "speed": {"loss_only": 1.0, "save_dtype": 1 / 0.9},
}
_HELD_OUT = 3  # batches


def sharing_weights(model: Any) -> Any:
    """Copy every module, since `compile` also attaches to the model's base."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def loss_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, labels=ids, use_cache=False).loss


def gradients_of(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(loss_of(model, ids), list(model.parameters()))


def gradients(model: Any, programs: dict[str, Any], text: list[Any]) -> dict[str, float]:
    errors: dict[str, list[float]] = {name: [] for name in programs}
    for ids in text[:_HELD_OUT]:
        want = gradients_of(model, ids)
        for name, program in programs.items():
            errors[name].append(relative_l2(gradients_of(program, ids), want))
    return {name: statistics.mean(each) for name, each in errors.items()}


def tuning(model: Any, programs: dict[str, Any], text: list[Any]) -> dict[str, float]:
    def held_out() -> float:
        with torch.no_grad():
            return statistics.mean(loss_of(model, ids).item() for ids in text[:_HELD_OUT])

    start, losses = copy.deepcopy(model.state_dict()), {"before": held_out()}
    for name, program in programs.items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for ids in text[_HELD_OUT:]:
            loss_of(program, ids).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses[name] = held_out()
        model.load_state_dict(start)
    return losses


def speed(model: Any, programs: dict[str, Any], text: list[Any]) -> dict[str, float]:
    def step(program: Any) -> Callable[[], Any]:
        return lambda: gradients_of(program, text[0])

    steps = {name: step(program) for name, program in programs.items()}
    timing.wall_times(steps, model.device, 2, 1)
    times = timing.wall_times(steps, model.device, 9, 1)
    return {name: statistics.median(each) for name, each in times.items()}


MEASURES = {"gradients": gradients, "tuning": tuning, "speed": speed}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--inner", choices=["inductor", "aot_eager"], default="inductor")
    parser.add_argument("--batch", nargs=2, type=int, default=[2, 512], metavar=("ROWS", "TOKENS"))
    parser.add_argument("--steps", type=int, default=50, help="of the fine-tune")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    given, device = parser.parse_args(), default_device()
    cut = {"num_hidden_layers": given.layers} if given.layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, **cut)
    model = model.to(device).train()
    text = [
        ids.to(device).clone() for ids in tokens(SMOLLM2, _HELD_OUT + given.steps, *given.batch)
    ]
    programs = {
        name: amp_fx.compile(sharing_weights(model), inner=given.inner, check=False, **SETUPS[name])
        for name in dict.fromkeys(["default", *given.setups])
    }
    has_missed = False
    for measure in given.only:
        found = MEASURES[measure](model, programs, text)
        cells = [[measure, "", "over default", ""]]
        for name, figure in found.items():
            ratio = figure / found["default"]
            misses = ratio > TARGETS[measure].get(name, ratio)
            cells.append([name, f"{figure:.4f}", f"{ratio:.3f}", "misses" * misses])
            has_missed |= misses
        print(table(cells), end="\n\n", flush=True)
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
