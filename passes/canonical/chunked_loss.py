"""Put ``amp_fx::linear_cross_entropy`` in the place of a large head and its loss, on any device.

This runs after planning, so the planner, rules and reports see an ordinary linear layer.
"""

from typing import Any

import torch
from torch import fx

from amp_fx import compat, sources
from amp_fx.custom_ops import linear_cross_entropy
from amp_fx.passes.canonical import logits
from amp_fx.passes.canonical.decompositions import CHUNK_ROWS_KEY
from amp_fx.passes.canonical.logits import HeadAndLoss, Kind, Step
from amp_fx.passes.context import Context
from amp_fx.passes.device import Kernel
from amp_fx.passes.graph import editing, examples, nodes, walks
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Decision, Plan, roles
from amp_fx.policy import Role, formats
from amp_fx.policy.tables import Authority

MIN_LOGITS = 1 << 25  # 64 MiB in 16 bits
MIN_ROWS = 1024  # in a chunk, so that its matmuls run at full speed
_MAX_CHUNKS = 16  # each is compiled on its own
# Each chunk reads the whole weight twice, and reads and writes its whole gradient. With this many
# rows for each feature, that takes about as many bytes as the fused softmax saves.
_ROWS_PER_FEATURE, _ROWS_PER_FEATURE_IN_FLOAT32 = 1.5, 3
# The weight's gradient is rounded once for each chunk. Beyond this many, it is summed in float32.
_MAX_BF16_TERMS = 4
_CASTS = ("to", "contiguous")  # what `apply` puts before a matmul

Decisions = dict[fx.Node, Decision]


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    options = context.options
    if options.emulated_options and options.kernels == "inductor":  # a replay probes the logits
        return plan
    decisions, changes = dict(zip(infos, plan.decisions, strict=True)), dict[str, Any]()
    for node in [node for node, info in infos.items() if info.op == "cross_entropy_loss"]:
        found = logits.find(nodes.of(node))
        if found is not None and (count := _chunk_count(found, decisions, context)):
            _replace(gm, found, decisions, count, context)
            reason = f"the head and the loss run in {count} chunks, so the logits are never whole"
            change = {"kernel": KERNEL.name, "kernel_reason": reason}
            changes |= {found.head.node.name: change, node.name: change}
    return plan.changed(changes)


def _chunk_count(found: HeadAndLoss, decisions: Decisions, context: Context) -> int:
    """The number of chunks, at the traced sizes, or 0 to leave the logits whole."""
    head = decisions[found.head.node]
    elements = compat.size_hint(tensor(found.arguments["input"]).numel())
    classes = compat.size_hint(found.head.results[0].shape[-1])
    features = compat.size_hint(tensor(found.operands.left).shape[-1])
    if not (elements and classes and features) or head.assigned or head.kernel:
        return 0
    rows = elements // classes
    if asked := found.loss.node.meta.get(CHUNK_ROWS_KEY):
        return min(max(rows // max(asked, features), 1), _MAX_CHUNKS)
    if elements < MIN_LOGITS or not _may_chunk(found, decisions, context):
        return 0
    count = min(round(rows / MIN_ROWS), _MAX_CHUNKS)
    if found.loss.differentiable and tensor(found.operands.right).requires_grad:
        few = min(round(rows / features / _ROWS_PER_FEATURE), _MAX_BF16_TERMS)
        count = min(count, max(few, rows // (features * _ROWS_PER_FEATURE_IN_FLOAT32)))
    return count if count > 1 else 0


def _may_chunk(found: HeadAndLoss, decisions: Decisions, context: Context) -> bool:
    """Whether a head may be chunked although the program did not ask for that."""
    options, head, device = context.options, decisions[found.head.node], found.head.device
    # A checkpoint's body keeps no logits, and would compute the gradients twice.
    if context.is_subgraph or not context.caller.is_dynamo_frame or options.policy.mimics_autocast:
        return False
    if not options.runs_custom_ops:
        return False
    if device is None or device.type not in ("cpu", "cuda") or head.is_fixed:
        return False
    planned = [decisions.get(info.node) for info in (found.loss, *(s.info for s in found.steps))]
    if any(d and d.by is Authority.RULE and d.role is Role.KEEP for d in planned):
        return False
    # A sum of scaled float16 terms can overflow, so the gradients' matmuls must write float32.
    is_scaled = formats.has_fp16_range(head.dtype) and found.loss.differentiable
    return not is_scaled or roles.writes_float32(found.head, head.dtype, context)


def _replace(
    gm: fx.GraphModule, found: HeadAndLoss, decisions: Decisions, count: int, context: Context
) -> None:
    """The loss's node becomes the call, so that the plan still names it."""
    head, loss, given = found.head.node, found.loss.node, found.arguments
    decision, chain = decisions[head], [head, *(step.info.node for step in found.steps)]

    def is_own_cast(node: fx.Node) -> bool:  # a second user could write to it
        return node not in decisions and node.target in _CASTS and len(node.users) == 1

    def uncast(arg: Any) -> Any:
        """An operand without the plan's casts, so that its gradient is scaled in float32."""
        return walks.back(arg, is_own_cast)[-1] if isinstance(arg, fx.Node) else arg

    dtype = decision.dtype or found.head.dtype
    sums_low = count <= _MAX_BF16_TERMS and dtype == torch.bfloat16
    sums_low &= CHUNK_ROWS_KEY not in loss.meta  # PyTorch's op promises float32 sums
    x, weight, addend = map(uncast, found.operands)
    x = _rows(gm, found, x)
    steps = [step._replace(operand=uncast(step.operand)) for step in found.steps]
    with editing.inserting(gm, loss) as new:
        rows, matrix = new.proxy(x), new.proxy(weight)
        bias, scale, cap = _folded(rows, new.proxy(addend), steps, new)
        operands = [rows.flatten(0, -2), matrix if found.head.op == "linear" else matrix.t(), bias]
        if context.caller.is_dynamo_frame and not found.loss.differentiable:
            operands = [each if each is None else each.detach() for each in operands]
        call = new.call(
            linear_cross_entropy.OP,
            *(*operands, new.proxy(given["target"]).flatten(), scale, cap),
            *(given["ignore_index"], given["label_smoothing"], given["reduction"]),
            *(dtype, dtype if sums_low else torch.float32, decision.role is Role.LOW_INPUTS),
            *(count, sources.digest()),
        )
        new.known[call.node] = examples.value_of(loss)
    editing.become(loss, call.node)
    editing.erase_export_checks(chain)
    editing.erase_unused(chain, lambda n: n in chain or (n not in decisions and n.op != "get_attr"))


def _rows(gm: fx.GraphModule, found: HeadAndLoss, x: fx.Node) -> fx.Node:
    """Apply the logits' slices and views to the head's input instead."""
    classes = found.head.results[0].shape[-1]
    weight, is_linear = found.operands.right, found.head.op == "linear"
    end = logits.transposed_from(found)
    for index, step in enumerate([Step(found.head, Kind.COPY, x), *found.steps], start=-1):
        node, readers = step.info.node, logits.size_readers(step.info.node)
        with editing.inserting(gm, node) as new:
            if step.kind is Kind.ROWS and index < end:
                x = _viewed(new, step, new.proxy(x)).node
            if readers:  # they get a tensor of the logits' shape that takes no memory
                width = classes if type(classes) is int else new.proxy(weight).size(1 - is_linear)
                blank = new.proxy(x)[..., :1].expand(*[-1] * (tensor(node).dim() - 1), width)
                blank = blank if index < end else blank.transpose(1, 2)
        for reader in readers:
            reader.replace_input_with(node, blank.node)
    return x


def _viewed(new: editing.Inserted, step: Step, x: Any) -> Any:
    node = step.info.node
    if step.info.op not in logits.RESHAPES:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: x if n is step.source else n)
        return new.create_proxy(node.op, node.target, args, kwargs)
    shape: Any = node.args[1:]
    if not examples.is_number(shape[0]):  # one sequence, which may be a node
        shape = new.proxy(shape[0])
    leading = [shape[dim] for dim in range(tensor(node).dim() - 1)]
    return x.reshape(*leading, x.size(-1))


def _folded(rows: Any, addend: Any, steps: list[Step], new: editing.Inserted) -> tuple[Any, ...]:
    """The bias, the scale and the cap that these steps amount to, each in float32 or None."""
    bias = None if addend is None else addend.flatten().float()
    scale = cap = None

    def one() -> Any:
        return rows.new_ones((), dtype=torch.float32)

    for step in steps:
        operand = new.proxy(step.operand)
        if step.kind is Kind.BIAS:
            bias = operand.flatten().float() if bias is None else bias + operand.flatten()
        elif step.kind is Kind.TANH:
            cap = one()
        elif step.kind is Kind.SCALE:
            factor = one() / operand if step.info.op == "div" else one() * operand
            if cap is not None:
                cap = cap * factor
            else:
                scale = factor if scale is None else scale * factor
                bias = None if bias is None else bias * factor
    return bias, scale, cap


KERNEL = Kernel("chunked_loss", accepts=lambda format: not format.is_quantized, install=_install)
