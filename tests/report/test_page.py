"""The HTML report, in a real browser."""

import dataclasses
import os
import shutil

import pytest
import torch
from torch import nn

import amp_fx
from tests.support.reported import Recurrent, Stack, explain, overflowing

webdriver = pytest.importorskip("selenium.webdriver")
WebDriverWait = pytest.importorskip("selenium.webdriver.support.wait").WebDriverWait

X = torch.linspace(-1, 1, 40).view(5, 8)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,900"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in (*FLAGS.split(), profile, *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, folder):
        self.browser, self.file = browser, folder / "report.html"

    def open(self, html):
        """Returns once the page's script has run, which the driver's own wait does not ensure."""
        self.file.write_text(html, "utf-8")
        self.browser.get(self.file.as_uri())
        loaded = "return document.readyState === 'complete' && location.protocol === 'file:'"
        WebDriverWait(self.browser, 60, 0.05).until(lambda b: b.execute_script(loaded))

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def count(self, selector):
        return self.browser.execute_script(f"return document.querySelectorAll('{selector}').length")

    def text(self, selector):
        return self.all(selector)[0].text

    def click(self, selector, text):
        next(element for element in self.all(selector) if text in element.text).click()

    def search(self, words):
        self.all("#search")[0].send_keys(words, webdriver.Keys.ENTER)


@pytest.fixture
def page(browser, tmp_path):
    """A blank tab, so that no test can see the page or the frame of the one before."""
    first = browser.current_window_handle
    browser.switch_to.new_window("tab")
    yield Page(browser, tmp_path)
    log = browser.get_log("browser")
    browser.close()
    browser.switch_to.window(first)
    assert log == []  # no error, and no request that the page refused


def test_the_graph_is_coloured_folded_and_leads_to_reason_and_source(page):
    policy = amp_fx.Policy().with_rule(module="head", role="fp32", reason="it is sensitive")
    page.open(explain(Stack(8), X, policy=policy).to_html())
    assert page.text(".big") == "98.5%"
    assert page.browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert (page.count(".group"), page.count(".group.open"), page.count(".node.low")) == (8, 1, 3)
    low, fp32 = (page.all(f".node.{tone} > .box")[0] for tone in ("low", "fp32"))
    assert low.value_of_css_property("fill") != fp32.value_of_css_property("fill")
    page.click(".group > text", "blocks.1")
    assert page.count(".node.low") == 6
    page.click(".node.fp32", "head")
    assert page.text("#reason") == "it is sensitive"
    assert "self.head(x)" in page.text("#details .here")
    page.search("blocks.6.down")
    assert page.text(".selected").startswith("down: linear")
    assert "blocks.6.down (Linear)" in page.text("#details")
    page.click("#tabs button", "diff")
    assert ".to(torch.bfloat16)" in page.text("#code .added:nth-child(n+4)")


def test_numerics_are_plotted_and_the_page_opens_at_the_fault(page):
    report = explain(overflowing(), X, dtype="fp16", numerics=True)
    page.open(report.to_html())
    assert page.count("#depth .point") == sum(node.kind == "compute" for node in report.nodes)
    assert "blocks.1.down" in page.text("#summary .card.bad")
    assert page.text(".node.bad.selected").startswith("down: linear")
    page.all("#depth .point")[0].click()
    assert "blocks.0.up" in page.text("#details")


def test_uncaptured_code_and_other_graphs_are_shown(page):
    page.open(explain(nn.Sequential(Recurrent(), Stack(1, breaks=True)), X).to_html())
    page.click("#summary .card", "nn.LSTM")
    assert "self.lstm(x)" in page.text("#details .here")
    page.search("1.blocks.0.down")
    assert page.all("#graphs")[0].get_attribute("value") == "graph_2"


def test_names_reasons_and_source_lines_stay_text(page):
    markup = "</script><b id=made>x</b><!--{data}"

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"<i id=made>": nn.Linear(8, 8)})

        def forward(self, x):
            return self.parts["<i id=made>"](x)  # </script><u id=made>

    policy = amp_fx.Policy().with_rule(op="linear", role="low", reason=markup)
    page.open(explain(Odd(), X, policy=policy.with_rule(module=markup, role="fp32")).to_html())
    page.search("linear")
    assert page.text("#reason") == markup
    assert "parts.<i id=made>" in page.text(".selected")
    assert "# </script><u id=made>" in page.text("#details .here")
    assert markup in page.text("#summary")
    assert page.count("#made") == 0


def test_a_curve_is_plotted_without_a_graph(page):
    errors = (0, 1e-4, 1e-2, float("nan"))
    points = [
        {"error": e, "speedup": 1 + n, "share": n / 3, "label": f"step {n}", "chosen": n == 1}
        for n, e in enumerate(errors)
    ]
    page.open(amp_fx.Report().with_curve(points, tolerance=5e-4).to_html())
    across = [float(point.get_attribute("cx")) for point in page.all("#curve .point")]
    assert across[0] < across[1] < float(page.all(".limit")[0].get_attribute("x1")) < across[2]
    assert (page.count(".point.chosen"), page.count(".point.bad")) == (1, 1)
    assert "step 1" in page.text("#plots")


def test_it_renders_in_a_notebooks_frame(page):
    page.open(explain(Stack(1), X)._repr_html_())
    page.browser.switch_to.frame(0)
    assert (page.text(".big"), page.count(".node.low")) == ("100.0%", 4)


@pytest.mark.parametrize(
    "module_of", [lambda n: "", lambda n: f"layers.{n // 50}.part{n % 50 // 9}"]
)
def test_few_of_5000_nodes_are_drawn_at_a_time(page, module_of):
    report = explain(Stack(1), X)
    linear = next(node for node in report.nodes if node.op == "linear")
    nodes = [
        dataclasses.replace(
            linear,
            name=f"n{n}_",
            module=module_of(n),
            inputs=(f"n{n - 1}_", f"n{n - 7}_")[: n // 7],
        )
        for n in range(5000)
    ]
    graph = dataclasses.replace(report.graphs[0], nodes=tuple(nodes), casts=())
    page.open(dataclasses.replace(report, graphs=(graph,)).to_html())
    assert 0 < page.count(".item") < 50
    page.search("n4321_")
    assert "n4321_" in page.text("#details")
    assert page.count(".selected") == 1
    assert page.count(".item") < 150
