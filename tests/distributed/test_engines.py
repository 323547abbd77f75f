"""DDP, FSDP2 and tensor parallelism on two ranks give the gradients of one process."""

import re
import socket
from collections import Counter

import pytest
import torch

from amp_fx.policy.hardware import Target
from tests.distributed import scenarios
from tests.distributed.ranks import LOOPBACK, Ranks
from tests.support import BF16, FP16, FP32, ROOT, python
from tests.support.slices import long

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (ranks := Ranks(tmp_path_factory))
    ranks.stop()


def agreed(results):
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("inner", "compile_first", "ambient"),
    [
        ("aot_eager", False, True),
        ("eager", True, False),
        long("aot_eager", True, False),
        long("inductor", False, False),
        long("inductor", True, True),
    ],
)
def test_ddp_ranks_get_the_same_plans_and_gradients(ranks, inner, compile_first, ambient):
    agreed(ranks.run(scenarios.ddp, inner, compile_first, ambient))


def test_ddps_split_changes_no_rounding(ranks):
    assert max(ranks.run(scenarios.ddp_equals_the_unsplit_graph)) < 1e-6


@pytest.mark.parametrize("inner", ["eager", long("aot_eager"), long("inductor")])
def test_the_programs_choices_hold_across_ddps_split(ranks, inner):
    ran = agreed(ranks.run(scenarios.ddp_keeps_the_programs_choices, inner))
    assert Counter(ran) == {BF16: 3, FP32: 3, FP16: 2}  # the split may reorder them


def test_ddp_accumulates_without_sync(ranks):
    ranks.run(scenarios.ddp_accumulates)


def test_autocast_covers_ddp_of_a_sequential(ranks):
    assert agreed(ranks.run(scenarios.ddp_of_a_sequential)) == {BF16}


@pytest.mark.parametrize("inner", ["eager", long("inductor")])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_nothing_hangs_when_one_rank_recompiles(ranks, engine, inner):
    first, second = ranks.run(scenarios.one_rank_recompiles, engine, inner)
    assert first == 0 < second


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
@pytest.mark.parametrize("engine", ["ddp", long("fsdp")])
def test_one_rank_repairs_its_graph_with_no_collective(ranks, engine, inner):
    healthy, ruined = ranks.run(scenarios.one_rank_is_ruined, engine, inner)
    assert healthy[:2] == ([BF16] * 7, 0) and ruined[:2] == ([FP32] + [BF16] * 6, 1)
    assert healthy[2] == ruined[2]


@pytest.mark.parametrize(
    ("inner", "whole"), [("aot_eager", False), ("eager", True), long("inductor", False)]
)
def test_fsdp(ranks, inner, whole):
    _, ran, warned = agreed(ranks.run(scenarios.fsdp, inner, whole, False))
    assert ran[:14] == ([BF16] * 6 + [FP32]) * 2
    assert not warned


@pytest.mark.parametrize("inner", ["eager", long("inductor")])
def test_fsdp_with_its_own_mixed_precision(ranks, inner):
    _, ran, warned = agreed(ranks.run(scenarios.fsdp, inner, False, True))
    assert ran == ([BF16] * 6 + [FP32]) * 2 + [BF16]
    assert not warned  # FSDP holds the float32 master weights


@pytest.mark.parametrize(
    ("inner", "sequence", "ambient"),
    [
        ("aot_eager", False, False),
        long("aot_eager", True, True),
        long("inductor", True, False),
    ],
)
def test_tensor_parallelism(ranks, inner, sequence, ambient):
    _, ran = agreed(ranks.run(scenarios.tensor_parallel, inner, sequence, ambient))
    assert ran == [BF16] * 7 + [FP32]


@pytest.mark.long
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tensor"])
def test_with_default_options(ranks, engine):
    if BF16 not in Target.of(torch.device("cpu")).fast_dtypes():
        pytest.skip("this CPU has no fast bfloat16, so nothing is lowered by default")
    assert "bfloat16" in "".join(agreed(ranks.run(scenarios.with_default_options, engine)))


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_the_torchrun_example_learns(flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [ROOT / "examples/train_distributed.py", "--steps=10", *flags]
    printed = python(*launch, f"--master-port={port}", *script, GLOO_SOCKET_IFNAME=LOOPBACK)
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.7 * first
