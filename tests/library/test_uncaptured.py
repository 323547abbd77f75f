"""A call with graph breaks: its layers are lowered one by one, and other code runs as written."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_fx import Policy
from tests.support import BF16, FP16, FP32, Kernels, assert_rounded, error, matrix_dtypes

N = 128  # at this size every matmul pays for its casts


class Net(nn.Module):
    def __init__(self, body, layer=None):
        super().__init__()
        self.body, self.layer = body, layer or nn.Linear(N, N)
        self.register_buffer("center", torch.zeros(N))

    def forward(self, x):
        return self.body(self, x)


def counts_positions(m, x):
    for _ in range(2):
        x = m.layer(x)
        x = x + (torch.arange(len(x), dtype=x.dtype)[:, None] * torch.linspace(0, 1, N)).sin()
        if x.abs().max() < 1e-3:
            break
    return x


def adds_into_zeros(m, x):
    total = torch.zeros_like(x)
    for sign in (1, -1):
        if (chosen := sign * x[:, 0] > 0).any():
            total.index_add_(0, chosen.nonzero()[:, 0], m.layer(x[chosen]))
    return total


def pools_after_a_break(m, x):
    batch = torch.arange(len(x)) // 100
    groups = int(batch.max()) + 1
    return torch.zeros(groups, N).scatter_add_(0, batch[:, None].expand(-1, N), m.layer(x))


def adapts_its_weight(m, x):
    for _ in range(5):
        loss = (m.layer(x) - x).square().mean()
        if loss < 1e-3:
            break
        (gradient,) = torch.autograd.grad(loss, m.layer.weight)
        with torch.no_grad():
            m.layer.weight -= 5 * gradient
    return m.layer(x)


def keeps_and_wraps(m, x):
    if x.isnan().any():
        raise ValueError("NaN in the input")
    m.center = (y := m.layer(x)).detach().mean(0)
    return torch.distributions.Normal(y, 1.0)


@pytest.mark.parametrize(
    "body",
    [counts_positions, adds_into_zeros, pools_after_a_break, adapts_its_weight, keeps_and_wraps],
)
def test_the_program_keeps_its_meaning(body, set_up):
    plain, x = Net(body), torch.randn(2000, N)
    set_up(model := copy.deepcopy(plain))
    with Kernels() as kernels:
        got = model(x)
    want = plain(x)
    assert_rounded(
        (getattr(got, "loc", got), model.state_dict()),
        (getattr(want, "loc", want), plain.state_dict()),
    )
    assert set(kernels.matrix) == {BF16} and type(model.layer) is nn.Linear


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


@torch.compiler.disable
def unseen(m, x):
    return m.layer(x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Shifted(N, N), (N, N)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(N, N)), (N, N)),
        (lambda: nn.Conv2d(8, 64, 3, padding=1, padding_mode="reflect"), (2, 8, 12, 12)),
        (lambda: nn.ConvTranspose1d(8, 64, 3), (2, 8, 64)),
        (lambda: nn.LSTM(N, N, 2, bidirectional=True), (4, 32, N)),
        (lambda: nn.LSTM(N, N, proj_size=8), (4, 32, N)),
        (lambda: nn.GRU(N, N), (4, 32, N)),
        (lambda: nn.RNN(N, N), (4, 32, N)),
        (lambda: nn.LSTMCell(N, N), (N, N)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_each_kind_of_layer_is_lowered_unless_a_rule_protects_it(make, shape, set_up):
    model, x = Net(unseen, make()), torch.randn(shape)

    def step():
        out = torch.utils._pytree.tree_leaves(model(x))
        return out, torch.autograd.grad(out[0].square().sum(), model.parameters())

    want = step()
    set_up(model)
    got = step()
    assert [t.dtype for t in got[0]] == [t.dtype for t in want[0]]
    assert all(1e-5 < error(*pair) < 3e-2 for pair in zip(got, want, strict=True))
    set_up(model, policy=Policy().with_rule(module="layer", role="fp32"))
    assert error(step(), want) == 0


def test_a_rule_can_name_a_recurrent_op(set_up):
    model, x = Net(unseen, nn.GRU(N, N)), torch.randn(4, 32, N)
    set_up(model, policy=Policy().with_rule(op="gru", role="low", dtype="fp16"))
    assert set(matrix_dtypes(model, x)) == {FP16}


def test_the_cost_model_decides_by_size(set_up):
    set_up(model := Net(unseen, nn.Linear(512, 512)), target="cpu:amx")
    assert [matrix_dtypes(model, torch.randn(rows, 512)) for rows in (1, 512)] == [[FP32], [BF16]]


def test_a_disabled_block_inside_the_model_holds_and_wrong_dtypes_still_raise(set_up):
    set_up(model := Net(torch.autocast("cpu", enabled=False)(unseen)))
    assert matrix_dtypes(model, torch.randn(N, N)) == [FP32]
    set_up(model := Net(unseen))
    with pytest.raises(RuntimeError, match="same dtype"):
        model(torch.randn(N, N).half())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_call_recomputes_its_layers_as_they_ran(reentrant, set_up):
    @torch.compiler.disable
    def body(m, x):
        return checkpoint(lambda x: m.layer(x).sin(), x, use_reentrant=reentrant)

    set_up(model := Net(body))
    out = model(torch.randn(N, N, requires_grad=True))
    assert matrix_dtypes(out.sum().backward) == [BF16] * 3
    assert type(model.layer) is nn.Linear


def test_a_copy_that_is_made_during_the_call_is_a_plain_layer(set_up):
    set_up(model := Net(torch.compiler.disable(lambda m, x: copy.deepcopy(m.layer))))
    assert type(model(torch.ones(1))) is nn.Linear
