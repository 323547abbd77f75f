"""``freeze=True`` through Inductor: our kernels read the one packed copy."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx.compat.frozen_weights import is_freed
from amp_fx.freezing.store import packed_tensors
from amp_fx.passes.cpu import packed_weights
from tests.cpu.compiling import Seen
from tests.support import BF16, error


@pytest.fixture(autouse=True)
def without_gradients(kernels):
    with torch.no_grad():
        yield


def frozen(model, **options):
    seen = Seen()
    options = {"post_grad_custom_post_pass": seen, "dynamic": False, **options}
    amp_fx.compile(model.eval(), freeze=True, **options)
    return seen


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(72, 128), nn.Linear(72, 64)
        self.up = nn.Parameter(torch.randn(64, 100) / 8)
        self.down = nn.Linear(100, 32)

    def forward(self, x):
        return self.q(x), self.down(F.gelu(self.k(x) @ self.up))


@pytest.mark.parametrize("shape", [(1, 2), (33, 7), (64, 32), (70, 5, 3), (40, 3, 3, 3)])
def test_unpacking_undoes_packing(shape):
    weight = torch.randn(shape).to(BF16)
    weight.view(-1)[:2] = torch.tensor([torch.nan, -torch.inf])
    for each in (weight, weight.movedim(1, -1).contiguous().movedim(-1, 1)):
        again = packed_weights.unpack(packed_weights._pack(each), each.shape, each.stride())
        torch.testing.assert_close(again, each, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("dtype", [pytest.param("bf16", marks=pytest.mark.long), "int8"])
def test_few_rows_merge_projections_in_the_memory_that_many_rows_read(dtype):
    model, many, few = Block(), torch.randn(50, 2, 72).transpose(0, 1), torch.randn(2, 1, 72)
    plain, new = copy.deepcopy(model), Block()
    seen = frozen(model, dtype=dtype, kernels="amp_fx", keep_weights=False)
    for x in (many, few, many):
        assert 1e-4 < error(model(x), plain(x)) < 0.03
    calls = seen.args("cpu_matmul" if dtype == "bf16" else "cpu_int8_matmul")
    assert [args[-2:] for args in calls] == [
        *(("none", 128), ("none", 64), ("gelu", 100), ("none", 32)),
        *(("none", 192), ("gelu", 100), ("none", 32)),
    ]
    assert not seen.stock() and not any("pack" in name for name, _ in seen.calls)
    packed = [each for each in packed_tensors(model) if each.dim() > 1]
    assert len(packed) == 4 and len({each.untyped_storage().data_ptr() for each in packed}) == 3
    model.load_state_dict(new.state_dict())
    for x in (few, many):
        assert 1e-4 < error(model(x), new(x)) < 0.03


@pytest.mark.long
@pytest.mark.parametrize("fastest", ["packed", "amp_fx"])
def test_a_bf16_checkpoint_gets_a_second_copy_only_where_packing_is_faster(fastest, winner):
    winner(fastest)
    model, x = nn.Linear(512, 256).to(BF16), torch.randn(100, 512, dtype=BF16)
    want, seen = model(x), frozen(model)
    assert error(model(x), want) < 0.01
    assert [args[-1] for args in seen.args("cpu_matmul") if len(args) == 7 and args[-1]] == (
        [256] if fastest == "packed" else []
    )
    assert len(packed_tensors(model)) == (fastest == "packed")


@pytest.mark.long
def test_convolutions_are_packed_and_keep_their_epilogues():
    layers = nn.Conv2d(8, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(40, 40, 3, groups=40), nn.Conv2d(40, 32, 1)).eval()
    plain = copy.deepcopy(model)
    seen = frozen(model, keep_weights=False, dynamic=None)
    for size in (12, 12, 17):  # the last is dynamic, which the stock kernel runs
        x = torch.randn(2, 8, size, size)
        assert 1e-4 < error(model(x), plain(x)) < 0.02
    ours = [args for args in seen.args("cpu_convolution") if args[6]]
    assert [args[-2] for args in ours] == ["relu", "none"]
    assert all(is_freed(weight) for weight in model.parameters() if weight.dim() > 1)
