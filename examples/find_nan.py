"""A loss is NaN in float16. Find the node where it begins, and fix it with one rule."""

import torch
from gpt import GPT, batches, loss_of

import amp_fx

torch.manual_seed(0)
model, batch = GPT(width=64, depth=4), batches(1, 4, 32)[0]
tokens = batch[:, :-1]
with torch.no_grad():  # one layer writes outliers into the residual stream, as T5's do
    model.blocks[2].down.weight[7] *= 3e5

options = {"dtype": "fp16", "cost_model": False, "check": False}


def loss_with(policy: amp_fx.Policy) -> float:
    compiled = torch.compile(model, backend="amp_fx", options=options | {"policy": policy})
    with torch.no_grad():
        return loss_of(compiled(tokens), batch).item()


policy = amp_fx.Policy.named("autocast-cuda")
print(f"In float32 the loss is {loss_of(model(tokens), batch).item():.4f}.")
print(f"With autocast's table and float16 it is {loss_with(policy):.4f}.\n")

report = amp_fx.explain(
    model, (tokens,), loss=lambda logits: loss_of(logits, batch), policy=policy, **options
)
print(report.to_text(table=False))

policy = report.repair.policy
print(f"\nWith that rule the loss is {loss_with(policy):.4f}.")
