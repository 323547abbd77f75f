"""Count what a step launches, moves and keeps on CUDA, beside autocast + Inductor. Needs no GPU.

Each model is compiled for a stub card, on which no kernel runs. Bytes are Inductor's static
estimates. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.gpuless import stub_card

# isort: split
import torch

from amp_fx.backend import amp_fx
from benchmarks.gpu_architectures import ARCHITECTURES

MOST_MOVED, MOST_KEPT = 1.01, 1.02  # times the peer's
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
USES = ("training", "inference")


def count(program: Callable[[], torch.Tensor], trains: bool) -> dict[str, int]:
    def step() -> None:
        with torch.set_grad_enabled(trains):
            loss = program()
        if trains:
            loss.backward()

    found = stub_card.measure(step)
    return {"launches": len(found.launches), "moved": found.moved, "kept": found.kept * trains}


def compare(name: str, dtype: str, use: str, kernels: str) -> dict[str, Any]:
    with torch.device("cuda"):
        model, loss = ARCHITECTURES[name]()
    trains = model.train(use == "training").training
    peer = count(torch.autocast("cuda", DTYPES[dtype])(torch.compile(loss)), trains)
    options = {"dtype": dtype, "kernels": kernels}
    ours = count(torch.compile(loss, backend=amp_fx, options=options), trains)
    moved, kept = ours["moved"] / peer["moved"], ours["kept"] / peer["kept"] if trains else 0
    verdict = {"moved": moved, "kept": kept, "meets": moved <= MOST_MOVED and kept <= MOST_KEPT}
    return {"name": name, "dtype": dtype, "use": use, "amp_fx": ours, "autocast": peer} | verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--use", nargs="+", choices=USES, default=list(USES))
    parser.add_argument(
        "--kernels",
        choices=["inductor", "triton", "amp_fx"],
        default="inductor",
        help="nothing can be timed on the stub card, so the default is the stock kernels",
    )
    arguments, rows = parser.parse_args(), []
    if not arguments.json:
        print(f"{'':36}{'launches (peer)':>16}{'MB moved':>10}{'over peer':>11}{'kept':>7}")
    for case in itertools.product(arguments.only, arguments.dtype, arguments.use):
        rows.append(row := compare(*case, arguments.kernels))
        launches = f"{row['amp_fx']['launches']} ({row['autocast']['launches']})"
        if not arguments.json:
            print(
                f"{' '.join(case):36}{launches:>16}{row['amp_fx']['moved'] / 1e6:10.0f}"
                f"{row['moved']:11.3f}{row['kept']:7.3f}{'' if row['meets'] else '  misses'}",
                flush=True,
            )
    if arguments.json:
        print(json.dumps(rows))
    return not all(row["meets"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
