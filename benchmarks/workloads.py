"""The models and inputs that the benchmarks run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclasses.dataclass(frozen=True)
class Source:
    """Where the weights come from, and where the model runs."""

    device: torch.device
    offline: bool  # random weights, with no download
    layers: int | None  # cut each transformer to this many layers


@dataclasses.dataclass(frozen=True)
class Workload:
    """`program(*args)` returns one tensor: an output to compare, or a loss to differentiate."""

    model: nn.Module
    program: Callable[..., torch.Tensor]
    args: tuple[Any, ...]


def _pretrained(source: Source, kind: Any, name: str, training: bool = False, **shape: Any) -> Any:
    """`shape` is how the named model differs from the defaults of its config class."""
    config = (
        kind.config_class(**shape) if source.offline else kind.config_class.from_pretrained(name)
    )
    if source.layers is not None:
        config.num_hidden_layers = min(config.num_hidden_layers, source.layers)
    model = kind(config) if source.offline else kind.from_pretrained(name, config=config)
    return model.to(source.device, torch.float32).train(training)


def _tokens(source: Source, *shape: int) -> torch.Tensor:
    return torch.randint(1000, 20000, shape, device=source.device)


def _smollm2(source: Source, training: bool) -> Any:
    return _pretrained(
        source,
        transformers.LlamaForCausalLM,
        "HuggingFaceTB/SmolLM2-135M",
        training,
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )


def bert(source: Source, batch: int, length: int) -> Workload:
    model = _pretrained(source, transformers.BertModel, "google-bert/bert-base-uncased")
    return Workload(model, lambda x: model(x).last_hidden_state, (_tokens(source, batch, length),))


def dinov2(source: Source) -> Workload:
    shape = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    model = _pretrained(source, transformers.Dinov2Model, "facebook/dinov2-small", **shape)
    images = torch.randn(4, 3, 224, 224, device=source.device)
    return Workload(model, lambda x: model(x).last_hidden_state, (images,))


def whisper_encoder(source: Source) -> Workload:
    model = _pretrained(source, transformers.WhisperModel, "openai/whisper-tiny").encoder
    features = torch.randn(1, 80, 3000, device=source.device)
    return Workload(model, lambda x: model(x).last_hidden_state, (features,))


def resnet18(source: Source, training: bool) -> Workload:
    import timm  # the other workloads run without it

    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=not source.offline, zero_init_last=False
    )
    model.to(source.device).train(training)
    images = torch.randn(8, 3, 224, 224, device=source.device)
    if not training:
        return Workload(model, lambda x: model(x), (images,))
    labels = torch.randint(1000, (8,), device=source.device)
    return Workload(model, lambda x, y: F.cross_entropy(model(x), y), (images, labels))


def convnext(source: Source) -> Workload:
    """The weights are always random."""
    import timm

    model = timm.create_model("convnext_atto", ls_init_value=0.1, conv_mlp=False).to(source.device)
    return Workload(
        model.eval(), lambda x: model(x), (torch.randn(8, 3, 224, 224, device=source.device),)
    )


def decode_step(model: Any) -> Callable[..., torch.Tensor]:
    """Make a function that decodes one token. Each call starts from the keys and values given."""

    def step(token: torch.Tensor, past: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        return model(token, past_key_values=transformers.DynamicCache(past), use_cache=True).logits

    return step


def smollm2_decode(source: Source) -> Workload:
    """Decode one new token after 128 cached ones."""
    model = _smollm2(source, training=False)
    with torch.no_grad():
        cache = model(_tokens(source, 1, 128), use_cache=True).past_key_values
    past = [(layer.keys, layer.values) for layer in cache.layers]
    return Workload(model, decode_step(model), (_tokens(source, 1, 1), past))


def _language_model_step(model: Any, tokens: torch.Tensor) -> Workload:
    return Workload(model, lambda x: model(x, labels=x, use_cache=False).loss, (tokens,))


def smollm2_train(source: Source) -> Workload:
    return _language_model_step(_smollm2(source, training=True), _tokens(source, 2, 512))


def distilgpt2_train(source: Source) -> Workload:
    model = _pretrained(
        source, transformers.GPT2LMHeadModel, "distilbert/distilgpt2", True, n_layer=6
    )
    model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    return _language_model_step(model, _tokens(source, 4, 256))


WORKLOADS: dict[str, Callable[[Source], Workload]] = {
    "bert_8x128": lambda source: bert(source, 8, 128),
    "bert_whole_8x128": lambda source: bert(dataclasses.replace(source, layers=None), 8, 128),
    "bert_1x16": lambda source: bert(source, 1, 16),
    "dinov2": dinov2,
    "whisper_encoder": whisper_encoder,
    "resnet18": lambda source: resnet18(source, training=False),
    "convnext": convnext,
    "smollm2_decode": smollm2_decode,
    "smollm2_train": smollm2_train,
    "distilgpt2_train": distilgpt2_train,
    "resnet18_train": lambda source: resnet18(source, training=True),
}
