"""A mask that is proven to be only causal becomes is_causal, and every other keeps its meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import amp_fx
from tests.support import BF16, FP32, Graphs, Kernels, compiled, error, matrix_dtypes, planned
from tests.support.slices import long, sliced
from tests.sweeps.architectures import DECODERS, build

SDPA = "scaled_dot_product_attention"
EXACT = amp_fx.Policy().with_rule(role="fp32")
CAUSAL, NO_MASK, MASKED = (True, False), (False, False), (False, True)
STORED = torch.ones(64, 64, dtype=torch.bool).tril()


class Attention(TorchDispatchMode):
    """Records what each fused forward kernel gets: is_causal and a mask, and the key's heads."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.masks, self.key_heads = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__.startswith("_scaled_dot_product") and "backward" not in func.__name__:
            self.masks.append((args[4:5] == (True,), kwargs.get("attn_mask") is not None))
            self.key_heads.append(args[1].shape[1])
        return func(*args, **kwargs)


def operands(queries=6, keys=None, key_heads=4):
    sizes = ((4, queries), *[(key_heads, keys or queries)] * 2)
    return [torch.randn(2, heads, length, 8, requires_grad=True) for heads, length in sizes]


def checked(run, program, *inputs, leaves=None):
    """Compare the result and the gradients with eager mode's, and return what attention got."""
    with Attention() as seen:
        got = run(*inputs)
    want, probe = program(*inputs), torch.randn_like(got)
    leaves = leaves or [each for each in inputs if each.requires_grad]
    gradients = [torch.autograd.grad(x, leaves, probe, materialize_grads=True) for x in (got, want)]
    assert error(got, want) < 1e-5 and error(*gradients) < 1e-4
    return seen


def masked_by(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q.size(2), k.size(2)))


def lowest():
    return torch.finfo(FP32).min  # under dynamic=True, a global float would be an input


def ones(*sizes):
    return torch.ones(sizes, dtype=torch.bool)


def distance(n, m):
    return torch.arange(n)[:, None] - torch.arange(m)


def window(size):
    return lambda n, m: (distance(n, m) >= 0) & (distance(n, m) < size)


def filled_in_place(n, m):
    mask, index = torch.full((n, m), lowest()), torch.arange(m)
    mask.masked_fill_(index < (index + 1).view(n, 1), 0)
    return mask[None, None].expand(2, 1, n, m)


def multiplied_in_place(n, m):
    mask = torch.full((n, m), lowest())
    mask *= torch.arange(m) > torch.arange(n).reshape(-1, 1)
    return mask


def packed(positions):
    def mask(n, m):
        ids = positions(n).expand(2, -1)
        sequence = (torch.diff(ids, prepend=ids[:, :1] - 1, dim=-1) != 1).cumsum(-1)
        batch, index = torch.arange(2)[:, None, None, None], torch.arange(n)
        return (sequence[batch, index[:, None]] == sequence[batch, index]) & ones(n, m).tril()

    return mask


def written(write):
    def mask(n, m):
        result = ones(n, m).tril()
        write(result)
        return result

    return mask


def narrowed_through_a_view(mask):
    view = mask[None]
    view &= distance(*mask.shape) < 2


PROVEN = {
    "tril": lambda n, m: ones(n, m).tril(),
    "not_triu": lambda n, m: ~torch.triu(torch.ones(n, m), diagonal=1).bool(),
    "transposed": lambda n, m: ones(m, n).triu().T,
    "aranges": lambda n, m: torch.arange(5, m + 5)[None] <= torch.arange(n).unsqueeze(1) + 5,
    "subsequent": lambda n, m: nn.Transformer.generate_square_subsequent_mask(n),
    "where": lambda n, m: torch.where(distance(n, m) < 0, torch.tensor(lowest()), 0.0),
    "inverted": lambda n, m: (1.0 - torch.ones(n, m).tril()) * lowest(),
    "log": lambda n, m: torch.ones(n, m).tril().log(),
    "sliced": lambda n, m: ones(1, 1, n + 3, m + 3).tril()[:, :, 2 : n + 2, 2 : m + 2],
    "filled_in_place": filled_in_place,
    "multiplied_in_place": multiplied_in_place,
    "wide_window": window(100),
    "one_sequence": packed(torch.arange),
}
OTHERS = {
    "one_more": lambda n, m: ones(n, m).tril(1),
    "one_fewer": lambda n, m: ones(n, m).tril(-1) | (distance(n, m) == -1),
    "reversed": lambda n, m: ones(n, m).triu(),
    "added_ones": lambda n, m: torch.ones(n, m).tril(),
    "finite_fill": lambda n, m: torch.full((n, m), -1e9).triu(1),
    "window": window(3),
    "prefix": lambda n, m: ones(n, m).tril() | (torch.arange(m) < 2),
    "by_head": lambda n, m: distance(n, m) + torch.arange(4)[:, None, None] >= 0,
    "two_sequences": packed(lambda n: torch.arange(n) % 3),
    "stepped_positions": packed(lambda n: torch.arange(n) * 2),
    "stored": lambda n, m: STORED[:n, :m],
    "set_item": written(lambda mask: mask.__setitem__((0, 1), True)),
    "filled_row": written(lambda mask: mask[0].fill_(True)),
    "filled_data": written(lambda mask: mask.data[0].fill_(True)),
    "transposed_in_place": written(lambda mask: mask.t_()),
    "written_view": written(narrowed_through_a_view),
}


@pytest.mark.parametrize("dynamic", [False, long(True)])
@pytest.mark.parametrize("name", PROVEN)
def test_a_causal_mask_becomes_is_causal_and_is_not_computed(name, dynamic):
    program, graphs = masked_by(PROVEN[name]), Graphs()
    run = compiled(program, dynamic=dynamic, inner=graphs, policy=EXACT)
    for length in (6, 9)[: 1 + dynamic]:
        assert checked(run, program, *operands(length)).masks == [CAUSAL]
    (decision,) = graphs.decisions(SDPA)
    assert "is_causal replaces it" in decision.reason
    with Kernels() as kernels:
        run(*operands())
    assert not {"arange", "ones", "full"} & kernels.calls.keys()


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_mask_stays(name):
    program = masked_by(OTHERS[name])
    run = compiled(program, inner=(graphs := Graphs()), policy=EXACT)
    checked(run, program, *operands())
    (decision,) = graphs.decisions(SDPA)
    assert "its mask" not in decision.reason


def test_a_mask_counts_as_it_is_when_attention_reads_it():
    def program(q, k, v):
        mask = ones(6, 6)
        first = F.scaled_dot_product_attention(q, k, v, mask)
        second = F.scaled_dot_product_attention(first, k, v, mask.tril_())
        mask &= distance(6, 6) < 2
        return F.scaled_dot_product_attention(second, k, v, mask)

    seen = checked(compiled(program, policy=EXACT), program, *operands())
    assert seen.masks == [NO_MASK, CAUSAL, MASKED]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "is_cached", "expected"),
    [(3, 7, True, MASKED), (1, 7, True, NO_MASK), (3, 7, False, CAUSAL), (7, 3, False, CAUSAL)],
)
def test_is_causal_aligns_at_the_top_left(queries, keys, is_cached, expected, dynamic):
    program = masked_by(lambda n, m: distance(n, m) + (m - n if is_cached else 0) >= 0)
    run = compiled(program, dynamic=dynamic, policy=EXACT)
    assert checked(run, program, *operands(queries, keys)).masks == [expected]


def test_a_length_that_outgrows_the_window_compiles_once_more():
    program, graphs = masked_by(window(12)), Graphs()
    run = compiled(program, dynamic=True, inner=graphs, policy=EXACT)
    for length in (6, 12, 13, 20, 30):
        expected = CAUSAL if length <= 12 else MASKED
        assert checked(run, program, *operands(length)).masks == [expected]
    assert len(graphs) == 2


def test_no_guard_narrows_a_range_that_the_user_gave():
    program, inputs = masked_by(window(12)), operands()
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 2, min=2, max=40)
    assert checked(compiled(program, policy=EXACT), program, *inputs).masks == [MASKED]


def in_float32(q, k, v):
    with torch.autocast("cpu", enabled=False):
        return masked_by(PROVEN["tril"])(q, k, v)


@pytest.mark.parametrize(
    ("program", "policy"),
    [
        (in_float32, "default"),
        (masked_by(PROVEN["tril"]), "autocast"),
        (masked_by(PROVEN["tril"]), amp_fx.Policy().with_rule(op=SDPA, role="keep")),
    ],
)
def test_attention_that_is_kept_or_follows_autocast_stays_as_traced(program, policy):
    with Attention() as seen:
        compiled(program, policy=policy)(*operands())
    assert seen.masks == [MASKED]


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_causal_attention_runs_in_16_bits_with_the_traced_strides(dtype):
    def program(q, k, v):  # a mask of three dimensions gets the math kernel, which is contiguous
        q, k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, ones(1, 6, 6).tril())

    run = compiled(program, cost_model=False)
    inputs = [each.to(dtype) for each in operands()]
    assert matrix_dtypes(run, *inputs) == [BF16]
    got, want = run(*inputs), program(*inputs)
    assert error(got, want) < 2e-2 and got.stride() == want.stride()


MANUAL = {
    "added": lambda s, n: s + PROVEN["where"](n, n),
    "filled": lambda s, n: s.masked_fill(ones(n, n).triu(1), -math.inf),
    "selected": lambda s, n: torch.where(ones(n, n).tril(), s, lowest()),
    "both": lambda s, n: s.masked_fill(torch.ones(n, n).tril() == 0, lowest()) + torch.zeros(n),
}


def manual(mask):
    return lambda q, k, v: mask(q @ k.mT / 4, q.size(2)).softmax(-1) @ v


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("name", MANUAL)
def test_manual_attention_is_fused_with_is_causal(name, target):
    program = manual(MANUAL[name])
    run, _ = planned(program, dynamic=name == "added", policy=EXACT, target=target)
    assert checked(run, program, *operands()).masks == [CAUSAL]


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_a_key_whose_score_a_fill_replaces_does_not_reach_earlier_rows(value):
    program, (q, k, v) = manual(MANUAL["filled"]), operands()
    # Whether a sum of several huge terms overflows depends on the order in which this CPU adds.
    k.data[:, :, 4, : 1 if math.isfinite(value) else None] = value
    got, want = planned(program, policy=EXACT)[0](q, k, v), program(q, k, v)
    assert error(got[:, :, :4], want[:, :, :4]) < 1e-5
    assert torch.equal(got.isnan(), want.isnan())


def in_a_body(wrap, masks):
    def layer(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask[..., : k.size(2)]).sin()

    layer = wrap(layer)

    def program(q, k, v):
        for mask in masks:
            q = layer(q, k, v, mask(q.size(2), k.size(2)))
        return q

    return program


def checkpointed(layer):
    return lambda *args: checkpoint(layer, *args, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, long(True)])
@pytest.mark.parametrize("wrap", [checkpointed, torch.compiler.nested_compile_region])
def test_each_call_of_a_body_gets_the_proof_of_its_own_mask(wrap, dynamic):
    program = in_a_body(wrap, [PROVEN["filled_in_place"], window(3), PROVEN["tril"]])
    graphs = Graphs()

    def inner(gm, inputs):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    run, inputs = compiled(program, dynamic=dynamic, inner=inner, policy=EXACT), operands()
    got, want = run(*inputs), program(*inputs)
    gradients = [torch.autograd.grad(each.sum(), inputs) for each in (got, want)]
    assert error(got, want) < 1e-5 and error(*gradients) < 1e-4
    assert ["is_causal" in d.reason for d in graphs.decisions(SDPA)] == [True, False, True]
    assert "full" not in graphs[0].code and "tril" not in graphs[0].code


def test_a_mask_that_a_body_writes_stays():
    def layer(q, k, v, mask):
        mask[0, 1] = True
        return q.sin()

    def program(q, k, v):
        mask = ones(6, 6).tril()
        q = checkpointed(layer)(q, k, v, mask)
        return F.scaled_dot_product_attention(q, k, v, mask)

    inputs = operands()
    assert error(compiled(program, policy=EXACT)(*inputs), program(*inputs)) < 1e-5


class Causal(nn.Module):
    def forward(self, q, k, v):
        mask = torch.arange(k.size(2))[None] <= torch.arange(q.size(2))[:, None]
        return F.scaled_dot_product_attention(q, k, v, mask & q.new_ones((), dtype=torch.bool))


def test_an_exported_graph_is_proven_and_a_second_rewrite_changes_nothing():
    inputs = tuple(operands())
    once = amp_fx.rewrite(torch.export.export(Causal(), inputs).module(), inputs, policy=EXACT)
    twice = amp_fx.rewrite(once, inputs, policy=EXACT)
    assert checked(twice, Causal(), *inputs).masks == [CAUSAL]
    assert "arange" not in once.code and len(once.graph.nodes) == len(twice.graph.nodes)


def test_a_symbolically_traced_graph_keeps_its_mask_because_its_sizes_may_change():
    def program(q, k, v):
        mask = q.new_ones((q.size(2), k.size(2)), dtype=torch.bool).tril().triu(-7)
        return F.scaled_dot_product_attention(q, k, v, mask)

    run = amp_fx.rewrite(torch.fx.symbolic_trace(program), operands(), policy=EXACT)
    assert checked(run, program, *operands(12)).masks == [MASKED]


# These add a position bias to the scores, have no attention, or have a window below the length.
NOT_ONLY_CAUSAL = {"bloom", "mpt", "mamba", "mistral", "gpt_oss"}
# Without a mask or a cache, it looks for packed sequences in positions that it counts in floats.
NOT_PROVEN = {"opt"}
# The first has two head dimensions and the second caps its scores, so no fused CPU kernel runs.
NOT_FUSED = {"deepseek_v3", "gemma2"}


@pytest.mark.parametrize("dynamic", [False, long(True)])
@pytest.mark.parametrize("name", sliced(DECODERS, {"llama"}))
@pytest.mark.filterwarnings("ignore")
def test_decoders_of_transformers_run_without_a_mask_or_repeated_keys(name, dynamic):
    model = build(name)[0].eval()
    if name == "gpt2":
        model.set_attn_implementation("eager")

    def program(tokens):
        return model(tokens, use_cache=False).logits

    run, _ = planned(program, dynamic=dynamic, policy=EXACT)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    seen = checked(run, program, torch.randint(3, 96, (3, 7)), leaves=weights)
    if name not in NOT_ONLY_CAUSAL | NOT_PROVEN | NOT_FUSED:
        assert set(seen.masks) == {CAUSAL}
    if name in ("llama", "qwen3", "gemma3_text", "phi") and torch.get_num_threads() <= 2:
        assert set(seen.key_heads) == {2}


@pytest.mark.parametrize("dynamic", [False, long(True)])
def test_an_attention_mask_of_ones_that_the_graph_makes_is_no_padding(dynamic):
    model, tokens = build("llama")[0], torch.randint(3, 96, (3, 6))

    def program(tokens, like):
        return model(tokens, attention_mask=torch.ones_like(like)).logits

    (run, _), inputs = planned(program, policy=EXACT), (tokens, torch.zeros_like(tokens))
    for each in inputs * dynamic:
        torch._dynamo.maybe_mark_dynamic(each, [0, 1])
    assert checked(run, program, *inputs, leaves=[*model.parameters()]).masks == [CAUSAL]


@pytest.mark.parametrize("extra", [long("attention_mask"), "position_ids"])
def test_padding_and_packed_sequences_keep_their_masks(extra):
    model, tokens = build("llama")[0], torch.randint(3, 96, (2, 6))
    given = torch.tensor([[0, 0, 1, 1, 1, 1] if extra == "attention_mask" else [0, 1, 2] * 2] * 2)

    def program(tokens, given):
        return model(tokens, use_cache=False, **{extra: given}).logits

    run, _ = planned(program, policy=EXACT)
    assert checked(run, program, tokens, given, leaves=[*model.parameters()]).masks == [MASKED]
