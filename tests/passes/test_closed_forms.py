"""Each closed form that the interpreter finds gives the values that eager mode computes."""

import itertools
import math
import random
import re

import pytest
import torch

from amp_fx import compat
from amp_fx.passes.graph import nodes
from amp_fx.passes.graph.closed_forms import Affine
from amp_fx.passes.graph.known_tensors import KnownTensors
from tests.support.slices import long

# Each step is source text. `a` and `b` are earlier tensors, `n` is a size and `i` a small number.
STARTS = (
    *("torch.arange(n)", "torch.arange(i, n + i)[:, None]", "torch.arange(n, 0, -1)"),
    *("torch.ones(n, n)", "torch.full((n, n), -math.inf)", "torch.ones(n, dtype=torch.long)"),
    *("torch.arange(n) - torch.arange(n)[:, None]", "torch.tensor(i)"),
)
STEPS = (
    *("a + b", "a - b", "a * b", "a * i", "i - a", "-a", "a + n", "torch.sub(a, b, alpha=2)"),
    *("a < b", "a <= b", "a > i", "a >= b", "a == b", "a != i", "i < a", "a + 0.5"),
    *("a & b", "a | b", "a ^ b", "~a", "a.logical_not()", "torch.where(a, b, i)"),
    *("b.masked_fill(a, i)", "a.tril(i)", "torch.triu(a, diagonal=i)", "a.bool()", "a.float()"),
    *("a.long()", "a.int()", "a.to(torch.uint8)", "a.type_as(b)", "a.clone()", "a.contiguous()"),
    *("a.mT", "a.transpose(0, -1)", "a.permute(2, 0, 1)", "a.unsqueeze(i)", "a.squeeze()"),
    *("a.reshape(-1, 1)", "a.flatten()", "a.expand(n, -1)", "a.repeat(2, 1, 1)", "a.repeat(1, 2)"),
    *("a[i]", "a[..., i:]", "a[None, ::2]", "a[:, i]", "a[1:, None]", "a[b]", "a[b, b]", "a[:, b]"),
    *("a.narrow(-1, i, 2)", "a.select(0, i)", "a.cumsum(i)", "a.diff(dim=i)"),
    *("a.diff(prepend=a[..., :1] - i)", "torch.zeros_like(a)", "a.new_full((n,), i)"),
    *(
        "a.add_(b)",
        "a.mul_(i)",
        "a.contiguous().tril_(i)",
        "b.masked_fill_(a, i)",
        "a.zero_()",
        "a.t_()",
    ),
)


def random_program(rng, length):
    """A function of one tensor, whose size is `n`. It returns every tensor that it makes."""
    lines = []

    def built(lines):
        names = ", ".join(f"t{at}" for at in range(len(lines)))
        body = "".join(f"    t{at} = {line}\n" for at, line in enumerate(lines))
        start = "n, y = x.size(0), x.softmax(0)"  # only a graph with a softmax is analysed
        source = f"def program(x):\n    {start}\n{body}    return y, {names}"
        exec(source, scope := {"torch": torch, "math": math})
        return scope["program"]

    while len(lines) < length:
        line = rng.choice(STEPS if len(lines) > 4 else STARTS)
        given = {name: f"t{rng.randrange(max(len(lines), 1))}" for name in "ab"}
        given["i"] = f"({rng.randint(-2, 2)})"
        line = re.sub(r"\b[abi]\b", lambda found, given=given: given[found[0]], line)
        try:
            results = [built([*lines, line])(torch.ones(n))[-1] for n in (5, 7)]
        except (RuntimeError, IndexError, TypeError):  # the step does not fit these tensors
            continue
        lines += [line] * all(0 < each.numel() < 400 for each in results)
    return built(lines)


def values_of(form, shape):
    def at(test, index):
        return compat.hint(test.offset) + sum(n * index[dim] for dim, n in test.steps.items())

    return [
        at(form, index)
        if isinstance(form, Affine)
        else form.table[tuple(int(at(test, index) >= 0) for test in form.tests)].item()
        for index in itertools.product(*map(range, shape))
    ]


@pytest.mark.parametrize("seed", [*range(6), *map(long, range(6, 60))])
@pytest.mark.filterwarnings("ignore")
def test_the_forms_of_a_random_program_are_its_values(seed):
    checked = []

    def backend(gm, inputs):
        known = KnownTensors(gm, nodes.describe_all(gm), {})

        class Checking(torch.fx.Interpreter):
            def run_node(self, node):
                for arg in node.all_input_nodes:
                    if (form := known.read_by(node, arg)) is not None:
                        want = self.env[arg].flatten().double()
                        got = torch.tensor(values_of(form, self.env[arg].shape), dtype=want.dtype)
                        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
                        checked.append(arg)
                return super().run_node(node)

        return Checking(gm).run

    program = random_program(random.Random(seed), 40)
    torch.compile(program, backend=backend, dynamic=seed % 3 == 0)(torch.ones(5))
    assert checked
