"""Lower the float32 experts of transformers, and cast only those that a call reads.

transformers multiplies each run of rows by its own expert in a custom op. A cast in the graph would
copy every expert, so an op of ours takes its place, with float32 operands and the casts inside.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from amp_fx import compat, sources
from amp_fx.cpu_kernels import library
from amp_fx.passes.context import Context
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan, costs, roles
from amp_fx.policy import Role, formats
from amp_fx.policy.tables import Authority

GROUPED = "transformers::grouped_mm_fallback"
_ARGUMENTS = ("input", "weight", "offs")
_OPS = torch.library.Library("amp_fx", "FRAGMENT")
# `version` is for AOTAutograd's cache, whose key leaves out the backward below.
_OPS.define(
    "experts(Tensor rows, Tensor weight, Tensor ends, ScalarType dtype, bool own_kernel, "
    "str version) -> Tensor"
)
_OPS.define(
    "experts_gradient(Tensor rows, Tensor gradient, Tensor ends, ScalarType dtype, "
    "bool own_kernel) -> Tensor"
)


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, slice(start, end)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, own_kernel: bool) -> Tensor:
    if own_kernel and library.available():  # it rounds in registers
        return torch.ops.amp_fx.cpu_matmul.default(a, b, None, dtype, torch.float32, "none")
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a.to(dtype), b.to(dtype))


def _experts(
    rows: Tensor, weight: Tensor, ends: Tensor, dtype: torch.dtype, own_kernel: bool, version: str
) -> Tensor:
    result = rows.new_zeros((rows.shape[0], weight.shape[2]))
    for expert, run in _runs(ends):
        result[run] = _product(rows[run], weight[expert], dtype, own_kernel)
    return result


def _experts_fake(rows: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((rows.shape[0], weight.shape[2]))


def _gradient(
    rows: Tensor, gradient: Tensor, ends: Tensor, dtype: torch.dtype, own_kernel: bool
) -> Tensor:
    result = rows.new_zeros((ends.shape[0], rows.shape[1], gradient.shape[1]))
    for expert, run in _runs(ends):
        result[expert] = _product(rows[run].T, gradient[run], dtype, own_kernel)
    return result


def _gradient_fake(rows: Tensor, gradient: Tensor, ends: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((ends.shape[0], rows.shape[1], gradient.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight, ends), ours = ctx.saved_tensors, torch.ops.amp_fx
    of_rows = of_weight = None
    if ctx.needs_input_grad[0]:
        of_rows = ours.experts(gradient, weight.mT, ends, *ctx.settings)
    if ctx.needs_input_grad[1] and compat.known_equal(weight.stride(1), 1):  # in its own layout
        of_weight = ours.experts_gradient(gradient, rows, ends, *ctx.settings[:2]).mT
    elif ctx.needs_input_grad[1]:
        of_weight = ours.experts_gradient(rows, gradient, ends, *ctx.settings[:2])
    return of_rows, of_weight, None, None, None, None


_OPS.impl("experts", _experts, "CompositeExplicitAutograd")
_OPS.impl("experts_gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("amp_fx::experts", _experts_fake, lib=_OPS)
torch.library.register_fake("amp_fx::experts_gradient", _gradient_fake, lib=_OPS)
torch.library.register_autograd("amp_fx::experts", _backward, setup_context=_save, lib=_OPS)


def lower(
    infos: NodeInfos, scopes: dict[fx.Node, AutocastScope], plan: Plan, context: Context
) -> Plan:
    """Plan the experts that no rule names as a ``bmm`` is planned, and put our op in."""
    found = [
        info
        for info, decision in zip(infos.values(), plan.decisions, strict=True)
        if info.op == GROUPED and (decision.role, decision.by) == (Role.KEEP, Authority.TABLE)
        if all(tensor(arg).dtype == torch.float32 for arg in info.floats)
    ]
    # A graph that `rewrite` returns must run without amp_fx.
    if not found or context.options.policy.mimics_autocast or not compat.frame_being_compiled():
        return plan
    as_products = {info.node: dataclasses.replace(info, op="bmm") for info in found}
    choices = roles.assign(infos | as_products, scopes, context)
    return plan.changed({i.node.name: _decide(i, choices[i.node], context) for i in found})


def _decide(info: NodeInfo, choice: roles.Choice, context: Context) -> dict[str, Any]:
    assert info.device is not None
    given, sizes = [info.argument(*at) for at in enumerate(_ARGUMENTS)], costs.Sizes()
    rows, (experts, *matrix) = sizes.product(tensor(given[0]).shape[:1]), tensor(given[1]).shape
    elements = sizes.hint(sizes.product(matrix)) or 0
    fields = {"flops": 2 * (sizes.hint(rows) or 0) * elements}
    by_rule = choice.by is Authority.RULE
    decided = {"reason": choice.reason, "by": choice.by, "decider": choice.rule}
    decided["rule"] = f"{choice.by}: {choice.rule}" if by_rule else str(choice.by)
    if choice.role is not Role.LOW or choice.dtype not in formats.HALF:
        return fields | decided

    options, target = context.options.planned, context.target(info.device)
    own_kernel = (options.times_kernels or options.kernels == "amp_fx") and (
        context.runs_on_cpu(info.device)
        and choice.dtype == torch.bfloat16
        and choice.dtype in target.fast_dtypes()
        and not (target.arch or "").startswith("arm")
    )
    most, rates = sizes.largest(rows), target.rates()
    if options.cost_model and not by_rule and rates is not None and most:
        # For each element of an expert that is read. A cast reads 4 bytes and writes 2.
        flops = 2 * most / min(most, sizes.hint(sizes.product([experts])) or 1)
        wide = max(flops / rates.fp32, 4 / rates.memory)
        narrow = max(flops / rates.half, (4 if own_kernel else 2) / rates.memory)
        if narrow + (0 if own_kernel else 6 / rates.memory) > wide:
            reason = f"lowering does not pay: each expert gets only about {flops / 2:.0f} rows"
            by = Authority.COST_MODEL
            return fields | {"reason": reason, "by": by, "rule": str(by)}

    node = info.node
    node.target, node.kwargs = torch.ops.amp_fx.experts.default, {}
    node.args = (*given, choice.dtype, own_kernel, sources.digest())
    if not by_rule:
        decided["reason"] = "it is the matrix work of experts"
    kernel = {"kernel": "experts", "kernel_reason": "it casts only the experts that are read"}
    return fields | decided | kernel | {"role": Role.LOW, "dtype": choice.dtype}
