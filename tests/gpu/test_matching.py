"""Which nodes become our kernels under kernels="triton". The rewritten graphs run eagerly."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import sources
from tests.support import BF16, FP16, FP32, Graphs, assert_rounded, casts, error
from tests.support.no_cost_model import compiled

OPTIONS = {"kernels": "triton", "target": "cuda:sm_90", "dtype": "bf16"}


def ours(graphs):
    modules = [m for gm in graphs for m in gm.modules() if isinstance(m, torch.fx.GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    return [node for node in nodes if getattr(node.target, "namespace", None) == "amp_fx"]


def names(graphs):
    return [node.target.__name__.partition(".")[0] for node in ours(graphs)]


def reasons(graphs):
    return " ".join(d.kernel_reason for gm in graphs for d in amp_fx.plan_of(gm).walk())


def run(program, *inputs, dynamic=None, **options):
    """Check outputs and gradients against float32, and return the rewritten graphs."""
    graphs, results = Graphs(), []
    for version in (compiled(program, inner=graphs, dynamic=dynamic, **OPTIONS | options), program):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs]
        outputs = version(*leaves)
        flat = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = sum(out.sin().sum() for out in flat)
        results.append((outputs, torch.autograd.grad(loss, [t for t in leaves if t.requires_grad])))
    assert_rounded(results[0][0], results[1][0])
    assert error(results[0][1], results[1][1]) < 3e-2
    return graphs


@pytest.fixture
def qkv(device):
    return torch.randn(3, 2, 2, 12, 16, device=device).unbind()


def hidden(q):
    """Causal, but the first row sees nothing."""
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu()


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))


LOWEST = torch.finfo(FP32).min
ATTENTIONS = {
    "sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "sdpa, grouped": lambda q, k, v: F.scaled_dot_product_attention(
        q, key=k[:, :1], value=v[:, :1], scale=0.1, enable_gqa=True
    ),
    "sdpa, boolean": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, ~hidden(q)),
    "plain": lambda q, k, v: scores(q, k).softmax(-1) @ v,
    "scaled query": lambda q, k, v: torch.matmul(F.softmax((q * 0.2) @ k.mT, dim=3), v),
    "filled": lambda q, k, v: scores(q, k).masked_fill(hidden(q), LOWEST).softmax(-1) @ v,
    "where": lambda q, k, v: torch.where(hidden(q), scores(q, k), -math.inf).softmax(-1) @ v,
    "learned bias": lambda q, k, v: (v[0, :, :, :12] + scores(q, k)).softmax(-1) @ v,
    "in place": lambda q, k, v: (q @ k.mT).mul_(0.2).add_(k[0, 0, :, 0]).softmax(-1) @ v,
    "llama": lambda q, k, v: (
        (F.dropout(F.softmax(scores(q, k), -1, dtype=FP32).to(q.dtype), 0.1, False) @ v)
        .transpose(1, 2)
        .contiguous()
    ),
    "expanded": lambda q, k, v: scores(q, k[:, :1].expand_as(q)).softmax(-1) @ v,
    "bmm": lambda q, k, v: torch.bmm(torch.bmm(q[0], k[0].mT).mul(0.2).softmax(2), v[0]),
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", (0.2 * torch.einsum("bhid,bhjd->bhij", q, k)).softmax(-1), v
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_found_and_reads_float32_inputs_itself(qkv, name):
    graphs = run(ATTENTIONS[name], *qkv)
    assert names(graphs) == ["attention"]
    assert "triton_attention" in {d.kernel for d in amp_fx.plan_of(graphs[0]).walk()}
    assert "softmax" not in graphs[0].code
    if name.startswith("sdpa"):
        assert not casts(graphs[0]), graphs[0].code


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_float32_mask_reaches_the_kernel_unrounded(qkv, dtype):
    def program(q, k, v):
        mask = hidden(q) * torch.finfo(FP32).min
        return F.scaled_dot_product_attention(q, k, v.detach(), mask)[..., 1:, :] + v[..., 1:, :]

    (call,) = ours(run(program, *qkv, dtype=dtype))
    assert call.args[0].op == "placeholder"
    assert call.args[3].meta["example_value"].dtype == FP32


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda q, k, v: ((p := scores(q, k).softmax(-1)) @ v, p), "also read elsewhere"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v.repeat(1, 1, 1, 20)), "not 320"),
        (lambda q, k, v: scores(q, k).softmax(-2) @ v, ""),
        (lambda q, k, v: scores(q, k).masked_fill(hidden(q), 0.0).softmax(-1) @ v, ""),
        (lambda q, k, v: ((q @ k.mT + k[0, 0, :, 0]) * 0.2).softmax(-1) @ v, ""),
    ],
)
def test_what_the_kernel_cannot_do_keeps_the_stock_lowering(qkv, program, reason):
    graphs = run(program, *qkv)
    assert not ours(graphs)
    assert reason in reasons(graphs)


def test_a_write_in_the_middle_prevents_a_match(qkv):
    def program(q, k, v):
        products = scores(q, k)
        k.zero_()
        return products.softmax(-1) @ v

    graphs, (q, k, v) = Graphs(), qkv
    got = compiled(program, inner=graphs, **OPTIONS)(q, k.clone(), v)
    assert_rounded(got, program(q, k.clone(), v))
    assert "written in place" in reasons(graphs)


def test_a_result_may_be_written_to(qkv):
    def program(q, k, v):
        return (scores(q, k).softmax(-1) @ v).relu_()

    assert names(run(program, *qkv)) == ["attention"]


def llama(x, weight):
    wide = x.to(FP32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * wide.to(x.dtype)


NORMS = {
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w * 0.5),
    "layer_norm, bare": lambda x, w: F.layer_norm(x, x.shape[-2:]),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "rms_norm, llama": llama,
    "rms_norm, t5": lambda x, w: w * (x * (x.to(FP32).pow(2).mean(-1, True) + 1e-6).rsqrt()),
    "rms_norm, divided": lambda x, w: x / torch.sqrt(1e-6 + (x * x).mean(2, keepdim=True)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_takes_in_the_residual_add_and_the_casts(device, name):
    def program(x, weight, matrix):
        x = x + F.linear(x, matrix)
        normalized = NORMS[name](x, weight)
        return x + F.linear(normalized, matrix) * F.linear(normalized, matrix.T) * weight

    x, weight, matrix = (torch.randn(s, device=device) for s in ((2, 5, 32), (32,), (32, 32)))
    graphs = run(program, x, weight / 2, matrix / 12)
    (call,) = ours(graphs)
    assert names(graphs) == [name.partition(",")[0]]
    assert [arg.meta["example_value"].dtype for arg in call.args[:2]] == [FP32, BF16]
    assert call.args[6] == BF16
    assert not any(user in casts(graphs[0]) for item in call.users for user in item.users)


def test_a_hook_on_the_residual_sum_sees_its_whole_gradient(device):
    seen = []

    def program(x, matrix):
        total = x + x @ matrix
        total.register_hook(seen.append)
        return F.layer_norm(total, (16,)) @ matrix + total

    run(program, torch.randn(4, 16, device=device), torch.randn(16, 16, device=device) / 8)
    assert error(*seen) < 3e-2


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_under_checkpointing_and_autocast(device, dynamic):
    layer = nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True, device=device)
    x = torch.randn(2, 9, 32, device=device)
    graphs = run(lambda x: checkpoint(layer, x, use_reentrant=False), x, dynamic=dynamic)
    assert names(graphs) == ["attention", "layer_norm", "layer_norm"]
    with torch.autocast(device.type, BF16):
        got = compiled(layer, inner="aot_eager", dynamic=dynamic, **OPTIONS)
        assert error(got(x), layer(x)) < 2e-2


def test_sizes_stay_dynamic(qkv):
    graphs = Graphs()
    program = compiled(ATTENTIONS["plain"], inner=graphs, dynamic=True, **OPTIONS)
    for inputs in (qkv, [torch.cat([t, t], 2) for t in qkv]):
        inputs = [t.clone() for t in inputs]
        assert_rounded(program(*inputs), ATTENTIONS["plain"](*inputs))
    assert names(graphs) == ["attention"]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)
        self.weight = nn.Parameter(torch.randn(16))

    def forward(self, x):
        h = self.linear(self.norm(x))
        return llama(x + F.scaled_dot_product_attention(h, h, h), self.weight)


@pytest.mark.parametrize("tracer", ["symbolic_trace", "export"])
def test_rewrite_inserts_the_kernels_too(qkv, tracer):
    model, x = Layer().to(qkv[0].device), qkv[0]
    is_export = tracer == "export"
    gm = torch.export.export(model, (x,)).module() if is_export else torch.fx.symbolic_trace(model)
    rewritten = amp_fx.rewrite(gm, (x,), **OPTIONS)
    assert names([rewritten]) == ["layer_norm", "attention", "rms_norm"]
    assert_rounded(rewritten(x), model(x))


def test_the_graph_names_our_source_so_that_no_cache_serves_an_old_backward(qkv):
    (call,) = ours(run(ATTENTIONS["sdpa"], *qkv))
    assert call.args[-1] == sources.digest()


@pytest.mark.parametrize("options", [{"kernels": "inductor"}, {"kernels": "auto"}])
def test_other_choices_of_kernels_leave_the_graph_alone(qkv, options):
    assert not ours(run(ATTENTIONS["sdpa"], *qkv, **options))


@pytest.mark.parametrize(("target", "reason"), [("cpu", "need a CUDA"), ("cuda:sm_75", "sm_80")])
def test_a_target_without_the_kernels_is_reported(qkv, target, reason):
    with pytest.warns(amp_fx.AmpFxWarning, match=reason):
        graphs = run(ATTENTIONS["sdpa"], *qkv, target=target)
    assert not ours(graphs)
    assert reason in reasons(graphs)


def test_work_that_must_stay_as_traced_is_left_alone(qkv):
    def program(q, k, v):
        with torch.autocast(q.device.type, enabled=False):
            heads = F.layer_norm(F.scaled_dot_product_attention(q, k, v), (16,))
        return heads @ v.mT

    graphs = run(program, *qkv)
    assert not ours(graphs)
    assert "autocast(enabled=False)" in reasons(graphs)


def test_a_16_bit_model_gets_the_kernels_in_its_own_dtype(qkv):
    graphs, inputs = Graphs(), [t.to(FP16) for t in qkv]
    got = compiled(ATTENTIONS["sdpa"], inner=graphs, **OPTIONS)(*inputs)
    assert got.dtype == ours(graphs)[0].args[8] == FP16
    assert error(got, ATTENTIONS["sdpa"](*qkv)) < 2e-3


def test_a_norm_writes_16_bits_through_a_view(device):
    def program(x, weight):
        return F.linear(F.rms_norm(x, [16])[:, 0:], weight)

    graphs = run(program, torch.randn(2, 5, 16).to(device), torch.randn(8, 16).to(device) / 4)
    assert names(graphs) == ["rms_norm"] and BF16 in ours(graphs)[0].args
