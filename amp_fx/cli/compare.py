"""``amp-fx compare``: run a script up to the first call of its model, and compare that call."""

import argparse
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from amp_fx import compat
from amp_fx.cli import script
from amp_fx.comparison import compare
from amp_fx.errors import OptionError
from amp_fx.options import Options


class _Called(BaseException):
    """Ends the script, past its own ``except Exception``."""

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.model, self.arguments = model, (args, kwargs)
        self.main, self.path = sys.modules["__main__"], list(sys.path)


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a script up to the first call of its model, and give that call's time, error and "
        "memory in float32, under autocast and under amp_fx. Options go before the script."
    )
    parser.add_argument("--train", action="store_true", help="forward and backward, not inference")
    parser.add_argument("--dtype", help="bf16 or fp16, or int8 or fp8 for one more row")
    parser.add_argument("--policy", help="the backend's policy option")
    parser.add_argument("--no-cost-model", action="store_true", help="lower wherever allowed")
    parser.add_argument(
        "--rounds", type=int, help="of timing; by default, about ten seconds' worth"
    )
    parser.add_argument("script", type=Path)
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own")
    rest.required = False
    parser.set_defaults(run=run)


def run(given: argparse.Namespace) -> int:
    script.check(given.script)
    options: dict[str, Any] = {"dtype": given.dtype, "policy": given.policy}
    options = {name: value for name, value in options.items() if value}
    if given.no_cost_model:
        options["cost_model"] = False
    parsed = Options.parse(options)
    if given.policy:
        options["policy"] = parsed.policy  # read now, since the script may change the folder
    if given.rounds is not None and given.rounds < 2:
        raise OptionError(f"--rounds must be 2 or more, not {given.rounds}.")
    try:
        with _until_the_first_call():
            status = script.execute(given.script, given.args)
    except _Called as stop:
        called = stop
    else:
        if status:
            return status
        raise OptionError(f"{given.script} called no module with weights and no compiled function.")
    model = compat.uncompiled(called.model)
    print(f"Comparing {getattr(model, '__name__', type(model).__name__)}", file=sys.stderr)
    # Dynamo looks up the script's globals by their module's name.
    with mock.patch.object(sys, "path", called.path), _as_main(called.main):
        options |= {"train": given.train, "rounds": given.rounds}
        print(compare(called.model, *called.arguments, **options))
    return 0


@contextlib.contextmanager
def _as_main(module: ModuleType) -> Iterator[None]:
    own, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        yield
    finally:
        sys.modules["__main__"] = own


@contextlib.contextmanager
def _until_the_first_call() -> Iterator[None]:
    """Of a module with weights, or else of a compiled function that calls none."""
    call, compile_ = nn.Module.__call__, torch.compile

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is not None:
            raise _Called(module, args, kwargs)
        return call(module, *args, **kwargs)

    def compile_function(model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(compile_function, **keywords)
        compiled = compile_(model, **keywords)

        def function(*args: Any, **kwargs: Any) -> Any:
            result = model(*args, **kwargs)
            if torch.compile is compile_function:
                raise _Called(compiled, args, kwargs)
            return result

        is_plain = inspect.isfunction(model) and model.__module__ == "__main__"
        return function if is_plain else compiled

    with (
        mock.patch.object(nn.Module, "__call__", call_module),
        mock.patch.object(torch, "compile", compile_function),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
