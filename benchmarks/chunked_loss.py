"""What ``loss_only=True`` changes on pretrained SmolLM2-135M: the gradients' error, and the time.

python -m benchmarks.chunked_loss error            # all 30 layers, run eagerly
python -m benchmarks.chunked_loss time --layers 2  # through Inductor
"""

import argparse
import functools
import statistics
from typing import Any

import torch
import transformers

import amp_fx
from amp_fx import timing
from benchmarks import common
from benchmarks.pretrained import SMOLLM2, tokens

MAX_ERROR_RATIO, MIN_SPEEDUP = 1.1, 1.0
SETUPS = {"default": {}, "loss_only": {"loss_only": True}}


def step(model: Any, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()


def compiled(model: Any, ids: torch.Tensor, setup: str, **options: Any) -> Any:
    """Compile a copy of the model, run one step, and check that only `loss_only` is chunked."""
    copy = amp_fx.compile(common.sharing_weights(model), **SETUPS[setup], **options)
    with amp_fx.collect() as collector:
        step(copy, ids)
    reasons = {n.kernel_reason for n in collector.report.nodes if n.kernel == "chunked_loss"}
    if bool(reasons) != (setup == "loss_only"):
        raise SystemExit(f"{setup} is{'' if reasons else ' not'} chunked at {ids.numel()} tokens.")
    print(f"{setup}: {reasons.pop() if reasons else 'the logits are whole'}")
    return copy


def errors(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    """The relative L2 error against float32, of all gradients and of the tied weight's alone."""
    step(model, ids)
    want = {weight: weight.grad for weight in model.parameters()}
    groups = {"all": list(want), "head": [model.lm_head.weight]}
    results: dict[str, Any] = {}
    for setup in SETUPS:
        compiled(model, ids, setup, inner="eager", cost_model=False, check=False)
        results[setup] = {
            name: float(
                torch.stack([(w.grad - want[w]).norm() for w in weights]).norm()
                / torch.stack([want[w].norm() for w in weights]).norm()
            )
            for name, weights in groups.items()
        }
    ratio = results["loss_only"]["all"] / results["default"]["all"]
    return results | {"ratio": ratio, "meets": ratio <= MAX_ERROR_RATIO}


def times(model: Any, ids: torch.Tensor, rounds: int) -> dict[str, Any]:
    """The median seconds of a step, and the speed-up over the default."""
    steps = {name: functools.partial(step, compiled(model, ids, name), ids) for name in SETUPS}
    seconds = timing.wall_times(steps, ids.device, rounds, repeats=1)
    gain = timing.speedup(seconds["loss_only"], over=seconds["default"])
    results: dict[str, Any] = {name: statistics.median(each) for name, each in seconds.items()}
    return results | {"speedup": str(gain), "meets": gain.median >= MIN_SPEEDUP}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["error", "time"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="sequences of 256 tokens")
    parser.add_argument("--rounds", type=common.round_count, default=7)
    parser.add_argument("--device", default=common.default_device())
    parser.add_argument("--json", type=common.output_path)
    given = parser.parse_args()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.float32, num_hidden_layers=given.layers
    )
    model.to(given.device).train()
    ids = tokens(SMOLLM2, 1, given.batch, 256)[0].to(given.device)
    results = errors(model, ids) if given.measure == "error" else times(model, ids, given.rounds)
    for name, value in results.items():
        print(f"{name}: {value}")
    common.write_json(given.json, results)


if __name__ == "__main__":
    main()
