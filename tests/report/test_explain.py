"""What a report says about nodes, casts, rules and code."""

import json
import linecache
import re

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx import Policy
from tests.support import BF16, ROOT, assert_rounded, matrix_dtypes
from tests.support.no_cost_model import compiled
from tests.support.reported import Stack, explain, linears

X = torch.linspace(-1, 1, 40).view(5, 8)
FLOAT32_HEAD = Policy().with_rule(module="head", role="fp32", reason="it is sensitive")


@pytest.fixture(scope="module")
def report():
    return explain(Stack(), X, policy=FLOAT32_HEAD)


def test_a_node_has_its_module_line_dtypes_and_reason(report):
    up, head = linears(report)["blocks.1.up"], linears(report)["head"]
    file, _, line = up.source.rpartition(":")
    assert "self.up(x)" in linecache.getline(file, int(line))
    assert (up.role, up.dtype, up.rule, up.module_type) == ("low", "bfloat16", "table", "Linear")
    assert (up.dtypes_in, up.dtypes_out, up.shape) == (("bfloat16",) * 3, ("bfloat16",), (5, 16))
    assert (head.role, head.dtype, head.reason) == ("fp32", "float32", "it is sensitive")
    assert head.rule == "rule: module='head' -> fp32"


def test_the_summary_counts_work_and_casts(report):
    assert (report.summary.flops, report.coverage) == (5 * 1600, 1536 / 1600)
    elements = 3 * (5 * 8 + 2 * 128 + 16 + 8)  # each block's input, weights and biases
    assert (report.summary.casts, report.summary.cast_bytes) == (15, 6 * elements)
    kept = report.summary.fp32[0]
    assert (kept.modules, kept.flops, kept.reason) == (("head",), 5 * 64, "it is sensitive")


def test_the_report_tells_what_really_runs(report):
    ran = matrix_dtypes(compiled(Stack(), policy=FLOAT32_HEAD), X)
    assert [getattr(torch, node.dtype) for node in linears(report).values()] == ran


def test_the_table_folds_like_blocks_only(report):
    assert "blocks.{0..2}, 3 times" in str(report)
    assert "blocks.2.down" in report.to_text(fold=False)
    text = str(explain(Stack(4), X, policy=Policy().with_rule(module="blocks.2.up", role="fp32")))
    assert "blocks.{0..1}, 2 times" in text
    assert re.search(r"blocks\.2\.up +linear +fp32->fp32", text)
    assert re.search(r"blocks\.3\.up +linear +bf16->bf16", text)


def test_the_table_folds_a_loop_and_fits_long_names_in_100_columns():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"very_long_name_" * 9: nn.Linear(8, 8)})

        def forward(self, x):
            for _ in range(20):
                x = self.parts["very_long_name_" * 9](x).tanh()
            return x

    policy = Policy().with_rule(op="tanh", role="fp32", reason="because " * 40)
    lines = str(explain(Loop(), X, policy=policy)).splitlines()
    assert max(map(len, lines)) <= 100
    assert len(lines) < 40


def test_json_is_the_same_for_another_trace_and_names_no_folder(report):
    text = report.to_json(relative_to=ROOT)
    assert explain(Stack(), X, policy=FLOAT32_HEAD).to_json(relative_to=ROOT) == text
    assert str(ROOT) not in text
    content = json.loads(text)
    assert content["version"] == 1
    node = next(node for node in content["graphs"][0]["nodes"] if node["module"] == "head")
    assert list(node)[:8] == ["name", "op", "module", "source", "role", "dtype", "rule", "reason"]
    assert node["source"].startswith("tests/support/reported.py:")


def test_save_goes_by_the_suffix(report, tmp_path):
    report.save(tmp_path / "report.JSON")
    assert json.loads((tmp_path / "report.JSON").read_text()) == report.to_dict()
    with pytest.raises(amp_fx.OptionError, match=r"ends in one of \.html"):
        report.save(tmp_path / "model.pt")
    with pytest.raises(amp_fx.OptionError, match="Cannot write"):
        report.save(tmp_path / "absent" / "report.html")


def test_rules_that_decided_nothing_are_told_apart():
    policy = (
        Policy()
        .with_rule(module="haed", role="fp32")
        .with_rule(module="1.up", role="fp32")
        .with_rule(op="conv2d", role="fp32")
        .with_rule(device="cuda", role="fp32")
        .with_rule(module="head", role="keep")
        .with_rule(module="head", role="fp32")
    )
    report = explain(Stack(breaks=False), X, policy=policy)
    assert report.unmatched_rules == policy.rules[:4]
    assert [idle.note for idle in report.idle_rules[:4]] == [
        "Did you mean 'head'?",
        "Did you mean 'blocks.1.up'?",
        "The matrix ops there are linear.",
        "No graph is planned for cuda.",
    ]
    assert [idle.rule for idle in report.idle_rules if idle.matched] == [policy.rules[4]]
    assert "module='haed'" in str(report)


def test_a_rule_that_matches_in_one_graph_of_several_is_not_reported():
    report = explain(Stack(breaks=True), X, policy=FLOAT32_HEAD.with_rule(op="relu", role="fp32"))
    assert report.unmatched_rules == (FLOAT32_HEAD.rules[0],)  # the loop around it is skipped
    assert report.idle_rules[0].note == "That module runs outside the graphs."


def checkpointed(x, w):
    masked = checkpoint(lambda a: (a @ w).relu(), x, use_reentrant=False)
    return masked.masked_fill(x > 2, float("-inf")) + torch.ones(8, device=x.device)


def branching(x, w):
    return torch.cond(x.sum() > -1, lambda a: a @ w, lambda a: a.sin(), (x,))


@pytest.mark.parametrize("program", [checkpointed, branching])
@pytest.mark.parametrize("collected", [False, True])
def test_subgraphs_are_reported_and_the_code_runs(program, collected):
    w = torch.randn(8, 8)
    if collected:
        with amp_fx.collect() as seen:
            compiled(program)(X, w)
    report = seen.report if collected else explain(program, X, w)
    graph, body = report.graphs[:2]
    assert body.name in [name for node in graph.nodes for name in node.bodies]
    assert [node.dtype for node in body.nodes if node.op == "matmul"] == ["bfloat16"]
    assert re.search(r"^\+.*\.to\(torch\.bfloat16\)", graph.diff, re.MULTILINE)

    def defined(code):
        exec(code, names := {})
        return names["Graph"]()

    inputs = [X if node.shape == (5, 8) else w for node in graph.nodes[:2]]
    assert torch.equal(defined(graph.code_before)(*inputs)[0], program(X, w))
    assert torch.equal(graph.before(*inputs)[0], program(X, w))
    assert torch.equal(defined(graph.code_after)(*inputs)[0], graph.after(*inputs)[0])
    assert_rounded(graph.after(*inputs)[0], program(X, w))


def test_every_linear_of_a_bert_is_named():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()
    report = explain(model, kwargs={"input_ids": torch.ones(1, 4, dtype=torch.long)})
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert list(linears(report)) == names
    assert report.coverage == 1
    assert "encoder.layer.{0..1}" in str(report)


def test_the_layers_inside_a_composite_are_named():
    report = explain(nn.TransformerEncoderLayer(8, 2, 16), X)
    assert list(linears(report)) == ["self_attn", "self_attn.out_proj", "linear1", "linear2"]
    assert all(node.source and node.inputs for node in linears(report).values())


def test_a_compiled_model_is_explained_with_its_own_options():
    model = compiled(Stack(1), policy=FLOAT32_HEAD, inner="inductor")
    assert {name: n.dtype for name, n in linears(amp_fx.explain(model, X)).items()} == {
        "blocks.0.up": "bfloat16",
        "blocks.0.down": "bfloat16",
        "head": "float32",
    }
    assert amp_fx.explain(model, X, policy="default").coverage == 1


def test_the_callers_autocast_block_counts():
    with torch.autocast("cpu", enabled=False):
        assert explain(Stack(1), X).coverage == 0
    with torch.autocast("cpu", torch.float16):
        assert linears(explain(Stack(1), X))["head"].dtype == "float16"


def test_a_model_on_the_meta_device_is_planned_for_a_gpu():
    report = explain(Stack(1).to("meta"), X.to("meta"), target="cuda:sm_90", dtype=BF16)
    assert linears(report)["blocks.0.up"].dtype == "bfloat16"


def test_kernels_are_listed_with_the_casts_that_they_absorb():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Softmax(-1))
    (graph,) = explain(model, X, kernels=True).graphs
    assert {kernel.phase for kernel in graph.kernels} == {"forward", "backward"}
    for cast in graph.casts:
        assert f"{cast.kernels[0]}(" in graph.generated["forward"]
    (upcast,) = [cast for cast in graph.casts if cast.dtype_out == "float32"]
    assert "softmax" in upcast.kernels[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: amp_fx.explain("model", X), "needs a module or a function"),
        (lambda: amp_fx.explain(Stack(), {"x": X}), "as kwargs="),
        (lambda: amp_fx.explain(Stack(), 3), "args must be a tuple"),
        (lambda: amp_fx.explain(Stack(), X, dtpye="bf16"), "Did you mean 'dtype'"),
        (lambda: amp_fx.explain(nn.LazyLinear(2), X), "lazy modules"),
        (lambda: amp_fx.explain(Stack(1), X, loss=lambda y: y), "with one element"),
        (lambda: amp_fx.Report().with_curve([{"error": 1}]), "'speedup'"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(amp_fx.OptionError, match=message):
        call()


@pytest.mark.long
def test_pretrained_gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokens = torch.arange(100, 116)[None]
    policy = Policy().with_rule(module="lm_head", role="fp32")
    report = explain(model, tokens, kwargs={"labels": tokens}, policy=policy, numerics=True)
    assert report.coverage == pytest.approx(0.69, abs=0.01)
    assert report.first_nonfinite is None
    assert 1e-4 < linears(report)["lm_head"].numerics.error < 1e-1
    assert linears(report)["lm_head"].gradient.largest > 0
    assert "transformer.h.{0..11}" in str(report)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.long
def test_pretrained_resnet():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).train()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    report = explain(model, torch.randn(2, 3, 64, 64), numerics=True, kernels=True)
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)]
    assert [node.module for node in report.nodes if node.op == "conv2d"] == names
    assert (report.coverage, report.first_nonfinite) == (1, None)
    assert all(cast.kernels for cast in report.graphs[0].casts)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.long
def test_with_default_options_every_cast_of_a_weight_has_a_kernel():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    with torch.no_grad():
        (graph,) = amp_fx.explain(model, torch.randn(512, 256), kernels=True).graphs
    if not graph.casts:
        pytest.skip("this CPU has no fast bfloat16")
    assert all(cast.kernels for cast in graph.casts)


def test_a_break_that_upcasts_a_large_result_is_priced_with_its_remedy():
    head = nn.Linear(16, 4096)

    def program(x):
        logits = head(x)
        torch._dynamo.graph_break()
        return logits.logsumexp(-1)

    x = torch.randn(512, 16)
    text = " ".join(str(amp_fx.explain(program, (x,), cost_model=False)).split())
    assert "4 MB more" in text and "Keep torch.autocast around the call" in text
    with torch.autocast("cpu"):
        assert "MB more" not in str(amp_fx.explain(program, (x,), cost_model=False))
