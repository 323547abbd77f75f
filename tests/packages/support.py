"""A small model with most kinds of argument and result, and tools that edit and run packages."""

import dataclasses
import json
import zipfile

import torch
from torch import nn

from amp_fx.packaging import archive
from tests.support import python

BATCH = torch.export.Dim("batch", max=64)
SHAPES = {"x": {0: BATCH}, "gate": {0: BATCH}}
PRELUDE = """
import sys, warnings
sys.modules["transformers"] = None  # as on a machine without it
warnings.simplefilter("error", UserWarning)
import torch, amp_fx
"""
EPILOGUE = """
assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
"""


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    extras: tuple
    loss: torch.Tensor | None = None


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(512, 512)

    def forward(self, x, gate, total=None, scale=1):
        total.add_(1)
        return Result(self.linear(x) * gate * scale, (None, 3, x.shape[0]))


def call_of(batch):
    """The arguments of `Small`, by name."""
    x, gate = torch.randn(batch, 512), torch.randn(batch, 1)
    return {"x": x, "gate": gate, "total": torch.zeros(2, 3), "scale": 2}


def edited(source, target, change):
    """Copy a package. `change` edits a dict of its files, by their names below its top folder."""
    with zipfile.ZipFile(source) as zipped:
        opened = archive.Archive(zipped)
        files = {name: opened.read(name) for name in opened.names}
    change(files)
    with zipfile.ZipFile(target, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(opened.root + name, content)
    return target


def made_for(**needs):
    """A `change` that says that another machine made the package."""

    def change(files):
        manifest = json.loads(files[archive.MANIFEST])
        manifest["machine"] |= needs
        files[archive.MANIFEST] = json.dumps(manifest)

    return change


def without_compiler(script, folder, *args):
    """Run a script with no compiler and empty caches. It must import none, and leave no file."""
    (empty := folder / "empty").mkdir(exist_ok=True)
    names = ("PATH", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "AMP_FX_CACHE_DIR")
    printed = python("-c", PRELUDE + script + EPILOGUE, *args, **dict.fromkeys(names, empty))
    assert not list(empty.iterdir())
    return printed
