"""Count what an fp8 training step of a Llama-8B layer launches, moves and keeps. Needs no GPU.

The layer is compiled for a stub GPU, on which no kernel runs. The peer is torchao's row-wise
float8, or its recorded counts where it does not run. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
from pathlib import Path

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import gpu_structure  # first, because it loads the stub GPU

# isort: split
import torch

from amp_fx.report.render.text import table
from benchmarks import common, gpu_fp8

MOST = {"launches": 0.75, "moved": 0.85, "kept": 1.0}  # times torchao's
RECORDED = {"launches": 99, "moved": 17.78e9, "kept": 0.84e9}  # torchao 0.18, on torch 2.14.1
PROGRAMS = {
    "autocast": lambda layer: gpu_fp8.peer(layer, "cuda"),
    "scaled_mm": lambda layer: gpu_fp8.peer(gpu_fp8.with_scaled_mm(layer), "cuda"),
    "torchao": lambda layer: gpu_fp8.peer(gpu_fp8.with_torchao(layer), "cuda"),
    "amp_fx_inductor": lambda layer: gpu_fp8.ours(layer, kernels="inductor"),
    # The stub cannot time attention. Without the cost model, nothing is timed.
    "amp_fx": lambda layer: gpu_fp8.ours(layer, cost_model=False),
}


def count(name: str) -> dict[str, int]:
    with torch.device("cuda"):
        layer = gpu_fp8.Layer(**gpu_fp8.LLAMA_8B, length=gpu_fp8.TOKENS[1])
        x = torch.empty(*gpu_fp8.TOKENS, gpu_fp8.LLAMA_8B["width"], requires_grad=True)
    _, run = PROGRAMS[name](layer)
    found = gpu_structure.count(lambda: run(x), trains=True)
    if name != "autocast" and not found["fp8_matmuls"]:
        raise RuntimeError(f"{name} ran no matmul in fp8")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    arguments = parser.parse_args()
    if "torchao" in arguments.only and (reason := common.missing(["torchao"])):
        print(f"The peer is {reason}.", file=sys.stderr)
        arguments.only.remove("torchao")
    rows = {name: count(name) for name in arguments.only}
    peer, compared = rows.get("torchao", RECORDED), MOST if "amp_fx" in rows else {}
    ratios = {key: rows["amp_fx"][key] / peer[key] for key in compared}
    meets = all(ratio <= MOST[key] for key, ratio in ratios.items())
    if arguments.json:
        print(json.dumps(rows | ({"over_torchao": ratios, "meets": meets} if ratios else {})))
        return not meets
    cells = [["", "launches", "GB moved", "GB kept", ""]]
    for name, row in rows.items():
        cells.append([name, row["launches"], *(f"{row[k] / 1e9:.2f}" for k in ("moved", "kept"))])
    if ratios:
        figures = (f"{ratio:.2f}" for ratio in ratios.values())
        cells.append(["over torchao", *figures, "" if meets else "misses"])
    print(table(cells))
    return not meets


if __name__ == "__main__":
    sys.exit(main())
