"""`amp_fx.compile` on models of transformers and PEFT."""

import copy
import json
import logging
import pickle

import pytest
import torch
import transformers

import amp_fx
from amp_fx import Policy, compile
from amp_fx.compat import frames
from tests.recipes.models import (
    cache_of,
    checkpointed,
    gradients,
    llama,
    prompt,
    stored,
    t5,
    text,
    with_lora,
)
from tests.support import BF16, EAGER, FP16, FP32, assert_rounded, matrix_dtypes
from tests.support.slices import long


def mistral():
    """Its cache is a sliding window, which these tests never fill."""
    config = llama().config.to_dict() | {"sliding_window": 64}
    del config["model_type"]
    return transformers.MistralForCausalLM(transformers.MistralConfig(**config))


@pytest.mark.parametrize(
    ("make", "cache", "inner"),
    [
        (llama, "dynamic", None),
        long(llama, "static", None),
        long(mistral, "dynamic", None),
        long(mistral, "static", None),
        long(llama, "dynamic", "inductor"),
        long(llama, "static", "inductor"),
    ],
)
def test_one_graph_reads_prompts_and_one_decodes_at_all_lengths(make, cache, inner, set_up):
    model = make().eval()
    plain = copy.deepcopy(model)
    set_up(model, **{"inner": inner} if inner else {})
    with amp_fx.collect() as collected:
        for length in (5, 9, 20):
            inputs = prompt(length) | {"max_new_tokens": length, "cache_implementation": cache}
            got = model.generate(**inputs)
            assert_rounded(got.logits, plain.generate(**inputs).logits)
            assert stored(cache_of(got)) == {BF16}
            assert not vars(inputs["input_ids"])  # no mark of Dynamo's stays on it
    report = collected.report
    assert [graph.calls for graph in report.graphs] == [3, 4 + 8 + 19]
    assert report.coverage > 0.99


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_full_window_and_beams_give_the_same_logits(cache, set_up):
    model = mistral().eval()
    model.config.sliding_window = 6
    inputs = prompt(4) | {"max_new_tokens": 8, "cache_implementation": cache}
    beams = inputs | {"num_beams": 2}
    want = [model.generate(**given).logits for given in (inputs, beams)]
    set_up(model)
    assert_rounded([model.generate(**given).logits for given in (inputs, beams)], want)


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_encoder_is_compiled_and_rules_reach_it(cache, set_up):
    model, inputs = t5().eval(), prompt() | {"cache_implementation": cache}
    want = model.generate(**inputs).logits
    policy = Policy().with_rule(module="encoder.*.wo", role="low", dtype="fp16")
    graphs = set_up(model, policy=policy)
    assert_rounded(model.generate(**inputs).logits, want)
    ran = matrix_dtypes(
        # The cost model would keep so narrow a cross-attention in float32.
        pickle.loads(
            pickle.dumps(compile(model, policy=policy, cost_model=False, **EAGER))
        ).generate,
        **inputs,
    )
    assert FP32 not in ran and ran.count(FP16) == 1
    names = {decision.module for decision in graphs.decisions("linear")}
    assert names <= dict(model.named_modules()).keys()


@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        long({"cache_dtype": "fp32"}, FP32),
        long({"cache_dtype": FP16}, FP16),
        ({"policy": Policy().with_rule(module="*.self_attn", role="fp32")}, FP32),
        long({"target": "cpu:avx2"}, FP32),
    ],
)
def test_the_caches_dtype_follows_the_options(options, dtype, set_up):
    set_up(model := llama().eval(), **options)
    assert stored(cache_of(model.generate(**prompt() | {"max_new_tokens": 1}))) == {dtype}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::amp_fx.AmpFxWarning")
def test_the_cache_is_float32_outside_generate_and_where_autocast_is_disabled(set_up):
    set_up(model := llama().eval())
    with torch.no_grad():
        cache = transformers.DynamicCache(config=model.config)
        model(text()["input_ids"], None, None, cache)
    assert stored(cache) == {FP32}
    with torch.autocast("cpu", enabled=False):
        assert stored(cache_of(model.generate(**prompt()))) == {FP32}


@pytest.mark.long
def test_a_16_bit_cache_is_copied_pickled_and_used_by_a_plain_model(set_up):
    model, inputs = llama().eval(), prompt()
    plain = copy.deepcopy(model)
    set_up(model)
    first = model.generate(**inputs, past_key_values=transformers.DynamicCache())
    inputs["input_ids"] = first.sequences
    want = plain.generate(**inputs).logits
    for clone, user in ((copy.deepcopy, model), (lambda c: pickle.loads(pickle.dumps(c)), plain)):
        got = user.generate(**inputs, past_key_values=clone(cache_of(first)))
        assert_rounded(got.logits, want)
        assert stored(cache_of(got)) == {BF16}


@pytest.mark.long
@pytest.mark.parametrize("adapters", [False, True])
def test_the_compile_that_generate_starts_on_a_gpu_leaves_the_model_to_amp_fx(adapters, set_up):
    model = (with_lora(llama()) if adapters else llama()).eval()
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    set_up(model)
    inputs = prompt() | {"cache_implementation": "static", "compile_config": config}
    with amp_fx.collect() as collected:
        model.generate(**inputs)
    report = collected.report
    assert [graph.calls for graph in report.graphs] == [1, 2] and report.coverage > 0.99


def test_it_saves_as_before(set_up, tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "before")
    set_up(model)
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.long
@pytest.mark.parametrize("order", ["compile first", "checkpoint first", "compile the base too"])
def test_checkpointed_lora_is_one_graph(order, set_up):
    model, batch = llama(2), text()
    if order == "compile the base too":
        set_up(model, dtype="fp16")
    model = with_lora(checkpointed(model) if order == "checkpoint first" else model)
    with torch.compiler.set_stance("force_eager"):
        want = gradients(model, batch)
    graphs = set_up(model, policy=Policy().with_rule(module="*.layers.1.mlp", role="fp32"))
    checkpointed(model)
    assert_rounded(gradients(model, batch), want)
    assert len(graphs) == 1
    assert (graphs.dtypes("linear").count(FP32), graphs.dtypes("linear").count(BF16)) == (3, 20)
    with torch.compiler.set_stance("force_eager"):  # the hook that we replaced still does its job
        assert model.get_input_embeddings()(batch["input_ids"]).requires_grad


@pytest.mark.long
def test_it_outlives_accelerates_wrapper(set_up, environment):
    accelerate = pytest.importorskip("accelerate")
    environment["ACCELERATE_USE_CPU"] = "true"
    model, batch = llama(), text()
    set_up(model, dtype="fp16")
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        model = accelerator.prepare(model)
        assert matrix_dtypes(model, **batch)[-1] == FP16
        set_up(model, policy=Policy().with_rule(module="lm_head", role="fp32"))
        assert matrix_dtypes(model, **batch)[-2:] == [BF16, FP32]
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert matrix_dtypes(copy.deepcopy(model), **batch)[-2:] == [BF16, FP32]
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_dynamo_can_write_its_settings_to_its_log():
    """torch 2.11 logs two tracebacks for each graph if it cannot."""
    with frames.library_settings(None, has_past=False):
        assert logging.Logger.warning_once in torch._dynamo.config.ignore_logging_functions
        assert "recompile_limit" in json.loads(torch._dynamo.utils._get_dynamo_config_for_logging())
