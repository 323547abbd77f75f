"""Real architectures through Inductor: mostly 16-bit, and as accurate as autocast.

CI runs two of them small, with random weights. `make test-long` runs the rest, and all pretrained.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from examples.gpt import GPT, batches, loss_of
from tests.support import compiled, error
from tests.support.slices import long
from tests.support.work import MatrixWork

SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_TEXT = SMALL | {"vocab_size": 256}
MODELS = {
    "bert": (
        "google-bert/bert-base-uncased",
        transformers.BertForMaskedLM,
        SMALL_TEXT | {"intermediate_size": 128},
    ),
    "gpt2": ("openai-community/gpt2", transformers.GPT2LMHeadModel, SMALL_TEXT),
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M",
        transformers.LlamaForCausalLM,
        SMALL_TEXT | {"intermediate_size": 128},
    ),
    "t5": (
        "google-t5/t5-small",
        transformers.T5ForConditionalGeneration,
        {"d_model": 64, "num_layers": 1, "num_heads": 2, "d_ff": 128, "vocab_size": 256},
    ),
    "vit": (
        "google/vit-base-patch16-224",
        transformers.ViTForImageClassification,
        SMALL | {"intermediate_size": 128, "num_labels": 64},
    ),
    "resnet": (
        "microsoft/resnet-50",
        transformers.ResNetForImageClassification,
        {"depths": [2], "hidden_sizes": [64], "num_labels": 64},
    ),
}
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in "
    "a log that nobody else would ever read. In winter the supply boat came just once a month, and "
    "he learned to bake bread, mend nets and tell one gull from another by the sound of its call."
)


def build(name, pretrained):
    """The model, and batches of inputs."""
    count = 49 if pretrained and name in ("bert", "gpt2", "t5") else 7  # the others are slow
    checkpoint, kind, small = MODELS[name]
    if pretrained:
        model = kind.from_pretrained(checkpoint, dtype=torch.float32).eval()
    else:
        model = kind(kind.config_class(**small)).eval()
    if name in ("vit", "resnet"):
        noise = torch.randn(count, 2, 3, 14, 14)  # enlarged to be smooth, as photographs are
        return model, [{"pixel_values": F.interpolate(x, 224, mode="bicubic")} for x in noise]
    tokens = torch.tensor(list(TEXT.encode()))
    if pretrained:
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(checkpoint).encode(TEXT))
    names = ["input_ids", "decoder_input_ids"] if name == "t5" else ["input_ids"]
    mask = {"attention_mask": (torch.arange(28) < torch.tensor([[28], [20]] * 4)).long()}
    texts = (tokens.roll(shift).repeat(5)[:224].view(8, 28) for shift in range(count))
    return model, [dict.fromkeys(names, text) | mask for text in texts]


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, "small") if name == "smollm2" else long(name, "small") for name in MODELS]
    + [long(name, "pretrained") for name in MODELS],
)
def test_outputs_and_gradients_are_as_accurate_as_autocasts(name, size):
    model, inputs = build(name, size == "pretrained")
    weights = list(model.parameters())

    def forward(batch):
        return model(**batch).logits

    def step(program, batch):
        logits = program(batch).float()
        rows = logits.flatten(0, -2)
        return logits, torch.autograd.grad(
            F.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[1]), weights
        )

    def error_over_autocasts(batch):
        results = [step(f, batch) for f in (program, torch.autocast("cpu")(forward), forward)]
        return [
            error(got, want) / error(peer, want) for got, peer, want in zip(*results, strict=True)
        ]

    # A few tokens dominate one batch's gradient error, so a single ratio is mostly chance.
    program = compiled(forward, inner="inductor")
    ratios = torch.tensor([error_over_autocasts(batch) for batch in inputs])
    with MatrixWork() as work:
        step(program, inputs[0])
    spread = ratios.quantile(torch.tensor([0.0, 0.5, 1.0]), 0).t().round(decimals=2)
    print(f"{name}: 16-bit share {work.share:.3f}, least, median, most {spread.numpy()}")
    assert work.share >= 0.9
    assert ratios.median(0).values.max() <= 1.1


@pytest.mark.long
def test_a_small_gpts_loss_curve_follows_float32s_for_200_steps():
    start = GPT(width=64, heads=2, depth=1, context=32)

    def train(wrap):
        model = copy.deepcopy(start)
        program, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), 2e-3)
        for batch in batches(200, 8, 32):
            loss = loss_of(program(batch[:, :-1]), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    want = torch.tensor(list(train(lambda model: model)))
    got = torch.tensor(list(train(lambda model: compiled(model, inner="inductor"))))
    assert want[-10:].mean() < want[0] / 2
    assert 1e-5 < ((got - want).abs() / want).max() < 1e-2
