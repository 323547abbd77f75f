"""The public `load`."""

import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from amp_fx.compat import aoti
from amp_fx.cpu_kernels import library
from amp_fx.errors import OptionError
from amp_fx.packaging import archive, inputs, machine, outputs, without_manifest
from amp_fx.packaging.archive import Archive, PackageError


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Load a file that `package` wrote. This needs no compiler, and not the model's code.

    A package holds native code, which loading runs. Load only a file that you trust as a program.

    Args:
        path: The package. A GPU's loads on the current device.

    Returns:
        A function that takes the model's arguments, by position or by keyword, and returns its
        result without gradients. It raises `OptionError` for an argument, dtype, device or shape
        that the package was not made for.

    Raises:
        PackageError: The file is missing, damaged or no package, or this machine lacks the
            instructions, the GPU or the version of torch that it was made for.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"load needs the path of a package, not {type(path).__name__}.")
    with archive.opened(path) as opened:
        return Package(opened)


class Package:
    """A loaded package."""

    def __init__(self, files: Archive) -> None:
        manifest = _manifest(files)
        machine.check(manifest["machine"])
        device = _current(manifest["machine"]["device"])
        # Only this user can write there, so no other can swap the code before it is loaded.
        folder = Path(tempfile.mkdtemp(prefix="amp_fx_"))
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        try:
            self._runner = _start(files, manifest["schemas"], folder, device)
        except BaseException:
            remove()
            raise
        if device.type == "cpu":  # a GPU's kernels are read from their files at the first call
            remove()
        if "result" not in manifest:
            manifest |= without_manifest.call_of(files, *self._runner.get_call_spec())
        self._signature = inputs.Signature(manifest["inputs"], device)
        self._result = manifest["result"]
        # The runner takes one call at a time, and waits for its turn with the GIL held. Without
        # this lock, that would stop the call before it for good at an op that is written in Python.
        self._turn = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.tensors(args, kwargs)
        with torch.no_grad(), aoti.without_autocast():
            used = self._signature.laid_out(given)
            with self._turn:
                results = self._runner.run(used)
            self._signature.write_back(given, used)
        return outputs.build(results, self._result)


def _manifest(files: Archive) -> dict[str, Any]:
    if archive.MANIFEST not in files.names:
        return {"machine": without_manifest.needs_of(files), "schemas": None}
    manifest = json.loads(files.read(archive.MANIFEST))
    if manifest["version"] > archive.VERSION:
        raise PackageError("A newer amp_fx wrote it. Upgrade amp_fx, or make the package again.")
    return manifest


def _current(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, getattr(getattr(torch, kind), "current_device", int)())


def _start(
    files: Archive, schemas: dict[str, str] | None, folder: Path, device: torch.device
) -> Any:
    """Load the package's kernels, if it has any, and return the runner of its compiled model."""
    space = library.namespace_of(files.read(archive.KERNELS)) if schemas else ""
    renamed = {f"amp_fx::{name}": f"{space}::{name}" for name in schemas or ()}
    if missing := sorted(op for op in files.ops() - renamed.keys() if not aoti.is_defined(op)):
        raise PackageError(f"It calls {', '.join(missing)}. First import what defines that.")
    if not schemas:
        without_manifest.build_kernels(files.ops())
    files.extract(folder, renamed)
    ours, model = (folder / PurePosixPath(n).name for n in (archive.KERNELS, files.library))
    try:
        if schemas:
            library.load_packaged(ours, space, schemas)
        return aoti.runner(model, device)
    except (OSError, RuntimeError) as error:
        raise PackageError(
            f"Its code does not load: {error}. It needs C and C++ libraries as new as those that "
            "it was made with, and a temporary folder (TMPDIR) from which programs may run."
        ) from error


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave its parent's files
        shutil.rmtree(folder, ignore_errors=True)
