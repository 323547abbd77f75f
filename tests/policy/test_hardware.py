import pytest

from amp_fx import compat
from amp_fx.policy.hardware import Target
from tests.support import BF16, FP16


@pytest.mark.parametrize(
    ("target", "fast"),
    [
        ("cuda:sm_90", [BF16, FP16]),
        ("cuda:sm_75", [FP16]),
        ("cuda:sm_61", []),
        ("cuda:gfx942", [BF16, FP16]),
        ("cuda:0", [BF16, FP16]),
        ("xla", [BF16]),
        ("cpu:amx", [BF16]),
        ("cpu:avx2", []),
    ],
)
def test_fast_dtypes(target, fast):
    assert Target.parse(target).fast_dtypes() == fast


@pytest.mark.parametrize(
    ("cap", "fast"), [("", [BF16, FP16]), ("avx512_core_amx", [BF16]), ("AVX2", [])]
)
def test_a_cap_on_onednn_caps_the_cpu(monkeypatch, cap, fast):
    features = {"avx2", "avx512_f", "avx512_bf16", "amx_bf16", "amx_fp16"}
    monkeypatch.setattr(compat, "cpu_features", lambda: features)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert Target("cpu").fast_dtypes() == fast
