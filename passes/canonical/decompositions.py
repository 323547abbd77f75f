"""Decompositions of fused ops into plain ones. They run on fx proxies."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from amp_fx import compat
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo

_KEY_PADDING_MASK = 1  # the other mask types broadcast against the scores as they are
_MOST_CHUNKS = 16  # each is compiled on its own


def native_multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim: int,
    num_head: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    if query.node is key.node is value.node:
        packed = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
        projected = [packed[i] for i in range(3)]
    else:
        weights, biases = qkv_weight.chunk(3), qkv_bias.chunk(3)
        projected = [F.linear(x, weights[i], biases[i]) for i, x in enumerate((query, key, value))]
    q, k, v = (x.unflatten(-1, (num_head, -1)).transpose(1, 2) for x in projected)
    # The fused kernel reads even a float mask as boolean: anything but zero is blocked.
    allowed = None if mask is None else mask == 0
    if allowed is not None and mask_type == _KEY_PADDING_MASK:
        allowed = allowed.unsqueeze(1).unsqueeze(1)

    attention = None
    if need_weights:
        scores = torch.matmul(q, k.transpose(-2, -1)) * (embed_dim // num_head) ** -0.5
        if allowed is not None:
            scores = scores.masked_fill(allowed.logical_not(), -math.inf)
        attention = scores.softmax(-1)
        heads = torch.matmul(attention, v)
        attention = attention.mean(1) if average_attn_weights else attention
    else:
        heads = F.scaled_dot_product_attention(q, k, v, allowed)
    return F.linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias), attention


def transformer_encoder_layer(
    src: Any,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Any,
    norm_bias_1: Any,
    norm_weight_2: Any,
    norm_bias_2: Any,
    ffn_weight_1: Any,
    ffn_bias_1: Any,
    ffn_weight_2: Any,
    ffn_bias_2: Any,
    mask: Any = None,
    mask_type: int | None = None,
) -> Any:
    def attend(x: Any) -> Any:
        weights = (qkv_weight, qkv_bias, proj_weight, proj_bias)
        args = (x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type)
        return compat.native_multi_head_attention(*args)[0]

    def feed_forward(x: Any) -> Any:
        hidden = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x


def masked_scores(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Split a ``baddbmm`` that feeds softmax. Its `input` is a mask, which must not be downcast."""
    scores = torch.bmm(batch1, batch2)
    return (scores if alpha == 1 else scores * alpha) + (input if beta == 1 else input * beta)


def attention_with_dropout(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """Split SDPA with dropout, which PyTorch runs on a CPU with float32 matmuls."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    if scale is None:
        head_dim = tensor(query.node).shape[-1]
        scale = (head_dim if isinstance(head_dim, int) else query.size(-1)) ** -0.5
    scores = torch.matmul(query * scale, key.transpose(-2, -1))
    if is_causal:
        ones = query.new_ones((query.size(-2), key.size(-2)), dtype=torch.bool)
        scores = scores.masked_fill(ones.triu(1), -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif tensor(attn_mask.node).dtype == torch.bool:
        weights = compat.safe_softmax(scores.masked_fill(attn_mask.logical_not(), -math.inf), -1)
    else:
        weights = compat.safe_softmax(scores + attn_mask, -1)
    return torch.matmul(F.dropout(weights, dropout_p), value)


def is_plain_chunked_loss(info: NodeInfo) -> bool:
    """Whether a node is the chunked loss, with class indices as targets and no class weights."""
    if info.op != compat.CHUNKED_LOSS or len(info.node.args) != 15 or info.dtype != torch.float32:
        return False
    target, _, weight = info.node.args[2:5]
    only_the_loss = all(user.args[1:] == (0,) for user in info.node.users)
    return only_the_loss and weight is None and not tensor(target).is_floating_point()


def chunked_loss(x: Any, weight: Any, target: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    """Split PyTorch's chunked ``linear_cross_entropy``, so that its matmuls can be lowered.

    Like the op, it takes the gradients in forward, chunk by chunk, so the logits are never whole.
    """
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


BY_OP: dict[str | None, Callable[..., Any]] = {
    "_native_multi_head_attention": native_multi_head_attention,
    "_transformer_encoder_layer_fwd": transformer_encoder_layer,
    compat.CHUNKED_LOSS: chunked_loss,
    "baddbmm": masked_scores,
    "scaled_dot_product_attention": attention_with_dropout,
}
