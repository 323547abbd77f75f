"""Our kernels where no Python calls them: under Inductor's C++ wrapper, and in a package."""

import pytest
import torch
from torch import nn

import amp_fx
from tests.support import assert_rounded, python

pytestmark = pytest.mark.usefixtures("kernels")

LOAD = """
import sys, torch, amp_fx
run = torch._inductor.aoti_load_package(sys.argv[1])
with torch.profiler.profile() as profile:
    torch.save(run(torch.linspace(-1, 1, 5 * 9 * 64).view(5, 9, 64)), sys.argv[2])
print(*{event.name for event in profile.events()})
"""


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)).eval()


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "kernel"), [("bf16", "cpu_matmul"), ("int8", "cpu_int8_matmul")])
def test_a_package_runs_our_kernels_in_another_process(tmp_path, dtype, kernel):
    model, x = encoder(), torch.linspace(-1, 1, 5 * 9 * 64).view(5, 9, 64)
    options = {"dtype": dtype, "kernels": "amp_fx", "cost_model": False}
    sizes = ({0: torch.export.Dim("batch")},)
    path = amp_fx.package(model, (x[:3],), tmp_path / "model.pt2", dynamic_shapes=sizes, **options)
    ran = python("-c", LOAD, path, tmp_path / "out").split()
    assert f"amp_fx::{kernel}" in ran and not any(
        "pack" in name for name in ran if "amp_fx" in name
    )
    assert_rounded(torch.load(tmp_path / "out"), model(x).detach())


@pytest.mark.long
@torch.no_grad()
def test_the_cpp_wrapper_calls_our_kernels():
    model, x = encoder(), torch.randn(5, 9, 64)
    options = {"kernels": "amp_fx", "cost_model": False, "cpp_wrapper": True}
    run = torch.compile(model, backend="amp_fx", options=options)
    assert_rounded(run(x), model(x))
    with torch.profiler.profile() as profile:
        run(x)
    assert {"amp_fx::cpu_matmul", "amp_fx::cpu_attention_forward"} <= {
        e.name for e in profile.events()
    }


def test_a_package_gets_the_settings_of_its_mode(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr("amp_fx.compat.write_package", lambda _, __, s: given.update(s))
    amp_fx.package(
        nn.Linear(2, 2), torch.ones(2), tmp_path / "a.pt2", mode="max-autotune", cost_model=False
    )
    assert given["max_autotune"] and "triton.cudagraphs" not in given


@pytest.mark.parametrize(("model", "name"), [(torch.sin, "a.pt2"), (nn.Linear(2, 2), "a.zip")])
def test_a_bad_argument_writes_nothing(tmp_path, model, name):
    with pytest.raises(amp_fx.OptionError, match="package needs"):
        amp_fx.package(model, torch.ones(2), tmp_path / name)
    assert not list(tmp_path.iterdir())
