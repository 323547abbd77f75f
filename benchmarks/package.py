"""Time a MiniLM package's first result in a new process, with empty caches.

amp_fx.load runs with no compiler on the PATH. torch's own loader needs one, and gets it. The exit
status is 1 if the target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from amp_fx.report.render.text import table
from benchmarks import common

MODEL, MOST_SECONDS = "sentence-transformers/all-MiniLM-L6-v2", 3.0
OURS, STOCK = "amp_fx.load", "torch._inductor.aoti_load_package"
STAGES = ("import torch", "import amp_fx", "load", "first call")
SENTENCES = ["A package holds its kernels.", "So the machine that serves it needs no compiler."]
SCRIPT = """
import json, sys, time
marks = [time.perf_counter()]
import torch
marks.append(time.perf_counter())
import amp_fx
marks.append(time.perf_counter())
fast = {loader}(sys.argv[1])
marks.append(time.perf_counter())
got = fast(**{{name: torch.tensor(ids) for name, ids in json.loads(sys.argv[2]).items()}})
marks.append(time.perf_counter())
print(json.dumps([marks, got.last_hidden_state.tolist()]))
"""


def write(model: torch.nn.Module, tokens: Any, path: Path, dtype: str) -> None:
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
    shapes = {name: {0: batch, 1: length} for name in tokens}
    amp_fx.package(model, (), path, kwargs=tokens, dynamic_shapes=shapes, dtype=dtype)


def start(loader: str, path: Path, tokens: Any, want: torch.Tensor) -> dict[str, float]:
    """Return the seconds of each stage in a new process, and the error of its result."""
    request = json.dumps({name: ids.tolist() for name, ids in tokens.items()})
    with tempfile.TemporaryDirectory() as empty:
        names = ["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "AMP_FX_CACHE_DIR"]
        names += ["PATH", "CXX"] if loader == OURS else []
        printed = subprocess.check_output(
            [sys.executable, "-c", SCRIPT.format(loader=loader), path.resolve(), request],
            env=os.environ | dict.fromkeys(names, empty),
            cwd=Path(amp_fx.__file__).parents[1],
        )
    marks, got = json.loads(printed)
    row = {stage: marks[i + 1] - marks[i] for i, stage in enumerate(STAGES)}
    row |= {"from before the imports": marks[4] - marks[0], "from after": marks[4] - marks[2]}
    return row | {"error": ((torch.tensor(got) - want).norm() / want.norm()).item()}


@torch.no_grad()
def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="int8", help="of the package")
    parser.add_argument("--package", type=common.output_path, help="a .pt2 to keep and to reuse")
    parser.add_argument("--rounds", type=int, default=5, help="of amp_fx.load")
    parser.add_argument(
        "--no-stock", action="store_true", help="skip the one run of torch's loader"
    )
    parser.add_argument("--json", type=common.output_path, help="where to write the results")
    arguments = parser.parse_args()
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    if not (path := arguments.package or folder / "model.pt2").exists():
        write(model, tokens, path, arguments.dtype)
    want, rows = model(**tokens).last_hidden_state, {}
    for loader, rounds in {OURS: arguments.rounds, STOCK: not arguments.no_stock}.items():
        if runs := [start(loader, path, tokens, want) for _ in range(rounds)]:
            rows[loader] = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    weights = sum(weight.nbytes for weight in model.parameters())
    print(
        f"The package has {path.stat().st_size / 1e6:.1f} MB, for {weights / 1e6:.1f} in float32."
    )
    cells = ([key, *(f"{row[key]:.3f}" for row in rows.values())] for key in rows[OURS])
    print(table([["median seconds", *rows], *cells]))
    common.write_json(arguments.json, rows)
    misses = rows[OURS]["from before the imports"] > MOST_SECONDS
    print(f"It {'misses' if misses else 'meets'} the target of {MOST_SECONDS} s with the imports.")
    return misses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
