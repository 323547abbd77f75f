"""A text model takes few graphs, and each gives eager's result at every size that it serves."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from amp_fx import Policy
from benchmarks import graphs as workloads
from tests.recipes.models import llama, text
from tests.support import BF16, assert_rounded, error, matrix_dtypes
from tests.support.slices import long


@pytest.mark.parametrize(
    ("name", "job", "dynamic", "count"),
    [
        ("bert", "forward", None, 2),
        ("llama", "forward", True, 1),
        long("llama", "forward", None, 2),
        long("llama", "forward without a mask", None, 2),
        long("t5", "forward", None, 2),
        long("llama", "training", None, 2),
        long("bert", "training", True, 1),
        long("gpt2", "training", None, 2),
        long("lora", "training", None, 2),
        long("llama", "generate", None, 4),
        long("llama", "generate", True, 2),
        long("llama", "generate with a static cache", None, 4),
        long("gpt2", "generate", None, 4),
        long("qwen2", "generate", None, 4),
        long("qwen2", "generate with a static cache", None, 4),
        long("mistral", "generate with a static cache", None, 4),
        long("mistral", "generate", None, 4),
        long("lora", "generate", None, 4),
        long("t5", "generate", None, 5),
        long("whisper", "generate", None, 6),
    ],
)
def test_all_sizes_paddings_and_grad_modes_take_few_graphs(name, job, dynamic, count, set_up):
    pytest.importorskip("peft" if name == "lora" else "transformers")
    plain = copy.deepcopy(model := workloads.build(name))
    graphs = set_up(model, dynamic=dynamic, cost_model=False)
    for got, want in zip(*(workloads.results(each, job) for each in (model, plain)), strict=True):
        assert got.shape == want.shape and 1e-5 < error(got, want) < 2e-2
    assert len(graphs) == count


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("role", [None, "fp32"])
def test_inductor_adds_no_guard_on_a_size_to_a_training_graph(name, role, set_up):
    want = list(workloads.results(model := workloads.build(name), "training"))
    with torch.autocast("cpu"):
        peers = error(list(workloads.results(model, "training")), want)
    policy = Policy().with_rule(role=role) if role else Policy()
    set_up(model, inner="inductor", dynamic=True, policy=policy, cost_model=False)
    count, got = workloads.counted(model, "training")
    assert count == 1
    if role:
        assert all(error(*each) < 1e-4 for each in zip(got, want, strict=True))
    else:
        assert 1e-4 < error(got, want) < 1.25 * peers


def windowed(name):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 61}
    config = transformers.AutoConfig.for_model(name, **sizes, sliding_window=6, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.long
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
@pytest.mark.parametrize("job", ["generate", "generate with a static cache"])
def test_a_window_that_fills_gives_eagers_results(name, job, set_up):
    want = list(workloads.results(model := windowed(name), job))
    graphs = set_up(model, cost_model=False)
    for pair in zip(workloads.results(model, job), want, strict=True):
        assert 1e-5 < error(*pair) < 2e-2
    assert len(graphs) == 4 or "static" in job


@torch.no_grad()
def test_a_window_is_left_as_transformers_leaves_it(set_up):
    plain = copy.deepcopy(model := windowed("mistral"))
    graphs = set_up(model, dynamic=True, cost_model=False)
    ours, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    for length in (4, 1, 1, 1):
        tokens = torch.randint(3, 61, (2, length))
        mask = torch.ones(2, theirs.get_seq_length() + length, dtype=torch.int64)
        got = model(tokens, mask, past_key_values=ours)
        want = plain(tokens, mask, past_key_values=theirs)
        assert 1e-5 < error(got.logits, want.logits) < 2e-2
        for mine, other in zip(ours.layers, theirs.layers, strict=True):
            assert type(mine) is type(other) and mine.keys.shape == other.keys.shape
            assert mine.get_mask_sizes(1) == other.get_mask_sizes(1)
    assert len(graphs) == 2


@torch.no_grad()
def test_a_slice_from_inference_mode_runs_the_first_graph(set_up):
    graphs = set_up(model := Program(PROGRAMS["matmul"]), cost_model=False)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = torch.randn(2, 5, 4)[:, 1:]
            assert_rounded(model(x, x), x @ x.mT)
    assert graphs.dtypes("matmul") == [BF16]


def symbols_of(gm):
    values = (node.meta["example_value"] for node in gm.graph.find_nodes(op="placeholder"))
    return {str(each) for each in values if isinstance(each, torch.SymInt | torch.SymFloat)}


@pytest.mark.long
@torch.no_grad()
def test_the_first_sizes_keep_their_static_graph(set_up):
    graphs = set_up(model := llama().eval())
    for length in (7, 9):
        model(text(length)["input_ids"])
    assert [len(symbols_of(gm)) for gm in graphs] == [0, 2]
    with torch.profiler.profile() as profile:
        model(text(7)["input_ids"])
    calls = [event.name for event in profile.events() if "Compiled Region" in event.name]
    assert calls and all(name.endswith("/0") for name in calls)


@pytest.mark.long
def test_the_layers_of_a_cache_share_their_symbols(set_up):
    graphs = set_up(model := llama(3).eval())
    for batch in (2, 3):
        model.generate(text(batch=batch)["input_ids"], max_new_tokens=3)
    assert [len(symbols_of(gm)) for gm in graphs] == [1, 1, 2, 3]


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def assigned(x, y):
    x = x.clone()
    x[torch.arange(len(x))] = y
    return x


def shifted(x, y):
    result = x.new_zeros(x.shape)
    result[:, 1:] = x[:, :-1].clone()
    result[:, :1] = y[:, :1]
    return result


def attention(x, y):
    mask = (y @ y.mT)[:, None]
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, attn_mask=mask)


PROGRAMS = {
    "squeeze": lambda x, y: x.squeeze().sum(0),
    "squeeze one": lambda x, y: x.squeeze(1).sum(1),
    "squeeze several": lambda x, y: x.squeeze((0, 1)).sum(0),
    "squeeze in place": lambda x, y: (x + 1).squeeze_(0).sum(0),
    "branch": lambda x, y: x + 1 if x.shape[1] > 1 else x - 1,
    "add": lambda x, y: x + y,
    "expand": lambda x, y: y.expand_as(x) * 2,
    "copy": lambda x, y: x.clone().copy_(y),
    "index_put": assigned,
    "assign a slice": shifted,
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2),
    "matmul": lambda x, y: x @ y.mT,
    "einsum": lambda x, y: torch.einsum("bld,bld->bl", x, y),
    "baddbmm": lambda x, y: torch.baddbmm(y, x, x.mT @ x),
    "attention": attention,
    "shift": lambda x, y: torch.cat([x[:, 1:] - x[:, :-1], x[:, :2], x[:, -2:]], 1).flatten(1),
    "reshape": lambda x, y: x.transpose(0, 1).reshape(-1, 2).cumsum(0),
}
LARGE, ONES = ((3, 3), (3, 3)), ((1, 1), (1, 1))
OTHERS = [((2, 5), (2, 5)), ((2, 5), (1, 5)), ((2, 5), (2, 1)), ((1, 4), (1, 4)), ((0, 2), (0, 2))]


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
@pytest.mark.parametrize("first", [LARGE, long(ONES)], ids=["large", "ones"])
@pytest.mark.parametrize("inner", ["eager", long("inductor")])
@pytest.mark.parametrize(
    "name", [name if name == "squeeze one" else long(name) for name in PROGRAMS]
)
def test_sizes_of_0_and_1_keep_their_meaning(name, inner, first, set_up):
    set_up(model := Program(PROGRAMS[name]), dynamic=True, inner=inner, target="cpu:avx2")
    for shapes in (first, LARGE, ONES, *OTHERS):
        x, y = (torch.randn(*shape, 4) for shape in shapes)
        try:
            want = PROGRAMS[name](x, y)
        except RuntimeError:  # these sizes do not broadcast
            continue
        torch.testing.assert_close(model(x, y), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first", [LARGE, long(ONES)], ids=["large", "ones"])
@pytest.mark.parametrize("name", [name if name == "expand" else long(name) for name in PROGRAMS])
def test_sizes_of_0_and_1_keep_their_meaning_between_casts(name, first, set_up):
    def function(x, y):
        return PROGRAMS[name](x @ weight, y @ weight)

    weight, low = torch.eye(4).roll(1, 0), Policy().with_rule(op="matmul", role="low")
    set_up(model := Program(function), dynamic=True, policy=low)
    for shapes in (first, LARGE, ONES, *OTHERS):
        x, y = (torch.randint(-2, 3, (*shape, 4)).float() for shape in shapes)  # exact in 16 bits
        try:
            want = function(x, y)
        except RuntimeError:  # these sizes do not broadcast
            continue
        torch.testing.assert_close(model(x, y), want, rtol=0, atol=2e-2)
        assert not x.numel() or matrix_dtypes(model, x, y)[0] == BF16


def test_a_size_of_1_that_is_broadcast_in_the_trace_is_compiled_as_such(set_up):
    set_up(model := Program(torch.add), dynamic=True)
    for length in (1, 5):
        x, y = torch.randn(2, 5, 4), torch.randn(2, length, 4)
        assert torch.equal(model(x, y), x + y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_sliced_input_reaches_the_caller(mode, set_up):
    graphs = set_up(model := Program(lambda x, y: x.add_(y).sum()), dynamic=True)
    with mode():
        whole = torch.zeros(2, 6, 4)
        for length in (2, 1, 6):
            model(whole[:, :length], torch.ones(2, length, 4))
    assert whole[0, :, 0].tolist() == [3, 2, 1, 1, 1, 1] and len(graphs) == 1


@torch.inference_mode()
def test_a_buffer_from_inference_mode_can_be_written(set_up):
    model = Program(lambda x, y: model.total.add_(x.sum()) + y)
    model.register_buffer("total", torch.zeros(()))
    set_up(model)
    for _ in range(2):
        model(torch.ones(1, 2, 3), torch.ones(1))
    assert model.total == 12


def test_the_users_marks_and_a_convolutions_sizes_are_left_to_dynamo(set_up):
    graphs = set_up(model := Program(torch.add))
    torch._dynamo.mark_dynamic(x := torch.randn(2, 3, 4), 1)
    model(x, torch.ones(4))
    assert len(symbols_of(graphs[0])) == 1
    graphs = set_up(model := nn.Conv1d(4, 4, 3), cost_model=False)
    for batch in (2, 3):
        model(torch.randn(batch, 4, 8))
    assert [len(symbols_of(gm)) for gm in graphs] == [0, 1]


def test_a_call_that_fails_leaves_no_trace_and_not_its_sizes(set_up):
    theirs = torch._subclasses.fake_impls._view_has_unbacked_input
    graphs = set_up(model := Program(torch.add))
    with pytest.raises(RuntimeError, match="size"):
        model(torch.ones(2, 3, 4), torch.ones(5))
    model(torch.ones(2, 5, 4), torch.ones(4))
    assert not symbols_of(graphs[-1])
    assert torch._subclasses.fake_impls._view_has_unbacked_input is theirs


@pytest.mark.long
def test_trainer_with_dynamic_padding_takes_two_graphs(set_up, tmp_path):
    pytest.importorskip("accelerate")

    def collate(rows):
        tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        labels = tokens.masked_fill(tokens == 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}

    rows = [{"input_ids": torch.randint(1, 61, (n,))} for n in (4, 4, 9, 3, 6, 6, 2, 12, 5)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **settings)

    def loss(model):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, data_collator=collate)
        return trainer.train().training_loss

    want = loss(copy.deepcopy(model := llama()))
    graphs = set_up(model)
    assert loss(model) == pytest.approx(want, rel=1e-2) and len(graphs) == 2
