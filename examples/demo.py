"""Train a small GPT in float32, under autocast and under amp_fx, and compare them."""

import copy
import re
import statistics
import time

import torch
from gpt import GPT, batches, loss_of

import amp_fx

STEPS = 30
device = "cuda" if torch.cuda.is_available() else "cpu"
has_bf16 = device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
dtype = torch.bfloat16 if has_bf16 else torch.float16


class Trainer:
    def __init__(self, model: GPT, backend: str, autocast: bool = False) -> None:
        self.model = copy.deepcopy(model)
        options = {"dtype": dtype} if backend == "amp_fx" else None
        self.compiled = torch.compile(self.model, backend=backend, options=options)
        self.autocast = autocast
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
        self.seconds: list[float] = []

    def logits(self, batch: torch.Tensor) -> torch.Tensor:
        if not self.autocast:
            return self.compiled(batch[:, :-1])
        with torch.autocast(device, dtype):
            return self.compiled(batch[:, :-1])

    def step(self, batch: torch.Tensor) -> float:
        start = time.perf_counter()
        loss = loss_of(self.logits(batch), batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        value = loss.item()  # waits for a GPU
        self.seconds.append(time.perf_counter() - start)
        return value


def show_rewrite(model: GPT) -> None:
    block, x = model.blocks[0], torch.randn(2, 64, 256, device=device)
    graph = amp_fx.rewrite(torch.export.export(block, (x,)).module(), (x,), dtype=dtype)
    code = [
        re.sub(r";.*|torch\.ops\.aten\.|\.default", "", line) for line in graph.code.split("\n")
    ]
    start = next(i for i, line in enumerate(code) if "layer_norm_1 =" in line)
    print("The MLP of one block, rewritten:\n", *code[start:-2], sep="\n")
    print("\nThe plan for it:\n")
    plan = str(amp_fx.plan_of(graph)).split("\n")
    print(plan[0], *plan[-5:], sep="\n")


def main() -> None:
    torch.manual_seed(0)
    model, data = GPT().to(device), batches(STEPS, 16, 64).to(device)
    show_rewrite(model)

    print(f"\nCompiling three ways and training for {STEPS} steps on {device}, in {dtype} ...\n")
    trainers = {
        "float32 + Inductor": Trainer(model, "inductor"),
        "autocast + Inductor": Trainer(model, "inductor", autocast=True),
        "amp_fx": Trainer(model, "amp_fx"),
    }
    exact = model(data[0][:, :-1])
    errors = {
        n: ((t.logits(data[0]) - exact).norm() / exact.norm()).item() for n, t in trainers.items()
    }
    losses = [{name: trainer.step(batch) for name, trainer in trainers.items()} for batch in data]

    print(
        f"{'':20}{'ms a step':>10}{'speed-up':>10}{'error':>10}{'first loss':>12}{'last loss':>11}"
    )
    baseline = trainers["float32 + Inductor"].seconds
    for name, trainer in trainers.items():
        speedup = statistics.median(a / b for a, b in zip(baseline, trainer.seconds, strict=True))
        print(
            f"{name:20}{statistics.median(trainer.seconds) * 1e3:10.1f}{speedup:9.2f}x"
            f"{errors[name]:10.1e}{losses[0][name]:12.3f}{losses[-1][name]:11.3f}"
        )
    print("\nError is the relative L2 distance of the first logits from eager float32.")


if __name__ == "__main__":
    main()
