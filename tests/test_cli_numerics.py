"""``amp-fx explain --numerics``, which ends the script at its first compiled call."""

import json

import pytest

from amp_fx.cli import main
from tests.support.slices import long

SCRIPT = """
import atexit, pathlib, torch
from torch import nn
from tests.support.reported import Stack, overflowing
atexit.register(save := pathlib.Path("last.pt").write_text, "untrained")
torch.manual_seed(0)
model, x = overflowing(), torch.linspace(-1, 1, 40).view(5, 8)
options = {{"dtype": "fp16", "cost_model": False}}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def energy(x):
    return model(x).square().sum()
try:
    {call}
finally:
    save("untrained")
print("the script went on")
"""
OURS = 'backend="amp_fx", options=options'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(call, flags=""):
        (tmp_path / "train.py").write_text(SCRIPT.format(call=call))
        (saved := tmp_path / "last.pt").write_text("a week of training")
        status = main(f"explain --numerics --json r.json {flags} train.py".split())
        out, err = capsys.readouterr()
        assert saved.read_text() == "a week of training" and "the script went on" not in out
        return status, " ".join(out.split()), err

    return run


@pytest.mark.parametrize(
    ("call", "flags", "name"),
    [
        (f"Stack()(x); torch.compile(energy, {OURS})(x)", "", "energy"),
        long(f"model(x); torch.compile(model, {OURS})(x)", "", "Stack"),
        long(f"model.compile({OURS}); model(x)", "", "Stack"),
        ("import amp_fx; amp_fx.compile(model, **options)(x)", "", "Stack"),
        long("model(x)", "--dtype fp16 --no-cost-model", "Stack, which the script does not"),
    ],
)
def test_it_gives_the_culprit_of_the_scripts_call_and_a_tried_rule(run, call, flags, name):
    status, out, err = run(call, f"--no-check {flags}")
    assert status == 0 and f"Measuring the first call of {name}" in err
    assert "blocks.1.down at " in out and "its result overflows in float16" in out
    assert "blocks.1.down', role='fp32'], the error is " in out


@pytest.mark.long
def test_it_keeps_the_scripts_grad_mode_and_shows_the_checks_repair(run, tmp_path):
    status, out, _ = run(f"with torch.no_grad(): torch.compile(model, {OURS})(x)")
    assert status == 0 and "Raised linear in blocks.1.down" in out
    summary = json.loads((tmp_path / "r.json").read_text())["summary"]
    assert summary["gradient_error"] is None and summary["error"] < 0.05


@pytest.mark.long
def test_it_does_not_train_while_it_waits_for_a_compiled_call(run):
    status, _, err = run(f"torch.compile(model, {OURS}); energy(x).backward(); optimizer.step()")
    assert status == 2 and "began to train" in err and "--force" in err
