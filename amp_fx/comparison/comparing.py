"""Run one call in float32, under autocast and under amp_fx, and measure each."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from amp_fx import compat, timing
from amp_fx.comparison.result import Comparison, Row
from amp_fx.comparison.setups import Call, Setup, Step
from amp_fx.compat import memory
from amp_fx.errors import OptionError, cause
from amp_fx.observe import calls
from amp_fx.observe.replay import own_errors
from amp_fx.options import Options
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target
from amp_fx.report import collect
from amp_fx.report.render import text

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 40
_SECONDS, _SAMPLE_SECONDS = 10.0, 0.02  # for all rounds, and the least for one setup in a round
_LOSS_SCALE = 1024.0


def compare(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    loss: Callable[[Any], torch.Tensor] | None = None,
    loss_only: bool = False,
    rounds: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Measure the time, error and peak memory of a call, beside eager mode and autocast + Inductor.

    The model keeps its ``train`` or ``eval`` mode. Its state and gradients, the arguments and the
    random state are restored afterwards. If the call draws random numbers, each row is compiled
    once more to measure its error, without dropout and with eager mode's random numbers.

    Args:
        model: A module or a function. If it is compiled with amp_fx, its options are the defaults.
        args: The positional arguments of the call, or one tensor.
        kwargs: The keyword arguments of the call.
        train: Whether to measure forward and backward, with no optimizer. Backward starts as in
            `explain`. The default is inference under ``no_grad``.
        loss: A function from the output to the scalar that backward starts from. It implies
            `train`. In float16 the loss is scaled by 1024.
        loss_only: Whether to measure `compile`'s option of this name too. It implies `train`.
        rounds: The number of timing rounds. The default is 5 to 40, as fit in ten seconds.
        progress: Whether to show a progress bar.
        **options: The backend's options. `mode`, Inductor's options and a 16-bit `dtype` hold for
            autocast's row too. A quantized `dtype` adds a row. In training, `save_dtype` and
            `loss_only` add one together.

    Returns:
        One row of measurements for each setup.

    Raises:
        OptionError: An argument or an option is not valid, the model is on the meta device, or the
            call is inside ``torch.autocast``.
    """
    args, kwargs = calls.checked("compare", model, args, kwargs, loss)
    if rounds is not None and (type(rounds) is not int or rounds < 2):
        raise OptionError(f"rounds must be a whole number of 2 or more, not {rounds!r}.")
    for name, flag in {"train": train, "loss_only": loss_only}.items():
        if not isinstance(flag, bool):
            raise OptionError(f"{name} must be True or False, not {flag!r}.")
    if loss_only and loss is not None:
        raise OptionError("loss_only needs a model that returns its own loss, so pass no loss=.")
    options = calls.options_of(model) | options
    parsed = Options.parse(options)
    call = Call(model, args, kwargs, train or loss_only or loss is not None, loss)
    if call.device.type == "meta" or call.device.type not in compat.autocast_devices():
        raise OptionError(f"compare runs the model, and cannot on the device {call.device.type}.")
    if torch.is_autocast_enabled(call.device.type):
        raise OptionError(
            "Call compare outside torch.autocast. It opens a block for that row only."
        )
    all_setups = _setups(call, parsed, options | {"policy": parsed.policy}, loss_only)
    bar = tqdm(total=len(all_setups) + 1, desc="compare", leave=False, disable=not progress)
    with own_errors(), bar:
        bar.set_postfix_str("float32 reference")
        call.run_reference(parsed)
        return _comparison(call, all_setups, rounds, bar)


def _setups(call: Call, parsed: Options, options: dict[str, Any], loss_only: bool) -> list[Setup]:
    target = parsed.target or Target.of(call.device)
    own = torch.get_autocast_dtype(target.device)
    low = parsed.dtype or (own if parsed.policy.mimics_autocast else target.current_dtype())
    call.loss_scale = _LOSS_SCALE if formats.has_fp16_range(low) else 1.0
    options = options | {"save_dtype": None}
    all_setups = [
        Setup("eager, as it is" if call.has_half_tensors else "float32, eager"),
        Setup("autocast + Inductor", options, autocast=low),
        Setup(f"amp_fx, {formats.short_name(low)}", options | {"dtype": low}),
    ]
    if parsed.format:
        all_setups.append(Setup(f"amp_fx, {parsed.format}", options))
    if call.trains and (parsed.save_dtype or loss_only):
        last, names = all_setups[-1], ["loss_only"] * loss_only
        names += [f"saving {parsed.save_dtype}"] * bool(parsed.save_dtype)
        lean = {**(last.options or {}), "save_dtype": parsed.save_dtype}
        all_setups.append(Setup(", ".join([last.name, *names]), lean, loss_only=loss_only))
    return all_setups


def _comparison(call: Call, all_setups: list[Setup], rounds: int | None, bar: Any) -> Comparison:
    rows, timers, notes = [], {}, []
    if call.is_random:
        notes.append("The call draws random numbers, so its error is without dropout.")
    with contextlib.ExitStack() as stack:
        for setup in all_setups:
            bar.set_postfix_str(f"compiling {setup.name}" if setup.options else setup.name)
            step = stack.enter_context(call.compiled(setup))
            try:
                rows.append(_untimed_row(step, notes))
                timers[setup.name] = step.seconds
            except Exception as error:
                if setup.autocast is None:
                    raise
                rows.append(Row(setup.name))  # autocast fails on some valid programs
                notes.append(f"{setup.name} fails with {cause(error)}")
            bar.update()
        times = timing.interleaved(
            timers,
            rounds or _MOST_ROUNDS,
            budget=_SECONDS,
            min_rounds=rounds or _FEWEST_ROUNDS,
            sample_seconds=_SAMPLE_SECONDS,
            on_round=lambda number: bar.set_postfix_str(f"timing round {number}"),
        )
        bar.update()
    timed = (dataclasses.replace(row, times=tuple(times.get(row.name, ()))) for row in rows)
    return Comparison(_title(call), tuple(timed), tuple(notes))


def _untimed_row(step: Step, notes: list[str]) -> Row:
    call, setup = step.call, step.setup
    compile_seconds = coverage = error = None
    if setup.options:
        compile_seconds = max(step.seconds() - step.seconds(), 0.0)
    if setup.is_ours:
        with collect() as seen, step.ready() as run:
            run()
        coverage = seen.report.coverage
        if coverage < 0.9 or seen.report.summary.eight_bit_flops:
            notes.append(f"With {setup.name}, {text.headline(seen.report)}.")
    with step.ready() as run:
        peak = memory.peak_bytes(run, call.device)
    if call.want and (setup.options or call.has_half_tensors):
        if call.is_random:
            with call.compiled(setup, like_eager=True) as like_eager:
                error = like_eager.error()
        else:
            error = step.error()
    return Row(setup.name, (), error, peak, compile_seconds, coverage)


def _title(call: Call) -> str:
    device = call.device
    where = f"{device}, {torch.get_num_threads()} threads" if device.type == "cpu" else device
    if call.trains:
        return f"Forward and backward on {where}. The error is the gradients' relative L2."
    return f"Inference on {where}. The error is the worst output's L2 over its spread."
