"""The code that Inductor generates, and the nodes that went into each kernel."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx


@dataclasses.dataclass(frozen=True)
class Program:
    """One forward or backward graph, as Inductor compiled it."""

    code: str
    phase: str  # "forward" or "backward"
    launches: list[tuple[str, frozenset[str]]]  # a kernel, and its nodes as ``/body/name``


@contextlib.contextmanager
def generated(gm: fx.GraphModule) -> Iterator[list[Program]]:
    """Collect the code that a compile of `gm` generates in the block, backward included."""
    from torch._functorch import config as functorch_config
    from torch._inductor import config, debug
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    paths = {
        id(body.graph): f"/{name.replace('.', '/')}"
        for name, body in gm.named_modules()
        if name and isinstance(body, fx.GraphModule)
    }
    programs: list[Program] = []

    def save(code: str) -> None:
        nodes = {node.name: node for node in V.graph.graph.nodes}
        launches = []
        for kernel, names in debug._inductor_triton_kernel_to_post_grad_node_info.items():
            sources = (s for name in names if name in nodes for s in _sources(nodes[name], paths))
            launches.append((kernel.rpartition(":")[0] or kernel, frozenset(sources)))
        programs.append(Program(code, "backward" if V.graph.is_backward else "forward", launches))
        debug._inductor_triton_kernel_to_post_grad_node_info.clear()

    settings = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False}
    settings["fx_graph_remote_cache"] = False
    eager_backward = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    known = debug._inductor_triton_kernel_to_post_grad_node_info
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, GraphLowering, "save_output_code", GraphLowering.save_output_code)
        stack.callback(known.update, dict(known))
        stack.callback(known.clear)
        known.clear()
        GraphLowering.save_output_code = save
        with config.patch(settings), functorch_config.patch(eager_backward):
            yield programs


def _sources(node: Any, paths: Mapping[int, str]) -> set[str]:
    """Return the nodes of Inductor's input graph that a post-grad node came from."""
    # A multi-tensor op is new, and its results stand for the nodes that it replaced.
    items = [user for user in node.users if user.target is operator.getitem]
    found, pending = set(), [s for n in (node, *items) for s in n.meta.get("from_node") or ()]
    while pending:
        source = pending.pop()
        pending += source.from_node
        if not source.from_node:
            found.add(f"{paths.get(source.graph_id, '')}/{source.name}")
    return found
