"""`amp_fx.compile` under DDP and FSDP2, on one rank of a process group that sends nothing."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from amp_fx import Policy
from tests.support import BF16, FP32, assert_rounded, matrix_dtypes

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not dist.is_available(), reason="no torch.distributed"),
]


@pytest.fixture(autouse=True)
def group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield
    dist.destroy_process_group()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("compile_first", [False, True])
def test_a_sequential_is_captured_inside_the_wrapper(wrap, compile_first, set_up):
    model, x = (
        nn.Sequential(nn.Linear(600, 600), nn.GELU(), nn.Linear(600, 600)),
        torch.randn(128, 600),
    )
    plain, policy = copy.deepcopy(model), Policy().with_rule(module="2", role="fp32")
    if compile_first:
        set_up(model, policy=policy)
    model = wrap(model)
    if not compile_first:
        set_up(model, policy=policy)
    for each in (model, plain):
        with getattr(each, "no_sync", contextlib.nullcontext)():
            each(x).square().sum().backward()
    got = [getattr(p.grad, "to_local", p.grad.clone)() for p in model.parameters()]
    assert_rounded(got, [p.grad for p in plain.parameters()])
    assert matrix_dtypes(model, x) == [BF16, FP32]
