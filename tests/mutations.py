"""Break the product on purpose, one place at a time in a copy, and see that a test notices each.

With an argument, only the mutations of files whose path contains it are run.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DATAFLOW, FLOW = "passes/plan/dataflow.py", "passes/plan/flow.py"
HEADS, QUANTIZE = "passes/plan/heads.py", "amp_fx/custom_ops/quantize.py"
FP8, INT8 = "amp_fx/custom_ops/fp8_linear.py", "amp_fx/custom_ops/int8_linear.py"
OF_DATAFLOW, OF_HEADS = "passes/test_dataflow.py", "passes/test_heads.py"
OF_8_BITS = "gpu/test_quantization.py"


class Mutation(NamedTuple):
    file: str
    old: str  # its first occurrence is replaced
    new: str
    tests: str  # the file under tests/ that must notice
    selection: str  # for pytest's -k


_CORE = [
    ("amp_fx/policy/data/default.toml", '"linear", ', "", "test_contract.py", "module_hooks"),
    (
        "passes/apply/casts.py",
        "has_gradient and dtype in formats.HALF",
        "False",
        "test_contract.py",
        "much_used_activation",
    ),
    (
        "passes/apply/masks.py",
        "fitted = shifted if by_query",
        "fitted = mask if by_query",
        "passes/test_attention.py",
        "far_from_zero",
    ),
    (
        "passes/graph/strides.py",
        "return value.contiguous()",
        "return value * torch.nan",
        "passes/test_attention.py",
        "learned_bias",
    ),
    (
        "passes/plan/roles.py",
        "reversed(rules and",
        "list(rules and",
        "passes/test_rules.py",
        "later_rules",
    ),
    (
        "passes/plan/cost_model.py",
        "self.half + self.casts <",
        "self.half <",
        "passes/test_cost_model.py",
        "few_rows",
    ),
    (
        "passes/plan/groups.py",
        "if not controlled:",
        "if False:",
        "test_contract.py",
        "writes or alias",
    ),
    (
        "passes/canonical/fuse_attention.py",
        "= found.scale",
        "= 1.0",
        "passes/test_manual_attention.py",
        "is_an_identity",
    ),
    (
        "amp_fx/autotune/benchmarking.py",
        "not distance <= tolerance",
        "distance > tolerance",
        "test_choosing.py",
        "faulty",
    ),
    (
        "amp_fx/observe/state.py",
        "storage.copy_(saved)",
        "pass",
        "report/test_isolation.py",
        "random_state_stay or undone",
    ),
]
_DATAFLOW = [
    (DATAFLOW, "if value not in flow.uses.angles or", "if True or", OF_DATAFLOW, "angles"),
    (DATAFLOW, "_MOST_EXPERTS = 512", "_MOST_EXPERTS = 8192", OF_DATAFLOW, "vocabulary"),
    (DATAFLOW, "or value in flow.uses.minimized", "", OF_DATAFLOW, "nearest"),
    (DATAFLOW, "_LARGE_GAIN = 16", "_LARGE_GAIN = 32", OF_DATAFLOW, "scaled_logits"),
    (DATAFLOW, "in flow.cross_terms", "in ()", OF_DATAFLOW, "expanded_square"),
    (DATAFLOW, "and all(is_upcast)", "and any(is_upcast)", OF_DATAFLOW, "lookalikes"),
    (DATAFLOW, "logarithms and _may_cancel(value)", "logarithms", OF_DATAFLOW, "underflow"),
    (DATAFLOW, "in flow.residual_terms", "in ()", OF_DATAFLOW, "residual_stream"),
    (DATAFLOW, "operand.form is Form.POWER", "False", OF_DATAFLOW, "powers"),
    (FLOW, "_LONG = 512", "_LONG = 1024", OF_DATAFLOW, "long_sum"),
    (FLOW, "SHRINKS = 8", "SHRINKS = 64", OF_DATAFLOW, "late_scale"),
    (
        FLOW,
        "in found or is_long",
        "in found and is_long",
        OF_DATAFLOW,
        "large_operand",
    ),
]
_QUANTIZATION = [
    (QUANTIZE, "amax(1, keepdim=True)", "amax().repeat(len(matrix), 1)", OF_8_BITS, "own_scale"),
    (QUANTIZE, "else values.round()", "else values", OF_8_BITS, "any_layer and int8"),
    (INT8, "ROTATION = 64", "ROTATION = 1", OF_8_BITS, "rotation"),
    (INT8, "(own.T * len(hadamard))", "own.T", OF_8_BITS, "any_layer and int8"),
    (INT8, "part if of_x is None else of_x + part", "part", OF_8_BITS, "share_one and int8"),
    (
        "amp_fx/custom_ops/fp8_quantize.py",
        "whole * weight_scales.T",
        "whole",
        OF_8_BITS,
        "any_layer and fp8",
    ),
    ("amp_fx/custom_ops/fp8_quantize.py", "whole * input_scales", "whole", OF_8_BITS, "own_scale"),
    (FP8, "start += width", "pass", OF_8_BITS, "share_one and fp8"),
    (FP8, "written, use_fast_accum", "written, True", OF_8_BITS, "fast_accumulation"),
    ("passes/plan/quantization.py", "None if rule else heads", "None", OF_HEADS, "a_head_does_not"),
    (HEADS, "in self._flow.uses.logits", "in ()", OF_HEADS, "a_head_does_not"),
    (HEADS, 'self._flow.infos[user].op == "embedding"', "False", OF_HEADS, "tied"),
]

MUTATIONS = [Mutation(*row) for row in (*_CORE, *_DATAFLOW, *_QUANTIZATION)]


def is_noticed(copy, file, old, new, tests, selection):
    text = (copy / file).read_text()
    assert old in text, f"{file} no longer has {old!r}"
    (copy / file).write_text(text.replace(old, new, 1))
    command = [sys.executable, "-B", "-m", "pytest", "-xq", f"tests/{tests}", "-k", selection]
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
        for mutation in (each for each in MUTATIONS if "".join(sys.argv[1:2]) in each.file):
            noticed = is_noticed(copy, *mutation)
            print(
                "noticed" if noticed else "MISSED ", f"{mutation.file}: {mutation.old}", flush=True
            )
            missed += not noticed
    sys.exit(missed > 0)
