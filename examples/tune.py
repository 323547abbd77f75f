"""Find the layer that overflows float16, and save a policy that fixes it. Runs on any CPU."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_fx
from amp_fx.observe.metrics import error
from examples.gpt import GPT, batches


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = GPT(width=64, heads=2, depth=3).eval()
    with torch.no_grad():  # as in T5, one layer writes huge values into the residual stream
        model.blocks[1].down.weight *= 2e5
    *seen, unseen = batches(3, 4, 32)

    # Without the cost model even this small model is lowered, and without the check it overflows.
    # Leave `inner` out to use Inductor.
    options = {"dtype": "fp16", "cost_model": False, "inner": "eager", "check": False}
    result = amp_fx.tune(model, seen, tolerance=4e-4, **options)
    print(result)

    result.policy.save(folder / "policy.toml")
    result.report(amp_fx.explain(model, (unseen,), **result.options)).save(folder / "tuning.html")
    print(f"\nWrote policy.toml and tuning.html to {folder}\n\nError on an unseen batch:")
    errors = []
    for name, policy in (("default", "default"), ("tuned", folder / "policy.toml")):
        compiled = torch.compile(model, backend="amp_fx", options=options | {"policy": policy})
        with torch.no_grad():
            errors.append([name, error(compiled(unseen), model(unseen))])
    print(tabulate(errors, tablefmt="plain", floatfmt=".1e"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: a new temporary folder")
    chosen = parser.parse_args().folder or Path(tempfile.mkdtemp())
    chosen.mkdir(parents=True, exist_ok=True)
    main(chosen)
