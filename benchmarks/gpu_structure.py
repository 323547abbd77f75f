"""Count the launches and bytes of one training step in Inductor's H100 code. Needs no GPU.

Each model is compiled by ``torch.compile``, once with amp_fx and once under autocast. The graphs
are traced on the CPU and moved to a simulated H100 just before Inductor's post-grad passes. Nothing
runs. `bytes` is Inductor's static estimate of what all kernels read and write.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the figures are the same beside a real GPU

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx.backend import amp_fx
from benchmarks.gpu_models import MODELS, Loss


def structure(step: Loss) -> dict[str, int]:
    from tests.gpuless.fake_h100 import graphs

    graphs.clear()
    torch.compiler.reset()
    step().backward()
    return {
        "launches": sum(len(graph.launches) for graph in graphs),
        "triton_launches": sum(name in g.kernels for g in graphs for name in g.launches),
        "cast_only_launches": sum(len(graph.cast_only_launches) for graph in graphs),
        "bytes": sum(graph.bytes for graph in graphs),
    }


def compare(loss: Loss, kernels: str) -> dict[str, dict[str, int]]:
    options = {"target": "cuda:sm_90", "dtype": "bf16", "kernels": kernels}
    return {
        "amp_fx": structure(torch.compile(loss, backend=amp_fx, options=options)),
        "autocast": structure(torch.autocast("cpu", torch.bfloat16)(torch.compile(loss))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kernels", choices=["auto", "triton", "inductor"], default="auto")
    arguments = parser.parse_args()

    from tests.gpuless import fake_h100, interpreter

    interpreter.install()
    fake_h100.install(execute=False)
    report = {name: compare(MODELS[name]()[1], arguments.kernels) for name in arguments.only}
    if arguments.json:
        print(json.dumps(report))
        return
    print(f"{'':18}{'launches':>9}{'Triton':>8}{'cast only':>11}{'MB':>8}")
    for name, both in report.items():
        for backend, counts in both.items():
            launches, triton, casts, moved = counts.values()
            print(f"{name:8}{backend:10}{launches:9}{triton:8}{casts:11}{moved / 1e6:8.0f}")
        print(f"{name:8}{'ratio':10}{both['amp_fx']['bytes'] / both['autocast']['bytes']:36.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        main()
