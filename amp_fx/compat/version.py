"""The version of torch, and the CPU features that it reports."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def cpu_features() -> set[str]:
    """Return the instruction sets of this CPU, under the names that ``torch.cpu`` uses."""
    return {name for name, value in torch.cpu.get_capabilities().items() if value is True}
