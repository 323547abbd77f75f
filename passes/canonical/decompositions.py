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
CHUNK_ROWS_KEY = "amp_fx_chunk_rows"  # on the nodes of a chunked loss: the rows that it asked for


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
    """Split PyTorch's chunked ``linear_cross_entropy``, so that its head is planned like any other.

    chunked_loss.py chunks it again after planning, at any size.
    """
    options = dict(zip(("reduction", "ignore_index", "label_smoothing"), rest[1:4], strict=True))
    return F.cross_entropy(F.linear(x, weight, bias), target, **options), None, None, None


BY_OP: dict[str | None, Callable[..., Any]] = {
    "_native_multi_head_attention": native_multi_head_attention,
    "_transformer_encoder_layer_fwd": transformer_encoder_layer,
    compat.CHUNKED_LOSS: chunked_loss,
    "baddbmm": masked_scores,
    "scaled_dot_product_attention": attention_with_dropout,
}
