"""What the page and the text claim is true: each claim is compared with a run."""

import dataclasses
import json
import re
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from tests.report.test_page import Region, X, browser, page, webdriver  # noqa: F401
from tests.support import EAGER
from tests.support.reported import Stack, explain, linears, overflowing

# ruff: noqa: F811


def said(report):
    return " ".join(str(report).split())


def copy(page, button):
    """Click a Copy button, and return what a paste then gives."""
    page.all(button)[0].click()
    box = page.browser.execute_script(
        "return document.body.appendChild(document.createElement('textarea'))"
    )
    box.send_keys(
        webdriver.Keys.COMMAND if sys.platform == "darwin" else webdriver.Keys.CONTROL, "v"
    )
    text = box.get_property("value")
    page.browser.execute_script("arguments[0].remove()", box)
    return text


def saved(tmp_path, text):
    (tmp_path / "policy.toml").write_text(text)
    return amp_fx.Policy.load(tmp_path / "policy.toml")


class BreakThenLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.head = nn.Linear(8, 8), nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.first(x)
        print(end="")
        x, _ = self.lstm(x)
        return self.head(x)


def test_a_break_and_the_lstm_after_it_each_have_their_own_line(page):
    report = explain(BreakThenLSTM(), X)
    page.open(report.to_html())
    lines = {}
    for card in page.all(".uncaptured"):
        card.click()
        lines[page.text("#details h3")] = page.text("#details .here")
    assert "print(" in lines.pop("graph break")
    assert "recurrent layer" in lines and all("self.lstm(x)" in line for line in lines.values())
    assert "Graph break at" in said(report) and "Recurrent layer in lstm" in said(report)


class LateNaN(nn.Module):
    """In float16 the first layer's result underflows, and the division then gives NaN."""

    def __init__(self):
        super().__init__()
        self.small, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 4)
        self.small.weight.data *= 1e-9

    def forward(self, x):
        hidden = self.small(x)
        return self.head(hidden / hidden.abs().amax())


class TwoOverflows(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.side, self.right = nn.Linear(8, 8), nn.Linear(8, 512), nn.Linear(8, 8)
        for layer in (self.left, self.right):
            layer.weight.data *= 1e4

    def forward(self, x):
        left = self.left(100 * x).float()
        return left - left.mean(), self.side(x), self.right(200 * x).float()


class TwoOffsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.side, self.right = nn.Linear(8, 8), nn.Linear(8, 512), nn.Linear(8, 8)
        self.left.bias.data += 400
        self.right.bias.data += 60

    def forward(self, x):
        return self.left(x).softmax(-1), self.side(x), self.right(x).softmax(-1)


@pytest.mark.parametrize("make", [overflowing, LateNaN, TwoOverflows])
def test_the_rules_on_the_red_card_remove_the_nan(page, make):
    model = make()
    with torch.no_grad():
        report = explain(model, X, dtype="fp16", numerics=True)
        page.open(report.to_html())
        card, policy = page.text("#summary .card.bad"), amp_fx.Policy()
        for rule in re.findall(r"\[(\w+=.*?role='fp32')\]", card):
            policy = policy.with_rule(**dict(re.findall(r"(\w+)='(.*?)'", rule)))
        repaired = explain(model, X, dtype="fp16", numerics=True, policy=policy)
    assert policy.rules and repaired.first_nonfinite is None
    assert f"the error is {repaired.error:.1e}" in card
    assert report.first_nonfinite.advice in said(report)


def test_a_rule_that_was_not_tried_is_not_offered(page):
    report = explain(Stack(), X, numerics=True)
    untried = next(culprit for culprit in report.culprits if culprit.remaining is None)
    page.open(dataclasses.replace(report, culprits=(untried,)).to_html())
    page.all(".culprit")[0].click()
    assert "No rule was tried" in page.text("#details") and "role=" not in str(untried)
    assert page.count("#details .copyable") == 0


@pytest.fixture
def offsets():
    model, policy = TwoOffsets(), amp_fx.Policy.named("autocast-cuda")
    with torch.no_grad():
        yield model, explain(model, X, dtype="bf16", numerics=True, policy=policy)


def test_each_culprits_rules_give_the_error_on_its_card(page, offsets, tmp_path):
    model, report = offsets
    assert sorted(len(culprit.needs) for culprit in report.culprits[:2]) == [0, 1]
    page.open(report.to_html())
    for card, culprit in zip(page.all(".culprit"), report.culprits[:2], strict=False):
        card.click()
        page.click("#details summary", "whole policy file")
        policy = saved(tmp_path, copy(page, "#details details button"))
        error = explain(model, X, dtype="bf16", numerics=True, policy=policy).error
        assert f"the error is {error:.1e}" in card.text
        assert ("together" in card.text) == bool(culprit.needs) and culprit.advice in said(report)


def test_copied_rules_name_their_base_and_paste_into_one_file(page, offsets, tmp_path):
    _, report = offsets
    page.open(report.to_html())
    copied = []
    for card in page.all(".culprit")[:2]:
        card.click()
        copied.append(copy(page, "#details .copyable button"))
    assert all(text.endswith("\n") and 'extends = "autocast-cuda"' in text for text in copied)
    assert set(saved(tmp_path, "".join(copied)).rules) == {c.rule for c in report.culprits[:2]}


def test_a_finite_result_that_is_far_off_is_red(page, offsets):
    model, report = offsets
    page.open(report.to_html())
    assert report.error > 0.2 and f"{report.error:.1e}" in page.text("#summary .card.bad")
    assert page.count("#summary .card.low") == page.count(".big.low") == 0
    assert "above the tolerance of 0.05" in said(report) and "No NaN" not in said(report)
    healthy = explain(model, X, dtype="bf16", numerics=True, policy=report.repair.policy)
    page.open(healthy.to_html())
    assert page.count("#summary .card.bad") == 0 and "No NaN" in page.text("#summary .card.low")


def test_the_plot_has_checkpointed_layers_in_the_order_that_they_run(page):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for number, layer in enumerate(self):
                x = checkpoint(layer, x, use_reentrant=False) if number % 2 else layer(x)
            return x

    model = Checkpointed(*(nn.Linear(8, 8) for _ in range(5)))
    page.open(explain(model, X, numerics=True).to_html())
    points = zip(page.all("#depth .point"), page.texts("#depth .point"), strict=True)
    drawn = sorted((float(point.get_attribute("cx")), title) for point, title in points)
    assert [title.split()[0] for _, title in drawn if " linear" in title] == list("01234")


def test_a_tune_page_says_how_the_search_ended_and_keeps_details_in_view(page):
    model = Stack(2)
    result = amp_fx.tune(model, [X], tolerance=1e-9, dtype="fp16", inner="eager", progress=False)
    result = dataclasses.replace(result, error=1.25e-10)
    report = result.report(explain(model, X, numerics=True, policy=result.policy))
    page.open(report.to_html())
    for text in (page.text("#summary"), said(report)):
        assert re.search(r"Tuned for (fp|float)16", text) and "stopped" not in text
        assert re.search(r"Confirmed through the real backend: .* 1.[23]e-10", text)
    page.all(".node.fp32")[0].click()
    bottom = "return arguments[0].getBoundingClientRect().bottom <= innerHeight"
    assert page.browser.execute_script(bottom, page.all("#reason")[0])
    cut_short = dataclasses.replace(result, confirmed=False, stopped="time limit").report()
    page.open(cut_short.to_html())
    for text in (page.text("#summary"), said(cut_short)):
        assert "Not confirmed" in text and "stopped early (time limit)" in text
    assert json.loads(cut_short.to_json())["curve"]["stopped"] == "time limit"


@pytest.mark.parametrize("sharing", ["a break", pytest.param("a region", marks=pytest.mark.long)])
def test_search_finds_every_module_of_a_shared_graph(page, sharing):
    model = Stack(breaks=sharing == "a break")
    for block in model.blocks if sharing == "a region" else ():
        block.__class__ = Region
    page.open(explain(model, X).to_html())
    page.search("blocks.2.down")
    assert page.texts("#results .card") == ["blocks.2.down linear" + "_1" * (sharing != "a break")]
    assert "blocks.2.down" in page.text("#details")


def test_layers_that_are_not_quantized_have_a_card_and_are_not_found_as_int8(page):
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 64))
    with torch.no_grad():
        report = explain(model, torch.randn(2, 8, 64), dtype="int8")
    page.open(report.to_html())
    work = [node for node in report.nodes if node.flops]
    for words, is_quantized in (("int8", True), ("not int8", False)):
        page.search(words)
        found = [text.split()[0] for text in page.texts("#results .card:not(.line)")]
        assert found == [node.module for node in work if node.is_8_bit == is_quantized]
    cards = page.texts(".unquantized")
    assert sum(int(card.split()[0]) for card in cards) == len(found) > 0
    assert all(kept.reason in said(report) for kept in report.summary.unquantized)
    page.all(".unquantized")[0].click()
    assert page.count("#results .card") == report.summary.unquantized[0].nodes


@pytest.mark.parametrize("tool", ["explain", "collect"])
def test_the_checks_repair_is_shown_and_its_policy_gives_the_same_plan(page, tmp_path, tool):
    model, given = TwoOffsets(), amp_fx.Policy().with_rule(op="relu", role="fp32")
    if tool == "explain":
        report = explain(model, X, check=True, policy=given)
    else:
        options = EAGER | {"cost_model": False, "check": True, "policy": given}
        with amp_fx.collect() as seen, pytest.warns(UserWarning, match="first inputs"):
            torch.compile(model, backend="amp_fx", options=options)(X)
        report = seen.report
    page.open(report.to_html())
    for text in (page.text("#summary"), said(report)):
        assert "Repaired: graph_0" in text and "Raised linear in left" in text
    page.click(".finding", "in left")
    assert "self.left(x)" in page.text("#details .here")
    page.click("#summary summary", "check=False")
    policy = saved(tmp_path, copy(page, "#summary details button"))
    assert policy == report.checked_policy and policy.rules[-1] == given.rules[0]
    again = explain(model, X, check=False, policy=policy)
    assert [node.dtype for node in again.nodes] == [node.dtype for node in report.nodes]
    assert [node.dtype for node in linears(again).values()] == ["float32", "bfloat16", "float32"]
    content = json.loads(report.to_json())
    assert content["graphs"][0]["check"]["verdict"] == "repaired"
    assert content["summary"]["checked_policy"]["rules"] == [r.fields() for r in policy.rules]


@pytest.mark.parametrize(
    ("x", "options", "title"),
    [
        (X, {"check": True}, "Passed"),
        (X, {"check": False}, "Not checked:"),
        (torch.zeros(5, 8), {"check": True}, "Not checked yet"),
    ],
)
def test_a_check_that_changed_nothing_says_why(page, x, options, title):
    report = explain(nn.Linear(8, 8), x, **options)
    page.open(report.to_html())
    for text in (page.text(".finding"), said(report)):
        assert title in text and report.graphs[0].check.reason[1:] in text
    assert report.checked_policy == amp_fx.Policy()


def test_what_backward_keeps_is_shown_in_its_format(page):
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU())
    x = torch.randn(1024, 64)
    plain, report = explain(model, x), explain(model, x, save_dtype="int8")
    assert list(plain.summary.saved_bytes) == ["bf16"]
    assert sum(report.summary.saved_bytes.values()) < 0.7 * plain.summary.saved_bytes["bf16"]
    page.open(report.to_html())
    assert re.search(r"Backward keeps \S+ \w+ in int8", page.text("#summary"))
    page.search("gelu")
    assert page.texts(".saved")[0].startswith("[1024, 512] int8, ")
    assert re.search(r"\n  1 +gelu .* int8\n", str(report))
    nodes = json.loads(report.to_json())["graphs"][0]["nodes"]
    assert next(node for node in nodes if node["op"] == "gelu")["saved"][0]["format"] == "int8"
