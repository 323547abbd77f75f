"""Architectures that we did not write keep their meaning, and their matrix work is lowered."""

import contextlib

import pytest
import torch

from amp_fx.observe import record
from tests.support import BF16, FP16, compiled, error, strides
from tests.support.slices import long
from tests.support.work import MatrixWork
from tests.sweeps.architectures import NAMES, build

pytestmark = pytest.mark.filterwarnings("ignore")
IN_CI = {("mixtral", "training"), ("bart", "training"), ("swin_tiny_patch4_window7_224", "serving")}
# Over a tenth of their work is in layers too narrow to pay for casts, so the cost model is off.
NARROW = {"m2m_100", "switch_transformers", "wav2vec2", "test_byobnet", "xcit_nano_12_p8_224"}


@pytest.mark.parametrize(
    ("name", "use"),
    [
        (name, use) if (name, use) in IN_CI else long(name, use)
        for name in NAMES
        for use in ("training", "serving")
    ],
)
def test_architecture(name, use):
    """Training is in bf16 through AOTAutograd. Serving is in fp16, under the caller's autocast."""
    training = use == "training"
    dtype = BF16 if training else FP16
    model, forward = build(name, batch=32)  # so many rows pay for the casts of the weights
    weights = [weight for weight in model.train(training).parameters() if weight.requires_grad]

    def step(program, under=contextlib.nullcontext, seed=0):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(training), under():
            out = program()
        if not training:
            return out, []
        probe = torch.arange(out.numel()).view(out.shape).sin()
        grads = torch.autograd.grad((out * probe).sum(), weights, materialize_grads=True)
        return out, list(grads)

    def autocast():
        return torch.autocast("cpu", dtype)

    around = contextlib.nullcontext if training else autocast
    inner = "aot_eager" if training else "eager"
    program = compiled(forward, dtype=dtype, inner=inner, cost_model=name not in NARROW)

    def error_over_autocasts(seed):
        with torch.no_grad():
            for weight in weights:
                weight.mul_(1 + torch.randn_like(weight) / 20)
        got, want = step(program, around, seed), step(forward, seed=seed)
        peer = step(forward, autocast, seed)
        traced = want if training else peer
        for a, b in zip([got[0], *got[1]], [traced[0], *traced[1]], strict=True):
            assert (a.dtype, a.shape, strides(a)) == (b.dtype, b.shape, strides(b))
        return [error(got[i], want[i]) / error(peer[i], want[i]) for i in range(1 + training)]

    # In a tiny model one flipped ReLU or route decides the error, so a single ratio is chance.
    ratios = torch.tensor([*map(error_over_autocasts, range(7))]).median(0).values
    with MatrixWork() as work:
        step(program, around)
    print(f"{name} {use}: 16-bit share {work.share:.2f}, error over autocast's {ratios.numpy()}")
    assert ratios.max() < 1.25
    assert work.share >= 0.9


@pytest.mark.long
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_the_first_calls_check_measures_it_and_changes_nothing(name, training, monkeypatch):
    monkeypatch.setattr(record, "ON_COMPILE", [(made := []).append])
    model, forward = build(name)
    with torch.set_grad_enabled(model.train(training).training):
        compiled(forward, dtype=BF16, cost_model=False)()
    assert any(each.check.before for each in made)
    assert not any(each.check.raised for each in made)
