"""Serve requests of many sizes from one dynamic model, whichever of them comes first.

The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx import timing
from amp_fx.backend import amp_fx
from amp_fx.report.render.text import table
from benchmarks import common
from benchmarks.common import OURS, PEER
from benchmarks.workloads import Source, bert

SIZES = ((1, 6), (2, 6), (1, 48), (4, 32), (1, 384), (16, 128))  # batch and length
ORDERS = {"small first": SIZES, "large first": SIZES[::-1]}
LEAST_SPEEDUP, MOST_BY_ORDER = 1.0, 0.1


def served(program: Any, requests: list[torch.Tensor], **backend: Any) -> Callable[..., Any]:
    """Compile `program` with a Dynamo cache of its own, and run these requests in order."""
    own = types.FunctionType(program.__code__.replace(), globals(), closure=program.__closure__)
    compiled = torch.compile(own, dynamic=True, **backend)
    if not backend:
        compiled = torch.autocast(requests[0].device.type, torch.bfloat16)(compiled)
    with torch.compiler.config.patch(force_disable_caches=True):
        for request in requests:
            compiled(request)
    return compiled


@torch.no_grad()
def measure(source: Source, rounds: int) -> list[dict[str, Any]]:
    program, device = bert(source, 1, 1).program, source.device
    requests = {size: torch.randint(1000, 20000, size, device=device) for size in SIZES}
    options, contenders = {"dtype": "bf16"}, {}
    for order, sizes in ORDERS.items():
        ordered = [requests[size] for size in sizes]
        contenders[order, PEER] = served(program, ordered)
        contenders[order, OURS] = served(program, ordered, backend=amp_fx, options=options)
    rows = []
    for size, request in requests.items():

        def timed(ours: Any, rival: Any, request: torch.Tensor = request) -> dict[str, float]:
            steps = {
                OURS: lambda: contenders[ours](request),
                PEER: lambda: contenders[rival](request),
            }
            times = timing.wall_times(steps, device, rounds)
            speedup = timing.speedup(times[OURS], over=times[PEER])
            return {"ms": statistics.median(times[OURS]) * 1e3, "ratio": speedup.median}

        row: dict[str, Any] = {order: timed((order, OURS), (order, PEER)) for order in ORDERS}
        by_order = abs(timed(*((order, OURS) for order in ORDERS))["ratio"] - 1)
        least = min(each["ratio"] for each in row.values())
        meets = least >= LEAST_SPEEDUP and by_order < MOST_BY_ORDER
        rows.append(row | {"size": size, "by_order": by_order, "meets_target": meets})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=common.default_device())
    parser.add_argument("--offline", action="store_true", help="random weights, with no download")
    parser.add_argument("--layers", type=int, default=4, help="of BERT-base")
    parser.add_argument("--rounds", type=common.round_count, default=16, help="of timing")
    parser.add_argument("--json", type=common.output_path, help="where to write the results")
    arguments = parser.parse_args()
    source = Source(torch.device(arguments.device), arguments.offline, arguments.layers)
    rows = measure(source, arguments.rounds)
    print("The time of amp_fx, and its speed-up over autocast + Inductor after the same order")
    cells = [["request", *ORDERS, "change by order", ""]]
    for row in rows:
        speeds = ("{ms:.2f} ms, {ratio:.2f}x".format(**row[order]) for order in ORDERS)
        verdict = "" if row["meets_target"] else "misses"
        cells.append(["{}x{}".format(*row["size"]), *speeds, f"{row['by_order']:.1%}", verdict])
    print(table(cells))
    common.write_json(arguments.json, rows)
    return not all(row["meets_target"] for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["AMP_FX_CACHE_DIR"] = empty
        sys.exit(main())
