"""Replace attention and norms by our Triton kernels, where they are forced or measured faster."""

import importlib.util
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.autotune import OURS, STOCK, Benchmark, Replacement, Verdict
from amp_fx.compat import gpu
from amp_fx.passes.context import Context
from amp_fx.passes.device import Kernel
from amp_fx.passes.gpu import match_attention, match_norms, timing
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader
from amp_fx.passes.gpu.replacing import replace
from amp_fx.passes.graph import nodes
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.triton_kernels import limits

_OLDEST_NVIDIA = 80


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    options, devices = context.options, {info.device for info in infos.values() if info.device}
    on_gpu = torch.cuda.is_available() and any(device.type == "cuda" for device in devices)
    may_time = options.times_kernels and on_gpu and not options.policy.mimics_autocast
    for_gpu = any(context.target(device).device == "cuda" for device in devices)
    if not (options.kernels == "triton" or (options.forces_triton and for_gpu) or may_time):
        return plan
    reader, changes = Reader(gm, infos, plan), dict[str, Any]()
    for node in list(gm.graph.nodes):
        if node not in infos or node.name in changes or tensor(node) is None:
            continue
        found = match_attention.match(node, reader) or match_norms.match(node, reader)
        if found is None:
            continue
        kernel, reason = _replacement(gm, found, reader, context).choose()
        noted = [*found.inside, *found.casts, found.total] if kernel else found.core
        change = {"kernel": kernel, "kernel_reason": reason}
        changes |= {each.name: change for each in noted if each and each in infos}
    return plan.changed(changes)


def _replacement(gm: fx.GraphModule, found: Match, reader: Reader, context: Context) -> Replacement:
    test = _judge(found, reader, context)
    return Replacement(f"triton_{found.op}", lambda _: replace(gm, found, reader), test)


def _judge(found: Match, reader: Reader, context: Context) -> Verdict | Benchmark:
    device, forced = tensor(found.core[0]).device, context.options.forces_triton
    asked = f"kernels={context.options.kernels!r}"
    if reason := why_unavailable(device, context):
        if forced:
            context.warn(f"{asked} has no effect on {device.type} tensors: {reason}.")
        return Verdict(STOCK, reason)
    if reason := why_unsupported(found, reader):
        return Verdict(STOCK, reason)
    if forced:
        return Verdict(OURS, f"{asked} asks for it")
    if device.type != "cuda":
        return Verdict(STOCK, "kernels are timed only on a GPU")
    return timing.benchmark(found, reader, context.options.mode)


def why_unavailable(device: torch.device, context: Context) -> str | None:
    target = context.target(device)
    if target.device != "cuda":
        return f"our Triton kernels need a CUDA or ROCm GPU, and the target is {target}"
    if (target.generation or _OLDEST_NVIDIA) < _OLDEST_NVIDIA:
        return f"our Triton kernels need sm_{_OLDEST_NVIDIA} or later, and the target is {target}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    compiles_for_cpu = device.type != "cuda" and context.options.inner == "inductor"
    if compiles_for_cpu and not gpu.triton_is_interpreted():
        return "Inductor cannot run a Triton kernel on tensors that are not on a GPU"
    return None


def why_unsupported(found: Match, reader: Reader) -> str | None:
    if reason := next(filter(None, map(reader.why_kept, found.core)), found.refusal):
        return reason
    inputs = [tensor(node) for node in found.arguments.values() if tensor(node) is not None]
    if not all(map(compat.is_plain, inputs)):
        return "an input is a tensor subclass, or is inside a torch.func transform"
    given = found.traced()
    sizes = [size for value in inputs for size in (*value.shape, *value.stride())]
    values = [given[name] for name, arg in found.arguments.items() if isinstance(arg, fx.Node)]
    if None in map(compat.size_hint, sizes) or any(value is None for value in values):
        return "a size or a number in it depends on data"
    for node in found.inside:
        if node is not found.result and not set(nodes.readers(node)) <= set(found.inside):
            return f"its intermediate value {node.name} is also read elsewhere"
    if not reader.is_undisturbed([*found.inside, *found.absorbed, *filter(None, [found.total])]):
        return "a tensor is written in place, or grad mode changes, in the middle of it"
    with compat.without_guards(inputs[0].fake_mode):
        if found.op == ATTENTION:
            names = "q k v attn_mask dropout_p enable_gqa compute_dtype out_dtype"
            return limits.attention(*(given[name] for name in names.split()))
        names = "x weight bias eps residual out_dtype"
        return limits.norm(*(given[name] for name in names.split()))


KERNEL = Kernel("triton", accepts=lambda format: not format.is_quantized, install=_install)
