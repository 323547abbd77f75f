"""Like blocks share their compiled code, and compute what the whole graph would."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_fx
from amp_fx.regional import cuts, program
from amp_fx.regional.cuts import FEWEST_NODES
from amp_fx.regional.program import FEWEST_SAVED
from tests.support import BF16, FP32, PINNED, Kernels, assert_rounded, error, matrix_dtypes
from tests.support.slices import long, sliced

WIDTH, DEPTH = 32, 5
OPTIONS = PINNED | {"cost_model": False, "check": False}
SHARED = [1, DEPTH - 1, 1]  # the first block goes with the model's start
LATER = [1, 1, DEPTH - 2, 1]  # and the second gets another kind of input than the rest


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm = body, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("state", torch.zeros(WIDTH))
        self.factor = 0.5

    def mlp(self, x):
        return self.down(F.gelu(self.up(self.norm(x)))) * self.factor

    def forward(self, x, side):
        return self.body(self, x, side)


class Stack(nn.Module):
    def __init__(self, body, depth=DEPTH, side=lambda x: x.cos()):
        super().__init__()
        self.blocks, self.side = nn.ModuleList(Block(body) for _ in range(depth)), side

    def forward(self, x):
        side, states = self.side(x), []
        for block in self.blocks:
            states.append(x := block(x, side))
        return x.tanh(), *states


def residual(block, x, side):
    return x + block.mlp(x + side)


def writes_a_buffer(block, x, side):
    block.state.add_(x.detach().mean((0, 1)))
    return x + block.mlp(x + block.state)


def writes_the_stream(block, x, side):
    x = x * 1 if x.is_leaf else x
    x += block.mlp(x * 1)
    return x


def writes_what_all_read(block, x, side):
    side[:, 0] += 0.1
    return x + block.mlp(x + side)


def without_gradients(block, x, side):
    with torch.no_grad():
        return x + block.mlp(x)


def checkpointed(block, x, side):
    return checkpoint(residual, block, x, side, use_reentrant=False)


def transposed(block, x, side):
    return (x.transpose(0, 1) + block.mlp(x.transpose(0, 1) * 2)).transpose(0, 1)


def with_a_float32_part(block, x, side):
    with torch.autocast("cpu", enabled=False):
        side = side @ side.mT @ side / 100
    return x + block.mlp(x + side)


def step(model, x, **options):
    """The outputs, the gradients and the buffers after a call of a copy of `model`."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_(torch.is_grad_enabled())
    run = torch.compile(model, backend="amp_fx", options=OPTIONS | options) if options else model
    outputs = run(x)
    if outputs[0].requires_grad:
        torch.autograd.backward(outputs, [each.detach() for each in outputs])
    return outputs, [t.grad for t in (x, *model.parameters())], [*model.buffers()]


def assert_as_whole(model, x):
    got, whole = step(model, x, regional=True), step(model, x, regional=False)
    assert error(got, whole) < 1e-6
    return got


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (residual, SHARED),
        (writes_a_buffer, SHARED),
        (checkpointed, [1, DEPTH - 2, 1]),
        (transposed, LATER),
        (with_a_float32_part, SHARED),
        (without_gradients, LATER),
        (writes_the_stream, None),
        (writes_what_all_read, None),
    ],
)
def test_pieces_compute_what_the_whole_graph_does(body, want, splits, no_codegen):
    model, x = Stack(body, side=lambda x: x.detach().cos()), torch.randn(2, 5, WIDTH)
    assert_rounded(assert_as_whole(model, x), step(model, x))
    assert splits == [want]


@pytest.mark.parametrize(
    "side",
    [
        lambda x: x.cos()[:, :1].expand_as(x),
        lambda x: torch.cat([x, x], -1)[..., 3 : 3 + WIDTH],
        lambda x: x.contiguous(),
    ],
    ids=["expanded", "sliced", "input"],
)
def test_views_reach_every_block(side, splits, no_codegen):
    with torch.inference_mode():
        assert_as_whole(Stack(residual, side=side), torch.randn(2, 5, WIDTH))
    assert splits in ([SHARED], [LATER])


def test_an_alias_of_a_written_input_keeps_the_graph_whole(splits, no_codegen):
    model = Stack(lambda block, x, side: writes_a_buffer(block, x + side, side))
    for block in model.blocks:
        block.state = model.blocks[0].state

    def run(x):
        side = model.blocks[0].state.contiguous()
        for block in model.blocks:
            x = block(x, side)
        return x

    x = torch.randn(2, 5, WIDTH)
    with torch.no_grad():
        want = run(x)
        model.blocks[0].state.zero_()
        assert_rounded(torch.compile(run, backend="amp_fx", options=OPTIONS)(x), want)
    assert splits == [None]


def test_the_callers_autocast_holds_in_and_after_every_piece(splits, no_codegen):
    with torch.autocast("cpu"):
        assert_as_whole(Stack(residual), torch.randn(2, 5, WIDTH))
        assert torch.is_autocast_enabled("cpu")
    assert splits == [SHARED]


def test_a_rule_for_one_block_holds_for_it_alone(splits, no_codegen):
    policy = amp_fx.Policy(rules=[amp_fx.Rule(module="blocks.5.up", role="fp32")])
    options = OPTIONS | {"policy": policy}
    model = torch.compile(Stack(residual, 8), backend="amp_fx", options=options)
    with torch.no_grad():
        model(x := torch.randn(2, 5, WIDTH))
        assert matrix_dtypes(model, x) == [FP32 if at == 10 else BF16 for at in range(16)]
    assert splits == [[1, 6, 1, 1]]


def test_blocks_that_differ_in_a_constant_or_a_gradient_do_not_share(splits, no_codegen):
    model = Stack(residual, 8)
    model.blocks[2].factor = -0.5
    model.blocks[6].up.weight.requires_grad_(False)
    x = torch.randn(2, 5, WIDTH)
    assert_rounded(step(model, x, regional=True), step(model, x))
    assert splits == [[1, 5, 1, 1, 1]]


def test_a_guard_on_one_blocks_size_guards_them_all(splits, no_codegen, monkeypatch):
    """Inductor adds such guards, as for 32-bit indices."""
    backend = amp_fx.compat.inductor_backend

    class Guarding(backend):
        def __call__(self, gm, inputs):
            bounded = [at for at, n in enumerate(inputs) if isinstance(n, torch.SymInt) and n < 10]
            compiled = super().__call__(gm, inputs)

            def run(*args):
                assert all(args[at] < 10 for at in bounded)
                return compiled(*args)

            return run

    monkeypatch.setattr(amp_fx.compat, "inductor_backend", Guarding)
    model = Stack(lambda block, x, past: x + block.mlp(x + past.mean(0)))

    def decode(x, pasts):
        for block, past in zip(model.blocks, pasts, strict=True):
            x = block(x, past)
        return x

    compiled = torch.compile(decode, backend="amp_fx", options=OPTIONS)
    x, pasts = torch.randn(2, WIDTH), [torch.randn(5, WIDTH) for _ in range(DEPTH)]
    for each in pasts:
        torch._dynamo.maybe_mark_dynamic(each, 0)
    for length, graphs in ((5, 1), (7, 1), (20, 2)):
        pasts[3] = pasts[3] if length == 5 else torch.randn(length, WIDTH)
        with torch.no_grad():
            assert_rounded(compiled(x, pasts), decode(x, pasts))
        assert len(splits) == graphs
    assert splits[0] == SHARED


@pytest.mark.parametrize(("depth", "want"), [(DEPTH, None), (17, [1, 3, 1])])
def test_small_blocks_go_together_or_stay_whole(depth, want, splits, no_codegen, monkeypatch):
    monkeypatch.setattr(program, "FEWEST_SAVED", FEWEST_SAVED)
    monkeypatch.setattr(cuts, "FEWEST_NODES", FEWEST_NODES)
    model, x = Stack(residual, depth), torch.randn(2, 5, WIDTH)
    with torch.no_grad():
        assert_rounded(step(model, x, regional=True), step(model, x))
    assert splits == [want]


@pytest.mark.parametrize("options", [{"regional": False}, {"triton.cudagraphs": True}])
def test_some_options_keep_the_graph_whole(options, splits, no_codegen):
    with torch.no_grad():
        step(Stack(residual), torch.randn(2, 5, WIDTH), **options)
    assert splits == []


def test_inductor_compiles_one_block_and_reports_each(splits):
    model, x = Stack(residual), torch.randn(2, 5, WIDTH)
    counts = torch._dynamo.utils.counters["aot_autograd"]
    before = counts["total"]
    with amp_fx.collect() as collected:
        got = step(model, x, save_dtype="int8")
    assert_rounded(got, step(model, x))
    assert counts["total"] - before == 3 and splits == [SHARED]
    ups = [node for node in collected.report.nodes if node.module.endswith(".up") and node.saved]
    assert [node.module for node in ups] == [f"blocks.{at}.up" for at in range(DEPTH)]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it has wrappers that must stay")
@torch.no_grad()
@pytest.mark.parametrize(("body", "wrapped"), [(residual, 1), long(writes_a_buffer, 6)])
def test_pieces_that_only_compute_are_called_without_wrappers(body, wrapped, splits):
    plain = copy.deepcopy(model := Stack(body))
    run = torch.compile(model, backend="amp_fx", options=OPTIONS, dynamic=False)
    for _ in range(3):
        x = torch.randn(2, 5, WIDTH)
        with torch.profiler.profile() as profile:
            got = run(x)
        assert_rounded((got, [*model.buffers()]), (plain(x), [*plain.buffers()]))
    calls = [event for event in profile.events() if "Call CompiledFxGraph" in event.name]
    assert splits == [SHARED] and len(calls) == wrapped


BODIES = [residual, writes_a_buffer, checkpointed, transposed, with_a_float32_part]


@pytest.mark.parametrize("seed", sliced(range(40), {0}))
def test_random_stacks_at_several_sizes(seed, splits, no_codegen):
    rng = random.Random(seed)
    model, pattern = Stack(residual, 7), rng.choices(BODIES, k=rng.randint(1, 2))
    for at, block in enumerate(model.blocks):
        block.body = pattern[at % len(pattern)]
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend="amp_fx", options=OPTIONS)
    for _ in range(3):
        x = torch.randn(rng.randint(2, 4), rng.randint(2, 9), WIDTH)
        results = []
        for run, owner in ((compiled, model), (reference, reference)):
            outputs = run(x)
            weights = [*owner.parameters()]
            results.append((outputs, torch.autograd.grad(outputs[0].square().sum(), weights)))
        assert_rounded(*results, tolerance=5e-2)
    assert splits and all(splits)


class Tied(Stack):
    def __init__(self, head, **keywords):
        super().__init__(residual)
        self.embedding, self.head = nn.Embedding(40, WIDTH, **keywords), head

    def forward(self, ids):
        first, *states = super().forward(self.embedding(ids.view(-1, ids.shape[-1])))
        return self.head(first, self.embedding.weight), states[1]


@pytest.mark.parametrize(
    ("head", "keywords", "output", "is_merged"),
    [
        (F.linear, {"padding_idx": -38}, 0, True),
        (F.linear, {}, 1, True),  # the head gets no gradient
        (F.linear, {"scale_grad_by_freq": True}, 0, False),
        (lambda x, table: x.mean((0, 1)) + table, {}, 0, False),  # it passes the caller's on
    ],
)
def test_a_tied_embeddings_gradient(head, keywords, output, is_merged, splits, no_codegen):
    model, ids = Tied(head, **keywords), torch.randint(5, (2, 9))
    compiled = torch.compile(model, backend="amp_fx", options=OPTIONS)
    got, want = compiled(ids)[output], model(ids)[output]
    probe = torch.randn_like(want)
    given, table = probe.clone(), model.embedding.weight
    with Kernels() as kernels:
        gradient = torch.autograd.grad(got, table, given)
    assert_rounded(gradient, torch.autograd.grad(want, table, probe))
    assert torch.equal(given, probe) and splits == [SHARED]
    assert ("embedding_dense_backward" not in kernels.calls) == is_merged
