"""Write a file so that a reader sees the old one or the new one, never a part."""

import os
import shutil
import uuid
from pathlib import Path

from amp_fx.errors import AmpFxError


def write(path: Path, text: str, error: type[AmpFxError]) -> None:
    """Replace the file, or raise `error`. It follows a link, and keeps the permissions."""
    try:
        content = text.encode()
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise OSError(0, "It is no regular file")
        scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with scratch.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except (OSError, ValueError) as fault:
        cause = getattr(fault, "strerror", None) or fault
        raise error(f"{path}: Cannot write the file: {cause}.") from None
