"""Train a small GPT in float32, under autocast and under amp_fx, and compare them."""

import copy
import re
import statistics

import torch
from gpt import GPT, batches, loss_of
from tabulate import tabulate

import amp_fx
from amp_fx import timing

STEPS = 30
device = "cuda" if torch.cuda.is_available() else "cpu"
has_bf16 = device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
dtype = torch.bfloat16 if has_bf16 else torch.float16


class Trainer:
    def __init__(
        self, model: GPT, data: torch.Tensor, backend: str, autocast: bool = False
    ) -> None:
        self.model, self.data = copy.deepcopy(model), data
        options = {"dtype": dtype} if backend == "amp_fx" else None
        self.compiled = torch.compile(self.model, backend=backend, options=options)
        self.autocast = autocast
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3, fused=True)
        self.scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
        self.losses: list[float] = []

    def logits(self, batch: torch.Tensor) -> torch.Tensor:
        if not self.autocast:
            return self.compiled(batch[:, :-1])
        with torch.autocast(device, dtype):
            return self.compiled(batch[:, :-1])

    def step(self) -> None:
        batch = self.data[len(self.losses)]
        loss = loss_of(self.logits(batch), batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.losses.append(loss.item())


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
        "float32 + Inductor": Trainer(model, data, "inductor"),
        "autocast + Inductor": Trainer(model, data, "inductor", autocast=True),
        "amp_fx": Trainer(model, data, "amp_fx"),
    }
    exact = model(data[0][:, :-1])
    errors = {
        n: ((t.logits(data[0]) - exact).norm() / exact.norm()).item() for n, t in trainers.items()
    }
    steps = {name: trainer.step for name, trainer in trainers.items()}
    times = timing.wall_times(steps, torch.device(device), STEPS, repeats=1)

    rows = []
    for name, trainer in trainers.items():
        speedup = timing.speedup(times[name], over=times["float32 + Inductor"]).median
        ms = statistics.median(times[name]) * 1e3
        rows.append([name, ms, speedup, errors[name], trainer.losses[0], trainer.losses[-1]])
    header = ["", "ms a step", "speed-up", "error", "first loss", "last loss"]
    print(tabulate(rows, header, "plain", floatfmt=["", ".1f", ".2f", ".1e", ".3f", ".3f"]))
    print("\nError is the relative L2 distance of the first logits from eager float32.")


if __name__ == "__main__":
    main()
