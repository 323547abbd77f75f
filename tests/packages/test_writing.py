"""`package` up to AOTInductor's compile: its options, its export, and what it says of a call."""

import collections
import re
from collections import UserDict

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import amp_fx
from amp_fx import OptionError, PackageError, Policy
from amp_fx.compat import aoti
from amp_fx.packaging import inputs, outputs, without_manifest, writing
from tests.support import BF16, FP16, FP32, PINNED, assert_rounded, matrix_dtypes

Pair = collections.namedtuple("Pair", "first second")


class Uncompiled:
    """Runs the program that AOTInductor would get, behind the checks of a loaded package."""

    def __call__(self, *args, **kwargs):
        signature = inputs.Signature(self.manifest["inputs"], torch.device("cpu"))
        tensors = iter(signature.tensors(args, kwargs))
        leaves, spec = torch.utils._pytree.tree_flatten(self.program.example_inputs)
        args, kwargs = spec.unflatten([next(tensors) if torch.is_tensor(x) else x for x in leaves])
        return outputs.build(self.program.module()(*args, **kwargs), self.manifest["result"])


@pytest.fixture
def packaged(tmp_path, monkeypatch):
    def package(model, args, **given):
        made = Uncompiled()

        def write(program, result, settings, *_):
            made.program, made.settings = program, settings

        monkeypatch.setattr(aoti, "write", write)
        monkeypatch.setattr(writing, "_complete", lambda _, m, __: vars(made).update(manifest=m))
        amp_fx.package(model, args, tmp_path / "model.pt2", **PINNED, cost_model=False, **given)
        return made

    return package


class Program(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.linear, self.forward = nn.Linear(4, 4), forward.__get__(self)


def test_a_package_gets_the_settings_of_its_mode(packaged):
    settings = packaged(nn.Linear(2, 2), torch.ones(2), mode="max-autotune").settings
    assert settings["max_autotune"] and "triton.cudagraphs" not in settings


@pytest.mark.parametrize("how", ["plain", "exported", "amp_fx.compile", "torch.compile"])
def test_rules_match_the_models_own_names_and_a_compiled_model_gives_its_options(packaged, how):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    options = {"dtype": "fp16", "policy": Policy().with_rule(module="1", role="fp32")}
    want, inner = model(x), {"inner": "eager"}
    if how == "exported":
        model = torch.export.export(model, (x,)).module()
    elif how == "amp_fx.compile":
        model, options = amp_fx.compile(model, **options, **inner), {}
    elif how == "torch.compile":
        model, options = torch.compile(model, backend="amp_fx", options=options | inner), {}
    fast = packaged(model, x, **options)
    assert matrix_dtypes(fast, x) == [FP16, FP32]
    assert_rounded(fast(x), want)
    if how == "amp_fx.compile":
        assert matrix_dtypes(packaged(model, x, dtype="bf16"), x) == [BF16, FP32]


@torch.no_grad()
def test_a_frozen_model_needs_its_weights(packaged):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64)
    want, options = model(x), {**PINNED, "inner": "eager", "cost_model": False, "freeze": True}
    amp_fx.compile(model, **options)(x)
    assert_rounded(packaged(model, x)(x), want)
    amp_fx.compile(model, **options, keep_weights=False)(x)
    with pytest.raises(amp_fx.AmpFxError, match="keep_weights=False"):
        packaged(model, x)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_the_models_own_state_and_hooks_are_exported_and_left_as_they_were(packaged):
    def forward(self, x):
        self.count, self.last = self.count + 1, x * 2
        return self.linear(x) * self.plain + self.count

    model, x = Program(forward), torch.randn(3, 4)
    model.register_buffer("count", torch.zeros(()))
    model.plain, model.last = torch.randn(4), None
    model.register_forward_pre_hook(lambda _, args: (args[0] * 3,))
    model.register_forward_hook(lambda _, __, result: -result)
    fast = packaged(model, x)
    assert model.last is None and type(model.count) is torch.Tensor and model.count == 0
    want = model(x)
    assert_rounded(fast(x), want)


@pytest.mark.long
@torch.no_grad()
def test_an_encoder_decoders_cache_goes_out_and_in(packaged):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "vocab_size": 50}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1, **sizes))
    ids = torch.randint(50, (2, 5))
    first = {"input_ids": ids, "decoder_input_ids": ids[:, :3]}
    cache = packaged(model.eval(), (), kwargs=first)(**first)[1]
    assert [[t.shape[2] for t in layer] for layer in cache] == [[3, 3, 5, 5]]
    step = {"input_ids": ids, "decoder_input_ids": ids[:, 3:4]}
    fast = packaged(model, (), kwargs=step | {"past_key_values": model(**first)[1]})
    want = model(input_ids=ids, decoder_input_ids=ids[:, :4]).logits[:, 3:]
    assert_rounded(fast(**step, past_key_values=cache).logits, want.contiguous(), 5e-2)


@pytest.mark.long
@torch.no_grad()
def test_a_cache_with_more_state_than_its_tensors_is_refused(packaged):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(sliding_window=4, **sizes, **heads)
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(50, (2, 6))
    assert packaged(model, ids)(ids)[1][0][0].shape[2] == 3
    for cache in (model(ids)[1], transformers.StaticCache(config, 8), transformers.DynamicCache()):
        with pytest.raises(OptionError, match=r"cannot take this cache.*use_cache=False"):
            packaged(model, ids, kwargs={"past_key_values": cache})
    got = packaged(model, ids, kwargs={"use_cache": False})(ids, use_cache=False)
    assert_rounded(dict(got), dict(model(ids, use_cache=False)))


def test_an_index_outside_an_embedding_is_refused(packaged):
    model = Program(
        lambda self, ids, other: self.linear(self.table(ids.flatten()) + self.table(other % 9))
    )
    model.table, ids = nn.Embedding(9, 4), torch.tensor([[0, 8], [3, 4]])
    fast = packaged(model, (ids, other := torch.arange(4) * 100))
    assert_rounded(fast(ids, other), model(ids, other))
    for step, bad in [(1, 9), (-1, -1)]:
        with pytest.raises(
            OptionError, match=f"ids indexes an embedding of 9 rows, but holds {bad}"
        ):
            fast(ids + step, other)


def test_one_tensor_as_two_examples_makes_two_inputs(packaged):
    model = Program(lambda self, a, b: self.linear(a) - b)
    a, b = torch.randn(2, 3, 4)
    with torch.inference_mode():
        assert_rounded(packaged(model, (a, a))(a, b), model(a, b))


class Batch(UserDict):
    def __getattr__(self, name):
        if name not in vars(self).get("data", ()):
            raise AttributeError(name)
        return self.data[name]


def nested(self, batch, *more, scale, **rest):
    y = self.linear(batch.x) * scale + more[0][1] + rest["z"]
    return {"pair": Pair(y, [y.shape[0] * 2]), "top": rest["z"].max(0), 3: "text"}


@pytest.mark.parametrize("form", ["flat", "by parameter", "tuple", "collection"])
def test_nested_arguments_keep_their_classes_and_take_each_form_of_dynamic_shapes(packaged, form):
    def call(rows):
        x, y, z = torch.randn(3, rows, 4).unbind()
        return (Batch(x=x), [None, y]), {"z": z, "scale": 0.5}

    (args, kwargs), rows = call(3), {0: Dim("rows")}
    shapes = {
        "flat": {"z": rows, "batch": {"x": rows}, "more": ([None, rows],)},
        "by parameter": {"rest": {"z": rows}, "batch": {"x": rows}, "more": ([None, rows],)},
        "tuple": ({"x": rows}, ([None, rows],), None, {"z": rows}),
        "collection": torch.export.ShapesCollection(),
    }[form]
    for tensor in (args[0].x, args[1][1], kwargs["z"]) if form == "collection" else ():
        shapes[tensor] = rows
    fast = packaged(model := Program(nested), args, kwargs=Batch(kwargs), dynamic_shapes=shapes)
    fast.manifest["result"][1][0][1][1]["second"] = ["constant", None]  # only a runner gives it
    args, kwargs = call(7)
    got, want = fast(*args, **kwargs), model(*args, **kwargs)
    assert type(got["pair"]) is Pair and got["top"].indices.shape == (4,) and got[3] == "text"
    assert_rounded(got["pair"].first, want["pair"].first)
    with pytest.raises(OptionError, match=re.escape("z.shape[0] == batch['x'].shape[0]")):
        fast(*args, **kwargs | {"z": torch.ones(2, 4)})
    with pytest.raises(OptionError, match="Unknown key of batch 'y'"):
        fast({"y": 1}, args[1], **kwargs)


def halves(self, x, y):
    return self.linear(x).sum(0) + (y.sum(0) if y.shape[0] % 3 else y.mean(0))


@pytest.mark.parametrize(
    ("shapes", "good", "bad"),
    [
        (
            ({0: 2 * (half := Dim("half", min=3, max=9)) + 1}, None),
            [(7, 4), (19, 4)],
            [(8, 4), (5, 4), (21, 4)],
        ),
        (({0: Dim.AUTO}, {0: Dim.AUTO}), [(1, 5), (2, 7)], [(9, 6), (0, 4)]),
    ],
)
def test_sizes_must_meet_what_the_trace_assumed(packaged, shapes, good, bad):
    model = Program(halves)
    fast = packaged(model, (torch.randn(9, 4), torch.randn(4, 4)), dynamic_shapes=shapes)
    for sizes in good:
        args = [torch.randn(size, 4) for size in sizes]
        assert_rounded(fast(*args), model(*args))
    for sizes in bad:
        with pytest.raises(OptionError, match="The package needs"):
            fast(*(torch.randn(size, 4) for size in sizes))


def test_the_result_of_an_older_package_gets_a_stand_in_for_its_class():
    leaf = {"type": None, "context": None, "children_spec": []}
    states = {"type": "builtins.tuple", "context": "null", "children_spec": [leaf, leaf]}
    spec = {"type": "absent.Out", "context": '["logits", "cache"]', "children_spec": [leaf, states]}
    got = outputs.build("abc", without_manifest._result_tree(spec, iter(range(3))))
    assert (got.logits, got.past_key_values) == got.to_tuple() == ("a", ("b", "c"))
    with pytest.raises(AttributeError, match="no 'loss', only logits, cache"):
        _ = got.loss


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": torch.sin}, "package needs a torch.nn.Module"),
        ({"path": "a.zip"}, "ends in .pt2"),
        ({"path": None}, "ends in .pt2"),
        ({"inner": "eager"}, "package needs Inductor"),
        ({"args": {"input": 1}}, "as kwargs="),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"kwargs": {"mask": 1}}, "does not take these arguments"),
        ({"args": (object(),)}, "cannot take input, which is a object"),
        ({"dynamic_shapes": {"inputs": None}}, "Did you mean 'input'"),
        ({"dynamic_shapes": (None, None)}, "dynamic_shapes must be"),
        ({"model": Program(lambda self, x: object())}, "cannot return a object"),
        ({"aot_inductor.package_constants_in_so": False}, "takes no aot_inductor.package_con"),
    ],
)
@pytest.mark.expects_vetoes
def test_a_bad_argument_writes_nothing(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    call = {"model": nn.Linear(2, 2), "args": torch.ones(2), "path": "a.pt2"} | given
    with pytest.raises(OptionError, match=message):
        amp_fx.package(**call)
    assert not list(tmp_path.iterdir())


def test_a_failure_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def fail(*args):
        args[-1].write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(aoti, "write", fail)
    (path := tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        amp_fx.package(nn.Linear(2, 2), torch.ones(2), path, cost_model=False)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]
    with pytest.raises(PackageError, match="Cannot write the file: No such file"):
        amp_fx.package(nn.Linear(2, 2), torch.ones(2), tmp_path / "absent/model.pt2")
