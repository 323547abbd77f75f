"""Prints the peak of a language model's training step on the stub GPU, beside autocast's."""

import json

from tests.gpuless import stub_card

# isort: split
import torch
import transformers

import amp_fx


def main():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=8, num_key_value_heads=2)
    with torch.device("cuda"):
        model = transformers.Qwen2ForCausalLM(config)
        tokens = torch.empty(4, 1024, dtype=torch.long)

    def peak(call):
        def step():
            call(tokens, labels=tokens, use_cache=False).loss.backward()
            model.zero_grad()

        return stub_card.measure_peak(step)[1]

    peer = peak(torch.autocast("cuda", torch.bfloat16)(torch.compile(model)))
    ours = peak(amp_fx.compile(model, dtype="bf16", check=False, kernels="inductor"))
    print(json.dumps({"autocast": peer, "amp_fx": ours}))


if __name__ == "__main__":
    main()
