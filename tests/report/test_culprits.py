"""`culprits` names the op where an error is made, and its rule repairs that op and little else."""

import json
import linecache

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import Policy
from amp_fx.observe.replay import Replay
from tests.support import FP32, error
from tests.support.no_cost_model import rewritten
from tests.support.reported import Stack, explain, overflowing
from tests.support.sensitive import CASES, FP16_RANGE, HARMLESS
from tests.support.trouble import Net

X = torch.linspace(-1, 1, 40).view(5, 8)
QUICK = {("codebook_argmin", "bf16"), ("sinkhorn", "fp16")}
FAILING = [
    pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.long)
    for name in CASES
    for dtype in ("bf16", "fp16")
    if dtype == "fp16" or name not in FP16_RANGE
]


def assert_repaired(model, args, dtype, ordinary=("stem", "head")):
    """Returns the first culprit under the autocast policy."""
    report = explain(model, *args, policy="autocast", dtype=dtype, numerics=True)
    first = report.culprits[0]
    got, graphs = rewritten(model, *args, policy=Policy("autocast", [first.rule]), dtype=dtype)
    assert error(got, model(*args)) < min(2e-2, report.error / 4)
    assert all(d.dtype != FP32 for d in graphs.decisions("linear") if d.module in ordinary)
    return first


@pytest.mark.parametrize(("name", "dtype"), FAILING)
def test_the_first_rule_repairs_a_sensitive_program(name, dtype):
    first = assert_repaired(*CASES[name](), dtype)
    assert first.module not in ("stem", "head")
    assert first.remaining < 2e-2


@pytest.mark.long
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_program_has_only_small_culprits(name):
    model, args = HARMLESS[name]()
    report = explain(model, *args, policy="autocast", numerics=True)
    assert all(culprit.error < 2e-2 for culprit in report.culprits)


class Offset(nn.Linear):
    """It cancels an offset of its input, which only its weights show."""

    def __init__(self, width):
        super().__init__(width, width)
        self.weight.data -= self.weight.data.mean(1, keepdim=True)

    def forward(self, x):
        return super().forward(x.float() + 100)


def deep(depth, *bad):
    layers = [Offset(16) if n in bad else nn.Linear(16, 16) for n in range(depth)]
    for layer in layers:
        layer.weight.data *= 1.7
    return nn.Sequential(*layers)


@pytest.mark.long
def test_one_of_many_layers_is_found():
    model, x = deep(24, 17), torch.randn(32, 16)

    with torch.no_grad():
        first = explain(model, x, policy="autocast", numerics=True).culprits[0]
    assert (first.module, str(first.rule)) == ("17", "module='17' -> fp32")
    assert "super().forward" in linecache.getline(__file__, int(first.source.rpartition(":")[2]))
    assert first.remaining < 2e-2 < first.error


def test_the_model_runs_at_most_six_times(monkeypatch):
    runs, running = [], Replay.running
    monkeypatch.setattr(Replay, "running", lambda *args: runs.append(args) or running(*args))
    with torch.no_grad():
        report = explain(deep(6, *range(6)), torch.randn(8, 16), policy="autocast", numerics=True)
    assert 3 <= len(runs) <= 6
    assert len(report.culprits) >= 4


def test_two_faults_are_ranked_and_each_has_its_own_rule():
    model, x = nn.ModuleList([deep(2, 1), deep(2, 0)]), torch.randn(32, 16)
    program = lambda x: model[0](x) + 5 * model[1](x)  # noqa: E731
    with torch.no_grad():
        first, second = explain(program, x, policy="autocast", numerics=True).culprits[:2]
    assert (first.rule.module, second.rule.module) == ("1.0", "0.1")
    assert second.remaining < 2e-2 < first.remaining < first.error


def test_layers_that_only_help_together_share_a_rule():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    model[0].bias.data += 100
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    assert assert_repaired(model, [torch.randn(32, 16)], "bf16", ["2"]).rule.module == "[01]"


@pytest.mark.parametrize("through", ["a break", "eager code", "a checkpoint", "a write"])
@pytest.mark.long
def test_blame_passes_through(through):
    def body(m, x):
        h = checkpoint(m.bad, x, use_reentrant=False) if through == "a checkpoint" else m.bad(x)
        if through == "a break":
            torch._dynamo.graph_break()
        elif through == "eager code":
            h = torch.compiler.disable(torch.tanh)(h.float())
        elif through == "a write":
            h, values = torch.zeros(32, 32), h
            h[:, :16].copy_(values)
        return m.head(F.pad(h, (0, 32 - h.shape[1])))

    model = Net(body, bad=Offset(16), head=nn.Linear(32, 8))
    assert assert_repaired(model, [torch.randn(32, 16)], "bf16").module == "bad"


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.long
def test_an_overflow_is_blamed_where_it_is_made(breaks):
    model = overflowing(breaks)
    first = explain(model, X, dtype="fp16", numerics=True).culprits[0]
    assert (first.module, first.cause) == ("blocks.1.down", "its result overflows in float16")
    again = explain(model, X, dtype="fp16", policy=Policy(rules=[first.rule]))
    assert {n.dtype for n in again.nodes if n.module.endswith("down") and n.flops} >= {"float32"}
    assert not again.idle_rules and again.coverage > 0


@pytest.mark.parametrize(("scale", "cause"), [(1e-9, "underflows"), (1e6, "overflows")])
def test_a_fault_of_the_gradients_alone_is_found(scale, cause):
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    options = {"dtype": "fp16", "loss": lambda y: y[0].sum() + scale * y[1].sum()}
    report = explain(model, X, **options)
    first = report.culprits[0]
    assert (first.module, first.phase) == ("b", "backward")
    assert first.cause == f"a gradient {cause} in float16"
    assert report.error < 1e-3 and report.gradient_error > 0.9
    assert explain(model, X, policy=Policy(rules=[first.rule]), **options).gradient_error < 1e-3


def test_without_rounding_there_is_no_culprit():
    report = explain(Stack(1), X, policy=Policy().with_rule(role="fp32"), numerics=True)
    assert (report.culprits, report.error) == ((), 0)
    assert explain(Stack(1), X).culprits == ()


def test_text_and_json_give_the_rule():
    report = explain(deep(2, 1), torch.randn(8, 16), policy="autocast", numerics=True)
    assert "the rule [module='1', role='fp32']" in " ".join(str(report).split())
    fields = json.loads(report.to_json())["summary"]["culprits"][0]["rule"]
    assert amp_fx.Rule.parse(**fields) == report.culprits[0].rule


TEXT = "Early computers had to trade accuracy for memory and speed in every program."


@pytest.mark.long
@pytest.mark.parametrize("has_labels", [False, True])
def test_on_gpt2_it_is_the_head(has_labels):
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    kwargs = {"labels": tokens} if has_labels else {}
    report = explain(model, tokens, kwargs=kwargs, policy="autocast", dtype="bf16", numerics=True)
    assert report.culprits[0].module == "lm_head"
    assert report.culprits[0].remaining < report.error / 2


@pytest.mark.long
@torch.no_grad()
def test_on_flan_t5_in_fp16_it_is_a_layer_that_overflows():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    tokens, largest = tokenizer(TEXT, return_tensors="pt").input_ids, []
    kwargs = {"input_ids": tokens, "decoder_input_ids": tokens[:, :4]}
    report = explain(model, kwargs=kwargs, policy="autocast", dtype="fp16", numerics=True)
    layer = model.get_submodule(report.culprits[0].module)
    layer.register_forward_hook(lambda _, args, result: largest.append(result.abs().max()))
    model(**kwargs)
    assert isinstance(layer, nn.Linear) and largest[0] > 65504
    assert report.culprits[0].remaining < 2e-2
