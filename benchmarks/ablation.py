"""What each CPU rewrite gains: a workload's time without it, over its time with it.

A rewrite is timed only on the workloads whose graph it changes. One that gains under 2% on all of
them has no place in amp_fx.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx import timing
from amp_fx.backend import amp_fx
from amp_fx.passes import cpu, pipeline
from amp_fx.passes.device import AtenPass
from benchmarks.measure import OURS, Step
from benchmarks.workloads import WORKLOADS, Source, Workload

CPU = torch.device("cpu")
PASSES = {each: each.run.__name__ for each in (*cpu.CPU.joint_passes, *cpu.CPU.post_grad_passes)}


@contextlib.contextmanager
def leaving_out(left_out: str | None, used: dict[str, None]) -> Iterator[None]:
    """`used` gets the names of the rewrites that change a graph."""

    def watched(each: AtenPass) -> AtenPass:
        def run(graph: torch.fx.Graph, context: Any) -> None:
            before = list(graph.nodes)
            if PASSES[each] != left_out:
                each.run(graph, context)
            if before != list(graph.nodes) and each.run is not cpu.choose_kernels:
                used[PASSES[each]] = None

        return each._replace(run=run) if each in PASSES else each

    def matcher(match: Any) -> Any:
        def run(*args: Any) -> Any:
            name = match.__module__.rpartition(".")[2]
            kernel = None if name == left_out else match(*args)
            used.update({name: None} if kernel else {})
            return kernel

        return run

    with (
        mock.patch.object(pipeline, "JOINT", [*map(watched, pipeline.JOINT)]),
        mock.patch.object(pipeline, "POST_GRAD", [*map(watched, pipeline.POST_GRAD)]),
        mock.patch.dict(cpu.MATCHERS, {op: matcher(m) for op, m in cpu.MATCHERS.items()}),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),  # its key is from before post-grad
    ):
        yield


def compiled(
    workload: Workload, options: dict[str, Any], left_out: str | None, used: dict[str, None]
) -> Step:
    program = torch.compile(
        workload.program, backend=lambda gm, inputs: amp_fx(gm, inputs, options=options)
    )

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(workload.model.training):
            out = program(*workload.args)
        weights = list(workload.model.parameters())
        return list(torch.autograd.grad(out, weights)) if out.requires_grad else [out]

    with leaving_out(left_out, used):
        step()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rewrites", nargs="+", help="default: all that change the graph")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--freezing", action="store_true")
    parser.add_argument("--dtype", choices=["int8"], help="default: amp_fx's own")
    parser.add_argument("--no-cost-model", action="store_true", help="pass cost_model=False")
    given = parser.parse_args()
    options = {"dtype": given.dtype, "cost_model": not given.no_cost_model}
    for name in given.only:
        torch.compiler.reset()
        workload, used = WORKLOADS[name](Source(CPU, offline=False, layers=4)), dict[str, None]()
        with torch._inductor.config.patch(freezing=given.freezing):
            whole = compiled(workload, options, None, used)
            for rewrite in (each for each in used if each in (given.rewrites or used)):
                steps = {OURS: whole, rewrite: compiled(workload, options, rewrite, {})}
                times = timing.wall_times(steps, CPU, given.rounds)
                gain = timing.speedup(times[OURS], over=times[rewrite])
                figures = "{median:.3f} ({q1:.3f}-{q3:.3f})".format(**gain._asdict())
                print(f"{name:18}{rewrite:28}{figures}", flush=True)
        print(f"{name:18}is changed by {', '.join(used)}", flush=True)


if __name__ == "__main__":
    main()
