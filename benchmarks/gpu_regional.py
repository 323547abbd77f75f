"""Count what compiling like blocks once costs a training step, on a stub GPU.

Each model runs through `amp_fx.compile` with and without ``regional=False``. The exit status is 1
if the pieces hold or move over 3% more than the whole graph.
"""

import argparse
import sys
from pathlib import Path
from typing import Any
from unittest import mock

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.gpuless import stub_card

# isort: split
import torch

import amp_fx
from amp_fx import regional
from amp_fx.report.render.text import table
from benchmarks import library_models
from benchmarks.gpu_library_structure import stand_ins

MOST = 1.03


def count(name: str, layers: int, **options: Any) -> tuple[int, int, int]:
    """Return a step's peak, its bytes moved and its launches."""
    shape = library_models.SHAPES[name]
    with torch.device("cuda"):
        model, inputs = library_models.build(shape, layers), library_models.batch(shape)
    amp_fx.compile(model, kernels="inductor", check=False, **options)
    if shape.head in ("CausalLM", "Seq2SeqLM"):
        inputs["use_cache"] = False
    calls, split = [1], regional.split

    def counted(*args: Any) -> regional.Program | None:
        if program := split(*args):
            calls[:] = [len(region.users) for region in program.regions]
        return program

    def step() -> None:
        model(**inputs).loss.backward()
        model.zero_grad()

    with mock.patch.object(regional, "split", counted):
        found, peak = stub_card.measure_peak(step)
    # The backward graphs are compiled in the order in which they first run.
    graphs = [*zip(found.graphs, calls + calls[::-1], strict=True)]
    return peak, sum(g.moved * n for g, n in graphs), sum(len(g.launches) * n for g, n in graphs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(library_models.SHAPES)
    parser.add_argument("--only", nargs="+", choices=names, default=["llama", "gpt2", "bert"])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--save-dtype")
    arguments, library = parser.parse_args(), stand_ins()
    options = {"dtype": arguments.dtype, "save_dtype": arguments.save_dtype}
    torch.backends.cudnn.enabled = False  # it does not start on the stub GPU
    rows, meets = [["over the whole graph", "peak", "bytes moved", "launches"]], True
    for name in arguments.only:
        both = (count(name, arguments.layers, regional=on, **options) for on in (True, False))
        ratios = [pieces / whole for pieces, whole in zip(*both, strict=True)]
        rows.append([name, *(f"{ratio:.3f}" for ratio in ratios)])
        meets &= max(ratios[:2]) <= MOST
        print(*rows[-1], file=sys.stderr, flush=True)
    del library
    print(table(rows))
    return not meets


if __name__ == "__main__":
    sys.exit(main())
