"""The process in which ``amp-fx compare`` runs a script.

It ends inside the first call of the model. An exception would run the script's ``finally`` blocks
and exit handlers, which may save an untrained model over a good one.
"""

import contextlib
import functools
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from amp_fx import compat
from amp_fx.cli import FAILED, script, status_of
from amp_fx.comparison import compare
from amp_fx.errors import OptionError
from amp_fx.options import Options


def main(file: str, args: list[str], options: dict[str, Any]) -> int:
    if "policy" in options:  # read now, since the script may change the folder
        options["policy"] = Options.parse({"policy": options["policy"]}).policy

    def run() -> int:
        with contextlib.ExitStack() as watching:
            _watch(watching, functools.partial(_compare_and_exit, watching, options))
            if status := script.execute(Path(file), args):
                return status
        raise OptionError(f"{file} called no module with weights and no compiled function.")

    return status_of(run)


def _compare_and_exit(
    watching: contextlib.ExitStack, options: dict[str, Any], model: Any, args: Any, kwargs: Any
) -> NoReturn:
    def run() -> int:
        plain = compat.uncompiled(model)
        print(f"Comparing {getattr(plain, '__name__', type(plain).__name__)}", file=sys.stderr)
        print(compare(model, args, kwargs, **options))
        return 0

    status = FAILED
    try:
        watching.close()
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():  # Ctrl-C must not reach the script either
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
        # A new thread is outside the script's no_grad and autocast blocks.
        status = ThreadPoolExecutor().submit(status_of, run).result()
    except Exception:
        traceback.print_exc()
    finally:
        try:
            for child in multiprocessing.active_children():  # such as a DataLoader's workers
                child.kill()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _watch(watching: contextlib.ExitStack, stop: Callable[[Any, Any, Any], NoReturn]) -> None:
    """Call `stop` at the first module with weights, or after a compiled function that calls none.

    It wraps two public functions, in this process only. PyTorch has no hook for ``torch.compile``,
    and its global forward pre-hook is not given a call's keyword arguments.
    """
    call, compile_ = nn.Module.__call__, torch.compile

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is not None and nn.Module.__call__ is call_module:
            stop(module, args, kwargs)
        return call(module, *args, **kwargs)

    def compile_function(model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(compile_function, **keywords)
        compiled = compile_(model, **keywords)

        def function(*args: Any, **kwargs: Any) -> Any:
            result = model(*args, **kwargs)
            if torch.compile is compile_function:
                stop(compiled, args, kwargs)
            return result

        is_plain = inspect.isfunction(model) and model.__module__ == "__main__"
        return function if is_plain else compiled

    wrappers = (nn.Module, "__call__", call_module), (torch, "compile", compile_function)
    for owner, name, wrapper in wrappers:
        watching.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, wrapper)
    watching.enter_context(torch.compiler.set_stance("force_eager"))
