"""Random programs with views, writes, casts and autocast blocks keep their meaning."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from amp_fx import Policy
from tests.support import compiled, error, matrix_dtypes, strides

# Each gives a 6x6 tensor, from two earlier ones and a weight.
STATEMENTS = [
    "F.linear({a}, w, w[0])",
    "{a} @ w",
    "F.conv1d({a}, w[..., None])",
    "F.scaled_dot_product_attention({a}[None], {b}[None], {a}[None], w)[0]",
    "{a}.t()",
    "{a}.t().contiguous()",
    "{a}.reshape(4, 9).view(6, 6)",
    "{a}[:1].expand(6, 6)",
    "torch.cat([{a}, {b}], 1)[:, ::2]",
    "torch.cat({a}.chunk(2)[::-1])",
    "{a}.split(6)[0]",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.float()",
    "{a}.type_as({b})",
    "{a}.bfloat16().float()",
    "{a}.half().type_as({b})",
    "{a}.float().softmax(-1).to({b})",
    "torch.where(w > 0, {a}, {b}[0, 0])",
    "F.layer_norm({a} + 4 * torch.eye(6), (6,), w[0], w[1])",
    "torch.baddbmm({a}, {b}[None], w[None]).softmax(-1)[0]",
    "{a}.sort().values",
    "F.dropout({a}, 0.5, False)",
    "F.gelu({a})",
    "F.batch_norm({a} + 4 * torch.eye(6), None, None, w[0], w[1], True)",
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "{a}.softmax(-1)",
    "{a}.masked_fill(w > 0, 0.3)",
    "torch.ones_like({a})",
    "{a}.relu_()",
    "{a}.mul_(0.5)",
    "{a}.add_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.tanh_()",
    "put({a}, {b})",
]
BLOCKS = ["nullcontext()"] * 6 + ["torch.no_grad()", "torch.autocast('cpu', enabled=False)"]
pytestmark = pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
POLICIES = [
    Policy(),
    Policy(),
    Policy.named("autocast"),
    Policy.named("autocast-cuda"),
    Policy.named("autocast-xla"),
    Policy().with_rule(op="matmul", role="fp32").with_rule(op="add", role="low"),
    Policy().with_rule(role="follow").with_rule(role="low").with_rule(op="gelu", role="keep"),
    Policy()
    .with_rule(op="linear", role="low", dtype="fp16")
    .with_rule(op="matmul", role="low_inputs"),
]


def put(a, b):
    a[torch.tensor([4, 1])] = b[:2].clone()
    return a


@st.composite
def sources(draw):
    lines = ["def program(v0, w):", "    v1 = v0 @ w"]
    count = draw(st.integers(2, 9))
    for n in range(2, count + 2):
        a, b = (f"v{n - 1 - draw(st.integers(0, min(n - 1, 3)))}" for _ in range(2))
        statement = draw(st.sampled_from(STATEMENTS)).format(a=a, b=b)
        lines.append(f"    with {draw(st.sampled_from(BLOCKS))}: v{n} = {statement}")
    returned = draw(st.sets(st.integers(0, count + 1), max_size=3))
    return "\n".join([*lines, f"    return v{n} @ w, " + ", ".join(f"v{i}" for i in returned)])


def aliases(tensors):
    storages = [t.untyped_storage().data_ptr() for t in tensors]
    return [a == b for a, b in itertools.combinations(storages, 2)]


def check(source, policy, training, ambient):
    scope = {"torch": torch, "F": F, "nullcontext": contextlib.nullcontext, "put": put}
    exec(source, scope)
    torch.manual_seed(0)
    torch.compiler.reset()
    x, w = torch.randn(6, 6), (torch.randn(6, 6) / 3).requires_grad_(training)

    def run(program, ambient=ambient):
        given = x.clone()
        with torch.autocast("cpu", cache_enabled=False) if ambient else contextlib.nullcontext():
            outputs = [*program(given, w), given]
        torch.set_grad_enabled(True)
        return outputs, torch.autograd.grad(outputs[0].sum(), w) if training else ()

    try:
        run(scope["program"], ambient=False)
        want, want_grad = run(scope["program"])
    except RuntimeError:
        return  # not a valid program: it writes to an expanded tensor, say
    program = compiled(scope["program"], policy=policy, fullgraph=True)
    got, got_grad = run(program)
    described = [[(t.dtype, strides(t), t.requires_grad) for t in ts] for ts in (got, want)]
    assert described[0] == described[1]
    assert aliases(got) == aliases(want)
    assert max(map(error, got, want)) < 5e-2
    assert not training or error(got_grad, want_grad) < 0.25  # relu's kink moves with rounding
    if policy.base != "default" or not policy.rules:
        assert matrix_dtypes(run, program)[0] != torch.float32


@pytest.mark.parametrize("examples", [200, pytest.param(2000, marks=pytest.mark.long)])
def test_random_programs(examples):
    inputs = given(
        sources(), st.sampled_from(POLICIES), st.booleans(), st.sampled_from([False, False, True])
    )
    fixed = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    fixed(inputs(check))()
