"""What only a GPU can show. The other tests of kernels and passes also use one if they can.

test_suite.py rehearses the tests that take `on` with CPU tensors.
"""

import collections
import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp_fx
from amp_fx import triton_kernels
from amp_fx.compat import gpu
from benchmarks import gpu_fp8
from benchmarks.attention_launches import AttentionLaunches
from benchmarks.common import sharing_weights
from examples.gpt import GPT, loss_of
from tests.support import BF16, FP16, FP32, Kernels, error, hostile
from tests.support.no_cost_model import compiled, planned
from tests.support.trouble import CASES
from tests.triton_kernels.accuracy import with_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("kernels", "mode"),
    [
        ("auto", "default"),
        ("triton", "default"),
        ("triton", "reduce-overhead"),
        ("inductor", "max-autotune-no-cudagraphs"),
    ],
)
def test_a_training_step_matches_float32(kernels, mode):
    model, batch = GPT(width=64, heads=1, depth=1).cuda(), torch.randint(256, (4, 65)).cuda()

    def gradients(version):
        loss = loss_of(version(batch[:, :-1]), batch)
        return [grad.clone() for grad in torch.autograd.grad(loss, list(model.parameters()))]

    fast = compiled(model, inner="inductor", dtype="bf16", kernels=kernels, mode=mode)
    for _ in range(3):  # CUDA graphs are recorded on the second call, and replayed on the third
        got = gradients(fast)
        assert 1e-5 < error(got, gradients(model)) < 3e-2
    if not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0):
        head = got[-2]
        assert not torch.equal(head, head.to(BF16).float())


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_each_attention_config_is_right_and_the_same_on_every_run(width, index, monkeypatch):
    from amp_fx.triton_kernels import flash_configs

    every, room = flash_configs.configs, gpu.nvidia_shared_memory(torch.device("cuda"))
    monkeypatch.setattr(
        flash_configs, "configs", lambda name, size, _: every(name, size, room)[: index + 1][-1:]
    )
    inputs = torch.randn(3, 2, 4, 1000, width, device="cuda").unbind()

    def ours(*qkv):
        return triton_kernels.attention(*qkv, is_causal=True, compute_dtype=BF16)

    got = with_gradients(ours, inputs)
    want = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), inputs)
    assert max(map(error, got, want)) < 1e-2
    assert all(map(torch.equal, got, with_gradients(ours, inputs)))


def test_a_norm_of_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = torch.randn((1 << 19) + 8, 4096, dtype=BF16, device="cuda", requires_grad=True)
    out = triton_kernels.rms_norm(x, None, 1e-5)
    (dx,) = torch.autograd.grad(out, x, x.detach().roll(1, 1))
    tail = x[-8:].detach().float().requires_grad_()
    want = F.rms_norm(tail, [4096], eps=1e-5)
    assert error(out[-8:], want) < 1e-2
    assert error(dx[-8:], torch.autograd.grad(want, tail, tail.detach().roll(1, 1))) < 1e-2


def test_auto_times_both_kernels_and_says_so(monkeypatch):
    # Earlier tests of this process may have used up the time that is allowed for autotuning.
    monkeypatch.setattr("amp_fx.autotune.benchmarking._spent", collections.deque())

    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    q = torch.randn(8, 16, 1024, 64, device="cuda", requires_grad=True)
    with amp_fx.collect() as collected:
        got = torch.compile(attend, backend="amp_fx", options={"dtype": "bf16"})(q)
    assert 1e-5 < error(got, attend(q)) < 1e-2
    assert "timed on this device" in collected.report.to_json()


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fused_kernels_keep_the_masked_rows_of_manual_attention(dtype, backend, fill):
    def added(q, k, v):
        return (q @ k.mT / 8 + torch.where(masked, fill, 0.0)).softmax(-1) @ v

    def filled(q, k, v):
        return (q @ k.mT / 8).masked_fill(masked, fill).softmax(-1) @ v

    masked = torch.ones(128, 128, dtype=torch.bool, device="cuda").triu(1)
    masked[:, :9] = True
    inputs = torch.randn(3, 2, 4, 128, 64, device="cuda").unbind()
    for program in (added, filled):
        run, decisions = planned(program, dtype=dtype)
        with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
            hostile.assert_same_meaning(run(*inputs), program(*inputs), 2e-2)
            got, want = (with_gradients(version, inputs) for version in (run, program))
        is_fused = program is added or fill < -1e38
        op = "scaled_dot_product_attention" if is_fused else "matmul"
        assert {d.op for d in decisions if d.flops} == {op}
        assert {d.dtype.itemsize for d in decisions if d.flops} == {2}
        hostile.assert_same_meaning(got[0], want[0], 2e-2)
        if fill > -torch.inf:
            assert max(map(error, got[1:], want[1:])) < 2e-2


@pytest.mark.parametrize("rows", [2, 64, 4096])
def test_cublas_writes_a_float16_matmul_in_float32(rows):
    x, weight = (torch.rand(n, 16384, device="cuda").mul(16).half() for n in (rows, 256))
    want = F.linear(x.float(), weight.float())
    assert want.min() > 10 * torch.finfo(torch.float16).max
    assert error(torch.ops.amp_fx.wide_matmul(x, weight, True, ""), want) < 1e-4


def test_a_float16_residual_stream_trains_past_float16s_range():
    model, (x,) = CASES["ffn_output_overflow"]()
    model, x = model.cuda(), x.repeat(64, 1).cuda()
    with amp_fx.collect() as collected:
        got = torch.compile(model, backend="amp_fx", options={"dtype": "fp16"})(x)
    assert "wide_matmul" in {node.kernel for node in collected.report.nodes}
    want, weights, probe = model(x), list(model.parameters()), torch.randn_like(got) * 2**12
    assert 1e-5 < error(got, want) < 2e-3
    assert error(*(torch.autograd.grad(out, weights, probe) for out in (got, want))) < 2e-2


@pytest.mark.parametrize("kernels", ["inductor", "amp_fx"])
def test_grouped_queries_train_at_any_length(kernels):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    run = compiled(attend, inner="inductor", dynamic=True, dtype="bf16", kernels=kernels)
    for length in (70, 200):
        inputs = [torch.randn(2, heads, length, 64, device="cuda") for heads in (12, 3, 3)]
        assert 1e-5 < error(with_gradients(run, inputs), with_gradients(attend, inputs)) < 1e-2


def skip_without(dtype):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9 if dtype == "fp8" else 0):
        pytest.skip(f"needs an NVIDIA GPU with {dtype}")


@pytest.mark.parametrize(
    ("dtype", "kernels", "mode", "kernel"),
    [
        ("fp8", "auto", "reduce-overhead", "fp8_fused_linear"),
        ("fp8", "inductor", "default", "fp8_linear"),
        ("int8", "auto", "default", "gpu_int8_linear"),
    ],
)
def test_an_8_bit_training_step_matches_float32(dtype, kernels, mode, kernel):
    skip_without(dtype)
    layer = gpu_fp8.Layer(width=128, hidden=320, heads=2, groups=1, length=75).cuda()
    x = torch.randn(3, 75, 128, device="cuda", requires_grad=True)

    def gradients(version):
        return [g.clone() for g in torch.autograd.grad(version(x), [x, *layer.parameters()])]

    fast = compiled(layer, inner="inductor", dtype=dtype, kernels=kernels, mode=mode)
    with amp_fx.collect() as collected:
        first, *others = (gradients(fast) for _ in range(3))
    assert [n.kernel for n in collected.report.nodes if n.op == "linear"] == [kernel] * 7
    for got in (first, *others):
        assert 5e-3 < max(map(error, got, gradients(layer))) < (0.15 if dtype == "fp8" else 0.05)


@pytest.mark.parametrize("rows", [6, 300])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_the_gpu_carries_nan_and_infinity_through_8_bits(dtype, rows):
    skip_without(dtype)
    layer, clean = torch.nn.Linear(256, 64, bias=False).cuda(), torch.randn(rows, 256).cuda()
    layer.weight.data.copy_(torch.randn(64, 256).sign() * (1 + torch.rand(64, 256)))
    x, run = clean.clone(), compiled(layer, dtype=dtype)
    x[0], x[1, 3], x[2, 9], x[3, 5] = 0, torch.nan, torch.inf, -torch.inf
    with torch.no_grad():
        got, want = run(x), layer(x)
        torch.testing.assert_close(got[:4], want[:4], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got[4:], run(clean)[4:])
    assert 3e-3 < error(got[4:], want[4:]) < 6e-2


def options_for(on, **options):
    emulated = {"target": "cuda:sm_90", "inner": "aot_eager", "mode": None}
    return options | {"cost_model": False} | ({} if on == "cuda" else emulated)


def llama(on, words=256):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": words}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=1, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).to(on)


@pytest.mark.parametrize(
    ("rows", "stored"), [(1, BF16), (16, FP16), (17, FP16), (17, BF16), (3, FP32)], ids=str
)
def test_fp8_is_right_on_both_sides_of_the_limit_for_few_rows(rows, stored, on="cuda"):
    """Up to 16 rows it is the tensor-wise kernel. Above, float16 with no bias needs care."""
    if on == "cuda":
        skip_without("fp8")
    layer = torch.nn.Linear(1024, 512, bias=False, device=on, dtype=stored)
    x = (torch.randn(rows, 1024) * torch.logspace(-1, 2, rows)[:, None]).to(on, stored)
    run = torch.compile(layer, backend="amp_fx", options=options_for(on, dtype="fp8"))
    with torch.no_grad(), Kernels() as kernels:
        got, want = run(x), F.linear(x.float(), layer.weight.float())
    assert "_scaled_mm" in kernels.calls and got.dtype == stored
    assert all(2e-2 < error(*pair) < 6e-2 for pair in zip(got, want, strict=True))


@contextlib.contextmanager
def refusing_to_synchronize(on):
    if on == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_grouped_experts_match_a_loop_and_never_synchronize(is_transposed, on="cuda"):
    """With an idle expert, runs of odd lengths, and rows past the last expert's."""
    if on == "cuda" and (torch.version.hip or torch.cuda.get_device_capability()[0] not in (9, 10)):
        pytest.skip("needs an NVIDIA GPU with a grouped matmul")
    ends = torch.tensor([37, 37, 38, 201], dtype=torch.int32, device=on)
    rows, weight = torch.randn(211, 128, device=on), torch.randn(4, 128, 72, device=on)
    weight, probe = weight.mT.contiguous().mT if is_transposed else weight, rows[:, :72].flip(0)
    leaves = rows.requires_grad_(), weight.requires_grad_()
    results = []
    for grouped in (True, False):
        with refusing_to_synchronize(on) if grouped else contextlib.nullcontext():
            out = torch.ops.amp_fx.experts(*leaves, ends, BF16, False, "", grouped)
            results.append([out, *torch.autograd.grad(out, leaves, probe)])
    assert max(map(error, *results)) < 4e-3
    out, of_rows, of_weight = results[0]
    assert not (out[201:].any() or of_rows[201:].any() or of_weight[1].any())
    assert 1e-5 < error(out[:37], rows[:37] @ weight[0]) < 1e-2


def gradients_of(model, **inputs):
    return torch.autograd.grad(model(**inputs, use_cache=False).loss, list(model.parameters()))


def test_attention_is_only_causal_until_a_batch_is_padded(on="cuda"):
    model, tokens = llama(on), torch.randint(256, (2, 200), device=on)
    fast = amp_fx.compile(sharing_weights(model), **options_for(on, kernels="inductor"))
    for padding in (0, 60):
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)
        inputs = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        got = gradients_of(fast, **inputs)
        assert 1e-5 < max(map(error, got, gradients_of(model, **inputs))) < 3e-2
        with AttentionLaunches() as attention:
            fast(**inputs, use_cache=False)
        (launch,) = attention.launches
        if padding:
            assert launch["has_mask"]
        else:
            heads = 2 if on == "cuda" else 4  # queries are grouped only under Inductor
            assert launch == {"has_mask": False, "is_causal": True, "key_heads": heads}


@pytest.mark.parametrize(
    ("dtype", "cache", "mode"),
    [
        ("bf16", "static", None),
        ("bf16", "static", "reduce-overhead"),
        ("bf16", "dynamic", "reduce-overhead"),
        ("fp8", "static", None),
    ],
)
def test_decoding_replays_cuda_graphs_and_its_results_last(
    dtype, cache, mode, monkeypatch, on="cuda"
):
    if on == "cuda" and dtype == "fp8":
        skip_without(dtype)
    model, replays, replay = llama(on).eval(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    fast = amp_fx.compile(sharing_weights(model), **options_for(on, dtype=dtype, mode=mode))
    settings = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    # The tokens are forced, because a random model's near ties would let two runs part.
    settings["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens)]
    prompts = torch.randint(256, (3, 2, 9), device=on)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch._inductor.config.patch(freezing=dtype == "fp8"):
        results = [fast.generate(each, cache_implementation=cache, **settings) for each in prompts]
    least, most = (1e-2, 0.15) if dtype == "fp8" else (1e-5, 3e-2)
    for prompt, got in zip(prompts, results, strict=True):  # each is read after the last replay
        errors = list(map(error, got.logits, model.generate(prompt, **settings).logits))
        assert least < min(errors) and max(errors) < most
    if on == "cuda" and cache == "static":
        assert len(replays) >= 3 * (11 - 2)  # a new cache costs a warm-up and a recording
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
