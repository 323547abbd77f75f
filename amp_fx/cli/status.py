"""The exit status of a command."""

import os
import sys
from collections.abc import Callable

from amp_fx.errors import AmpFxError, CoverageError

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


def status_of(command: Callable[[], int]) -> int:
    """Run `command`. An error of amp_fx's becomes one line."""
    try:
        status = command()
        sys.stdout.flush()
        return status
    except AmpFxError as error:
        print(f"amp-fx: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return FAILED if isinstance(error, CoverageError) else MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
