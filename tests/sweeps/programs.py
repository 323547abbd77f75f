"""Hypothesis strategies for programs, as source text, and for policies."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from amp_fx import Policy
from amp_fx.policy.tables import BUILT_IN

# Each gives an n x n tensor, from two earlier ones and the weight that they all share.
STATEMENTS = [
    "F.linear({a}, w, w[0])",
    "{a} @ w",
    "F.linear({a}, w.t())",
    "torch.einsum('ij,kj->ik', {a}, w)",
    "torch.addmm({b}, {a}, w)",
    "checkpoint(block, {a}, w, use_reentrant=False)",
    "Project.apply({a}, w)",
    "F.conv1d({a}, w[..., None])",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {a}[None], w)[0]",
    "{a}.t()",
    "{a}.t().contiguous()",
    "{a}.reshape(2, -1).view(n, n)",
    "{a}[:1].expand(n, n)",
    "torch.cat([{a}, {b}], 1)[:, ::2]",
    "torch.cat({a}.chunk(2)[::-1])",
    "{a}.split(n)[0]",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.float()",
    "{a}.type_as({b})",
    "{a}.bfloat16().float()",
    "{a}.half().type_as({b})",
    "{a}.float().softmax(-1).to({b})",
    "torch.where(w > 0, {a}, {b}[0, 0])",
    "F.layer_norm({a} + 4 * torch.eye(n), (n,), w[0], w[1])",
    "torch.baddbmm({a}, {b}[None], w[None]).softmax(-1)[0]",
    "{a}.sort().values",
    "F.dropout({a}, 0.5, False)",
    "F.gelu({a})",
    "F.batch_norm({a} + 4 * torch.eye(n), None, None, w[0], w[1], True)",
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "{a}.softmax(-1)",
    "{a}.masked_fill(w > 0, 0.3)",
    "torch.ones_like({a})",
    "{a}.relu_()",
    "{a}.mul_(0.5)",
    "{a}.add_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.tanh_()",
    "F.silu({a}, inplace=True)",
    "{a}.masked_fill_(w > 0, 0.3)",
    "{a}.addmm_({b}.clone(), w)",
    "torch.add({b}.detach().clone(), 1, out={a})",
    "scale_a_row({a})",
    "put({a}, {b})",
]
BLOCKS = ["nullcontext()"] * 8 + [
    "torch.no_grad()",
    "torch.autocast('cpu', enabled=False)",
    "torch.autocast('cpu', torch.bfloat16, cache_enabled=False)",
    "torch.autocast('cpu', torch.float16, cache_enabled=False)",
]
RULED_OPS = [None, "matmul", "linear", "add", "mul", "gelu", "relu", "tanh", "softmax", "cat", "t"]
RULED_OPS += ["layer_norm", "batch_norm", "copy", "clone", "sdpa", "where", "addmm", "einsum"]


def put(a, b):
    a[torch.tensor([4, 1])] = b[:2].clone()
    return a


def scale_a_row(a):
    a.t()[1] *= 2
    return a


def block(a, w):
    return (a @ w).sigmoid() + a


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, w):
        ctx.save_for_backward(a, w)
        return a @ w

    @staticmethod
    def backward(ctx, g):
        a, w = ctx.saved_tensors
        return g.float() @ w.t(), a.float().t() @ g.float()


def load(source):
    scope = {"torch": torch, "F": F, "nullcontext": contextlib.nullcontext, "__name__": __name__}
    scope |= {f.__name__: f for f in (put, scale_a_row, block, Project, checkpoint)}
    exec(source, scope)
    return scope["program"]


@st.composite
def sources(draw):
    lines = ["def program(v0, w):", "    n, v1 = v0.shape[0], v0 @ w"]
    count, breaks = draw(st.integers(2, 9)), draw(st.booleans())
    for n in range(2, count + 2):
        if n == 2 or draw(st.booleans()):
            lines.append(f"    with {draw(st.sampled_from(BLOCKS))}:")
        if breaks and draw(st.integers(0, 3)) == 3:
            lines.append("        torch._dynamo.graph_break()")
        a, b = (f"v{n - 1 - draw(st.integers(0, min(n - 1, 3)))}" for _ in range(2))
        lines.append(f"        v{n} = {draw(st.sampled_from(STATEMENTS)).format(a=a, b=b)}")
    returned = "".join(f", v{i}" for i in sorted(draw(st.sets(st.integers(0, n), max_size=3))))
    return "\n".join([*lines, f"    return (v{n}.type_as(w) @ w{returned},)"])


@st.composite
def rules(draw):
    role = draw(st.sampled_from(["low", "fp32", "follow", "keep", "low_inputs"]))
    dtype = draw(st.sampled_from([None, "bf16", "fp16"])) if role.startswith("low") else None
    return {"op": draw(st.sampled_from(RULED_OPS)), "role": role, "dtype": dtype}


@st.composite
def policies(draw):
    base = Policy.named(draw(st.sampled_from(["default"] * 6 + list(BUILT_IN))))
    drawn = draw(st.lists(rules(), max_size=3))
    return functools.reduce(lambda policy, rule: policy.with_rule(**rule), drawn, base)
