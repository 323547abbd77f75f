"""Runs ``generate`` on the stub GPU, and prints what CUDA graphs did as JSON.

Inductor's CUDA graph trees really warm up, record and replay, and invalidate the outputs of an
earlier replay. Only the kernels do nothing.
"""

import ctypes
import gc
import json
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    source = Path(__file__).with_name("stub_graphs.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", f"{folder}/graphs.so"], check=True)
    LAUNCHED = ctypes.c_int.in_dll(
        ctypes.CDLL(f"{folder}/graphs.so", ctypes.RTLD_GLOBAL), "launched_graphs"
    )

from tests.gpuless import stub_card

# isort: split
import torch
import transformers
from torch._dynamo.utils import counters

import amp_fx
from amp_fx.freezing.store import packed_tensors

STEPS = 6
STATIC = {"cache_implementation": "static"}
OVERHEAD = {"mode": "reduce-overhead"}
FROZEN = {"freeze": True, "keep_weights": False}
CASES = {  # the options of `compile`, and the arguments of `generate`
    "fp32": ({}, STATIC),
    "bf16": ({}, STATIC),
    "fp8": ({"dtype": "fp8"}, STATIC),
    "frozen bf16": (FROZEN, STATIC),
    "frozen fp8": (FROZEN | {"dtype": "fp8"}, STATIC),
    "frozen int8": (FROZEN | {"dtype": "int8"}, STATIC),
    "chunks": ({}, STATIC | {"prefill_chunk_size": 4}),
    "static, reduce-overhead": (OVERHEAD, STATIC),
    "dynamic, reduce-overhead": (OVERHEAD, {}),
}


def main(case):
    options, arguments = CASES[case]
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "eos_token_id": None}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=1)
    model = transformers.LlamaForCausalLM(config).eval()
    model = (model.bfloat16() if case in ("bf16", "fp8", "frozen fp8") else model).cuda()
    if case == "chunks":  # `generate` slices by this length, which the GPU cannot add up
        real = transformers.StaticCache.get_seq_length
        transformers.StaticCache.get_seq_length = lambda *a, **k: real(*a, **k) if k else 0
    torch._inductor.config.freezing = case == "fp8"
    amp_fx.compile(model, cost_model=False, check=False, kernels="inductor", **options)
    tokens, replays, logits = torch.zeros(1, 8, dtype=torch.long, device="cuda"), [], []
    model.register_forward_hook(lambda module, inputs, output: logits.append(output.logits))

    def generate():
        # The GPU's values are garbage, so they must not decide when to stop.
        steps = iter([True] * (STEPS + 1) + [False])
        model._has_unfinished_sequences = lambda *args, **kwargs: next(steps)
        before = LAUNCHED.value
        output = model.generate(
            tokens, max_new_tokens=STEPS + 1, return_dict_in_generate=True, **arguments
        )
        replays.append(LAUNCHED.value - before)
        cache = next(each for each in output.values() if isinstance(each, transformers.Cache))
        for kept in (*logits, cache.layers[0].keys):
            kept.clone()  # this raises if a replay has overwritten it

    graphs = stub_card.measure_peak(generate)[0].graphs
    found = {
        "replays": replays,
        "skips": counters["inductor"]["cudagraph_skips"],
        "partitions": [graph.code.count("\ndef partition_") for graph in graphs],
        "outside": graphs[-1].launches,
        "scaled_mm": "_scaled_mm" in graphs[-1].code,
    }
    weights, before = (
        sum(each.numel() for each in model.parameters()),
        torch.cuda.memory_allocated(),
    )
    held = [weakref.ref(each) for each in packed_tensors(model)]
    model = None
    gc.collect()
    found["bytes_per_weight"] = (before - torch.cuda.memory_allocated()) / weights
    found["copies_left"] = sum(each() is not None for each in held)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
