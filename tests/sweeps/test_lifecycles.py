"""A model that `amp_fx.compile` set up behaves as its plain copy, whatever is done to both."""

import random

import pytest
import torch

import amp_fx
from tests.support import BF16, EAGER, Kernels, error
from tests.support.slices import long
from tests.sweeps.lifecycles import CHANGES, COPIES, EXPORTS, MODULES, WIDTH

REFUSED = object()


def on_both(action, plain, ours, *args):
    """What the plain model does not stand is not asked of ours."""
    try:
        want = action(plain, *args)
    except Exception:
        return REFUSED, REFUSED
    return want, action(ours, *args)


def call(model, x):
    torch.manual_seed(0)  # for a lazy layer
    return model(x)


def assert_alike(plain, ours, x):
    want, got = on_both(call, plain, ours, x)
    if want is not REFUSED:
        assert 1e-5 < error(got, want) < 5e-2
        with Kernels() as kernels:
            ours(x)
        assert BF16 in (kernels.matrix or kernels.calls["mkldnn_rnn_layer"][0])
        plain(x)  # as many calls, for the running statistics
        assert type(ours).__name__ == type(plain).__name__
        assert list(ours.state_dict()) == list(plain.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(45), *map(long, range(45, 2000))])
def test_any_history_leaves_the_models_alike(seed):
    pytest.importorskip("accelerate")
    draw, make, pairs = random.Random(seed), MODULES[seed % len(MODULES)], []
    pairs.append([(torch.manual_seed(seed), make())[1] for _ in range(2)])
    x, before = torch.randn(WIDTH, WIDTH), draw.randrange(3)
    for step in range(before + draw.randint(2, 6)):
        plain, ours = draw.choice(pairs) if step > before else pairs[-1]
        if step == before:
            del pairs[:-1]
            assert amp_fx.compile(ours, **EAGER) is ours
        elif (kind := draw.random()) < 0.35:
            copies = on_both(draw.choice(COPIES), plain, ours)
            pairs += [copies] * (REFUSED not in copies)
        elif kind < 0.8 or step < before:
            on_both(draw.choice(CHANGES), plain, ours)
        elif kind < 0.87:
            amp_fx.compile(ours, **EAGER)
        elif kind < 0.93:
            assert_alike(plain, ours, x)
        else:
            on_both(call, plain, ours, x)  # or an export that fails sets up one lazy copy
            exported = on_both(draw.choice(EXPORTS), plain, ours, x)
            want, got = on_both(call, *exported, x) if REFUSED not in exported else exported
            assert want is REFUSED or error(got, want) < 1e-2
    for plain, ours in pairs:
        assert_alike(plain, ours, x)
