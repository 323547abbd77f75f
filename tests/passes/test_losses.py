"""A vocabulary's logits, where they feed only the loss."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.support import BF16, assert_rounded, matrix_dtypes
from tests.support.no_cost_model import compiled


def step(loss, *inputs):
    value = loss(*inputs)
    return value, *torch.autograd.grad(3 * value, [t for t in inputs if t.requires_grad])


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="a newer torch")
@pytest.mark.parametrize(
    ("reduction", "frozen", "chunked", "matmuls"),
    [("mean", False, True, 9), ("sum", True, True, 6), ("mean", False, False, 3)],
)
def test_linear_cross_entropy_is_lowered(reduction, frozen, chunked, matmuls):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True) if chunked else None

    def loss(x, w, b, labels):
        given = {"linear_bias": b, "reduction": reduction, "options": options}
        return F.linear_cross_entropy(x, w, labels, **given)

    x, w, b = torch.randn(50, 16), torch.randn(300, 16) / 4, torch.randn(300)
    labels = torch.randint(300, (50,)).index_fill(0, torch.tensor([0, 17]), -100)
    inputs = x.requires_grad_(), w.requires_grad_(not frozen), b.requires_grad_(), labels
    got, want = step(compiled(loss), *inputs), step(loss, *inputs)
    for a, b in zip(got[1:], want[1:], strict=True):
        assert_rounded(a, b)
    assert got[0].item() == pytest.approx(want[0].item(), rel=1e-3)
    assert matrix_dtypes(step, compiled(loss), *inputs) == [BF16] * matmuls


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="a newer torch")
@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_a_class_that_its_bias_bans_leaves_the_chunked_loss_finite(inner):
    options = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True)

    def loss(x, w, b, labels):
        return F.linear_cross_entropy(x, w, labels, linear_bias=b, options=options)

    x, w, b = torch.randn(64, 32), torch.randn(70, 32) / 5, torch.zeros(70)
    b[69] = -torch.inf
    inputs = *(each.requires_grad_() for each in (x, w, b)), torch.randint(69, (64,))
    assert_rounded(step(compiled(loss, inner=inner), *inputs), step(loss, *inputs))


@pytest.mark.long
def test_the_logits_are_never_whole_in_float32():
    def loss(x, w, labels):
        logits = F.linear(x, w).float()[:, :-1].contiguous()
        return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())

    x, w = torch.randn(2, 128, 64, requires_grad=True), torch.randn(5000, 64, requires_grad=True)
    run = compiled(loss, inner="inductor")
    _, code = run_and_get_code(step, run, x, w, torch.randint(5000, (2, 128)))
    logits = re.findall(r"empty_strided_cpu\(\([\d, ]*\d{3}, 5000\).*torch\.(\w+)", "".join(code))
    assert set(logits) == {"bfloat16"}
