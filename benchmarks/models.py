"""Time amp_fx beside eager float32, autocast + Inductor and a model with 16-bit weights.

The exit status is 1 if a workload is slower than its floor, relative to the peer.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx import timing
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target
from amp_fx.report.render.text import table
from benchmarks import common
from benchmarks.common import OURS, PEER
from benchmarks.measure import BF16_PEER, FP32_PEER, OPENVINO, measure
from benchmarks.workloads import WORKLOADS, Source, Workload

FLOOR = 0.97  # no workload may be slower than this, relative to the peer
FROZEN_FLOORS = {"convnext": 1.0}
HEADER = (
    "workload",
    "fp32\nms",
    "autocast\nms",
    "peer\nms",
    "amp_fx\nms",
    "speed-up\n(quartiles)",
    "error\npeer, amp_fx",
    "saved MB\npeer, amp_fx",
    "compile s\npeer, amp_fx",
    "over 16-bit\nweights",
    "over\nOpenVINO",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"the workloads to run, out of: {', '.join(WORKLOADS)}",
    )
    parser.add_argument("--device", default=common.default_device())
    parser.add_argument("--dtype", choices=common.HALF_DTYPES, help="default: amp_fx's own")
    parser.add_argument("--offline", action="store_true", help="random weights, with no download")
    parser.add_argument("--layers", type=int, help="default: 4 on a CPU, all on a GPU")
    parser.add_argument("--rounds", type=common.round_count, default=24, help="of timing")
    parser.add_argument("--no-cost-model", action="store_true", help="pass cost_model=False")
    parser.add_argument("--freezing", action="store_true", help="inference only, frozen for both")
    parser.add_argument("--freeze", action="store_true", help="the same, with ours by freeze=True")
    parser.add_argument("--fp32-peer", action="store_true", help="Inductor without autocast")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO's inference too")
    parser.add_argument("--warm-cache", action="store_true", help="reuse the disk caches")
    parser.add_argument("--json", type=common.output_path, default="models.json", help="to write")
    arguments = parser.parse_args()
    if arguments.openvino and common.missing(["openvino"]):
        parser.error("--openvino needs the package: pip install '.[bench]'")
    arguments.freezing |= arguments.freeze
    if arguments.freezing:
        arguments.only = [name for name in arguments.only if not name.endswith("_train")]
        if not arguments.only:
            parser.error("--freezing needs an inference workload")
    return arguments


def environment(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    packages = filter(importlib.util.find_spec, ("torch", "transformers", "timm"))
    return {
        "hardware": {
            "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
            "threads": torch.get_num_threads(),
            "gpu": gpu,
            "target": str(Target.of(device)),
        },
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in packages},
    }


def row(name: str, measured: dict[str, Any], peer: str) -> list[str]:
    results, ratios = measured["results"], measured["speedup_over"]
    timed, pair = ("eager_fp32", "eager_autocast", peer, OURS), (results[peer], results[OURS])
    return [
        name,
        *(f"{results[key]['ms']:.1f}" if key in results else "" for key in timed),
        str(timing.Speedup(**ratios[peer])),
        ", ".join(f"{each['error']:.1e}" for each in pair),
        ", ".join(f"{each['saved_bytes'] / 1e6:.0f}" for each in pair),
        ", ".join(f"{each['compile_s']:.0f}" for each in pair),
        *(f"{ratios[key]['median']:.2f}" if key in ratios else "" for key in (BF16_PEER, OPENVINO)),
    ]


def run(arguments: argparse.Namespace) -> list[str]:
    """Print the results, and return the workloads that are below their floors."""
    device = torch.device(arguments.device)
    layers = arguments.layers or (4 if device.type == "cpu" else None)
    options: dict[str, Any] = {"cost_model": False} if arguments.no_cost_model else {}
    if arguments.dtype:
        options["dtype"] = common.HALF_DTYPES[arguments.dtype]
    dtype = formats.name_of(options.get("dtype") or Target.of(device).current_dtype())
    settings = {"dtype": dtype, "layers": layers, "cost_model": not arguments.no_cost_model}
    peer = FP32_PEER if arguments.fp32_peer else PEER
    flags = ("offline", "rounds", "warm_cache", "freezing", "freeze")
    settings |= {"peer": peer} | {key: getattr(arguments, key) for key in flags}
    report = environment(device) | {"settings": settings, "workloads": {}}

    def build(name: str) -> Workload:
        torch.manual_seed(0)
        return WORKLOADS[name](Source(device, arguments.offline, layers))

    # The first compile of a process also sets up the compiler, which no set-up should pay for.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))
    print(f"{report['hardware']}, {dtype}. The peer is {peer}.")
    for name in arguments.only:
        torch.compiler.reset()
        workload, copy = build(name), None
        if peer == PEER and not workload.model.training and not arguments.no_cost_model:
            copy = build(name)
        frozen = build(name) if arguments.freeze else None
        with torch._inductor.config.patch(freezing=arguments.freezing):
            measured = measure(
                workload, device, arguments.rounds, options, peer, arguments.openvino, copy, frozen
            )
        report["workloads"][name] = measured
        print(f"{name}: {timing.Speedup(**measured['speedup_over'][peer])}", flush=True)
        ratios = {n: w["speedup_over"][peer]["median"] for n, w in report["workloads"].items()}
        report["geometric_mean_speedup"] = statistics.geometric_mean(ratios.values())
        report["geometric_mean_over_strongest"] = statistics.geometric_mean(
            min(
                ratio["median"]
                for rival, ratio in each["speedup_over"].items()
                if rival != OPENVINO
            )
            for each in report["workloads"].values()
        )
        common.write_json(arguments.json, report)
    rows = [row(name, measured, peer) for name, measured in report["workloads"].items()]
    print(f"\n{table([HEADER, *rows])}\n")
    floors = FROZEN_FLOORS if arguments.freezing else {}
    slow = [name for name, ratio in ratios.items() if ratio < floors.get(name, FLOOR)]
    print(f"Geometric mean over the peer: {report['geometric_mean_speedup']:.2f}")
    print(f"Over the fastest stock set-up of each: {report['geometric_mean_over_strongest']:.2f}")
    print(f"Below its floor: {', '.join(slow) or 'none'}")
    return slow


if __name__ == "__main__":
    parsed = parse_arguments()
    with tempfile.TemporaryDirectory() as empty:
        if not parsed.warm_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["AMP_FX_CACHE_DIR"] = empty
        sys.exit(bool(run(parsed)))
