"""The wheel, the documents and the scripts."""

import json
import re
import shutil
import zipfile

import pytest

from tests.support import ROOT, python

OUTSIDE_THE_CHECKOUT = """
import sys
sys.modules["triton"] = None  # as on a machine without it
import torch
model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
options = {"inner": "aot_eager", "cost_model": False}
got = torch.compile(model, backend="amp_fx", options=options)(x)
assert torch.equal(got, torch.autocast("cpu")(model)(x).float())
import amp_fx.triton_kernels
print(sys.modules["amp_fx.passes"].__file__)
"""


def test_the_wheel_works_outside_the_checkout_and_claims_one_top_level_name(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    python("-m", "build", "--outdir", tmp_path, source)  # the wheel is built from the sdist
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"amp_fx"}
        wheel.extractall(site)
    assert python("-c", OUTSIDE_THE_CHECKOUT, cwd=tmp_path, PYTHONPATH=site).startswith(str(site))


def test_importing_amp_fx_imports_no_compiler():
    slow = ("triton", "torch._inductor", "sympy")
    script = f"import sys, amp_fx; print([m for m in {slow} if m in sys.modules])"
    assert python("-c", script).strip() == "[]"


def test_the_op_reference_is_generated_from_the_tables():
    assert python("docs/generate_ops.py") == (ROOT / "docs/ops.md").read_text(), "run `make docs`"


def test_the_readmes_python_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "linear" in python("-c", "\n".join(blocks))


@pytest.mark.long
def test_the_benchmark_runs_offline_and_writes_json(tmp_path):
    arguments = ("--offline", "--only", "bert_1x16", "--layers", 1, "--rounds", 2, "--warm-cache")
    python(
        "benchmarks/models.py",
        *arguments,
        "--no-cost-model",
        "--json",
        tmp_path / "out.json",
        HF_HUB_OFFLINE=1,
    )
    report = json.loads((tmp_path / "out.json").read_text())
    results = report["workloads"]["bert_1x16"]["results"]
    assert results["eager_fp32"]["error"] == 0
    assert 1e-5 < results["amp_fx"]["error"] < 2e-2
    assert report["hardware"]["threads"] >= 1
    assert "torch" in report["versions"]
