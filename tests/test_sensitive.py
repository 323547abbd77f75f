"""Matrix work that needs float32 is found in any spelling, and its look-alikes are lowered."""

import contextlib

import pytest
import torch
from torch import fx

import amp_fx
from amp_fx import Policy
from tests.support import BF16, FP16, FP32, error, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.respelled import SPELLINGS
from tests.support.sensitive import CASES, FP16_RANGE, HARMLESS
from tests.support.slices import seeded
from tests.support.work import KernelsByNode

PROGRAMS = {(name, "as_given"): case for name, case in (CASES | HARMLESS).items()} | SPELLINGS
# With every size dynamic, nothing in the graph says that these matrices are 4 by 4.
NEED_STATIC_SIZES = {("rigid_transform", "homogeneous_input")}
# These divide by a product whose terms are not known to be positive, so bf16 is protected too.
SIGNED_DIVISORS = {("sinkhorn", "given_kernel"), ("linear_attention", "padded_values")}
# In these, the one ``@`` is as ordinary as the layers `stem` and `head` are.
ORDINARY_MATMUL = {
    ("conv_stft_log", "through_a_filterbank", BF16),  # a power can overflow fp16
    ("sinkhorn", "given_kernel", FP16),
}
MARK = 2e-2


def run_and_watch(gm, args):
    """The result, and each matrix op's decision with the dtypes of the kernels that it ran."""
    watched = KernelsByNode(gm)
    result = watched.run(*args)
    ran = {d: watched.ran.pop(d.name) for d in amp_fx.plan_of(gm).walk() if d.flops}
    assert not watched.ran
    return result, ran


def through_dynamo(model, args, dynamic=None, around=contextlib.nullcontext, **options):
    ran = {}

    def inner(gm, example_inputs):
        def run(*inputs):
            result, kernels = run_and_watch(gm, inputs)
            ran.update(kernels)
            return result

        return run

    # The first call's check would repair what a dataflow rule has missed.
    program = compiled(model, inner=inner, dynamic=dynamic, fullgraph=True, check=False, **options)
    with around():
        return program(*args), ran


def with_dynamic_sizes(model, args, **options):
    return through_dynamo(model, args, dynamic=True, **options)


def exported(model, args, **options):
    gm = amp_fx.rewrite(torch.export.export(model, args).module(), args, **options)
    return run_and_watch(gm, args)


ROUTES = {"dynamo": through_dynamo, "dynamic": with_dynamic_sizes, "export": exported}


def is_a_layer(decision):
    return decision.module in ("stem", "head")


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
    got, ran = ROUTES[route](model, args, dtype=dtype, cost_model=False)
    assert error(got, model(*args)) < MARK
    is_safe = name in HARMLESS or (name in FP16_RANGE and dtype == BF16)
    has_matmul = (name, spelling, dtype) in ORDINARY_MATMUL
    ordinary = [d for d in ran if is_a_layer(d) or (has_matmul and d.op == "matmul")]
    if is_safe and (name, spelling) not in SIGNED_DIVISORS:
        ordinary = list(ran)
    assert ordinary
    assert {d.name: d.reason for d in ordinary if ran[d] != {dtype}} == {}
    if not is_safe:
        sensitive = [d for d in ran if d not in ordinary]
        assert sensitive
        assert {d.name: d.reason for d in sensitive if ran[d] != {FP32}} == {}


@pytest.mark.long
@pytest.mark.parametrize(("name", "spelling"), [key for key in PROGRAMS if key[0] in CASES])
def test_a_users_rule_overrides_the_protection_and_shows_the_need_for_it(name, spelling):
    model, args = PROGRAMS[name, spelling]()
    dtype, policy = FP16 if name in FP16_RANGE else BF16, Policy().with_rule(role="low")
    got, ran = through_dynamo(model, args, dtype=dtype, policy=policy)
    assert set().union(*ran.values()) == {dtype}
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
    got, ran = through_dynamo(model, args, dtype=dtype, **options)
    assert error(got, model(*args)) < MARK
    assert all(dtypes == {decision.dtype} for decision, dtypes in ran.items())
    for decision in filter(is_a_layer, ran):  # the cost model may find a layer too small
        assert decision.dtype == dtype or (setting, decision.by) == ("cost_model", "cost model")


@pytest.mark.parametrize("name", ["expanded_distance", "trend_removal", "sine_layer"])
def test_the_kernels_that_run_are_those_of_the_plan(name):
    model, args = CASES[name]()
    gm = amp_fx.rewrite(fx.symbolic_trace(Called(model)), args, cost_model=False)
    assert matrix_dtypes(gm, *args) == [FP32, BF16]


class Called(torch.nn.Module):
    """symbolic_trace needs named arguments."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)
