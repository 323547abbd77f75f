"""Numerics from a real run: the float32 twin of a graph, backward, and what the probes found."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.observe.probes import Fault, Probes
from amp_fx.options import Options
from amp_fx.policy import Policy, Role, Rule, formats, ops
from amp_fx.report.data import Graph, Node, NonFinite


def in_float32(options: Options) -> Options:
    """Options that lower nothing, yet open the same composites, so that nodes keep their names."""
    rules = [
        rule if rule.role is Role.KEEP else dataclasses.replace(rule, role=Role.FP32, dtype=None)
        for rule in options.policy.rules
    ]
    policy = Policy(options.policy.base, (Rule(Role.FP32), *rules))
    return dataclasses.replace(options, policy=policy)


def run_backward(
    output: Any, loss: Callable[[Any], torch.Tensor] | None, leaves: Sequence[torch.Tensor]
) -> None:
    """Backward from the loss, if a gradient is needed. No ``.grad`` is written."""
    if loss is not None:
        output = loss(output)
        if not isinstance(output, torch.Tensor) or output.numel() != 1:
            raise OptionError("loss must turn the model's output into a tensor with one element.")
    elif isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    tensors = [t for t in compat.pytree.tree_leaves(output) if isinstance(t, torch.Tensor)]
    roots = [t for t in tensors if t.grad_fn is not None and t.is_floating_point()]
    roots = [t for t in roots if t.dim() == 0] or roots
    leaves = [t for t in leaves if t.requires_grad]
    if roots and leaves:
        seeds = list(map(_seed, roots))
        with torch.autocast(roots[0].device.type, enabled=False):
            torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)


def _seed(output: torch.Tensor) -> torch.Tensor:
    """A fixed direction of length 1. Ones would get no gradient through a softmax or a norm."""
    if output.numel() == 1:
        return torch.ones_like(output)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(output.shape, generator=generator, device="cpu")
    return (noise / math.sqrt(max(output.numel(), 1))).to(output)


def _path(graph: Graph) -> str:
    return graph.name[len(graph.name.partition("/")[0]) :]


def attach(graph: Graph, owner: Hashable, probes: Probes) -> Graph:
    # A cast of the program's that had nothing to do is dropped, and its input stands for it.
    kept = graph.snapshots[1].entries
    dropped = [n for n in graph.nodes if n.op in ops.CAST and n.name not in kept]
    same = {node.name: source for node in dropped for source in node.inputs[:1]}

    def stats(name: str, phase: str) -> Any:
        return probes.stats.get(((owner, _path(graph), same.get(name, name)), phase))

    nodes = (
        dataclasses.replace(
            n, numerics=stats(n.name, "forward"), gradient=stats(n.name, "backward")
        )
        for n in graph.nodes
    )
    casts = (dataclasses.replace(c, numerics=stats(c.name, "forward")) for c in graph.casts)
    return dataclasses.replace(graph, nodes=tuple(nodes), casts=tuple(casts))


def locate(graph: Graph, owner: Hashable, fault: Fault | None, caller: str) -> NonFinite | None:
    """The fault in words, if it lies in this graph. `caller` is the module that ran the graph."""
    if fault is None or fault.key[:2] != (owner, _path(graph)):
        return None
    name = fault.key[2]
    node = next((node for node in graph.nodes if node.name == name), graph.nodes[-1])
    subject = f"its input {fault.operand}" if fault.operand else "its result"
    if fault.phase == "backward":
        subject = "the gradient that it passes back"
    module, first = node.module, next(iter(graph.served), "")
    if caller != first and (module == first or module.startswith(f"{first}.")):
        module = caller + module.removeprefix(first)  # the plan names a shared graph's first user
    cause, advice = _diagnosis(fault, node, module, subject)
    return NonFinite(fault.phase, graph.name, name, node.op, module, node.source, cause, advice)


def _diagnosis(fault: Fault, node: Node, module: str, subject: str) -> tuple[str, str]:
    outside = "The cause is in the data, the weights or code outside the graphs."
    if node.kind == "input" and fault.phase == "forward":
        return f"this input of the graph is already {fault.what}", outside
    if fault.arrives or node.kind == "input":
        return "a gradient that is not finite arrives here", outside
    cause = f"{subject} is {fault.what} in {formats.name_of(fault.dtype)}"
    if fault.in_float32 is not None and not math.isfinite(fault.in_float32):
        return cause, "It is not finite in float32 either, so no policy will help."
    limit = torch.finfo(fault.dtype).max
    if fault.in_float32 is not None and fault.in_float32 > limit:
        cause += f", which ends at {limit:.5g}; in float32 it reaches {fault.in_float32:.3g}"
    where = f"module={module!r}" if module else f"op={node.op!r}"
    rule = f"the rule {where}, role='fp32'"
    if fault.dtype == torch.float32:
        return cause, "It is finite in a float32 run, so look at the error of its inputs."
    return cause, f"Use {rule}" + (", or dtype='bf16'." if formats.is_narrow(fault.dtype) else ".")
