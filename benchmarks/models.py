"""Time amp_fx beside eager float32, autocast + Inductor and a model with 16-bit weights."""

import argparse
import importlib.metadata
import importlib.util
import json
import math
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

from amp_fx import OptionError
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target
from benchmarks.measure import BF16_PEER, FP32_PEER, OPENVINO, OURS, PEER, measure
from benchmarks.workloads import WORKLOADS, Source, Workload

FLOOR = 0.97  # no workload may be slower than this, relative to the peer
HEADER = (
    f"{'':18}{'--------- ms a step ---------':>32}{'speed-up over':>20}"
    f"{'error':>18}{'saved MB':>14}{'compile s':>12}\n"
    f"{'workload':18}{'fp32':>8}{'autocast':>9}{'peer':>7}{'amp_fx':>8}{'peer (quartiles)':>20}"
    f"{'peer':>9}{'amp_fx':>9}{'peer':>7}{'amp_fx':>7}{'peer':>5}{'amp_fx':>7}"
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
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bf16", "fp16"], help="default: amp_fx's own")
    parser.add_argument("--offline", action="store_true", help="random weights, with no download")
    parser.add_argument("--layers", type=int, help="default: 4 on a CPU, all on a GPU")
    parser.add_argument("--rounds", type=int, default=24, help="interleaved timing rounds")
    parser.add_argument("--no-cost-model", action="store_true", help="pass cost_model=False")
    parser.add_argument("--freezing", action="store_true", help="inference only, frozen for both")
    parser.add_argument("--fp32-peer", action="store_true", help="Inductor without autocast")
    parser.add_argument("--openvino", action="store_true", help="time OpenVINO's inference too")
    parser.add_argument("--warm-cache", action="store_true", help="reuse the disk caches")
    parser.add_argument("--json", type=Path, default=Path("models.json"), help="where to write")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.openvino and importlib.util.find_spec("openvino") is None:
        parser.error("--openvino needs the package: pip install '.[bench]'")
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


def row(name: str, measured: dict[str, Any], peer_name: str) -> str:
    results, ratios = measured["results"], measured["speedup_over"]
    peer, ours, ratio = results[peer_name], results[OURS], ratios[peer_name]
    autocast = results.get("eager_autocast", {"ms": math.nan})
    others = {BF16_PEER: "16-bit weights", OPENVINO: "OpenVINO"}
    beside = "".join(
        f"  over {label}: {ratios[key]['median']:.2f}"
        for key, label in others.items()
        if key in ratios
    )
    return (
        f"{name:18}{results['eager_fp32']['ms']:8.1f}{autocast['ms']:9.1f}"
        f"{peer['ms']:7.1f}{ours['ms']:8.1f}"
        f"{ratio['median']:8.2f} ({ratio['q1']:.2f}-{ratio['q3']:.2f})"
        f"{peer['error']:9.1e}{ours['error']:9.1e}"
        f"{peer['saved_bytes'] / 1e6:7.0f}{ours['saved_bytes'] / 1e6:7.0f}"
        f"{peer['compile_s']:5.0f}{ours['compile_s']:7.0f}{beside}"
    )


def run(arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device)
    layers = arguments.layers or (4 if device.type == "cpu" else None)
    options: dict[str, Any] = {"cost_model": False} if arguments.no_cost_model else {}
    if arguments.dtype:
        options["dtype"] = formats.parse(arguments.dtype, OptionError)
    dtype = formats.name_of(options.get("dtype") or Target.of(device).current_dtype())
    settings = {"dtype": dtype, "layers": layers, "cost_model": not arguments.no_cost_model}
    peer = FP32_PEER if arguments.fp32_peer else PEER
    flags = ("offline", "rounds", "warm_cache", "freezing")
    settings |= {"peer": peer} | {key: getattr(arguments, key) for key in flags}
    report = environment(device) | {"settings": settings, "workloads": {}}

    def build(name: str) -> Workload:
        torch.manual_seed(0)
        return WORKLOADS[name](Source(device, arguments.offline, layers))

    # The first compile of a process also sets up the compiler, which no contender should pay for.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))
    print(f"{report['hardware']}, {dtype}. The peer is {peer}.\n{HEADER}")
    for name in arguments.only:
        torch.compiler.reset()
        workload, twin = build(name), None
        if peer == PEER and not workload.model.training and not arguments.no_cost_model:
            twin = build(name)
        with torch._inductor.config.patch(freezing=arguments.freezing):
            measured = measure(
                workload, device, arguments.rounds, options, peer, arguments.openvino, twin
            )
        report["workloads"][name] = measured
        print(row(name, measured, peer), flush=True)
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
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    slow = [name for name, ratio in ratios.items() if ratio < FLOOR]
    print(f"Geometric mean over the peer: {report['geometric_mean_speedup']:.2f}")
    print(f"Over the fastest stock set-up of each: {report['geometric_mean_over_strongest']:.2f}")
    print(f"Below {FLOOR}: {', '.join(slow) or 'none'}")


if __name__ == "__main__":
    parsed = parse_arguments()
    with tempfile.TemporaryDirectory() as empty:
        if not parsed.warm_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["AMP_FX_CACHE_DIR"] = empty
        run(parsed)
