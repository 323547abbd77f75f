"""Whole models, packaged with our kernels, and run where there is no compiler."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import amp_fx
from tests.packages.support import without_compiler
from tests.support import assert_rounded, error, python

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("has_kernels")]

OURS = {"kernels": "amp_fx", "cost_model": False}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 99}
RUN = """
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(7)
fast, calls = amp_fx.load(sys.argv[1]), torch.load(sys.argv[2])
with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(lambda call: fast(**call), calls * 20))[: len(calls)]
torch.save([dict(r) if isinstance(r, dict) else r for r in results], sys.argv[2])
"""
STOCK = """
import sys, torch, amp_fx
got = torch._inductor.aoti_load_package(sys.argv[1])(**torch.load(sys.argv[2]))
print(*got.last_hidden_state.shape, "transformers" in sys.modules)
"""


@pytest.fixture
def has_kernels():
    if not amp_fx.cpu_kernels.library.available():
        pytest.skip("needs the full build of the CPU kernels")


def elsewhere(path, *calls):
    """The results of these calls in a process without a compiler, and from several threads."""
    torch.save([dict(call) for call in calls], file := path.with_suffix(".pt"))
    without_compiler(RUN, path.parent, path, file)
    return torch.load(file)


def kernels_of(path, call):
    fast = amp_fx.load(path)
    with torch.profiler.profile() as profile:
        fast(**call)
    return {e.name.partition("::")[2] for e in profile.events() if e.name.startswith("amp_fx_")}


def tokens(batch, length, past=0):
    mask = torch.ones(batch, past + length, dtype=torch.long)
    mask[1:, :1] = 0
    given = {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}
    return transformers.BatchEncoding(given)


@torch.no_grad()
def test_an_encoder_takes_a_tokenizers_output_of_any_size(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SIZES)).eval()
    given, batch, length = tokens(3, 9), Dim("batch"), Dim("length", max=512)
    shapes = {name: {0: batch, 1: length} for name in given}
    amp_fx.package(
        model, (), path := tmp_path / "m.pt2", kwargs=given, dynamic_shapes=shapes, **OURS
    )
    calls = [tokens(*size) for size in [(1, 1), (1, 7), (5, 1), (2, 512), (40, 33)]]
    calls[2]["attention_mask"].fill_(1)
    for got, call in zip(elsewhere(path, *calls), calls, strict=True):
        assert_rounded(got, dict(model(**call)))
    assert type(amp_fx.load(path)(**given)) is type(model(**given))
    assert kernels_of(path, given) == {"cpu_matmul", "cpu_attention_forward"}
    torch.save(dict(given), tmp_path / "call.pt")
    assert python("-c", STOCK, path, tmp_path / "call.pt").split() == ["3", "9", "64", "False"]


@torch.no_grad()
def test_a_mixture_of_experts_reads_a_prompt_and_decodes_from_its_cache(tmp_path):
    config = transformers.MixtralConfig(
        num_hidden_layers=1, num_key_value_heads=2, num_local_experts=2, **SIZES
    )
    model, prompt, batch = transformers.MixtralForCausalLM(config).eval(), tokens(2, 5), Dim.DYNAMIC
    shapes = {name: {0: batch, 1: Dim.DYNAMIC} for name in prompt}
    amp_fx.package(
        model, (), first := tmp_path / "a.pt2", kwargs=prompt, dynamic_shapes=shapes, **OURS
    )
    step = {**tokens(2, 1, 5), "past_key_values": model(**prompt)[1]}
    shapes |= {"input_ids": {0: batch}, "past_key_values": (({0: batch, 2: Dim.DYNAMIC},) * 2,)}
    amp_fx.package(
        model, (), later := tmp_path / "b.pt2", kwargs=step, dynamic_shapes=shapes, **OURS
    )
    assert step["past_key_values"].get_seq_length() == 5

    prompt, step = tokens(3, 11), tokens(3, 1, 11)
    ((logits, cache),) = (result.values() for result in elsewhere(first, prompt))
    want = model(**prompt)
    assert 1e-5 < error(logits[:, 1:], want.logits[:, 1:]) < 2e-2
    (got,) = elsewhere(later, {**step, "past_key_values": cache})
    want = model(**step, past_key_values=want[1])
    assert_rounded(got["logits"], want.logits)
    assert transformers.DynamicCache([*got.values()][1]).get_seq_length() == 12


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 1)),
        )
        self.table = nn.Parameter(torch.randn(16, 4))

    def forward(self, x):
        return self.body(x), self.table[: x.shape[0]], x.repeat(1, 1, 8, 8).square().sum()


@torch.no_grad()
def test_convolutions_run_in_either_memory_format_and_results_outlive_the_package(tmp_path):
    model, x = Convolutional().eval(), torch.randn(4, 3, 16, 16)
    example = x[:3].contiguous(memory_format=torch.channels_last)
    shapes = ({0: Dim("batch", max=15)},)
    amp_fx.package(model, example, path := tmp_path / "m.pt2", dynamic_shapes=shapes, **OURS)
    plain, last = elsewhere(path, {"x": x}, {"x": x.contiguous(memory_format=torch.channels_last)})
    assert torch.equal(plain[0], last[0]) and 1e-5 < error(plain[0], model(x)[0]) < 2e-2
    torch.testing.assert_close(plain[2], model(x)[2], rtol=1e-4, atol=0)
    assert "cpu_convolution" in kernels_of(path, {"x": x})
    rows = amp_fx.load(path)(x)[1]
    assert torch.equal(rows.add_(1), model.table[:4] + 1)
