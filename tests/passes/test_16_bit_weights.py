"""Models whose weights are 16-bit: what needs float32 is raised to it, and the weights stay."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import amp_fx
from tests.support import BF16, FP16, FP32, error, matrix_dtypes
from tests.support.no_cost_model import compiled, rewritten

pytestmark = pytest.mark.filterwarnings("error::amp_fx.AmpFxWarning")


class Stream(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(self.norm(x)) / 16
        return self.norm(x)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_residual_stream_and_the_norms_are_float32(dtype):
    model, x = Stream().to(dtype), torch.randn(32, 64).to(dtype)
    got, graphs = rewritten(model, x)
    assert set(graphs.dtypes("add") + graphs.dtypes("layer_norm")) == {FP32}
    assert matrix_dtypes(compiled(model), x) == [dtype] * 12 and got.dtype == dtype
    want = copy.deepcopy(model).float()(x.float())
    assert error(got, want) < 0.4 * error(model(x), want)


@torch.no_grad()
def test_a_llama_keeps_its_cache_and_its_matmuls_in_its_own_dtype_on_cuda_too():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).to(BF16).eval(), torch.randint(99, (2, 9))
    got, graphs = rewritten(model, tokens, target="cuda:sm_90")
    assert set(graphs.dtypes("linear") + graphs.dtypes("scaled_dot_product_attention")) == {BF16}
    assert FP32 in graphs.dtypes("add")
    assert got.past_key_values.layers[1].keys.dtype == got.logits.dtype == BF16
    assert error(got.logits, model(tokens).logits) < 2e-2


@torch.no_grad()
def test_a_rule_or_a_dataflow_rule_makes_a_float32_island():
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)).to(BF16)
    policy = amp_fx.Policy().with_rule(module="2", role="fp32")

    class Model(nn.ModuleList):
        def forward(self, x):
            return self[2](self[1](x) * self[0](x).topk(16).indices)

    run = compiled(Model(layers), policy=policy)
    assert matrix_dtypes(run, torch.randn(4, 16).to(BF16)) == [BF16, FP32, FP32]


def test_float32_adapters_take_the_models_dtype_and_nothing_warns():
    base, adapter = nn.Linear(16, 16).to(BF16).requires_grad_(False), nn.Linear(16, 16)

    def program(x):
        return base(x) + adapter(x.to(adapter.weight.dtype)).to(x.dtype)

    got, graphs = rewritten(program, torch.randn(4, 16).to(BF16), target="cuda:sm_90")
    got.sum().backward()
    assert graphs.dtypes("linear") == [BF16, BF16] and adapter.weight.grad.dtype == FP32


def test_only_training_16_bit_weights_warns():
    model, x = Stream(1).to(BF16), torch.randn(4, 64).to(BF16)
    compiled(model.eval())(x)
    torch.compiler.reset()
    with pytest.warns(amp_fx.AmpFxWarning, match="being trained, with no float32 master copy"):
        compiled(model.train())(x).sum().backward()
    assert model.norm.weight.grad.dtype == BF16


@torch.no_grad()
@pytest.mark.parametrize(
    ("target", "rows", "dtype"), [("avx2", 256, FP32), ("avx2", 1, BF16), ("amx", 256, BF16)]
)
def test_weights_are_upcast_where_the_cpu_is_slow_in_their_dtype(target, rows, dtype):
    layer, x = nn.Linear(512, 512).to(BF16), torch.randn(rows, 512).to(BF16)
    run = compiled(layer, cost_model=True, target=f"cpu:{target}")
    assert matrix_dtypes(run, x) == [dtype] and error(run(x), layer(x)) < 1e-2


def test_a_switched_off_autocast_around_the_call_is_kept_and_named():
    layer, x = nn.Linear(16, 16), torch.randn(4, 16)
    with (
        pytest.warns(amp_fx.AmpFxWarning, match="enabled=False"),
        torch.autocast("cpu", enabled=False),
    ):
        assert matrix_dtypes(compiled(layer), x) == [FP32]

    def callee(x):
        y = F.linear(x, layer.weight)
        torch._dynamo.graph_break()
        return y

    def guarded(x):
        with torch.autocast("cpu", enabled=False):
            return callee(x)

    assert matrix_dtypes(compiled(guarded), x) == [FP32]
