"""Experts cast their operands inside their own op. The tools must see that work like any matmul."""

import pytest
from torch import nn

import amp_fx
from amp_fx import Policy, Role
from amp_fx.observe import metrics
from tests.library.test_experts import GROUPED, Experts, evenly
from tests.support import error
from tests.support.no_cost_model import compiled
from tests.support.reported import explain


class Mixture(nn.Module):
    """The second experts cancel an offset of their input, which 16 bits cannot hold."""

    def __init__(self, offset=100):
        super().__init__()
        self.offset, self.head = offset, nn.Linear(24, 8)
        self.ordinary, self.fragile = Experts(outer=24), Experts(outer=24)
        self.fragile.weight.data -= self.fragile.weight.data.mean(-1, keepdim=True)

    def forward(self, rows, ends):
        return self.head(self.ordinary(rows, ends) + self.fragile(rows + self.offset, ends))


def test_explain_measures_the_real_error_of_experts():
    model, args = Experts(), evenly(32)
    report = explain(model, *args, numerics=True)
    real = metrics.error(compiled(model)(*args), model(*args))
    assert report.error == pytest.approx(real, rel=1e-3)
    assert report.error > 1e-3 and report.gradient_error > 1e-3 and report.coverage == 1


@pytest.mark.parametrize(
    ("dtype", "offset", "cause"),
    [("bf16", 100, "rounding to bfloat16"), ("fp16", 7e4, "its result overflows in float16")],
)
def test_experts_are_blamed_and_their_rule_repairs_them(dtype, offset, cause):
    model, args = Mixture(offset), evenly(32)
    first = explain(model, *args, dtype=dtype, numerics=True).culprits[0]
    assert (first.module, first.op, first.cause) == ("fragile", GROUPED, cause)
    repaired = compiled(model, dtype=dtype, policy=Policy(rules=[first.rule]))
    assert 1e-5 < error(repaired(*args), model(*args)) < 1e-2


@pytest.mark.parametrize(("dtype", "offset"), [("bf16", 100), ("fp16", 3e4)])
def test_tune_raises_only_the_experts_that_need_it(dtype, offset):
    model, args = Mixture(offset), evenly(32)
    options = {"dtype": dtype, "cost_model": False, "inner": "eager", "progress": False}
    result = amp_fx.tune(model, [args], 1e-2, **options)
    (rule,) = result.policy.rules
    assert (rule.module, rule.op, rule.role) == ("fragile", GROUPED, Role.FP32)
    assert result.confirmed and 0.5 < result.low_share < 0.6
    assert 1e-5 < error(compiled(model, **result.options)(*args), model(*args)) < 1e-2
