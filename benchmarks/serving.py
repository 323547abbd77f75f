"""Serve requests of many sizes from one dynamic model, whichever of them comes first.

The exit status is 1 if a target is missed.
"""

import argparse
import json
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

from amp_fx.backend import amp_fx
from benchmarks.measure import OURS, PEER, interleaved, speedup
from benchmarks.workloads import Source, bert

SIZES = ((1, 6), (2, 6), (1, 48), (4, 32), (1, 384), (16, 128))  # batch and length
ORDERS = {"small first": SIZES, "large first": SIZES[::-1]}
LEAST_SPEEDUP, MOST_BY_ORDER = 1.0, 0.1


def served(program: Any, requests: list[torch.Tensor], **backend: Any) -> Callable[..., Any]:
    """A compile that has met these requests in this order, and shares no cache with another."""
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

        def race(ours: Any, rival: Any, request: torch.Tensor = request) -> dict[str, float]:
            steps = {
                OURS: lambda: contenders[ours](request),
                "": lambda: contenders[rival](request),
            }
            times = interleaved(steps, device, rounds)
            return {
                "ms": statistics.median(times[OURS]) * 1e3,
                "ratio": speedup(times, "")["median"],
            }

        row: dict[str, Any] = {order: race((order, OURS), (order, PEER)) for order in ORDERS}
        by_order = abs(race(*((order, OURS) for order in ORDERS))["ratio"] - 1)
        least = min(each["ratio"] for each in row.values())
        meets = least >= LEAST_SPEEDUP and by_order < MOST_BY_ORDER
        rows.append(row | {"size": size, "by_order": by_order, "meets_target": meets})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--offline", action="store_true", help="random weights, with no download")
    parser.add_argument("--layers", type=int, default=4, help="of BERT-base")
    parser.add_argument("--rounds", type=int, default=16, help="interleaved timing rounds")
    parser.add_argument("--json", type=Path, help="where to write the results")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    source = Source(torch.device(arguments.device), arguments.offline, arguments.layers)
    rows = measure(source, arguments.rounds)
    print("Milliseconds of amp_fx, and its speed-up over autocast + Inductor after the same order")
    print(f"{'request':10}{''.join(f'{order:>18}' for order in ORDERS)}{'change by order':>18}")
    for row in rows:
        cells = "".join(f"{row[order]['ms']:11.2f}{row[order]['ratio']:6.2f}x" for order in ORDERS)
        verdict = "" if row["meets_target"] else "  misses"
        print(f"{'x'.join(map(str, row['size'])):10}{cells}{row['by_order']:18.1%}{verdict}")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")
    return not all(row["meets_target"] for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["AMP_FX_CACHE_DIR"] = empty
        sys.exit(main())
