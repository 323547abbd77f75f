"""The recipes for transformers, accelerate, Lightning and PEFT."""

import copy

import pytest
import torch
import transformers
from torch import nn

import amp_fx
from amp_fx import AmpFxWarning, Policy
from tests.recipes.models import (
    BATCH,
    MLP,
    WIDTH,
    cache_of,
    checkpointed,
    draw,
    gradients,
    llama,
    prompt,
    stable_diffusion,
    stored,
    t5,
    text,
    with_lora,
)
from tests.support import BF16, FP16, FP32, Kernels, assert_rounded, error, matrix_dtypes
from tests.support.slices import long
from tests.sweeps.architectures import build

FLOAT32_HEAD = Policy().with_rule(module="lm_head", role="fp32")
BLOCK = 8  # seven linear layers and attention


class Work(Kernels):
    """Sorts matrix kernels into the head's, which alone sees 61 columns, and the others."""

    def __init__(self):
        super().__init__()
        self.head, self.body = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        count = len(self.matrix)
        out = super().__torch_dispatch__(func, types, args, kwargs)
        if len(self.matrix) > count:
            sizes = {size for t in (*args, out) if torch.is_tensor(t) for size in t.shape}
            if 1 not in args[0].shape:  # rotary angles are an outer product, and stay float32
                (self.head if 61 in sizes else self.body).append(self.matrix[-1])
        return out


def body_dtypes(function, *args, **kwargs):
    with Work() as work:
        function(*args, **kwargs)
    return work.body


def updates(model, start):
    return [a - b for a, b in zip(model.parameters(), start.parameters(), strict=True)]


def trained(start, batch, steps):
    model = copy.deepcopy(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model


def assert_trained_by_the_policy(work, model, start, batch):
    assert (set(work.head), set(work.body)) == ({FP32}, {BF16})
    assert_rounded(updates(model, start), updates(trained(start, batch, 2), start))


@pytest.fixture
def accelerate(environment):
    """accelerate keeps its settings in singletons and in the environment."""
    accelerate = pytest.importorskip("accelerate")
    environment["ACCELERATE_USE_CPU"] = "true"
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("bf16", "inner"), [(True, "aot_eager"), (False, "eager"), long(True, "inductor")]
)
def test_trainer(bf16, inner, recipe, options, accelerate, tmp_path):
    options |= {"policy": FLOAT32_HEAD, "inner": inner}
    model, batch = llama(), text()
    start = copy.deepcopy(model)
    settings = {"output_dir": tmp_path, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    settings |= {"bf16": bf16, "max_steps": 2, "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(**settings, per_device_train_batch_size=BATCH)
    dataset = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
    with Work() as work:
        recipe("Trainer", model=model, arguments=arguments, dataset=dataset)
    assert_trained_by_the_policy(work, model, start, batch)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_accelerate(recipe, options, accelerate):
    options["policy"] = FLOAT32_HEAD
    model, batch = llama(), text()
    start, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    with Work() as work:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        scope = recipe("accelerate", model=model, optimizer=optimizer, accelerator=accelerator)
        for _ in range(2):
            accelerator.backward(scope["model"](**batch).loss)
            scope["optimizer"].step()
            scope["optimizer"].zero_grad()
    assert_trained_by_the_policy(work, model, start, batch)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("inner", ["eager", long("inductor")])
def test_lightning(inner, recipe, options, environment):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = llama()

        def training_step(self, batch):
            return self.network(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options |= {"policy": FLOAT32_HEAD, "inner": inner}
    module, batch = Module(), text()
    start = copy.deepcopy(module.network)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = dict.fromkeys(quiet, False) | {"max_epochs": 1, "accelerator": "cpu"}
    loader = torch.utils.data.DataLoader([batch] * 2, batch_size=None)
    with Work() as work:
        recipe("Lightning", module=module)
        lightning.Trainer(precision="bf16-mixed", **settings).fit(module, loader)
    assert_trained_by_the_policy(work, module.network, start, batch)


@pytest.mark.long
def test_trainer_with_lora_and_checkpointing_is_one_graph(recipe, accelerate, tmp_path):
    model = with_lora(llama(2))
    start, batch = copy.deepcopy(model), text()
    name = "activation_checkpointing"
    name = name if hasattr(transformers.TrainingArguments, name) else "gradient_checkpointing"
    settings = {"output_dir": tmp_path, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    settings |= {"bf16": True, "max_steps": 2, "max_grad_norm": 0, name: True}
    arguments = transformers.TrainingArguments(**settings, per_device_train_batch_size=BATCH)
    dataset = [{"input_ids": row, "labels": row, "unused": 0} for row in batch["input_ids"]]
    with amp_fx.collect(min_coverage=0.99) as collected:
        recipe("Trainer", model=model, arguments=arguments, dataset=dataset)
    assert len({graph.name.partition("/")[0] for graph in collected.report.graphs}) == 1
    assert not collected.report.uncaptured
    assert_rounded(updates(model, start), updates(trained(start, batch, 2), start))


def test_a_whole_model(recipe):
    model, x = MLP(), torch.randn(WIDTH, WIDTH)
    want = model(x)
    recipe("A whole model", model=model)
    assert_rounded(model(x), want)
    assert matrix_dtypes(model, x) == [BF16] * 2


@torch.no_grad()
def test_a_bf16_checkpoint_stays_bf16_and_takes_an_island(recipe, tmp_path, recwarn):
    llama().bfloat16().save_pretrained(tmp_path / "model")
    model = recipe("Loading a checkpoint", name=tmp_path / "model")["model"]
    assert body_dtypes(model, **text()) == [BF16] * BLOCK
    recipe("A float32 island", model=model)
    assert body_dtypes(model, **text()) == [BF16] * 5 + [FP32] * 3
    assert {p.dtype for p in model.parameters()} == {BF16}
    assert not [w for w in recwarn if w.category is AmpFxWarning]


@pytest.mark.parametrize(
    ("make", "width", "inner"),
    [long(llama, 32, "eager"), long(t5, 2 * WIDTH, "eager"), long(t5, 2 * WIDTH, "inductor")],
)
def test_generating(make, width, inner, recipe, options):
    """In a narrower T5, casting the encoder's states would not pay."""
    options["inner"] = inner
    model, inputs = make(width=width).eval(), prompt()
    want = model.generate(**inputs)
    with Work() as work:
        got = recipe("Generating", model=model, inputs=inputs)["tokens"]
    assert_rounded(got.logits, want.logits)
    assert work.head == [BF16] * 3
    assert set(work.body) == {BF16}


@pytest.mark.long
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_16_bit_cache(cache, recipe):
    model, inputs = llama().eval(), prompt() | {"cache_implementation": cache}
    want = model.generate(**inputs)
    with Work() as work:
        got = recipe("A 16-bit KV cache", model=model, inputs=inputs)["tokens"]
    assert_rounded(got.logits, want.logits)
    assert stored(cache_of(got)) == {FP16}
    assert set(work.body) == {BF16}


def test_compile_config_lowers_the_decoding_steps(recipe):
    model, inputs = llama().eval(), prompt()
    want = model.generate(**inputs)
    with Work() as work:
        got = recipe("transformers' CompileConfig", model=model, inputs=inputs)["tokens"]
    assert_rounded(got.logits, want.logits)
    assert work.head == [FP32, BF16, BF16]


@pytest.mark.long
def test_diffusers(recipe, options):
    options["cost_model"] = False  # this pipeline is too small for lowering to pay
    pipeline = stable_diffusion()
    want = draw(pipeline)

    def call(**inputs):
        return recipe("diffusers", pipeline=pipeline, inputs=inputs)["images"]

    with amp_fx.collect(min_coverage=0.99):
        got = draw(pipeline, call)
    assert_rounded(got, want)


@pytest.mark.parametrize("inner", ["aot_eager", long("inductor")])
def test_gradient_checkpointing(inner, recipe, options):
    options["inner"] = inner
    model, batch = llama(), text()
    want = gradients(model, batch)
    recipe("Gradient checkpointing", model=model)
    assert_rounded(gradients(checkpointed(model), batch), want)
    ran = body_dtypes(gradients, model, batch)
    assert set(ran) == {BF16}
    assert len(ran) > 3 * BLOCK  # forward, two products each in backward, and the recomputation


@pytest.mark.parametrize("inner", ["eager", long("inductor")])
def test_lora(inner, recipe, options):
    peft = pytest.importorskip("peft")
    options |= {"inner": inner, "policy": Policy().with_rule(module="*.v_proj.lora_A", role="fp32")}
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, batch = recipe("PEFT LoRA", model=llama(), peft=peft, config=config)["model"], text()
    with torch.compiler.set_stance("force_eager"):
        want = gradients(model, batch)
    assert_rounded(gradients(model, batch), want)
    ran = body_dtypes(model, **batch)
    assert (ran.count(BF16), ran.count(FP32)) == (BLOCK + 3, 1)


def test_the_experts_are_lowered_and_their_router_is_not(recipe, options):
    options["inner"] = "aot_eager"
    (model, _), batch = build("mixtral"), text()
    want = gradients(model, batch)
    recipe("Mixture of experts", model=model)
    assert_rounded(gradients(model, batch), want)
    with Work() as work:
        model(**batch)
    assert len(work.calls["experts"]) == 2 and "grouped_mm_fallback" not in work.calls
    assert work.body == [BF16] * 5 + [FP32, BF16]


def test_one_of_the_blocks_gets_its_own_policy(recipe):
    model, tokens = llama(3), text()["input_ids"]
    want = model(tokens, use_cache=False).logits
    recipe("Compiling each block", model=model)
    assert 1e-5 < error(model(tokens, use_cache=False).logits, want) < 2e-2
    ran = body_dtypes(model, tokens, use_cache=False)
    assert ran == [BF16] * 5 + [FP32] * 3 + [BF16] * 2 * BLOCK


def test_a_rule_for_one_of_the_blocks_that_share_a_graph_warns(options):
    options["policy"] = Policy().with_rule(module="model.layers.0.*", role="fp32")
    model = llama(2)
    for block in model.model.layers:
        block.compile(backend="amp_fx")
    with pytest.warns(AmpFxWarning, match="serves several modules"):
        assert set(body_dtypes(model, **text(), use_cache=False)) == {BF16}


def test_a_copy_is_compiled(recipe):
    model, batch = llama(), text()
    teacher = recipe("Copying a model", model=model, copy=copy)["teacher"]
    assert body_dtypes(teacher, **batch) == [BF16] * BLOCK
    nn.init.zeros_(teacher.lm_head.weight)
    assert model(**batch).logits.any() and not teacher(**batch).logits.any()
