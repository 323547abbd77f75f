"""Options, recompiles and caches."""

import json

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.testing import CompileCounterWithBackend

import amp_fx
from tests.support import BF16, FP16, FP32, assert_rounded, python
from tests.support.no_cost_model import compiled, rewritten
from tests.support.slices import long


def square(x):
    return x @ x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtpye": "bf16"}, "Unknown option 'dtpye'. Did you mean 'dtype'.*cost_model"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"max_autotune": "yes"}, "Inductor refuses an option.*max_autotune"),
        ({"dtype": "fp4"}, "Unknown dtype 'fp4'.*bf16.*fp16"),
        ({"dtype": torch.float32}, "Unknown dtype torch.float32.*bf16"),
        ({"policy": "autocast-cdua"}, "Did you mean 'autocast-cuda'.*default"),
        ({"policy": "absent.toml"}, "absent.toml: Cannot read"),
        ({"policy": 3}, "Unknown policy 3"),
        ({"inner": "inducter"}, "Unknown inner backend 'inducter'. Did you mean 'inductor'"),
        ({"inner": "amp_fx"}, "Unknown inner backend"),
        ({"mode": "fastest"}, "Unknown mode 'fastest'.*max-autotune"),
        ({"target": "cuda:h100"}, "Unknown target 'cuda:h100'.*cuda:sm_90"),
        ({"cost_model": "no"}, "Unknown cost_model 'no'.*False"),
        ({"kernels": "cutlass"}, "Unknown kernels 'cutlass'.*auto"),
    ],
)
def test_a_bad_option_gives_one_short_error(options, message):
    with pytest.raises(BackendCompilerFailed, match=message) as raised:
        torch.compile(square, backend="amp_fx", options=options)(torch.eye(2))
    cause = raised.value.inner_exception
    assert isinstance(cause, amp_fx.AmpFxError)
    assert len(str(cause)) < 250
    assert "\n" not in str(cause)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("bf16", BF16), ("torch.bfloat16", BF16), ("Float16", FP16), ("half", FP16), (FP16, FP16)],
)
def test_dtype_spellings(spelling, dtype):
    assert rewritten(square, torch.eye(2), dtype=spelling)[1].dtypes("matmul") == [dtype]


def test_policy_from_a_file(tmp_path):
    amp_fx.Policy().with_rule(op="matmul", role="fp32").save(path := tmp_path / "policy.toml")
    for policy in (path, str(path)):
        assert rewritten(square, torch.eye(2), policy=policy)[1].dtypes("matmul") == [FP32]


@pytest.mark.parametrize(
    ("arguments", "want"),
    [
        ({"mode": "max-autotune"}, {"max_autotune": True}),
        (
            {"options": {"mode": "max-autotune", "max_fusion_size": 3}},
            {"max_autotune": True, "max_fusion_size": 3},
        ),
    ],
)
def test_mode_and_inductors_options_reach_inductor(monkeypatch, arguments, want):
    seen = {}

    def compile_fx(gm, inputs, config_patches, **kwargs):
        seen.update(config_patches)
        return gm.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(square, backend="amp_fx", **arguments)(torch.eye(2))
    assert want.items() <= seen.items()


def test_another_inner_backend_gets_mode_and_options_as_torch_would_pass_them():
    seen = {}

    def inner(gm, inputs, **keywords):
        seen.update(keywords)
        return gm.forward

    compiled(square, inner=inner, mode="max-autotune", max_fusion_size=3)(torch.eye(2))
    assert seen == {"mode": "max-autotune", "options": {"max_fusion_size": 3}}


def test_freezing_as_an_option_alone_warns():
    with pytest.warns(amp_fx.AmpFxWarning, match="freezes nothing"):
        compiled(square, freezing=True)(torch.eye(2))


def test_no_global_state_changes():
    def state():
        configs = (torch._inductor.config, torch._functorch.config, torch._dynamo.config)
        return [config.get_config_copy() for config in configs], torch.is_autocast_enabled("cpu")

    torch.compile(square)(torch.eye(3))
    before = state()
    compiled(square, inner="inductor", max_fusion_size=3)(torch.eye(4))
    assert state() == before


@pytest.mark.parametrize("dynamic", [None, long(True)])
def test_dynamic_shapes_compile_no_more_often_than_under_inductor(dynamic):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    inputs = [torch.randn(b, n, 16) for b, n in [(2, 5), (3, 7), (4, 4), (2, 16), (9, 3)]]
    plain, ours = CompileCounterWithBackend("inductor"), CompileCounterWithBackend("inductor")
    want = list(map(torch.compile(model, backend=plain, dynamic=dynamic), inputs))
    torch.compiler.reset()
    assert_rounded(list(map(compiled(model, inner=ours, dynamic=dynamic), inputs)), want)
    assert ours.frame_count <= plain.frame_count <= 2


CACHED_RUN = """
import json, sys, torch
from torch._dynamo.utils import counters
torch.manual_seed(0)
model, x = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), torch.randn(4, 2, 8)
assert "amp_fx" not in sys.modules
options = {"cost_model": False, "policy": sys.argv[1]}
program = torch.compile(model, backend="amp_fx", options=options)
out = program(x)
out.sum().backward()
with torch.autocast("cpu"), torch.no_grad():
    program(x)
print(json.dumps({
    "error": (out - model(x)).abs().max().item(),
    "aot_hits": counters["aot_autograd"]["autograd_cache_hit"],
    "inductor_hits": counters["inductor"]["fxgraph_cache_hit"],
}))
"""


@pytest.mark.long
def test_a_second_process_hits_the_disk_caches_and_a_changed_policy_does_not(tmp_path):
    def run(policy):
        policy.save(tmp_path / "policy.toml")
        printed = python(
            "-c",
            CACHED_RUN,
            "policy.toml",
            cwd=tmp_path,
            TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache",
        )
        return json.loads(printed)

    first, second = run(amp_fx.Policy()), run(amp_fx.Policy())
    changed = run(amp_fx.Policy().with_rule(role="fp32"))
    assert (first["aot_hits"], second["aot_hits"], changed["aot_hits"]) == (0, 2, 0)
    assert (first["inductor_hits"], second["inductor_hits"]) == (0, 3)
    assert changed["error"] < 1e-5 < first["error"] == second["error"]
