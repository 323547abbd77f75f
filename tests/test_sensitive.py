"""Matrix work that cannot be rounded is found in any spelling, and its look-alikes are lowered."""

import contextlib

import pytest
import torch
from torch import fx

import amp_fx
from amp_fx import Policy
from tests.support import BF16, FP16, Graphs, compiled, error, matrix_dtypes
from tests.support.respelled import SPELLINGS
from tests.support.sensitive import CASES, FP16_RANGE, HARMLESS
from tests.support.slices import seeded

PROGRAMS = {(name, "as_given"): case for name, case in (CASES | HARMLESS).items()} | SPELLINGS
# With every size dynamic, nothing in the graph says that these matrices are 4 by 4.
NEED_STATIC_SIZES = {("rigid_transform", "homogeneous_input")}
# These divide by a product whose terms are not known to be positive, so bf16 is protected too.
SIGNED_DIVISORS = {("sinkhorn", "given_kernel"), ("linear_attention", "padded_values")}
MARK = 2e-2


def through_dynamo(model, args, dynamic=None, around=contextlib.nullcontext, **options):
    graphs = Graphs()
    program = compiled(model, inner=graphs, dynamic=dynamic, fullgraph=True, **options)
    with around():
        return program(*args), amp_fx.plan_of(graphs[-1])


def with_dynamic_sizes(model, args, **options):
    return through_dynamo(model, args, dynamic=True, **options)


def exported(model, args, **options):
    gm = amp_fx.rewrite(torch.export.export(model, args).module(), args, **options)
    return gm(*args), amp_fx.plan_of(gm)


ROUTES = {"dynamo": through_dynamo, "dynamic": with_dynamic_sizes, "export": exported}


def runs():
    """Each spelling runs by default in the dtype that it is about, and a few by other routes."""
    for name, spelling in PROGRAMS:
        for route in ROUTES:
            for dtype in (BF16, FP16):
                if route == "dynamic" and (name, spelling) in NEED_STATIC_SIZES:
                    continue
                is_default = route == "dynamo" or (name, spelling) in seeded(PROGRAMS, 5)
                is_default &= (dtype == FP16) == (name in FP16_RANGE or name in HARMLESS)
                marks = [] if is_default else [pytest.mark.long]
                label = f"{name}-{spelling}-{route}-{'bf16' if dtype == BF16 else 'fp16'}"
                yield pytest.param(name, spelling, route, dtype, marks=marks, id=label)


@pytest.mark.parametrize(("name", "spelling", "route", "dtype"), list(runs()))
def test_only_the_sensitive_work_stays_in_float32(name, spelling, route, dtype):
    model, args = PROGRAMS[name, spelling]()
    got, plan = ROUTES[route](model, args, dtype=dtype, cost_model=False)
    assert error(got, model(*args)) < MARK
    products = [decision for decision in plan.walk() if decision.flops]
    is_safe = name in HARMLESS or (name in FP16_RANGE and dtype == BF16)
    ordinary = [d for d in products if d.module in ("stem", "head")]
    if is_safe and (name, spelling) not in SIGNED_DIVISORS:
        ordinary = products
    assert products
    assert {d.name: d.reason for d in ordinary if d.dtype != dtype} == {}


@pytest.mark.long
@pytest.mark.parametrize(("name", "spelling"), [key for key in PROGRAMS if key[0] in CASES])
def test_a_users_rule_overrides_the_protection_and_shows_the_need_for_it(name, spelling):
    model, args = PROGRAMS[name, spelling]()
    dtype, policy = FP16 if name in FP16_RANGE else BF16, Policy().with_rule(role="low")
    got, plan = through_dynamo(model, args, dtype=dtype, policy=policy)
    assert {decision.dtype for decision in plan.walk() if decision.flops} == {dtype}
    assert not error(got, model(*args)) < MARK


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("setting", ["cost_model", "under_autocast"])
def test_cases_pass_with_the_cost_model_and_under_autocast(name, dtype, setting):
    model, args = CASES[name]()
    if setting == "cost_model":
        options = {"cost_model": True, "target": "cuda:sm_90"}
    else:
        options = {"around": lambda: torch.autocast("cpu", dtype)}
    got, _ = through_dynamo(model, args, dtype=dtype, **options)
    assert error(got, model(*args)) < MARK


@pytest.mark.parametrize("name", ["expanded_distance", "trend_removal", "sine_layer"])
def test_the_kernels_that_run_are_those_of_the_plan(name):
    model, args = CASES[name]()
    gm = amp_fx.rewrite(fx.symbolic_trace(Called(model)), args, cost_model=False)
    assert matrix_dtypes(gm, *args) == [torch.float32, BF16]


class Called(torch.nn.Module):
    """symbolic_trace needs named arguments."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)
