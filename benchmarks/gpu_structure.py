"""Count what a step launches, moves and keeps on CUDA, beside autocast + Inductor. Needs no GPU.

Each model is compiled for a stub GPU, on which no kernel runs. Bytes are Inductor's static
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
from tqdm.auto import tqdm

from amp_fx.backend import amp_fx
from amp_fx.report.render.text import table
from benchmarks.common import HALF_DTYPES
from benchmarks.gpu_architectures import ARCHITECTURES

MOST_MOVED, MOST_KEPT = 1.01, 1.02  # times the peer's
USES = ("training", "inference")


def count(program: Callable[[], torch.Tensor], trains: bool) -> dict[str, int]:
    def step() -> None:
        with torch.set_grad_enabled(trains):
            loss = program()
        if trains:
            loss.backward()

    found = stub_card.measure(step)
    launches = {"launches": len(found.launches), "fp8_matmuls": found.launches.count("_scaled_mm")}
    return launches | {"moved": found.moved, "kept": found.kept * trains}


def compare(name: str, dtype: str, use: str, kernels: str) -> dict[str, Any]:
    with torch.device("cuda"):
        model, loss = ARCHITECTURES[name]()
    trains = model.train(use == "training").training
    peer = count(torch.autocast("cuda", HALF_DTYPES[dtype])(torch.compile(loss)), trains)
    options = {"dtype": dtype, "kernels": kernels}
    ours = count(torch.compile(loss, backend=amp_fx, options=options), trains)
    moved, kept = ours["moved"] / peer["moved"], ours["kept"] / peer["kept"] if trains else 0
    verdict = {"moved": moved, "kept": kept, "meets": moved <= MOST_MOVED and kept <= MOST_KEPT}
    return {"name": name, "dtype": dtype, "use": use, "amp_fx": ours, "autocast": peer} | verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--dtype", nargs="+", choices=HALF_DTYPES, default=list(HALF_DTYPES))
    parser.add_argument("--use", nargs="+", choices=USES, default=list(USES))
    parser.add_argument(
        "--kernels",
        choices=["inductor", "triton", "amp_fx"],
        default="inductor",
        help="nothing can be timed on the stub GPU, so the default is the stock kernels",
    )
    arguments, rows = parser.parse_args(), []
    cells = [["", "launches (peer)", "MB moved", "over peer", "kept", ""]]
    cases = list(itertools.product(arguments.only, arguments.dtype, arguments.use))
    for case in tqdm(cases, leave=False, disable=None):
        rows.append(row := compare(*case, arguments.kernels))
        launches = f"{row['amp_fx']['launches']} ({row['autocast']['launches']})"
        moved = round(row["amp_fx"]["moved"] / 1e6)
        ratios = f"{row['moved']:.3f}", f"{row['kept']:.3f}"
        cells.append([" ".join(case), launches, moved, *ratios, "" if row["meets"] else "misses"])
    print(json.dumps(rows) if arguments.json else table(cells))
    return not all(row["meets"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
