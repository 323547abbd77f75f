import json
import sys

import pytest

from amp_fx import Policy
from amp_fx.cli import main
from tests.support import ROOT, python
from tests.support.slices import long

SCRIPT = """
import sys, torch
from tests.support.reported import Recurrent
print("arguments:", sys.argv[1:])
options = {{"cost_model": False, "inner": "eager"}}
if __name__ == "__main__":
    torch.compile(Recurrent(), {compile})(torch.ones(5, 8))
    {end}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def script(tmp_path):
    def write(compile='backend="amp_fx", options=options', end=""):
        (tmp_path / "train.py").write_text(SCRIPT.format(compile=compile, end=end))

    write()
    return write


def test_explain_runs_a_script_with_its_arguments(run, script, tmp_path):
    argv = list(sys.argv)
    status, out, _ = run("explain --html r.html --json r.json train.py --json 3 -h")
    assert (status, sys.argv) == (0, argv)
    assert "arguments: ['--json', '3', '-h']" in out
    assert "33.3%" in out and "block.up" in out and "nn.LSTM" in out
    assert json.loads((tmp_path / "r.json").read_text())["summary"]["casts"] == 5
    assert "block.up" in (tmp_path / "r.html").read_text()


def test_explain_fails_below_a_coverage(run, script):
    status, out, err = run("explain --summary --min-coverage 0.9 train.py")
    assert (status, "block.up" in out) == (1, False)
    assert err.splitlines()[-1].startswith("amp-fx: Coverage is below 90.0%")


@pytest.mark.parametrize(("end", "want"), [("sys.exit(7)", 7), ("sys.exit()", 0), ("1 / 0", 1)])
def test_explain_reports_however_the_script_ends(run, script, end, want):
    script(end=end)
    status, out, err = run("explain train.py")
    assert (status, "33.3%" in out) == (want, True)
    assert ("ZeroDivisionError" in err, "runpy" in err) == (want == 1, False)


def test_explain_can_replace_the_scripts_backend(run, script, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: gm.forward)
    script(compile='backend="eager"')
    status, _, err = run("explain train.py")
    assert (status, "--force" in err) == (2, True)
    status, out, _ = run("explain --dtype fp16 --no-cost-model train.py")
    assert (status, "fp16->fp16" in out, "33.3%" in out) == (0, True, True)


def test_a_bad_option_in_the_script_gives_one_line(run, script):
    script(compile='backend="amp_fx", options={"dtpye": "bf16"}')
    status, _, err = run("explain train.py")
    assert (status, err.count("\n")) == (2, 1)
    assert "Did you mean 'dtype'" in err


NEWCOMER = """
import atexit, pathlib, sys, torch, torch._inductor.compile_fx
from torch import nn
torch._inductor.compile_fx.compile_fx = lambda gm, *_, **__: gm.forward
atexit.register(save := pathlib.Path("last.pt").write_text, "untrained")
SCALE = 2
class Model(nn.Linear):
    def forward(self, x, *, shift):
        return super().forward(x) * SCALE + shift
x = nn.ReLU()(torch.ones(int(sys.argv[1]), 8))
matmul = torch.compile(lambda x: x @ x.T)
try:
    with torch.no_grad(), torch.autocast("cpu"):
        {call}
except Exception:
    pass
finally:
    save("untrained")
print("the script went on")
"""


@pytest.mark.parametrize(
    ("call", "flags", "title"),
    [
        ("Model(8, 8)(x, shift=1)", "--train", "Forward and backward"),
        long("matmul(x)", "", "Inference"),
        long("Model(8, 8)(x, shift=1)", "--freeze --no-keep-weights", "Inference"),
    ],
)
def test_compare_stops_a_script_at_its_model(run, tmp_path, call, flags, title):
    (tmp_path / "new.py").write_text(NEWCOMER.format(call=call))
    (saved := tmp_path / "last.pt").write_text("a week of training")
    status, out, err = run(f"compare --rounds 2 --no-cost-model {flags} new.py 5")
    assert (status, out.startswith(title), "the script went on" in out) == (0, True, False)
    assert all(name in out for name in ("float32", "autocast + Inductor", "amp_fx, bf16"))
    assert ("frozen weights" in out) == ("--freeze" in flags)
    assert "Comparing" in err and saved.read_text() == "a week of training"


@pytest.mark.long
@pytest.mark.parametrize(("asked", "found"), [(2, 2), (4, 3)])
def test_compare_takes_the_first_calls_as_batches(run, tmp_path, asked, found):
    calls = "[m(x[:n], shift=1) for m in [Model(8, 8)] for n in (5, 4, 3)]"
    (tmp_path / "new.py").write_text(NEWCOMER.format(call=calls))
    status, out, err = run(f"compare --rounds 2 --no-cost-model --batches {asked} new.py 5")
    stock = next(line for line in out.splitlines() if line.startswith("autocast"))
    assert (status, f"over {found} batches" in out, stock.split()[-1]) == (0, True, "2")
    assert ("the script went on" in out, "calls 3 times" in err) == (asked > found,) * 2


@pytest.mark.long
def test_compare_leaves_the_checkpoint_alone_where_the_model_raises(run, tmp_path):
    (tmp_path / "new.py").write_text(NEWCOMER.format(call="Model(3, 3)(x, shift=1)"))
    status, _, err = run("compare new.py 5")
    assert status and "cannot be multiplied" in err and not (tmp_path / "last.pt").exists()


def test_compare_needs_a_model(run, tmp_path):
    (tmp_path / "new.py").write_text(NEWCOMER.format(call="pass"))
    status, _, err = run("compare new.py 5")
    assert (status, "called no module with weights" in err) == (2, True)


@pytest.mark.parametrize("flag", ["--html last.pt", "--json last.pt", "--html link.html"])
def test_a_report_replaces_no_other_kind_of_file(run, script, tmp_path, flag):
    (saved := tmp_path / "last.pt").write_text("a week of training")
    (tmp_path / "link.html").symlink_to(saved)
    status, out, err = run(f"explain {flag} train.py")
    assert (status, out, "ends in" in err, saved.read_text()) == (2, "", True, "a week of training")


def test_policy_show(run):
    Policy().with_rule(module="head", role="low", dtype="fp16", reason="why").save("p.toml")
    status, out, _ = run("policy show p.toml")
    assert status == 0
    assert "1. module='head' -> low in float16  # why" in out
    assert "linear" in out.partition("\nlow (")[2].partition("\nfp32 (")[0]
    assert "autocast-cuda" in run("policy show autocast --device cuda")[1]


def test_policy_diff(run):
    status, out, _ = run("policy diff autocast-cuda MPS")
    sections = {part.partition(" (")[0]: part for part in out.split("\n\n")}
    assert status == 0
    assert "batch_norm" in sections["follow -> fp32"]
    assert "conv_transpose3d" in sections["low -> fp32"]
    assert "addmm" not in out
    Policy().with_rule(op="mm", role="fp32").save("p.toml")
    assert "+ op='mm' -> fp32" in run("policy diff default p.toml")[1]
    assert "decide alike" in run("policy diff p.toml p.toml")[1]


def test_policy_check(run):
    Policy().with_rule(op="mm", role="fp32").with_rule(op="mm", role="keep").save("p.toml")
    status, out, _ = run("policy check p.toml")
    assert (status, "valid, with 2 rules" in out, "rule 1 has no effect" in out) == (0, True, True)


def test_doctor_says_what_is_missing(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    status, out, _ = run("doctor")
    found, _, missing = out.partition("Missing")
    assert status == 0
    assert "torch 2." in found and "bfloat16 is" in found and "Triton" in found
    assert "A C++ compiler" in missing
    assert ("Fast bfloat16 on cpu" in missing) == ("bfloat16 is not fast" in found)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("explian", "invalid choice"),
        ("policy diff default", "required: B"),
        ("policy show defualt", "Did you mean 'default'"),
        ("policy show autocast --device gpu", "Unknown target"),
        ("policy check absent.toml", "absent.toml: Cannot read"),
        ("policy check .", "Cannot read"),
        ("policy check bad.toml", "bad.toml: rule 1: Unknown role 'fp23'. Did you mean 'fp32'"),
        ("explain", "required: script."),
        ("explain absent.py", "absent.py: Cannot read"),
        ("explain notes.txt", "Not a Python script"),
        ("explain --html absent/r.html train.py", "a folder that exists"),
        ("explain --html train.py train.py", "would overwrite"),
        ("explain --min-coverage 90 train.py", "from 0 to 1"),
        ("explain --dtype fp4 train.py", "Unknown dtype"),
        ("compare absent.py", "absent.py: Cannot read"),
        ("compare --dtype int4 train.py", "Unknown dtype"),
        ("compare --rounds 1 train.py", "2 or more"),
        ("compare --batches 0 train.py", "1 or more"),
    ],
)
def test_a_mistake_gives_one_line_before_anything_runs(run, script, tmp_path, line, message):
    (tmp_path / "bad.toml").write_text('[[rule]]\nrole = "fp23"\n')
    (tmp_path / "notes.txt").write_text("This is no program.")
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.long
def test_python_dash_m():
    assert "Table: default" in python("-m", "amp_fx", "policy", "show", "default")


@pytest.mark.long
@pytest.mark.parametrize(
    ("example", "printed"),
    [("inspect_graph.py", "blocks.{0..3}, 4 times"), ("find_nan.py", "With that rule")],
)
def test_the_examples_run(example, printed, tmp_path):
    assert printed in python(ROOT / "examples" / example, cwd=tmp_path)
