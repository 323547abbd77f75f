"""The process in which ``amp-fx compare`` and ``amp-fx explain --numerics`` run a script.

It ends inside the first call of the model, or the last of ``--batches``. An exception would run the
script's ``finally`` blocks and exit handlers, which may save an untrained model over a good one.
"""

import argparse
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
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from amp_fx import compat
from amp_fx.cli import FAILED, parser, script, status_of
from amp_fx.comparison import compare
from amp_fx.compat import frames
from amp_fx.errors import OptionError, cause
from amp_fx.observe.batches import Arguments, copied
from amp_fx.observe.calls import BACKEND_NAME
from amp_fx.report import explain
from amp_fx.report.render.text import plural

_FORCE = "Pass --force before the script to measure the first call of its model."


def main(arguments: list[str]) -> int:
    given = parser().parse_args(arguments)
    return status_of(lambda: (_Explain if "numerics" in given else _Compare)(given).run())


class _Command:
    """Runs a script eagerly until `on_module` or `on_function` ends the process.

    It wraps two public functions, in this process only. PyTorch has no hook for ``torch.compile``,
    and its global forward pre-hook is not given a call's keyword arguments.
    """

    missing = "called no module with weights and no compiled function."

    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.options = given, script.options_of(given)
        self.watching = contextlib.ExitStack()

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Handle a call of a module with weights, before it runs."""
        raise NotImplementedError

    def on_function(self, compiled: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Handle a call of a compiled function, which `run` makes."""
        raise NotImplementedError

    def on_end(self) -> None:
        """Handle the end of a script that has not failed."""

    def watches(self, model: Any, compiled: Any) -> bool:
        """Whether `on_function` gets the calls of this result of ``torch.compile``."""
        return inspect.isfunction(model) and model.__module__ == "__main__"

    def run(self) -> int:
        with self.watching:
            self._watch()
            if status := script.execute(self.given.script, self.given.args):
                return status
        self.on_end()
        raise OptionError(f"{self.given.script} {self.missing}")

    def _watch(self) -> None:
        call, compile_ = nn.Module.__call__, torch.compile

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if nn.Module.__call__ is call_module and next(module.parameters(), None) is not None:
                self.on_module(module, args, kwargs)
            return call(module, *args, **kwargs)

        def compile_function(model: Any = None, **keywords: Any) -> Any:
            if model is None:
                return functools.partial(compile_function, **keywords)
            compiled = compile_(model, **keywords)

            def function(*args: Any, **kwargs: Any) -> Any:
                if torch.compile is not compile_function:
                    return model(*args, **kwargs)
                return self.on_function(compiled, lambda: model(*args, **kwargs), args, kwargs)

            return function if self.watches(model, compiled) else compiled

        wrappers = (nn.Module, "__call__", call_module), (torch, "compile", compile_function)
        for owner, name, wrapper in wrappers:
            self.watching.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, wrapper)
        self.watching.enter_context(torch.compiler.set_stance("force_eager"))

    def exit_after(self, command: Callable[[], int]) -> NoReturn:
        status = FAILED
        try:
            self.watching.close()
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():  # Ctrl-C must not reach the script either
                    if callable(signal.getsignal(number)):
                        signal.signal(number, signal.SIG_DFL)
            status = status_of(command)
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


class _Compare(_Command):
    """Collects the calls of the first module with weights, or of a function that calls none."""

    def __init__(self, given: argparse.Namespace) -> None:
        super().__init__(given)
        self._model: Any = None
        self._batches: list[Arguments] = []

    def on_module(self, module: Any, args: Any, kwargs: Any) -> None:
        if self._model is None:
            self._model = module
        if module is not self._model:
            return
        if len(self._batches) + 1 == self.given.batches:
            self._batches.append(Arguments(args, kwargs))
            self.on_end()
        try:  # this call and the script may go on to change the arguments
            with torch.inference_mode(False):
                self._batches.append(copied(Arguments(args, kwargs)))
        except Exception as error:
            message = f"--batches cannot copy the arguments of a call, which gives {cause(error)}"
            self.exit_after(functools.partial(_refuse, message))

    def on_function(self, compiled: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        result = run()
        self.on_module(compiled, args, kwargs)
        return result

    def on_end(self) -> None:
        if self._batches:  # a new thread is outside the script's no_grad and autocast blocks
            self.exit_after(lambda: ThreadPoolExecutor().submit(self._compare).result())

    def _compare(self) -> int:
        given, count = self.given, len(self._batches)
        few = f", which the script calls {plural(count, 'time')}" if count < given.batches else ""
        print(f"Comparing {_name(self._model)}{few}", file=sys.stderr)
        names = ("train", "rounds", "freeze", "keep_weights")
        how = {name: getattr(given, name) for name in names} | self.options
        if count == 1:
            print(compare(self._model, *self._batches[0], **how))
        else:
            print(compare(self._model, batches=self._batches, max_batches=count, **how))
        return 0


class _Explain(_Command):
    """Stops at the first call that is compiled with amp_fx, in its grad mode and autocast state.

    In a script that does not use amp_fx, any module with weights or compiled function will do.
    """

    def __init__(self, given: argparse.Namespace) -> None:
        super().__init__(given)
        self._output = script.Output(given)
        self._waits = not given.force and BACKEND_NAME.encode() in given.script.read_bytes()
        self._has_passed_a_model = False
        self.watching.callback(register_optimizer_step_post_hook(self._on_step).remove)
        if self._waits:
            self.missing = f"called nothing that was compiled with amp_fx. {_FORCE}"

    def watches(self, model: Any, compiled: Any) -> bool:
        self._waits |= _is_ours(compiled) and not self.given.force
        # `on_module` sees the calls of a compiled module, and of one after its own ``compile()``.
        if isinstance(model, nn.Module) or getattr(model, "__name__", "") == frames.CALL:
            return False
        return _is_ours(compiled) or super().watches(model, compiled)

    def on_module(self, module: Any, args: Any, kwargs: Any) -> None:
        if _is_ours(module) or not self._waits:
            self.exit_after(functools.partial(self._explain, module, args, kwargs))
        self._has_passed_a_model = True

    def on_function(self, compiled: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        self.on_module(compiled, args, kwargs)
        return run()

    def _on_step(self, *_: Any) -> None:
        if self._has_passed_a_model:
            message = "began to train before it called anything that was compiled with amp_fx."
            self.exit_after(functools.partial(_refuse, f"{self.given.script} {message} {_FORCE}"))

    def _explain(self, model: Any, args: Any, kwargs: Any) -> int:
        note = "" if _is_ours(model) else ", which the script does not compile with amp_fx"
        print(f"Measuring the first call of {_name(model)}{note}", file=sys.stderr)
        return self._output.give(explain(model, args, kwargs, numerics=True, **self.options))


def _refuse(message: str) -> NoReturn:
    raise OptionError(message)


def _is_ours(model: Any) -> bool:
    backend = getattr(compat.compiled_with(model)[0], "__name__", "")
    return backend == BACKEND_NAME or hasattr(type(model), compat.PART)


def _name(model: Any) -> str:
    plain = compat.uncompiled(model)
    return getattr(plain, "__name__", type(plain).__name__)
