"""Print the attention kernels that decoders of transformers get on the stub GPU, as JSON lines.

Each call is its kernel, is_causal, whether it has a mask, and the number of key heads.
"""

import itertools
import json
import sys

from tests.gpuless import stub_card

# isort: split
import torch
import transformers

from amp_fx import compat
from amp_fx.backend import amp_fx

SIZES = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}


class Seen(Exception):
    """Ends a compile once its attention is known, before Inductor generates code."""


def calls(name, trains, dynamic):
    name, _, implementation = name.partition(":")
    config = transformers.AutoConfig.for_model(name, **SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation or "sdpa"
        )
    found = []

    def record(graph):
        for node in graph.nodes:
            op = str(node.target).removeprefix("aten._scaled_dot_product_")
            if op != str(node.target) and "backward" not in op:
                given = compat.arguments(node)
                heads = compat.hint(given["key"].meta["val"].shape[1])
                has_mask = given.get("attn_bias") is not None
                found.append([op.partition("_")[0], given["is_causal"], has_mask, heads])
        raise Seen

    options = {"kernels": "inductor", "cost_model": False, "joint_custom_pre_pass": record}
    run = torch.compile(model.train(trains), backend=amp_fx, options=options, dynamic=dynamic)
    tokens = torch.zeros(3, 40, dtype=torch.long, device="cuda")
    try:
        with torch.set_grad_enabled(trains):
            stub_card.measure(lambda: run(tokens, use_cache=not trains))
    except Exception as error:
        if not isinstance(getattr(error, "inner_exception", error), Seen):
            raise
    return found


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN asks the GPU for its plans
    for name, trains, dynamic in itertools.product(sys.argv[1:], (True, False), (False, True)):
        row = {"name": name, "trains": trains, "dynamic": dynamic}
        print(json.dumps(row | {"calls": calls(name, trains, dynamic)}), flush=True)
