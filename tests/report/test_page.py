"""The HTML report, in a real browser."""

import dataclasses
import os
import re
import runpy
import shutil

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from tests.support.reported import Block, Recurrent, Stack, explain, overflowing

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
        self.all("#search")[0].clear()
        self.all("#search")[0].send_keys(words, webdriver.Keys.ENTER)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)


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


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.long)])
def test_it_holds_no_other_line_and_no_folder(tmp_path, kernels):
    (folder := tmp_path / "private folder").mkdir()
    (file := folder / "model.py").write_text(
        'TOKEN = "secret"\ndef project(x):\n    print(end="")\n    return x @ x.T\nKEY = "secret"\n'
    )
    project = runpy.run_path(str(file), run_name="__main__")["project"]
    text = explain(project, X, numerics=True, show_kernels=kernels).to_html()
    assert "return x @ x.T" in text and "model.py:4" in text
    hidden = ("secret", "private folder", str(tmp_path.parent), torch.__path__[0], "torchinductor_")
    assert [each for each in hidden if each in text] == []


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


def test_a_tune_result_gives_its_rules_its_metric_and_an_estimate(page, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    result = amp_fx.tune(
        model, [X], tolerance=1e-9, metric="kl", dtype="bf16", inner="eager", progress=False
    )
    page.open(result.to_html())
    page.click(".copyable button", "Copy")
    copied = page.browser.execute_script("return getSelection().toString()")
    (tmp_path / "copied.toml").write_text(copied)
    assert result.policy.rules and amp_fx.Policy.load(tmp_path / "copied.toml") == result.policy
    assert "KL divergence" in page.text("#curve")
    assert "estimate" in page.text("#plots") and "not timed" in page.text("#plots")


@torch.compiler.disable
def matmul(x):
    return x @ x.T


@torch.compiler.disable
def logarithm(x):
    return x.log()


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (lambda x: logarithm(x @ x.T), "outside the graphs, the result of log is NaN"),
        (lambda x: logarithm(x + 1e-3 * x @ x.T @ x).nan_to_num(), "the result of log is NaN"),
        pytest.param(lambda x: logarithm(x + 0) @ x.T, "of log is NaN", marks=pytest.mark.long),
        (lambda x: matmul(x), "Dynamo captured no graph"),
    ],
)
def test_what_happens_outside_the_graphs_gets_a_warning(page, program, said):
    report = explain(program, X, numerics=True)
    page.open(report.to_html())
    assert said in page.text("#summary .card.bad") and said in " ".join(str(report).split())
    assert "No NaN" not in page.text("#summary") + str(report)
    if report.graphs:
        page.all("#summary .card.bad")[0].click()
        assert "return x.log()" in page.text("#details .here")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.lstm, self.head = Block(False), nn.LSTM(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.before(x)
        x, _ = self.lstm(x)
        return self.head(x)


def test_an_lstm_has_the_breaks_that_dynamo_has(page):
    page.open(explain(Tagger(), X).to_html())
    real = [r.user_stack[-1].lineno for r in torch._dynamo.explain(Tagger())(X).break_reasons]
    breaks = [card for card in page.texts(".uncaptured") if card.startswith("graph break")]
    assert [int(re.search(r"\.py:(\d+)", card)[1]) for card in breaks] == real
    (eager,) = [card for card in page.texts(".uncaptured") if "in head" in card]
    assert eager.startswith("skipped function")


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.mark.parametrize("sharing", ["a break", pytest.param("a region", marks=pytest.mark.long)])
def test_a_nan_in_a_shared_graph_is_shown_in_its_own_block(page, sharing):
    model = overflowing(breaks=sharing == "a break")
    for block in model.blocks if sharing == "a region" else ():
        block.__class__ = Region
    with torch.no_grad():
        report = explain(model, X, dtype="fp16", numerics=True)
    page.open(report.to_html())
    assert "blocks.1.down" in page.text("#summary .card.bad")
    assert "blocks.1.down (Linear)" in page.text("#details")
    assert report.culprits[0].module == "blocks.1.down"
    if sharing == "a break":
        marked = page.texts("#depth .hollow")
        assert marked[0].startswith("blocks.1.down") and "blocks.0" not in "".join(marked)


@pytest.mark.parametrize("breaks", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_nan_weight_is_named(page, breaks):
    model = Stack(breaks=breaks)
    model.blocks[1].down.weight.data[3, 2] = float("nan")
    page.open(explain(model, X, numerics=True).to_html())
    assert "the weight blocks.1.down.weight is already NaN" in page.text("#summary .card.bad")
    assert "self.down(hidden)" in page.text("#details .here")


@pytest.fixture(scope="module")
def gpt2():
    config = transformers.GPT2Config(n_embd=8, n_layer=11, n_head=2, vocab_size=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        return explain(model, torch.arange(4)[None], kwargs={"use_cache": False}).to_html()


@pytest.mark.long
@pytest.mark.parametrize("tab", ["diff", "before", "after"])
def test_the_code_of_gpt2_has_short_names_and_wraps(page, gpt2, tab):
    page.open(gpt2)
    page.click("#tabs button", tab)
    (code,) = page.texts("#code")
    assert "transformer_h_10_mlp_c_fc_weight" in code and "_modules_" not in code
    assert max(map(len, re.findall(r"\w+", code))) < 50
    pane = page.all("#code")[0]
    assert pane.get_property("scrollWidth") <= pane.get_property("clientWidth")


def test_search_gives_the_best_match_first_and_reads_the_code(page):
    model = nn.Sequential()
    for name in ("up_2", "blocks.10", "blocks.1", "up"):
        parent, _, last = name.rpartition(".")
        if parent and not hasattr(model, parent):
            model.add_module(parent, nn.Sequential())
        model.get_submodule(parent).add_module(last, Block(False) if parent else nn.Linear(8, 8))
    page.open(explain(model, X).to_html())
    for words, module in [("up", "up"), ("blocks.1", "blocks.1"), ("1.down", "blocks.1.down")]:
        page.search(words)
        assert page.texts("#details dd")[0].startswith(f"{module} (")
    page.search("self.down(hidden)")
    assert "self.down(hidden)" in page.text("#details .here")
    page.search("blocks_1_down_weight.to(")
    assert page.text("#code .found").endswith("= blocks_1_down_weight.to(torch.bfloat16)")


def test_a_card_lists_the_nodes_that_it_counts(page):
    def program(x):
        x = (x @ x.T).exp().exp().cumsum(0) + x.sum().float()
        for _ in range(55):
            x = x.log()
        return (x @ x).relu() + x.sin()

    policy = amp_fx.Policy().with_rule(
        source=f"test_page.py:{program.__code__.co_firstlineno + 4}", role="fp32"
    )
    report = explain(program, X, policy=policy)
    page.open(report.to_html())
    cards = page.all("#summary .card.fp32")
    assert len(cards) == len(report.summary.fp32) > 2
    for card, kept in zip(cards, report.summary.fp32, strict=True):
        card.click()
        assert int(card.text.split()[0]) == page.count("#results .card") == kept.nodes


def test_what_is_not_finite_has_a_mark_in_each_plot(page):
    report = explain(overflowing(), X, dtype="fp16", numerics=True)
    bad = sum(node.kind == "compute" and node.numerics.nonfinite > 0 for node in report.nodes)
    points = [{"error": error, "speedup": 2} for error in (1e-3, float("inf"), float("nan"))]
    page.open(report.with_curve(points).to_html())
    assert page.count("#curve .nonfinite") == 2
    for measure in ("error", "largest value"):
        page.click("#plots option", measure)
        assert page.count("#depth .nonfinite") == bad > 0
    heights = [
        [float(p.get_attribute("cy")) for p in page.all(f"#depth .point{kind}")]
        for kind in (".hollow", ":not(.hollow)")
    ]
    assert max(heights[0]) < min(heights[1])


@pytest.mark.long
def test_each_checkpointed_body_has_its_own_kernels(page):
    a, b = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def program(x):
        x = checkpoint(lambda x: a(x).softmax(-1), x, use_reentrant=False)
        return checkpoint(lambda x: b(x).tanh(), x, use_reentrant=False)

    report = explain(program, X, kernels=True)
    page.open(report.to_html())
    for body, own, other in [(0, "softmax", "tanh"), (1, "tanh", "softmax")]:
        page.search(own)
        assert page.all("#graphs")[0].get_attribute("value") == f"graph_0/wrap_body_{body}"
        (cast,) = [text for text in page.texts("#details p") if "bf16 \u2192 fp32" in text] or [""]
        assert other not in cast
        assert own in "".join(page.texts("#details dd")[-2:])
        forward = [k for k in report.graphs[1 + body].kernels if k.phase == "forward"]
        assert sum("linear" in kernel.nodes for kernel in forward) == 1


def test_a_culprit_leads_to_its_node_and_a_rule_to_copy(page):
    page.open(explain(overflowing(), X, dtype="fp16", numerics=True).to_html())
    page.search("head")
    page.all("#summary .culprit")[0].click()
    assert "blocks.1.down (Linear)" in page.text("#details")
    assert '[[rule]]\nmodule = "blocks.1.down"' in page.text("#details .copyable pre")


def test_quantized_work_has_its_own_share_and_colour(page):
    policy = amp_fx.Policy().with_rule(module="0", role="low", dtype="int8")
    model = nn.Sequential(nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 64), nn.Linear(64, 384))
    with torch.no_grad():
        report = explain(model, torch.randn(8, 64), policy=policy, numerics=True)
    if not report.summary.eight_bit_flops:
        pytest.skip("this CPU has no int8 path")
    page.open(report.to_html())
    assert page.text("#headline").endswith("is lowered: 25.0% to int8, 75.0% to 16 bits")
    assert (
        page.text(".node.quantized").endswith("int8")
        and page.all(".key.quantized")[0].is_displayed()
    )
    page.all(".node.quantized")[0].click()
    assert "int8, with a scale for each row" in page.text("#details")
    assert page.text("#reason") == "a rule asks for int8"
    assert re.search(r"\n  0 +linear +int8->bf16", str(report))
    assert "25.0% to int8" in str(report).splitlines()[0]
    assert (report.culprits[0].module, report.culprits[0].cause) == ("0", "rounding to int8")
