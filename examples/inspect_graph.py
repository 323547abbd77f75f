"""See what amp_fx does to a small GPT: the table, one node, the diff, and a page to browse."""

import torch
from gpt import GPT

import amp_fx

model, tokens = GPT(depth=4), torch.randint(256, (8, 64))
policy = amp_fx.Policy.named("default").with_rule(module="head", role="fp32")

# Without the cost model, the result is the same on every machine.
report = amp_fx.explain(model, (tokens,), policy=policy, cost_model=False, numerics=True)
print(report)

node = next(node for node in report.nodes if node.module == "blocks.0.up" and node.op == "linear")
print(f"\n{node.module} runs in {node.dtype}, because {node.reason}.")
print(f"It comes from {node.source}, and its error is {node.numerics.error:.1e}.\n")

added = [line for line in report.graphs[0].diff.splitlines() if line.startswith("+ ")]
print("The first lines that the rewrite added or changed:", *added[:4], sep="\n")

report.save("report.html")
print("\nOpen report.html to browse the graph.")
