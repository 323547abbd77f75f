"""Output heads keep more bits, and a request for 8 bits that has little effect says so."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import amp_fx
from tests.support import BF16, FP32, error, matrix_dtypes
from tests.support.no_cost_model import planned, rewritten

INT8 = torch.int8
pytestmark = pytest.mark.filterwarnings("error::amp_fx.AmpFxWarning")


@pytest.mark.parametrize("target", ["cpu:amx", "cuda:sm_90", "mps"])
@pytest.mark.parametrize("inner", ["eager", "aot_eager"])
def test_an_energy_is_not_rounded(target, inner):
    model = nn.Sequential(nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 1))
    nn.init.constant_(model[2].bias, -1030.0)
    atoms, options = torch.randn(64, 20, 256), {"target": target, "inner": inner}
    run = torch.compile(lambda x: model(x).sum((1, 2)), backend="amp_fx", options=options)
    assert (run(atoms) - model(atoms).sum((1, 2))).abs().mean() < 0.05
    assert matrix_dtypes(run, atoms) == [BF16, FP32]


@pytest.mark.parametrize(
    ("make", "dtypes"),
    [
        (lambda: [nn.Linear(64, 16)], [FP32]),
        (lambda: [nn.Linear(64, 17)], [BF16]),
        (lambda: [nn.Conv1d(64, 2, 1)], [FP32]),
        (lambda: [nn.Linear(64, 8), nn.Linear(8, 64)], [BF16, BF16]),
        (lambda: [nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1)], [FP32, FP32]),
    ],
)
def test_only_a_last_layer_of_up_to_16_columns_is_such_a_head(make, dtypes):
    run, decisions = planned(nn.Sequential(*make()), cost_model=True, target="mps")
    run(torch.randn(4, 64, 64))
    assert [d.dtype for d in decisions if d.flops] == dtypes


class Net(nn.Module):
    def __init__(self, name, head, end):
        super().__init__()
        self.stem, self.name, self.end = nn.Linear(64, 64), name, end
        self.add_module(name, head)

    def forward(self, x):
        return self.end(getattr(self, self.name)(self.stem(x).relu()))


@pytest.mark.parametrize(
    ("name", "columns", "end", "is_head"),
    [
        ("out", 96, lambda y: (y + torch.ones(96)).softmax(-1), True),
        ("out", 96, lambda y: y[..., :1] - y.logsumexp(-1, True), True),
        ("out", 96, lambda y: (30 * (y / 30).tanh()).log_softmax(-1), True),
        ("out", 4096, lambda y: y + 1, True),
        ("out", 16, lambda y: y, True),
        ("score", 96, lambda y: y[torch.arange(8), torch.arange(8)], True),
        ("classifier", 96, lambda y: y, True),
        ("out", 96, lambda y: y, False),
    ],
)
@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": "fp8", "target": "cuda:sm_90"}])
@torch.no_grad()
def test_a_head_does_not_run_in_8_bits(name, columns, end, is_head, options):
    model = Net(name, nn.Sequential(nn.Linear(64, columns)), end)
    _, graphs = rewritten(model, torch.randn(8, 8, 64), **options)
    assert [dtype.itemsize for dtype in graphs.dtypes("linear")] == [1, 2 if is_head else 1]


@pytest.mark.parametrize("is_tied", [False, True])
@torch.no_grad()
def test_a_last_layer_that_is_tied_to_the_embedding_is_a_head(is_tied):
    model = nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 64), nn.Linear(64, 96))
    if is_tied:
        model[2].weight = model[0].weight
    _, graphs = rewritten(model, torch.randint(96, (8, 8)), dtype="int8")
    assert graphs.dtypes("linear") == [INT8, BF16 if is_tied else INT8]


SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
SIZES |= {"num_hidden_layers": 1, "pad_token_id": 0}
BART = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "vocab_size": 96}
BART |= {"encoder_layers": 1, "decoder_layers": 1}


@pytest.mark.parametrize(
    ("kind", "sizes", "head"),
    [
        ("BartForConditionalGeneration", BART, "lm_head"),
        ("LlamaForSequenceClassification", SIZES | {"num_labels": 32}, "score"),
        ("BertForQuestionAnswering", SIZES, "qa_outputs"),
        ("BertForMaskedLM", SIZES | {"tie_word_embeddings": False}, "cls.predictions.decoder"),
    ],
)
@torch.no_grad()
def test_the_heads_of_task_models_are_found(kind, sizes, head):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**sizes)).eval()
    _, graphs = rewritten(model, torch.randint(3, 96, (2, 8)), dtype="int8")
    assert [d.module for d in graphs.decisions("linear") if d.dtype != INT8] == [head]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.up = nn.Linear(64, 64), nn.Parameter(torch.randn(4, 64, 256) / 8)

    def forward(self, x):
        return F.silu(torch.bmm(self.stem(x), self.up))


@pytest.mark.parametrize(
    ("make", "shape", "options", "cause"),
    [
        (Experts, (4, 8, 64), {}, "stacked experts"),
        (lambda: nn.Conv1d(32, 32, 3), (4, 32, 9), {}, "convolutions"),
        (lambda: nn.Linear(512, 512), (1, 512), {"cost_model": True}, "decoding.*freeze=True"),
        (lambda: nn.Linear(40, 40), (8, 40), {"target": "cuda:sm_90"}, "multiples of 16"),
    ],
)
@pytest.mark.parametrize("by_rule", [False, True])
@torch.no_grad()
def test_8_bits_that_most_layers_do_not_get_warn_once(make, shape, options, cause, by_rule):
    options = {"target": "cpu:avx512_bf16"} | options
    if by_rule and "cost_model" not in options:
        options["policy"] = amp_fx.Policy().with_rule(role="low", dtype="int8")
    else:
        options["dtype"] = "int8"
    model, x = make(), torch.randn(shape)
    with pytest.warns(amp_fx.AmpFxWarning, match=f"do not run in int8.*{cause}") as warned:
        results = [rewritten(model, each, **options)[0] for each in (x, x.double().float())]
    assert len(warned) == 1 and error(results[0], model(x)) < 4e-2
