"""`amp_fx.compile` under DDP and FSDP2, on one rank of a process group that sends nothing."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import amp_fx
from amp_fx import Policy
from tests.library.test_loss_only import Outputs
from tests.recipes.models import gradients, llama, text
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


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_loss_only_keeps_the_logits_out_of_every_graph(wrap, set_up):
    model, given = llama(2, width=256), text(batch=8)
    want = gradients(model, given)
    set_up(model, loss_only=True, cost_model=False, inner=(outputs := Outputs()))
    for block in model.model.layers if wrap is fsdp else ():
        fsdp(block)
    model = wrap(model)
    with getattr(model, "no_sync", contextlib.nullcontext)():
        (output := model(**given)).loss.backward()
    assert list(output) == ["loss"] and len(outputs) > 1 and not outputs.has_logits
    assert_rounded([getattr(p.grad, "to_local", p.grad.clone)() for p in model.parameters()], want)


def test_uncompile_leaves_a_sharded_model_sharded(set_up):
    model, x = nn.Sequential(nn.Linear(128, 128)), torch.randn(128, 128)
    set_up(model)
    assert matrix_dtypes(fsdp(model), x) == [BF16]
    assert matrix_dtypes(amp_fx.uncompile(model), x) == [FP32] and hasattr(model, "reshard")
