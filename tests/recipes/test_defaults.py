"""Recipes with no added option, at sizes where the cost model lowers and kernels are timed."""

import pytest
import torch

from amp_fx.policy.hardware import Target
from tests.recipes.models import MLP, checkpointed, gradients, llama, prompt, text, with_lora
from tests.support import BF16, assert_rounded, error

WIDTH = 256
pytestmark = pytest.mark.skipif(
    BF16 not in Target.of(torch.device("cpu")).fast_dtypes(),
    reason="this CPU has no fast bfloat16, so nothing is lowered by default",
)


@pytest.fixture
def options():
    return {}


def test_serving_from_several_threads(recipe):
    model, requests = MLP(WIDTH), [torch.randn(64, WIDTH) for _ in range(64)]
    scope = recipe("Serving from several threads", model=model, requests=requests)
    assert_rounded(scope["answers"], [model(x) for x in requests])
    assert error(scope["answers"], [scope["serve"](x) for x in requests]) == 0


@pytest.mark.long
def test_checkpointed_lora(recipe):
    model, batch = with_lora(llama(width=WIDTH)), text(128, batch=2)
    want = gradients(model, batch)
    recipe("Gradient checkpointing", model=model)
    assert_rounded(gradients(checkpointed(model), batch), want)


@pytest.mark.long
def test_generating_with_a_16_bit_cache(recipe):
    model, inputs = llama(width=WIDTH).eval(), prompt(64, batch=2)
    want = model.generate(**inputs).logits
    assert_rounded(recipe("Generating", model=model, inputs=inputs)["tokens"].logits, want)


@pytest.mark.long
def test_per_sample_gradients(recipe):
    model, x = MLP(WIDTH), torch.randn(4, 128, WIDTH)
    got = recipe("torch.func", model=model, x=x)["gradients"]
    rows = [torch.autograd.grad(model(row).square().mean(), [*model.parameters()]) for row in x]
    assert 1e-5 < error([*got.values()], [*map(torch.stack, zip(*rows, strict=True))]) < 2e-2


@pytest.mark.long
def test_jagged_tensors_train(recipe):
    model, sequences = MLP(WIDTH), [torch.randn(70, WIDTH), torch.randn(200, WIDTH)]
    got = recipe("Jagged tensors", model=model, sequences=sequences)["y"].values()
    want = model(torch.cat(sequences))
    assert_rounded(got, want)
    assert_rounded(*(torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (got, want)))
