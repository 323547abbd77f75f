"""Decide for each match whether our kernel runs, and record why."""

import importlib.util
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.choosing import STOCK, Verdict
from amp_fx.compat import gpu
from amp_fx.passes.context import Context
from amp_fx.passes.examples import tensor, value_of
from amp_fx.passes.gpu import match_attention, match_norms, timing
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader
from amp_fx.passes.gpu.replacing import replace
from amp_fx.passes.identify import Steps
from amp_fx.passes.plan import Plan
from amp_fx.policy.hardware import Target
from amp_fx.triton_kernels import limits

_OLDEST_NVIDIA = 80


def choose(gm: fx.GraphModule, steps: Steps, plan: Plan, context: Context) -> Plan:
    reader, changes = Reader(gm, steps, plan), dict[str, Any]()
    for node in list(gm.graph.nodes):
        if node not in steps or node.name in changes or tensor(node) is None:
            continue
        found = match_attention.match(node, reader) or match_norms.match(node, reader)
        if found is None:
            continue
        verdict = _judge(found, reader, context)
        noted = found.core
        if verdict.name != STOCK:
            noted = [*found.inside, *found.casts, *filter(None, [found.total])]
            replace(gm, found, reader)
        kernel = "" if verdict.name == STOCK else f"triton_{found.op}"
        change = {"kernel": kernel, "kernel_reason": verdict.reason}
        changes |= {each.name: change for each in noted if each in steps}
    return plan.changed(changes)


def nvidia_generation(target: Target) -> int | None:
    return int(target.arch[3:]) if target.arch and target.arch.startswith("sm_") else None


def _judge(found: Match, reader: Reader, context: Context) -> Verdict:
    device, forced = tensor(found.core[0]).device, context.options.forces_triton
    asked = f"kernels={context.options.kernels!r}"
    if reason := _why_unavailable(device, context):
        if forced:
            context.warn(f"{asked} has no effect on {device.type} tensors: {reason}.")
        return Verdict(STOCK, reason)
    if reason := _why_unsupported(found, reader):
        return Verdict(STOCK, reason)
    if forced:
        return Verdict(timing.OURS, f"{asked} asks for it")
    if device.type != "cuda":
        return Verdict(STOCK, "kernels are timed only on a GPU")
    return timing.contest(found, reader, context.options.mode)


def _why_unavailable(device: torch.device, context: Context) -> str | None:
    target = context.target(device)
    if target.device != "cuda":
        return f"our Triton kernels need a CUDA or ROCm GPU, and the target is {target}"
    if (nvidia_generation(target) or _OLDEST_NVIDIA) < _OLDEST_NVIDIA:
        return f"our Triton kernels need sm_{_OLDEST_NVIDIA} or later, and the target is {target}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    compiles_for_cpu = device.type != "cuda" and context.options.inner == "inductor"
    if compiles_for_cpu and not gpu.triton_is_interpreted():
        return "Inductor cannot run a Triton kernel on tensors that are not on a GPU"
    return None


def _why_unsupported(found: Match, reader: Reader) -> str | None:
    if reason := next(filter(None, map(reader.why_kept, found.core)), found.refusal):
        return reason
    inputs = [tensor(node) for node in found.arguments.values() if tensor(node) is not None]
    if not all(map(compat.is_plain, inputs)):
        return "an input is a tensor subclass, or is inside a torch.func transform"
    given = {name: found.example(name) for name in found.arguments}
    sizes = [size for value in inputs for size in (*value.shape, *value.stride())]
    numbers = [node for node in found.arguments.values() if isinstance(node, fx.Node)]
    if None in map(compat.size_hint, sizes) or any(gpu.hint(value_of(n)) is None for n in numbers):
        return "a size or a number in it depends on data"
    for node in found.inside:
        if node is not found.result and not set(reader.readers(node)) <= set(found.inside):
            return f"its intermediate value {node.name} is also read elsewhere"
    if not reader.is_undisturbed([*found.inside, *found.absorbed, *filter(None, [found.total])]):
        return "a tensor is written in place, or grad mode changes, in the middle of it"
    with compat.without_guards(inputs[0].fake_mode):
        if found.op == ATTENTION:
            names = "q k v attn_mask dropout_p enable_gqa compute_dtype out_dtype"
            return limits.attention(*(given[name] for name in names.split()))
        names = "x weight bias eps residual out_dtype"
        return limits.norm(*(given[name] for name in names.split()))
