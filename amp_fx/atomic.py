"""Write a file so that a reader sees the old one or the new one, never a part."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from amp_fx.errors import AmpFxError


def write(path: Path, text: str, error: type[AmpFxError]) -> None:
    """Replace the file with `text`, or raise `error`."""
    with replacing(path, error) as file, _reported(path, error):
        file.write(text.encode())


@contextlib.contextmanager
def replacing(path: Path, error: type[AmpFxError]) -> Iterator[IO[bytes]]:
    """Yield a new file, which replaces `path` unless the block raises.

    It follows a link, keeps the permissions, and raises `error` if the file cannot be written.
    """
    with _reported(path, error):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise OSError(0, "It is no regular file")
        scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
        file = scratch.open("x+b")
    try:
        yield file
        with _reported(path, error):
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
    finally:
        with contextlib.suppress(OSError):  # closing repeats a failed write
            file.close()
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def _reported(path: Path, error: type[AmpFxError]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as fault:
        cause = getattr(fault, "strerror", None) or fault
        raise error(f"{path}: Cannot write the file: {cause}.") from None
