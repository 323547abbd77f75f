"""`tune`, and the checks of its arguments."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tqdm.auto import tqdm

from amp_fx import compat
from amp_fx.errors import TuneError
from amp_fx.observe.batches import take
from amp_fx.observe.replay import Replay, Variant
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.tuning import metrics, units
from amp_fx.tuning.result import TuneResult
from amp_fx.tuning.session import Session
from amp_fx.tuning.workload import Workload

_BAR = "amp_fx.tune: {desc} {bar} {n}/{total} passes [{elapsed}{postfix}]"


def tune(
    model: Callable[..., Any],
    batches: Iterable[Any],
    tolerance: float = 1e-2,
    metric: str | metrics.Distance | None = None,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    gradient_tolerance: float | None = None,
    inputs: Callable[[Any], Any] | None = None,
    headroom: float = 4.0,
    max_batches: int = 32,
    time_limit: float | None = None,
    confirm: bool = True,
    progress: bool = True,
    **options: Any,
) -> TuneResult:
    """Find the fastest policy whose error against float32 is within `tolerance` on every batch.

    Dynamo traces the model once, and each trial rewrites those graphs and runs them eagerly,
    without dropout, under the caller's autocast block if there is one.
    The model, the batches and the random state are restored afterwards. At the
    time limit or on Ctrl-C, it warns and returns the best policy so far.

    Args:
        model: A module or a function, in the mode (``train`` or ``eval``) that it will run in.
        batches: A list, a ``DataLoader`` or any iterable. A batch is a tensor, a tuple or list of
            arguments, or a dict of keyword arguments.
        tolerance: The largest error that is allowed on any one batch.
        metric: ``"l2"``, the default, is the L2 error of the worst output, over its spread in
            float32. ``"kl"`` is the mean KL divergence from float32's softmax, and ``"top1"`` the
            share of positions whose largest logit changes. Both read the last dimension of the
            output named ``logits``, or else of the first floating-point output that is no scalar.
            A function ``metric(got, want)`` takes the outputs and returns a number.
        loss: ``loss(output)`` or ``loss(output, batch)``. With it, the budget covers the gradients
            too. Without it, the model runs under ``no_grad``. In float16, include the loss scale.
        gradient_tolerance: The largest relative L2 error of all the gradients together. It defaults
            to `tolerance`.
        inputs: ``inputs(batch)`` gives the model's arguments, where a batch holds labels too.
        headroom: How many times larger an unseen value may be before float16 overflows.
        max_batches: The number of batches that are read. A warning says if there are more.
        time_limit: A limit in seconds, which is checked between passes. The search gets half of it,
            and the confirmation the rest.
        confirm: Whether to check the answer through the real backend, which costs one compile.
        progress: Whether to show a progress bar.
        **options: The backend's options that the model will be compiled with. The search starts
            from their `policy`, and only raises precision.

    Returns:
        The policy, with its error and the trade-off curve.

    Raises:
        TuneError: An argument is not valid, there is no batch, the float32 reference is not finite,
            or even float32 misses the budget.
        OptionError: An option is not valid.
    """
    parsed = Options.parse(options)
    if not callable(model):
        raise TuneError(f"model must be a module or a function, not {type(model).__name__}.")
    for name, function in (("loss", loss), ("inputs", inputs)):
        if function is not None and not callable(function):
            raise TuneError(f"{name} must be a function, not {function!r}.")
    tolerance, weight = _number("tolerance", tolerance), 1.0
    if gradient_tolerance is not None:
        if loss is None:
            raise TuneError("gradient_tolerance needs loss=, the function to differentiate.")
        if not (_number("gradient_tolerance", gradient_tolerance) and tolerance):
            raise TuneError("With gradient_tolerance, both tolerances must be above 0.")
        weight = tolerance / gradient_tolerance
    headroom, most = _number("headroom", headroom, 1), int(_number("max_batches", max_batches, 1))
    limit = math.inf if time_limit in (None, math.inf) else _number("time_limit", time_limit)
    measure, started = metrics.parse(metric), time.monotonic()

    # Saved() restores the random state, from which a DataLoader draws too.
    with torch.inference_mode(False), Saved(), contextlib.ExitStack() as stack:
        taken = take(batches, most, "tune", TuneError)
        model = compat.uncompiled(model)
        replay = Replay(Saved(model, taken))
        if any(tensor.is_meta for tensor in replay.saved.tensors):
            raise TuneError("The model or a batch is on the meta device, so it has no values.")
        program = stack.enter_context(replay.compiled(model, root=model, without_dropout=True))
        stack.enter_context(compat.capturing_everything())
        float32 = Variant.reference(units.without_vetoes(parsed))
        work = Workload(taken, measure, loss, weight, inputs, replay, program, float32)
        bar = stack.enter_context(tqdm(total=1, bar_format=_BAR, disable=not progress))
        session = Session(model, work, options, parsed, bar, tolerance, started, limit)
        session.begin(headroom)
        session.finish(confirm)
        return session.result()


def _number(name: str, value: Any, least: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TuneError(f"{name} must be a number, not {value!r}.")
    if not least <= float(value) < math.inf:
        raise TuneError(f"{name} must be finite and at least {least}, not {value!r}.")
    return float(value)
