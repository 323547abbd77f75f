"""Which 16-bit type runs where nothing, or something, names one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp_fx import AmpFxWarning
from tests.support import BF16, FP16, FP32, assert_rounded, matrix_dtypes
from tests.support.no_cost_model import compiled

H100, T4 = "cuda:sm_90", "cuda:sm_75"


@pytest.mark.parametrize(
    ("options", "weights", "dtype"),
    [
        *(({"target": each}, FP32, BF16) for each in ("cuda", H100, "cuda:gfx942", "mps", "xpu")),
        ({"target": H100, "dtype": "fp16"}, FP32, FP16),
        ({"target": H100, "policy": "autocast"}, FP32, FP16),
        ({"target": H100}, FP16, FP16),
        ({"target": T4}, FP32, FP16),
    ],
    ids=str,
)
@torch.no_grad()
def test_it_is_bf16_unless_a_type_is_named_or_the_card_has_none(options, weights, dtype):
    layer, x = nn.Linear(32, 32).to(weights), torch.randn(8, 32).to(weights)
    assert matrix_dtypes(compiled(layer, **options), x) == [dtype]


def test_a_changed_autocast_dtype_names_one():
    run, x = compiled(nn.Linear(32, 32), target="cpu:amx_fp16"), torch.randn(8, 32)
    assert matrix_dtypes(run, x) == [BF16]
    torch.set_autocast_dtype("cpu", FP16)
    try:
        assert matrix_dtypes(run, x) == [FP16]
    finally:
        torch.set_autocast_dtype("cpu", BF16)


def test_a_card_with_only_fp16_trains_in_float32_until_fp16_is_named():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(8, 32)
    model[0].requires_grad_(False)
    with pytest.warns(AmpFxWarning, match="'dtype': 'fp16'.*GradScaler") as warned:
        assert matrix_dtypes(compiled(model, target=T4), x) == [FP32] * 2
    assert len(warned) == 1
    assert matrix_dtypes(compiled(model, target=T4, dtype="fp16"), x) == [FP16] * 2


def test_small_gradients_survive_on_a_gpu():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    x, wanted = torch.randn(2, 512, 64)
    losses = (F.mse_loss(f(x), wanted) / 2048 for f in (compiled(model, target=H100), model))
    assert_rounded(*(torch.autograd.grad(loss, model[0].weight) for loss in losses))


def test_a_large_feature_stays_finite_on_a_gpu():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(64, 64)
    x[:, 0] = 2e5 * torch.rand(64)
    assert_rounded(compiled(model, target=H100)(x), model(x))
