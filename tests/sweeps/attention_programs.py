"""Random programs that are attention, or nearly, with inputs that a rewrite could mistreat."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from tests.support import BF16, FP16, FP32, hostile

SCORES = [
    lambda q, k: q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)),
    lambda q, k: torch.matmul(q * 0.3, k.mT),
    lambda q, k: 0.3 * torch.einsum("...id,...jd->...ij", q, k),
    lambda q, k: (q @ k.mT) / torch.full([], 3.0),
]


def _in_place(scores, masked, fill):
    scores.masked_fill_(masked, fill)
    return scores


FILLS = [
    lambda s, masked, fill: s.masked_fill(masked, fill),
    lambda s, masked, fill: torch.where(~masked, s, fill),
    lambda s, masked, fill: torch.where(masked, torch.full([], fill, dtype=s.dtype), s),
    _in_place,
]


def _merged_twice(out):
    heads = out.transpose(-2, -3) if out.dim() > 2 else out.mT
    first, second = heads.flatten(-2), heads.flatten(-2)
    return first.mul_(2), second


ENDS = [
    lambda out, weights: out,
    lambda out, weights: out * out,
    lambda out, weights: out.transpose(1, 2).flatten(2) if out.dim() == 4 else out.add_(1),
    lambda out, weights: _merged_twice(out),
    lambda out, weights: (out + 1, out, out[..., :2]),
]


@dataclasses.dataclass
class Step:
    """One mask. Its numbers are text, since Dynamo would make a float dynamic."""

    fill: str | None  # None: `given` is added
    given: torch.Tensor
    spelling: int

    def apply(self, scores, given):
        if self.fill is None:
            return scores + given if self.spelling % 2 else given + scores
        return FILLS[self.spelling](scores, given, float(self.fill))


@dataclasses.dataclass
class Example:
    program: object
    inputs: tuple
    dtype: torch.dtype
    is_fusable: bool  # on a GPU
    is_tame: bool  # no input is extreme


def _masked(draw, batch, queries, keys):
    shape = [*(draw.choice([size, 1]) for size in (*batch, queries)), keys]
    shape = shape[-draw.randint(1, len(shape)) :]
    masked = torch.rand(shape) < 0.3
    masked[..., 0], masked[..., -1] = False, True
    if len(shape) > 1 and draw.random() < 0.5:
        masked.view(-1, keys)[0] = True
    return masked


def _step(draw, batch, queries, keys, dtype):
    masked = _masked(draw, batch, queries, keys)
    fills = [-math.inf, torch.finfo(dtype).min, *[-1e9] * (dtype != FP16), -1e4]
    kind, fill = (
        draw.choice(["fill", "fill", "mask", "mask", "slopes", "counts"]),
        draw.choice(fills),
    )
    if kind == "fill":
        if masked.dim() > 1 and draw.random() < 0.3:
            masked = masked.expand(*masked.shape[:-2], queries, keys)
        return Step(str(fill), masked, draw.randrange(len(FILLS)))
    if kind == "mask":  # in float16, -1e4 neither absorbs a score nor keeps it
        fill = fill * 4 if fill == -1e4 and dtype == FP16 else fill
        added = torch.randn(masked.shape).masked_fill(masked, fill).to(dtype)
    elif kind == "slopes":
        added = (0.5 * torch.arange(keys) + (3000 if dtype == FP32 else -keys / 2)).to(dtype)
    else:
        added = masked.long() * -3
    return Step(None, added, draw.randrange(2))


def _spoil(draw, q, k, steps):
    """Put an extreme value where a fill masks it from all rows or from some, or anywhere."""
    largest = torch.finfo(FP16 if k.dtype == FP16 else BF16).max
    extremes = [math.nan, math.inf, -math.inf, largest, -9999.0]
    extremes += [1e20] * (k.dtype != FP16)
    if draw.random() < 0.6 and any(step.fill for step in steps):
        k[..., -1, :] = draw.choice(extremes)
    else:
        # A row whose scores are absorbed has a query of zero, and so is NaN for an infinite key.
        may_saturate = any(step.fill is None and step.given.min() < -1e3 for step in steps)
        hostile.poisoned(draw, q if may_saturate else draw.choice([q, k]))


def example(draw):
    dtype = draw.choice([FP32, FP32, FP32, BF16, FP16])
    upcasts = dtype == FP32 or draw.random() < 0.5
    batch = draw.choice([(2, 3), (2, 3), (2, 1), (4,), (), (2, 2, 3)])
    queries, keys, width = draw.choice([1, 7, 40]), draw.choice([5, 33]), draw.choice([8, 16])
    shared = tuple(draw.choice([size, size, 1]) for size in batch)
    q = hostile.oddly_strided(draw, *batch, queries, width).to(dtype)
    k, v = (hostile.oddly_strided(draw, *shared, keys, width).to(dtype) for _ in "kv")
    count = draw.choice([0, 1, 1, 1, 2] if upcasts else [0, 1, 1])
    steps = [_step(draw, batch, queries, keys, FP32 if upcasts else dtype) for _ in range(count)]
    if not (is_tame := draw.random() < 0.65):
        _spoil(draw, q, k, steps)
    scores, end = draw.choice(SCORES), draw.choice(ENDS)
    extra = draw.choice([None] * 6 + ["weights", "chain", "residual"])
    if extra == "residual" and not upcasts:  # eager mode's own rounding would decide the result
        extra = None

    def program(q, k, v, *masks):
        s = scores(q, k).float() if upcasts else scores(q, k)
        for step, given in zip(steps, masks, strict=True):
            s = step.apply(s, given)
        weights = F.dropout(F.softmax(s, -1, dtype=FP32).to(q.dtype), 0.1, training=False)
        out = weights @ v
        if extra == "chain":
            out = out.softmax(-1) @ v[..., :1, :].expand(*v.shape[:-2], width, -1).cumsum(-2)
        elif extra == "residual":
            out = (s + scores(out, v)).softmax(-1).to(q.dtype) @ v
        return (end(out, weights), weights * 1) if extra == "weights" else end(out, weights)

    trains = draw.random() < 0.6
    inputs = (*(t.requires_grad_(trains) for t in (q, k, v)), *(step.given for step in steps))
    by_row = [s for s in steps if s.fill and s.given.dim() > 1 and s.given.shape[-2] > 1]
    is_fusable = extra is None and all(float(step.fill) == -math.inf for step in by_row)
    return Example(program, inputs, dtype, is_fusable, is_tame)
