"""Repeated keys and values become grouped queries, where a fused kernel takes those."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp_fx
from tests.cpu.conftest import kernels  # noqa: F401  (a fixture)
from tests.passes.test_causal_masks import EXACT, SDPA, Attention, checked, operands
from tests.support import BF16, compiled, error, planned, python
from tests.support.slices import long


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, 4, length, width)


def before_the_transpose(x):
    x = x.transpose(1, 2).contiguous()
    return x.unsqueeze(3).repeat(1, 1, 1, 2, 1).flatten(2, 3).transpose(1, 2)


def written(x):
    repeated = expanded(x)
    repeated[:, 0] += 1
    return repeated


def source_written(x):
    repeated = expanded(x := x * 2)
    x += 1
    return repeated


REPEATS = {
    "expand": expanded,
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=1),
    "before_the_transpose": before_the_transpose,
    "one_head": lambda x: x[:, :1].expand(-1, 4, -1, -1),
}
OTHERS = {
    "tiled": lambda x: x.repeat(1, 2, 1, 1),
    "tiled_by_expand": lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2),
    "uneven": lambda x: x.repeat_interleave(torch.tensor([3, 1]), 1, output_size=4),
    "along_the_length": lambda x: x[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(2, 4, -1, 8),
    "written": written,
    "source_written": source_written,
}


def attend(repeat, **keywords):
    return lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v), **keywords)


@pytest.mark.parametrize("name", [*REPEATS, *OTHERS])
def test_only_heads_that_are_each_repeated_in_turn_are_grouped(name):
    program = attend((REPEATS | OTHERS)[name], is_causal=True)
    run, decisions = planned(program, policy=EXACT)
    heads = 4 if name in OTHERS else 1 if name == "one_head" else 2
    assert checked(run, program, *operands(key_heads=2)).key_heads == [heads]
    assert any("enable_gqa" in d.reason for d in decisions) == (name in REPEATS)


def test_manual_attention_is_grouped_at_any_length():
    def program(q, k, v):
        future = torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(1)
        return (q @ expanded(k).mT).masked_fill(future, -math.inf).softmax(-1) @ expanded(v)

    run, _ = planned(program, policy=EXACT)
    for length in (6, 9, 11):
        assert checked(run, program, *operands(length, key_heads=2)).key_heads == [2]


def test_repeated_keys_that_the_program_returns_get_their_own_gradient():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, keys := expanded(k), expanded(v)), keys

    inputs = operands(key_heads=2)
    results = planned(program, policy=EXACT)[0](*inputs), program(*inputs)
    assert error(*(torch.autograd.grad(out.sum(), keys) for out, keys in results)) < 1e-5


def with_one_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(expanded)(q, k, v)


MASK = torch.arange(36).view(6, 6) % 4 > 0
IN_FLOAT32 = amp_fx.Policy().with_rule(op=SDPA, role="fp32")


@pytest.mark.parametrize(
    ("program", "options", "heads"),
    [
        (attend(expanded), {"target": "cuda:sm_90"}, 2),
        (attend(expanded), {"target": "cuda:sm_90", "policy": IN_FLOAT32}, 4),
        (attend(expanded), {"target": "cuda:sm_75"}, 4),
        (attend(expanded), {"target": "cuda:gfx942"}, 4),
        (attend(expanded, attn_mask=MASK), {"target": "cuda:sm_90"}, 4),
        (attend(expanded, attn_mask=MASK), {}, 2),
        (attend(lambda x: expanded(x[:, :, :4]), is_causal=True), {"target": "cuda:sm_90"}, 4),
        (attend(expanded), {"policy": "autocast"}, 4),
        (with_one_kernel, {}, 4),
    ],
)
def test_the_repeat_stays_where_no_fused_kernel_takes_groups(program, options, heads):
    (run, decisions), inputs = planned(program, cost_model=False, **options), operands(key_heads=2)
    with Attention() as seen:
        got = run(*inputs)
    want = program(*inputs)
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (got, want)]
    assert seen.key_heads == [heads] and error(got, want) < 2e-2 and error(*gradients) < 2e-2
    assert any("enable_gqa" in d.reason for d in decisions) == (heads == 2)


def test_training_on_a_cpu_keeps_the_repeat_where_threads_would_be_idle():
    torch.set_num_threads(3)
    program, inputs = attend(expanded), operands(key_heads=2)
    run, _ = planned(program, policy=EXACT)
    assert checked(run, program, *inputs).key_heads == [4]
    with torch.no_grad(), Attention() as seen:
        run(*inputs)
    assert seen.key_heads == [2]


@pytest.mark.long
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_our_cpu_kernels_train_grouped_causal_attention(dropout):
    def program(q, k, v):
        mask = torch.ones(70, 70, dtype=torch.bool).tril()
        return attend(expanded, attn_mask=mask, dropout_p=dropout)(q, k, v)

    inputs = operands(70, key_heads=2)
    with amp_fx.collect() as collected:
        got = compiled(program, inner="inductor", kernels="amp_fx", dtype=BF16)(*inputs)
    want = program(*inputs)
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (got, want)]
    assert 1e-5 < error(got, want) < 2e-2 and error(*gradients) < 2e-2
    (node,) = [n for g in collected.report.graphs for n in g.nodes if n.op == SDPA]
    assert node.kernel == "cpu_attention" and "is_causal" in node.reason and "gqa" in node.reason


@pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13") or not shutil.which("gcc"),
    reason="the stub GPU needs gcc, and a build of torch for CUDA 13",
)
@pytest.mark.parametrize("gpu", [long(90), long(86)])
def test_on_a_gpu_decoders_get_a_fused_kernel_with_no_mask_and_no_repeated_keys(gpu):
    pytest.importorskip("triton")
    printed = python("-m", "tests.gpuless.attention_calls", "llama", STUB_SM=gpu)
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(rows) == 4
    assert all(row["calls"] == [["flash", True, False, 2]] for row in rows)
