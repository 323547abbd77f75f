"""Files that release 5e85c9f stored still load and run. tests/stored/make.py writes them."""

import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_fx
from amp_fx.cpu_kernels import library
from amp_fx.library import caches, calls, checkpoints
from amp_fx.options import Options
from tests.support import BF16, FP16, FP32, assert_rounded, error, matrix_dtypes, python

STORED = Path(__file__).with_name("stored")
# No pass of that release inserted these, so no stored file calls them.
UNUSED = ("amp_fx::cpu_dropout_mask", "amp_fx::cpu_to_bytes")
# Saved graphs and packages hold the ops that call these, or the Triton kernels inside them.
DEFINED_ON_FIRST_USE = ("attention_", "norm_", "fp8_round_", "fp8_turn")


def load(name):
    return torch.load(STORED / name, weights_only=False)


def missing_schemas(imports):
    """The stored schemas whose calls fit no op of a new process. Optional arguments may be new."""
    script = f"import torch, {imports}; print(*torch._C._jit_get_all_schemas(), sep='\\n')"
    ours = [line for line in python("-c", script).splitlines() if line.startswith("amp_fx::")]
    defined = {schema.name: schema for schema in map(torch._C.parse_schema, ours)}
    stored = map(torch._C.parse_schema, (STORED / "schemas.txt").read_text().splitlines())
    return [
        old.name.removeprefix("amp_fx::")
        for old in stored
        if old.name not in UNUSED
        and not (old.name in defined and defined[old.name].is_backward_compatible_with(old))
    ]


def test_importing_amp_fx_defines_each_stored_op_with_its_schema():
    assert not [s for s in missing_schemas("amp_fx") if not s.startswith(DEFINED_ON_FIRST_USE)]


def test_the_triton_ops_keep_their_schemas():
    pytest.importorskip("triton")
    assert not missing_schemas("amp_fx.triton_kernels.flash, amp_fx.triton_kernels.fp8")


@pytest.mark.parametrize(
    ("name", "evidence", "tolerance"),
    [
        ("bf16", "torch.bfloat16", 2e-2),
        ("fp16", "torch.float16", 3e-3),
        ("inner", "torch.float16", 3e-3),
        ("low_inputs", "amp_fx.wide_matmul", 3e-3),
        ("fp8", "amp_fx.fp8_linear", 8e-2),
        ("gpu_int8", "amp_fx.gpu_int8_linear", 3e-2),
        ("cpu_int8", "amp_fx.cpu_int8_matmul", 3e-2),
    ],
)
def test_a_pickled_graph_runs(name, evidence, tolerance):
    if name == "cpu_int8" and not library.available(full=False):
        pytest.skip("needs the CPU kernels")
    gm, args, want = load("graphs.pt")[name]
    assert evidence in gm.code
    assert_rounded(gm(*args), want, tolerance)


@pytest.mark.parametrize("name", load("packed.pt"))
def test_the_kernels_read_the_packed_weights_of_packages_that_hold_no_kernels(name):
    op, (args, want) = name.split()[0], load("packed.pt")[name]
    if not library.available(full="int8" not in name):
        pytest.skip("needs the CPU kernels")
    assert error(getattr(torch.ops.amp_fx, op)(*args), want) < (1e-5 if "float32" in name else 2e-2)


def test_a_pickled_policy_and_its_file_equal_the_policy_built_now():
    policy = amp_fx.Policy().with_rule(module="0", role="low", dtype="int8", reason="why")
    policy = policy.with_rule(op="linear", source="net.py:3", device="cpu", role="fp32")
    assert load("policy.pt") == amp_fx.Policy.load(STORED / "policy.toml") == policy
    assert [str(rule) for rule in load("policy.pt").rules] == [str(rule) for rule in policy.rules]


@pytest.mark.parametrize(("name", "dtype"), [("int8", "int8"), ("fp16", FP16)])
def test_a_pickled_model_gets_its_options_parsed_again(name, dtype):
    model, x = load("models.pt")[name], torch.randn(32, 32)
    options = {"dtype": dtype, "target": "cuda:sm_90", "inner": "eager", "cost_model": False}
    assert calls.part_of(model).compiler.settings.options == Options.parse(options)
    plain = nn.Sequential(*model)
    assert_rounded(got := model(x), plain(x), tolerance=3e-2)
    assert torch.equal(got, amp_fx.compile(plain, **options)(x))


@pytest.mark.parametrize(("name", "dtypes"), [("plain", [BF16, FP32]), ("own_forward", [BF16])])
def test_a_model_that_was_stored_with_our_state_on_the_instance_loads(name, dtypes):
    """These have an fp32 rule for the second of two layers."""
    model, x = load("state_on_instance.pt")[name], torch.ones(2, 4)
    assert matrix_dtypes(model, x) == dtypes and "_amp_fx" not in vars(model)
    clone = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert torch.equal(clone(x), model(x)) and matrix_dtypes(clone, x) == dtypes


def test_a_pickle_holds_the_given_options_and_loads_without_its_inner_backend():
    model = amp_fx.compile(nn.Linear(4, 4), inner="eager", target="cuda:sm_90")
    settings = calls.part_of(model).compiler.settings
    assert settings.options.target.arch == "sm_90" and b"amp_fx.options" not in pickle.dumps(model)
    calls.part_of(model).compiler.settings = dataclasses.replace(settings, given={"inner": "later"})
    loaded = pickle.loads(pickle.dumps(model))
    assert torch.equal(loaded.weight, model.weight)
    with pytest.raises(amp_fx.OptionError, match="inner backend"):
        _ = calls.part_of(loaded).compiler.settings.options


def test_the_classes_that_pickles_of_transformers_models_name_exist():
    pytest.importorskip("transformers")
    hook = pickle.loads(b"camp_fx.library.checkpoints\nNeedsGradient\n.")
    layer = pickle.loads(b"camp_fx.library.caches\nDynamicLayer_bfloat16\n.")
    assert hook is checkpoints.NeedsGradient and layer is caches.DynamicLayer_bfloat16
    assert layer().update(*torch.ones(2, 1, 1, 3, 4) / 3)[0].unique() == torch.tensor(1 / 3).to(
        BF16
    )


def test_the_float16_matmuls_of_saved_graphs_and_packages_keep_their_range():
    a, b, bias = torch.full((4, 64), 64.0), torch.full((64, 8), 32.0), torch.ones(8)
    got = torch.ops.amp_fx.scaled_matmul(a.half(), b.half(), False, "", bias)
    assert got.dtype == FP32 and torch.equal(got, a @ b + bias)
    got = torch.ops.amp_fx.shrunk_matmul(a.half(), b.half(), 4 * bias.half())
    assert got.dtype == FP16 and torch.equal(got.float(), a @ b / 32 + 4)


def test_attention_refuses_a_fill_value():
    pytest.importorskip("triton")
    q = torch.ones(1, 1, 4, 16)
    with pytest.raises(amp_fx.OptionError, match="no fill value"):
        torch.ops.amp_fx.attention(q, q, q, q > 0, 0.0, False, None, False, BF16, BF16, -1e4, "")
