"""A graph that is planned again with its captured `Caller` gets the same plan, anywhere."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_fx import Policy, Rule, compat
from amp_fx.options import Options
from amp_fx.passes import pipeline
from amp_fx.passes.graph import examples, stack
from amp_fx.passes.graph.caller import Caller
from tests.support import BF16, FP16, FP32
from tests.support.no_cost_model import compiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.fc, self.out = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = checkpoint(self.fc, x + self.attention(x, x, x)[0], use_reentrant=False)
        x = (x @ x.mT).softmax(-1) @ x
        torch._dynamo.graph_break()
        return self.out(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.angles = Block(), nn.Linear(32, 32)

    def forward(self, x):
        angles = self.angles(self.block(x))
        torch._dynamo.graph_break()
        return angles.sin()


def parsed(**options):
    """Options that plan as for Inductor, for a graph that runs eagerly."""
    options = Options.parse({"cost_model": False} | options)
    return dataclasses.replace(options, inner="eager", emulated_options=options)


def plan(gm, options, caller):
    """The plan and the code of a rewritten copy."""
    clone = compat.clone_graph_module(gm)
    return pipeline.run(clone, options, caller), clone.code


class Captured(list):
    """A backend that keeps each graph with its `Caller` and the plan made during the compile."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, options, root=None):
        self.options, self.root = options, root

    def __call__(self, gm, inputs):
        caller = Caller.capture(gm, root=self.root)
        self.append((compat.clone_graph_module(gm), caller, plan(gm, self.options, caller)))
        return gm.forward

    def linears(self):
        decisions = (d for *_, (made, _) in self for d in made.walk())
        return {d.module: d.dtype for d in decisions if d.op == "linear"}


def inside(block):
    def run(function):
        with block():
            return function()

    return run


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def inside_another_compile(function):
    results = []

    def backend(gm, inputs):
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        before = len(guards)
        results.append(function())
        assert len(guards) == before
        return gm.forward

    torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=backend)(torch.ones(4))
    return results[0]


ELSEWHERE = (
    inside(contextlib.nullcontext),
    inside(torch.no_grad),
    inside(torch.inference_mode),
    inside(lambda: torch.autocast("cpu", BF16)),
    inside(lambda: torch.autocast("cpu", enabled=False)),
    on_another_thread,
    inside_another_compile,
)


@pytest.mark.parametrize(
    ("around", "dtype"),
    [
        (contextlib.nullcontext, BF16),
        (torch.inference_mode, BF16),
        (lambda: torch.autocast("cpu", FP16), FP16),
    ],
    ids=["training", "inference", "autocast"],
)
def test_planning_again_from_anywhere_gives_the_same_plan(around, dtype):
    graphs = Captured(parsed(policy=Policy().with_rule(module="block.fc", role="fp32")))
    with around():
        torch.compile(Model(), backend=graphs)(torch.randn(2, 8, 32))
    linears = graphs.linears()
    assert [linears[n] for n in ("block.attention", "block.fc", "angles")] == [dtype, FP32, FP32]
    for elsewhere in ELSEWHERE:
        again = elsewhere(lambda: [plan(gm, graphs.options, caller) for gm, caller, _ in graphs])
        assert again == [first for *_, first in graphs]


def test_a_first_plan_after_the_compile_reads_no_stack_and_installs_no_guard(monkeypatch):
    options, during, kept = parsed(), Captured(parsed()), []

    def backend(gm, inputs):
        kept.append((compat.clone_graph_module(gm), Caller.capture(gm)))
        return during(gm, inputs)

    torch.compile(Model(), backend=backend)(torch.randn(2, 8, 32))
    for module, name in ((stack, "frames"), (inspect, "currentframe"), (compat, "guard_on")):
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    later = [plan(gm, options, caller) for gm, caller in kept]
    monkeypatch.undo()
    assert later == [first for *_, first in during]
    assert during.linears()["block.fc"] == BF16


def test_an_exported_graph_keeps_the_grad_mode_of_its_caller():
    """torch.export drops requires_grad, so only the grad mode tells training from inference."""
    args, options = (torch.randn(4, 32),), parsed(target="cuda:sm_70")
    gm = torch.export.export(nn.Linear(32, 32), args).module()
    examples.ensure(gm, args)
    training = Caller.capture(gm)
    with torch.no_grad():
        inference = Caller.capture(gm)
        trained, _ = plan(gm, options, training)
    served, _ = plan(gm, options, inference)
    assert [d.dtype for p in (trained, served) for d in p.walk() if d.flops] == [FP32, FP16]


def test_the_cpu_is_planned_for_as_onednn_could_use_it():
    graphs = Captured(parsed(cost_model=True))
    with torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None):
        torch.compile(nn.Sequential(nn.Linear(512, 512)), backend=graphs)(torch.ones(512, 512))
    ((gm, caller, (first, _)),) = graphs
    assert [d.dtype for d in first.walk() if d.flops] == [FP32]
    assert [d.dtype for d in plan(gm, graphs.options, caller)[0].walk() if d.flops] == [FP32]


def test_names_start_at_the_root_and_a_rule_can_be_checked_against_a_name():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def forward(self, x, backend):
            return torch.compile(self.model, backend=backend)(x)

    outer, x = Outer(), torch.randn(2, 8, 32)
    outer(x, whole := Captured(parsed()))
    torch.compiler.reset()
    outer(x, rooted := Captured(parsed(), root=outer.model))
    assert "model.block.fc" in whole.linears() and "block.fc" in rooted.linears()
    modules = rooted[0][1].modules
    assert modules.matches_all(Rule("fp32", module="*.fc"), "block.fc")
    assert not modules.matches_all(Rule("fp32", module="*.out"), "block.fc")


def test_a_caller_keeps_no_input_alive():
    callers, layer, x = [], nn.Linear(4, 4), torch.ones(4)

    def backend(gm, inputs):
        callers.append(Caller.capture(gm))
        return gm.forward

    torch.compile(lambda layer, x: layer(x), backend=backend)(layer, x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert callers and alive() is None


def test_a_change_of_the_captured_state_compiles_again():
    program, x, weight = compiled(F.linear), torch.full((4, 32), 1 + 2**-10), torch.eye(32)
    assert program(x, weight)[0, 0] == 1
    with torch.autocast("cpu", enabled=False), pytest.warns(match="enabled=False"):
        assert program(x, weight)[0, 0] == x[0, 0]
