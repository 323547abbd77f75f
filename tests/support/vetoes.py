"""Fails a test that would pass only because the cost model left its program in float32."""

import contextlib

import pytest

from amp_fx.passes.plan import planner
from amp_fx.policy import formats
from amp_fx.policy.tables import Authority
from tests.support import TARGET


@contextlib.contextmanager
def something_is_lowered():
    """Fails if, of the matmuls planned for `TARGET`, the cost model vetoed some and none is low."""
    make, vetoes, lowered = planner.make, [], []

    def recording(infos, scopes, context):
        plan = make(infos, scopes, context)
        if str(context.options.target) == TARGET:
            vetoes.extend(d.reason for d in plan.walk() if d.by == Authority.COST_MODEL)
            lowered.extend(d.op for d in plan.walk() if d.flops and formats.is_low(d.dtype))
        return plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "make", recording)
        yield
    if vetoes and not lowered:
        pytest.fail(
            f"The cost model vetoed every matmul, the first because {vetoes[0]}. Use larger sizes, "
            "pass cost_model=False, or mark the test with expects_vetoes."
        )
