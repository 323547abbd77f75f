"""A package's file: AOTInductor's .pt2 archive, with a manifest and the built kernels added."""

import contextlib
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from amp_fx.errors import AmpFxError

VERSION = 1  # of the manifest
MANIFEST = "extra/amp_fx.json"
KERNELS = "data/amp_fx/kernels.so"  # torch decodes each file in extra/ as text
MODEL, CONSTANTS = "data/aotinductor/model/", "data/constants/"


class PackageError(AmpFxError):
    """A package cannot be written or read, or it cannot run on this machine."""


def add(file: IO[bytes], manifest: dict[str, Any], kernels: bytes | None) -> None:
    """Add amp_fx's files to an archive that torch has written."""
    with zipfile.ZipFile(file, "a") as zipped:
        root = Archive(zipped).root
        zipped.writestr(root + MANIFEST, json.dumps({"version": VERSION, **manifest}))
        if kernels is not None:
            zipped.writestr(root + KERNELS, kernels)


class Archive:
    """The files of a package, by their names below its one top folder. Reads verify checksums."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped, names = zipped, zipped.namelist()
        self.root = names[0].partition("/")[0] + "/" if names else ""
        self.names = [name.removeprefix(self.root) for name in names if name.startswith(self.root)]
        # The compiled model, beside which lie its source, its metadata and its list of ops.
        found = (n for n in self.names if n.endswith((".wrapper.so", ".wrapper.pyd")))
        self.library = next((name for name in found if name.startswith(MODEL)), "")
        self.stem = self.library.rpartition(".")[0]

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise PackageError(f"It is damaged: {name} is missing.")
        return self._zipped.read(self.root + name)

    def metadata(self) -> dict[str, str]:
        """Return what AOTInductor notes of the machine that it compiled on."""
        return json.loads(self.read(f"{self.stem}_metadata.json"))

    def ops(self) -> set[str]:
        """Return the ops that the compiled model calls through the dispatcher."""
        name = f"{self.stem}.json"
        calls = json.loads(self.read(name))["nodes"] if name in self.names else []
        return {call["node"]["target"] for call in calls}

    def extract(self, folder: Path, renamed: dict[str, str]) -> None:
        """Write the native code and its data into `folder`, with some ops under other names."""
        for name in self.names:
            if not name.startswith((MODEL, CONSTANTS, KERNELS)) or name.endswith((".cpp", "/")):
                continue
            target = folder / PurePosixPath(name).name
            if name == f"{self.stem}.json":
                calls = json.loads(self.read(name))
                for node in (call["node"] for call in calls["nodes"]):
                    node["target"] = renamed.get(node["target"], node["target"])
                target.write_text(json.dumps(calls))
                continue
            with self._zipped.open(self.root + name) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 20)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """Open a package. Each error of the block becomes a `PackageError` that names the file."""
    try:
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():  # no checksum covers a name, but each is stored twice
                zipped.open(entry).close()
            if not (archive := Archive(zipped)).library:
                raise PackageError("It holds no compiled model. Write one with amp_fx.package.")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        reason = f"It is damaged, cut short or no package ({error})."
        raise PackageError(f"Cannot load {path}: {reason}") from None
    except OSError as error:
        raise PackageError(f"Cannot load {path}: {error}.") from None
    except PackageError as error:
        raise PackageError(f"Cannot load {path}: {error}") from error.__cause__
