"""Each op of PyTorch's OpInfo database, fed from a lowered matmul, keeps its meaning."""

import itertools

import pytest
import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db

from tests.support import FP32
from tests.support.slices import seeded, sliced
from tests.sweeps.harness import SETTINGS, check, onwards, spread, through_matmul, witness

OPS = {op.full_name: op for op in op_db if FP32 in op.supported_dtypes("cpu")}
# The cases whose values are not judged, with the cause. Dtypes, shapes and strides still are.
EXCEPTIONS = {
    ("linalg.pinv.singular", "autocast_policy"): "Rounding a singular matmul raises its rank. "
    "This policy has no dataflow rule to prevent that, and autocast itself raises.",
}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def unwrapped_random_ops(monkeypatch):
    """The database seeds each random op in a wrapper, which Dynamo does not capture."""
    monkeypatch.setattr(
        common_methods_invocations, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw)
    )


def with_out(op):
    def function(*args, **kwargs):
        out = op(*args, **kwargs)
        out = out.clone() if torch.is_tensor(out) else tuple(t.clone() for t in out)
        op(*args, **kwargs, out=out)
        return out

    return function


@pytest.mark.parametrize("name", sliced(OPS, seeded(OPS, 6)))
@pytest.mark.parametrize("setting_name", SETTINGS)
def test_op(name, setting_name):
    op, setting = OPS[name], SETTINGS[setting_name]
    forms = [(op.op, op.supports_autograd)]
    forms += [(op.inplace_variant, op.supports_inplace_autograd)] if op.inplace_variant else []
    forms += [(with_out(op.op), False)] if op.supports_out else []
    determined = not getattr(op, "has_nondeterministic_output", False) and "empty" not in name
    determined &= (name, setting_name) not in EXCEPTIONS
    checked = 0
    for function, grad in forms:

        def program(inputs, one, function=function):
            first, args, kwargs = fed = through_matmul(inputs, one, setting.transposed)
            result = function(first, *args, **kwargs)
            written = fed if function is op.inplace_variant else ()
            return witness(one), result, written, onwards(result, one)

        torch.manual_seed(0)
        samples = itertools.islice(op.sample_inputs("cpu", FP32, requires_grad=grad), 100)
        for sample in spread(samples, setting_name):
            inputs = sample.input, sample.args, sample.kwargs
            checked += check(lambda p=program: (p, []), inputs, setting, determined=determined)
    if not checked:
        pytest.skip("plain torch.compile captures none of these samples")
