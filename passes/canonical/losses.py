"""Decompose PyTorch's chunked ``linear_cross_entropy``, so that its matmuls can be lowered.

Like the op, it takes the gradients in forward, chunk by chunk, so the logits are never whole.
"""

from typing import Any

import torch
import torch.nn.functional as F

from amp_fx import compat
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo

_MOST_CHUNKS = 16  # each is compiled on its own


def applies(info: NodeInfo) -> bool:
    """Whether a node is the chunked loss, with class indices as targets and no class weights."""
    if info.op != compat.CHUNKED_LOSS or len(info.node.args) != 15 or info.dtype != torch.float32:
        return False
    target, _, weight = info.node.args[2:5]
    only_the_loss = all(user.args[1:] == (0,) for user in info.node.users)
    return only_the_loss and weight is None and not tensor(target).is_floating_point()


def in_chunks(x: Any, weight: Any, target: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    """The loss on proxies. The arguments are those of PyTorch's op."""
    _, reduction, ignored, _, rows_in_a_chunk, *_, for_x, for_weight, for_bias = rest
    rows, features = (compat.size_hint(size) or 1 for size in tensor(x.node).shape)
    # Fewer rows than features save less than the weight's gradient takes.
    least = max(rows_in_a_chunk if isinstance(rows_in_a_chunk, int) else 1, features)
    count = min(max(rows // least, 1), _MOST_CHUNKS)
    w, b = weight.detach(), None if bias is None else bias.detach()
    classes = x.tracer.create_proxy(
        "call_function", torch.arange, (w.size(0),), {"device": tensor(x.node).device}
    )
    loss: Any = 0
    sums = dict[str, Any](weight=0, bias=0)
    parts, labels, of_x = x.detach().tensor_split(count), target.tensor_split(count), []
    for index in range(count):
        part, label = parts[index], labels[index]
        logits = F.linear(part, w, b)
        loss = loss + F.cross_entropy(logits, label, ignore_index=ignored, reduction="sum")
        grad_logits = logits.softmax(-1) - (classes == label[:, None]).to(torch.int8)
        grad_logits = grad_logits.masked_fill((label == ignored)[:, None], 0.0)
        if for_x:
            of_x.append(grad_logits @ w)
        if for_weight:
            sums["weight"] = sums["weight"] + grad_logits.t() @ part
        if for_bias:
            sums["bias"] = sums["bias"] + grad_logits.sum(0)
    counted = (target != ignored).sum() if reduction == "mean" else None
    loss = loss if counted is None else loss / counted
    given = (
        (for_x, x, torch.cat(of_x) if of_x else 0),
        (for_weight, weight, sums["weight"]),
        (for_bias, bias, sums["bias"]),
    )
    for wanted, leaf, gradient in given:
        if wanted:  # a term that is zero, and whose derivative is the gradient
            term = (leaf * gradient).sum()
            term.detach().zero_()  # a difference would be NaN where the leaf is infinite
            loss = loss + (term if counted is None else term / counted.clamp(min=1))
    return loss, None, None, None
