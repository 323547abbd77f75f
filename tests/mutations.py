"""Break the product on purpose, one place at a time in a copy, and see that a test notices each."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The file, a text in it, what takes its place, and the tests that must fail.
MUTATIONS = [
    ("amp_fx/policy/data/default.toml", '"linear", ', "", "sweeps/test_moduleinfo.py"),
    (
        "passes/apply/casts.py",
        "has_gradient and dtype in formats.HALF",
        "False",
        "test_contract.py",
    ),
    (
        "passes/apply/masks.py",
        "fitted = shifted if by_query",
        "fitted = mask if by_query",
        "passes/test_attention.py",
    ),
    (
        "passes/graph/strides.py",
        "return value.contiguous()",
        "return value * torch.nan",
        "sweeps/test_random_programs.py",
    ),
    ("passes/plan/roles.py", "reversed(rules and", "list(rules and", "passes/test_rules.py"),
    (
        "passes/plan/cost_model.py",
        "self.half + self.casts <",
        "self.half <",
        "passes/test_cost_model.py",
    ),
    ("passes/plan/groups.py", "if not controlled:", "if False:", "test_contract.py"),
    (
        "passes/canonical/fuse_attention.py",
        "= found.scale",
        "= 1.0",
        "passes/test_manual_attention.py",
    ),
    (
        "amp_fx/autotune/benchmarking.py",
        "not distance <= tolerance",
        "distance > tolerance",
        "test_choosing.py",
    ),
    ("amp_fx/observe/state.py", "storage.copy_(saved)", "pass", "report/test_isolation.py"),
]


def is_noticed(copy, file, old, new, tests):
    text = (copy / file).read_text()
    assert old in text, f"{file} no longer has {old!r}"
    (copy / file).write_text(text.replace(old, new, 1))
    command = [sys.executable, "-B", "-m", "pytest", "-xq", f"tests/{tests}"]
    done = subprocess.run(
        command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True
    )
    (copy / file).write_text(text)
    return done.returncode == 1


if __name__ == "__main__":
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns(".*", "__pycache__")
        copy = shutil.copytree(ROOT, Path(folder, "copy"), symlinks=True, ignore=ignored)
        for mutation in MUTATIONS:
            noticed = is_noticed(copy, *mutation)
            print("noticed" if noticed else "MISSED ", mutation[0], flush=True)
            missed += not noticed
    sys.exit(missed > 0)
