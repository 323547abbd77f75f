"""Count the peak memory and the attention of library models through `amp_fx.compile`. Needs no GPU.

Each model's training step is compiled for a stub GPU, beside bf16 autocast + Inductor. A peak is
what a step holds above the weights. A decoder with no padding must launch causal attention, with no
mask and no repeated keys. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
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

import amp_fx
from amp_fx.report.render.text import table
from benchmarks import library_models
from benchmarks.attention_launches import AttentionLaunches
from benchmarks.common import sharing_weights

MOST_PEAK = 1.05  # times the peer's
# ViT's float32 classifier keeps the last norm's whole output, which is 7% of a one-layer step.
LAYERS = dict.fromkeys(library_models.SHAPES, 1) | {"vit": 2}


def stand_ins() -> torch.library.Library:
    """Replace the two kernels that the stub GPU cannot do without, until the result is freed."""

    def grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, **_: Any) -> torch.Tensor:
        return a.new_empty(*([len(offs)] if b.ndim == 2 else []), len(a), b.shape[-1])

    library = torch.library.Library("aten", "IMPL")
    # `amp_fx.compile` asks the GPU whether the mask is all ones, and here it is.
    library.impl("all", lambda x: torch.tensor(True).to(x.device), "CUDA")
    library.impl("_grouped_mm", grouped_mm, "CUDA")
    return library


def measure(run: Callable[..., Any], model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    attention = AttentionLaunches()
    modes = iter([attention])  # only on the first call, since a mode makes autograd copy more

    def step() -> None:
        with next(modes, contextlib.nullcontext()):
            loss = run(**inputs).loss
        loss.backward()
        model.zero_grad()

    return {"peak": stub_card.measure_peak(step)[1], "attention": attention.launches}


def compare(name: str, layers: int, with_mask: bool) -> dict[str, Any]:
    shape = library_models.SHAPES[name]
    with torch.device("cuda"):
        model, inputs = library_models.build(shape, layers), library_models.batch(shape, with_mask)
    if shape.head in ("CausalLM", "Seq2SeqLM"):
        inputs["use_cache"] = False
    compiled = torch.compile(model)
    peer = torch.autocast("cuda", torch.bfloat16)(lambda **given: compiled(**given))
    # On the stub GPU nothing can be timed, and values are garbage.
    ours = amp_fx.compile(sharing_weights(model), dtype="bf16", kernels="inductor", check=False)
    row = {"autocast": measure(peer, model, inputs), "amp_fx": measure(ours, model, inputs)}
    ratio, is_causal = row["amp_fx"]["peak"] / row["autocast"]["peak"], None
    if shape.head == "CausalLM":
        heads = getattr(model.config, "num_key_value_heads", model.config.num_attention_heads)
        wanted = {"has_mask": False, "is_causal": True, "key_heads": heads}
        is_causal = row["amp_fx"]["attention"] == [wanted] * layers
    verdict = {
        "peak": ratio,
        "causal": is_causal,
        "meets": ratio <= MOST_PEAK and is_causal is not False,
    }
    return {"name": name, "with_mask": with_mask} | row | verdict


def main() -> int:
    names = list(library_models.SHAPES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--layers", type=int, help="instead of 1, or 2 for ViT")
    parser.add_argument("--no-mask", action="store_true", help="instead of a mask of all ones")
    arguments, library = parser.parse_args(), stand_ins()
    torch.backends.cudnn.enabled = False  # it does not start on the stub GPU
    rows = [
        compare(name, arguments.layers or LAYERS[name], not arguments.no_mask)
        for name in tqdm(arguments.only, leave=False, disable=None)
    ]
    del library
    cells = [["", "peer MiB", "amp_fx MiB", "over peer", "only causal", ""]]
    for row in rows:
        peaks = (row[each]["peak"] >> 20 for each in ("autocast", "amp_fx"))
        causal = {True: "yes", False: "no", None: ""}[row["causal"]]
        cells.append(
            [row["name"], *peaks, f"{row['peak']:.3f}", causal, "" if row["meets"] else "misses"]
        )
    print(json.dumps(rows) if arguments.json else table(cells))
    return not all(row["meets"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
