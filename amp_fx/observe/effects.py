"""Decide whether a graph can run once more with no side effect, in the memory that is free."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.compat import rerun
from amp_fx.passes.graph import examples, nodes, weights
from amp_fx.passes.plan import Plan

# Any other custom op may count its calls, write a file or run a collective, whatever its schema.
_PURE_NAMESPACES = ("aten", "prims", "amp_fx", "torch_nn", "torchvision", "transformers")
_PURE_PACKAGES = ("torch", "amp_fx", "_operator", "operator", "builtins", "math", "einops")
# These run a user's code, such as an autograd.Function under allow_in_graph.
_TRAMPOLINES = re.compile(r"torch\.(_dynamo\.(?!utils)|autograd\.function|jit)")
_COLLECTIVES = re.compile(r"c10d|distributed|dtensor|symm_mem")
_OBSERVERS = re.compile(
    r"(^|::)(_?assert|_print$|register_hook$|retain_grad$|_record_function|record_stream$)"
)
_SWITCHES = re.compile(r"grad|autocast|inference_mode|nesting|dual_level|decompositions")
_BYTES_PER_ELEMENT = 12  # an op's float32 result, its input, and one temporary
_SMALL_BYTES = 256 << 20  # a value that needs less is never left out to protect a training step


def obstacle(gm: fx.GraphModule, args: Sequence[Any]) -> str | None:
    """Return why running `gm` on copies of `args` is not known to be harmless, if it is not."""
    for body in _bodies(gm):
        for node in body.graph.nodes:
            if reason := _obstacle_at(body, node):
                return reason
    for arg in args:
        if isinstance(arg, torch.Tensor):
            is_plain = type(arg) in (torch.Tensor, nn.Parameter) and compat.has_data(arg)
            if not (is_plain or rerun.is_fake(arg)):
                return f"an input, a {type(arg).__name__}, is no plain dense tensor with values"
        elif not isinstance(compat.hint(arg), int | float | str | torch.Generator | None):
            return f"an input is a {type(arg).__name__}, which cannot be copied"
    return None


def _obstacle_at(gm: fx.GraphModule, node: fx.Node) -> str | None:
    value = examples.tensor(node)
    if value is not None and (kind := type(value).__name__) == "DTensor":
        return f"it holds a {kind}, whose ops may run collectives"
    if node.op == "call_method":
        is_known = examples.tensors_of(node.args[0]) or examples.is_number(node.args[0])  # type: ignore[arg-type]
        is_known = is_known or hasattr(torch.Tensor, str(node.target))
        return None if is_known and node.target != "backward" else _unknown(node.target)
    if is_observer(node) or not node.op.startswith("call"):
        return None
    if node.op == "call_module":
        return _unknown(f"the module {node.target}")
    if isinstance(node.target, compat.HigherOrderOperator):
        return None if nodes.bodies(gm, node) else _unknown(node.target.name())
    if name := compat.qualified_name(node.target):
        home = name.partition("::")[0]
        is_known = home in _PURE_NAMESPACES
    else:
        owner = getattr(node.target, "__objclass__", node.target)
        name, home = _name(node), getattr(owner, "__module__", None) or ""
        is_known = home.partition(".")[0] in _PURE_PACKAGES and not _TRAMPOLINES.match(home)
    if _COLLECTIVES.search(home):
        return f"it runs a collective, {name}"
    return None if is_known else _unknown(name)


def _unknown(name: object) -> str:
    return f"it calls {name}, whose side effects are not known"


def _name(node: fx.Node) -> str:
    return compat.qualified_name(node.target) or getattr(node.target, "__name__", str(node.target))


def _bodies(gm: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (each for each in gm.modules() if isinstance(each, fx.GraphModule))


def is_switch(node: fx.Node) -> bool:
    """Whether a node enters or leaves a mode that later ops depend on, such as grad mode."""
    if node.op != "call_function" or not _SWITCHES.search(_name(node)):
        return False
    return not any(map(examples.tensors_of, (node, *node.all_input_nodes)))


def is_observer(node: fx.Node) -> bool:
    """Whether no value depends on a node, such as a hook, an assertion or a global setting."""
    if node.op == "call_module":  # the check of its inputs that torch.export adds
        return node.target == "_guards_fn"
    if node.op.startswith("call") and _OBSERVERS.search(_name(node)):
        return True
    is_alone = node.op == "call_function" and not node.users and not node.kwargs.get("out")
    return is_alone and not node.all_input_nodes and not is_switch(node)


def oversized(
    gm: fx.GraphModule, plan: Plan, device: torch.device, spares_training: bool
) -> list[fx.Node]:
    """Return the nodes whose values are too large to compute eagerly, which Inductor may fuse away.

    Args:
        gm: The graph as traced.
        plan: Its plan.
        device: Where the values would be.
        spares_training: Whether to stay below what a training step allocates in any case.
    """
    sizes = {node: size for body in _bodies(gm) for node, size in _allocations(body)}
    if _BYTES_PER_ELEMENT * max(sizes.values(), default=0) <= _SMALL_BYTES:
        return []
    limit = _free_bytes(device) / 2
    inputs = gm.graph.find_nodes(op="placeholder")
    gradients = sum(_elements(examples.tensor(n)) for n in inputs if weights.is_trained(n))
    if spares_training and gradients:
        matmuls = {decision.name for decision in plan.decisions if decision.flops}
        results = sorted(sizes.get(n, 0) for n in gm.graph.nodes if n.name in matmuls)
        limit = min(limit, max(4 * gradients, 2 * sum(results[:-1]), _SMALL_BYTES))
    return [node for node, size in sizes.items() if _BYTES_PER_ELEMENT * size > limit]


def _allocations(gm: fx.GraphModule) -> Iterator[tuple[fx.Node, int]]:
    """Yield each node that is no input and no view, with the elements that it allocates."""
    seen: set[int] = set()
    for node in gm.graph.nodes:
        new = [t for t in examples.tensors_of(node) if compat.storage_id(t) not in seen]
        seen.update(map(compat.storage_id, new))
        if new and node.op.startswith("call"):
            size = sum(map(_elements, new))
            if _name(node) == "flex_attention":  # eager mode materializes the scores
                query, key = (examples.tensor(arg) for arg in node.args[:2])
                size = _elements(query) * (compat.size_hint(key.shape[-2]) or 1)
                size //= compat.size_hint(query.shape[-1]) or 1
            yield node, size


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(compat.size_hint(size) or 1 for size in tensor.shape)


def _free_bytes(device: torch.device) -> float:
    """A GPU that runs out of memory raises, but the kernel kills a process that does."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = math.inf
    with contextlib.suppress(OSError, ValueError, IndexError):  # not Linux, or no limit is set
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().split()[1])  # without the page cache
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free
