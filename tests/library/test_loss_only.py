"""With `loss_only`, the logits of a training call are no output of its graph."""

import collections
import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_fx
from amp_fx import AmpFxWarning, OptionError
from tests.recipes.models import checkpointed, gradients, llama, prompt, t5, text, with_lora
from tests.support import BF16, EAGER, assert_rounded, error, matrix_dtypes
from tests.support.slices import long

WORDS = 61
Named = collections.namedtuple("Named", ["logits", "loss"])


@dataclasses.dataclass
class Fields:
    logits: torch.Tensor
    loss: torch.Tensor


class Head(nn.Linear):
    def __init__(self, pack):
        super().__init__(128, WORDS)
        self.pack = pack

    def forward(self, x, labels):
        logits = super().forward(x)
        return self.pack(logits=logits, loss=F.cross_entropy(logits, labels))


def batch():
    return torch.randn(128, 128), torch.randint(WORDS, (128,))


class Outputs(list):
    """An inner backend that records the shape of each tensor that a graph returns."""

    def __call__(self, gm, inputs):
        def run(*args):
            results = gm(*args)
            self.extend(each.shape for each in results if isinstance(each, torch.Tensor))
            return results

        return run

    @property
    def has_logits(self):
        return any(shape[-1:] == (WORDS,) for shape in self)


@pytest.mark.parametrize(
    "make",
    [llama, long(t5), long(lambda: checkpointed(with_lora(llama(2))))],
    ids=["llama", "t5", "checkpointed lora"],
)
def test_the_graph_returns_the_loss_alone_and_the_gradients_stay(make, set_up):
    model, given = make(), text()
    if make is t5:
        model.eval()  # it has dropout
    graphs = set_up(model)
    want = gradients(model, given)
    assert set(graphs.dtypes("linear")) == {BF16}
    set_up(model, loss_only=True, inner=(outputs := Outputs()))
    output = model(**given)
    assert list(output) == ["loss"] and output.logits is None and outputs == [()]
    torch.testing.assert_close(gradients(model, given), want)


@pytest.mark.parametrize(
    ("pack", "want"),
    [
        (dict, lambda loss: {"loss": loss}),
        (Fields, lambda loss: Fields(None, loss)),
        (Named, lambda loss: Named(None, loss)),
        (lambda logits, loss: (logits, loss), lambda loss: (None, loss)),
        (lambda logits, loss: [loss, logits], lambda loss: [loss, None]),
        (lambda logits, loss: loss, lambda loss: loss),
    ],
)
def test_each_kind_of_output_keeps_its_type_and_its_places(pack, want, set_up):
    model, given = Head(pack), batch()
    set_up(model, loss_only=True, fullgraph=True, inner=(outputs := Outputs()))
    got = model(*given)
    assert outputs == [()] and type(got) is type(want(torch.ones(())))
    leaves = torch.utils._pytree.tree_leaves(vars(got) if pack is Fields else got)
    (loss,) = (each for each in leaves if each is not None)
    assert got == want(loss) and loss.requires_grad


@pytest.mark.long
def test_a_tuple_and_a_count_of_items_as_trainer_passes_them(set_up):
    model, given = llama(), text() | {"return_dict": False, "num_items_in_batch": torch.tensor(5)}
    want = model(**given)[0]
    set_up(model, loss_only=True, inner=(outputs := Outputs()))
    loss, *others = model(**given)
    assert error(loss, want) < 1e-3  # a sum over many tokens, whose roundings can cancel
    assert set(others) == {None} and outputs == [()]
    assert matrix_dtypes(model, **given)[-1] == BF16


@pytest.mark.long
def test_evaluation_and_generate_are_unchanged(set_up):
    model, given, inputs = llama().eval(), text(), prompt()
    want = model(**given).logits, model.generate(**inputs).logits
    set_up(model, loss_only=True)
    with torch.no_grad():
        assert_rounded((model(**given).logits, model.generate(**inputs).logits), want)


def test_a_loss_that_needs_no_gradient_leaves_the_logits(set_up):
    set_up(model := Head(dict).requires_grad_(False), loss_only=True, cost_model=False)
    assert list(model(*batch())) == ["logits", "loss"]


def test_a_model_with_no_loss_says_so_once(set_up):
    set_up(model := Head(lambda logits, loss: {"logits": logits}), loss_only=True)
    with pytest.warns(AmpFxWarning, match="Head that returns no loss") as warned:
        assert all(list(model(*batch())) == ["logits"] for _ in range(2))
    assert len(warned) == 1


def test_a_scaler_scales_the_gradients_and_finds_an_overflow(set_up):
    model, given = Head(dict), batch()
    want = torch.autograd.grad(model(*given)["loss"], model.weight)[0]
    set_up(model, loss_only=True, dtype="fp16")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for scale, overflows in ((2.0**8, False), (2.0**30, True)):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        scaler.scale(model(*given)["loss"]).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale() < scale) == overflows
        if not overflows:
            assert_rounded(model.weight.grad, want)


def test_copies_and_pickles_keep_the_setting(set_up):
    set_up(model := Head(dict), loss_only=True, inner="eager")
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(clone(*batch())) == ["loss"]


def test_a_pickle_without_the_setting_returns_everything(set_up, monkeypatch):
    set_up(model := Head(dict), loss_only=True, inner="eager")
    settings = amp_fx.library.settings.Settings
    older = {"given": EAGER, "dynamic": None, "cache_dtype": None}
    older |= {"fullgraph": False, "autocast": True}
    monkeypatch.setattr(settings, "__getstate__", lambda self: older)
    with torch.autocast("cpu"):
        assert list(pickle.loads(pickle.dumps(model))(*batch())) == ["logits", "loss"]


def test_it_takes_only_a_bool():
    with pytest.raises(OptionError, match="loss_only"):
        amp_fx.compile(Head(dict), loss_only="yes")


def with_breaks(model):
    """Break the graph in each block, as FSDP2's hooks do."""
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(torch.compiler.disable(lambda *_: None))
    return model


@pytest.mark.long
@pytest.mark.parametrize("adapters", [False, True])
def test_no_graph_returns_the_logits_after_a_graph_break(adapters, set_up):
    model, given = with_breaks(with_lora(llama()) if adapters else llama()), text()
    want = gradients(model, given)
    set_up(model, loss_only=True, cost_model=False, inner=(outputs := Outputs()))
    assert_rounded(gradients(model, given), want)
    assert len(outputs) > 1 and not outputs.has_logits
    with torch.compiler.set_stance("force_eager"):
        assert model(**given).logits is not None


class Branching(Head):
    def forward(self, x, labels, *, scale=2):
        torch._dynamo.graph_break()
        logits = (lambda: F.linear(x, self.weight))()  # `self` is a cell
        return logits if labels is None else (logits, F.cross_entropy(logits * scale, labels))


class Looping(Head):
    def forward(self, x, labels):
        for _ in range(2):
            torch._dynamo.graph_break()
        return super().forward(x, labels)


def test_a_forward_with_a_graph_break_keeps_its_branches_and_defaults(set_up):
    model, given = Branching(None), batch()
    want = model(*given)[1]
    set_up(model, loss_only=True, inner=(outputs := Outputs()))
    logits, loss = model(*given)
    assert logits is None and outputs == [()] and abs(loss - want) < 0.02


def test_a_forward_that_dynamo_gives_up_on_returns_the_loss_and_says_so(set_up):
    set_up(model := Looping(dict), loss_only=True)
    with pytest.warns(AmpFxWarning, match="saves no memory in Looping"):
        assert list(model(*batch())) == ["loss"]


@pytest.mark.long
def test_a_model_inside_another_still_returns_its_logits_to_it(set_up):
    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = llama()

        def forward(self, given):
            output = self.student(**given)
            return {"loss": output.loss + output.logits.mean(), "logits": output.logits}

    set_up(model := Distilling(), loss_only=True, cost_model=False)
    assert list(model(text())) == ["loss"]
