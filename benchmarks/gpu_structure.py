"""Count the launches and bytes of one training step in Inductor's H100 code. Needs no GPU.

Each model is compiled by ``torch.compile``, once with amp_fx and once under autocast. The graphs
are traced on the CPU and moved to a simulated H100 just before Inductor's post-grad passes. Nothing
runs. `bytes` is Inductor's static estimate of what all kernels read and write.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the figures are the same beside a real GPU

import torch
import torch.nn.functional as F

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from amp_fx.backend import amp_fx
from examples.gpt import GPT, loss_of

Loss = Callable[[], torch.Tensor]


def gpt() -> Loss:
    """4 blocks of width 768 with 12 heads, on 4 sequences of 512 bytes."""
    model, batch = GPT(width=768, heads=12, depth=4, context=512), torch.randint(256, (4, 513))
    tokens = batch[:, :-1].contiguous()
    return lambda: loss_of(model(tokens), batch)


def llama() -> Loss:
    """2 layers of width 768 with 12 query and 4 key heads, on 4 sequences of 512 tokens."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=2,
        num_attention_heads=12,
        num_key_value_heads=4,
    )
    model, tokens = transformers.LlamaForCausalLM(config).train(), torch.randint(32000, (4, 512))
    return lambda: model(tokens, labels=tokens, use_cache=False).loss


def resnet() -> Loss:
    """ResNet-18, on 32 images of 224 x 224."""
    import torchvision

    model = torchvision.models.resnet18()
    images, labels = torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))
    return lambda: F.cross_entropy(model(images), labels)


MODELS = {"gpt": gpt, "llama": llama, "resnet": resnet}


def structure(step: Loss) -> dict[str, int]:
    from tests.gpuless.fake_h100 import graphs

    graphs.clear()
    torch.compiler.reset()
    step().backward()
    return {
        "launches": sum(len(graph.launches) for graph in graphs),
        "triton_launches": sum(name in g.kernels for g in graphs for name in g.launches),
        "cast_only_launches": sum(len(graph.cast_only_launches) for graph in graphs),
        "bytes": sum(graph.bytes for graph in graphs),
    }


def compare(loss: Loss, kernels: str) -> dict[str, dict[str, int]]:
    options = {"target": "cuda:sm_90", "dtype": "bf16", "kernels": kernels}
    return {
        "amp_fx": structure(torch.compile(loss, backend=amp_fx, options=options)),
        "autocast": structure(torch.autocast("cpu", torch.bfloat16)(torch.compile(loss))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kernels", choices=["auto", "triton", "inductor"], default="auto")
    arguments = parser.parse_args()

    from tests.gpuless import fake_h100, interpreter

    interpreter.install()
    fake_h100.install(execute=False)
    report = {name: compare(MODELS[name](), arguments.kernels) for name in arguments.only}
    if arguments.json:
        print(json.dumps(report))
        return
    print(f"{'':18}{'launches':>9}{'Triton':>8}{'cast only':>11}{'MB':>8}")
    for name, both in report.items():
        for backend, counts in both.items():
            launches, triton, casts, moved = counts.values()
            print(f"{name:8}{backend:10}{launches:9}{triton:8}{casts:11}{moved / 1e6:8.0f}")
        print(f"{name:8}{'ratio':10}{both['amp_fx']['bytes'] / both['autocast']['bytes']:36.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        main()
