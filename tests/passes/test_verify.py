"""The verifier runs after the last edit of each graph, and catches one that is broken."""

import pytest
import torch
from torch import nn

import amp_fx
from amp_fx.passes import pipeline
from amp_fx.passes.device import AtenPass, Kernel
from amp_fx.passes.graph import aten_graph as g
from tests.support import casts
from tests.support.no_cost_model import compiled

LOW_INPUTS = amp_fx.Policy().with_rule(role="low_inputs")


def drop_first_cast(gm):
    casts(gm)[0].replace_all_uses_with(casts(gm)[0].args[0])


def drop_last_cast(gm):
    casts(gm)[-1].replace_all_uses_with(casts(gm)[-1].args[0])


def use_before_definition(gm):
    casts(gm)[-1].append(casts(gm)[0])


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (drop_first_cast, {}, "is planned in torch.bfloat16 but gets"),
        (drop_last_cast, {}, "where the traced graph returns"),
        (use_before_definition, {}, "before it has been defined"),
        (drop_first_cast, {"policy": LOW_INPUTS, "target": "cuda:sm_90"}, "but its kernel gets"),
    ],
)
def test_damage_by_the_last_step_is_caught(monkeypatch, damage, options, message):
    last = Kernel("last", bool, lambda gm, _, plan, __: damage(gm) or plan)
    monkeypatch.setitem(pipeline.KERNELS, "last", last)
    with pytest.raises(Exception, match=f"A bug in amp_fx.*{message}"):
        compiled(nn.Linear(8, 8), dtype="bf16", **options)(torch.randn(4, 8))


def share(output, first, second):
    output.replace_input_with(second, g.call(output, g.aten.alias.default, first))


def downcast_output(output, first, second):
    output.replace_input_with(second, g.call(output, g.CONVERT, second, torch.bfloat16))


def return_an_input(output, first, second):
    output.replace_input_with(second, output.graph.find_nodes(op="placeholder")[0])


@pytest.mark.parametrize(
    ("hook", "damage", "message"),
    [
        ("JOINT", share, "memory that it shares"),
        ("JOINT", downcast_output, "in the place of"),
        ("POST_GRAD", return_an_input, "memory that it shares"),
    ],
)
def test_damage_inside_inductor_is_caught(monkeypatch, hook, damage, message):
    def edit(graph, context):
        damage(graph.output_node(), *graph.output_node().args[0])

    monkeypatch.setattr(pipeline, hook, [AtenPass(edit, lambda context: damage.__name__)])
    with pytest.raises(Exception, match=f"A bug in amp_fx.*{message}"):
        compiled(lambda x: (x.sin(), x.cos()), inner="inductor")(torch.randn(4, 8))
