"""Whole pretrained models on real text, with a task metric for each."""

import dataclasses
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks.workloads import Workload, decode_step

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())  # Python's reference


@dataclasses.dataclass(frozen=True)
class Task:
    workload: Workload
    batches: list[tuple[Any, ...]]  # of the workload's shape
    metric: Callable[[list[torch.Tensor], list[torch.Tensor]], str]  # of outputs and references


def tokens(name: str, count: int, *shape: int) -> list[torch.Tensor]:
    total = count * torch.Size(shape).numel()
    ids = transformers.AutoTokenizer.from_pretrained(name)(_TEXT[: 8 * total]).input_ids
    return list(torch.tensor(ids[:total]).view(count, *shape))


def encoder(name: str, batch: int, length: int, count: int, dtype: torch.dtype) -> Task:
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
    batches = [(ids,) for ids in tokens(name, count, batch, length)]

    def neighbours(outputs: list[torch.Tensor]) -> torch.Tensor:
        vectors = F.normalize(torch.cat(outputs).float().mean(1))
        return (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)

    def metric(got: list[torch.Tensor], want: list[torch.Tensor]) -> str:
        same = neighbours(got) == neighbours(want)
        return f"{same.sum()}/{len(same)} nearest neighbours"

    return Task(Workload(model, lambda x: model(x).last_hidden_state, batches[0]), batches, metric)


def language_model(dtype: torch.dtype, *, decodes: bool, layers: int | None = None) -> Task:
    cut = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, **cut).eval()
    texts = tokens(SMOLLM2, 4, 1, 256)

    def metric(got: list[torch.Tensor], want: list[torch.Tensor]) -> str:
        ours, theirs = (torch.cat(each)[:, -255:].float().log_softmax(-1) for each in (got, want))
        kl = F.kl_div(ours, theirs, log_target=True, reduction="sum") / ours[..., 0].numel()
        if decodes:
            return f"KL {kl:.1e}"
        loss = F.nll_loss(ours[:, :-1].flatten(0, 1), torch.cat(texts)[:, 2:].flatten())
        return f"KL {kl:.1e}, perplexity {loss.exp():.2f}"

    if not decodes:
        batches: list[tuple[Any, ...]] = [(ids,) for ids in texts]
        return Task(
            Workload(model, lambda x: model(x, use_cache=False).logits, batches[0]), batches, metric
        )
    with torch.no_grad():
        caches = [model(ids[:, :128]).past_key_values for ids in texts]
    batches = [
        (ids[:, at : at + 1].clone(), [(layer.keys, layer.values) for layer in cache.layers])
        for ids, cache in zip(texts, caches, strict=True)
        for at in range(128, 132)
    ]
    return Task(Workload(model, decode_step(model), batches[0]), batches, metric)


TASKS: dict[str, Callable[[torch.dtype], Task]] = {
    "minilm": lambda dtype: encoder(MINILM, 16, 128, 8, dtype),
    "bert": lambda dtype: encoder(BERT, 8, 128, 4, dtype),
    "smollm2_prefill": lambda dtype: language_model(dtype, decodes=False),
    "smollm2_decode": lambda dtype: language_model(dtype, decodes=True),
}
