"""Run one call in float32, under autocast and under amp_fx, and measure each."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from amp_fx import compat
from amp_fx.comparison import contenders
from amp_fx.comparison.contenders import Call, Contender, Step
from amp_fx.comparison.result import Comparison, Row
from amp_fx.compat import memory
from amp_fx.errors import AmpFxError, OptionError, cause
from amp_fx.observe import calls, metrics
from amp_fx.options import Options
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target
from amp_fx.report import collect
from amp_fx.report.render import text

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 40
_SECONDS, _TURN_SECONDS = 10.0, 0.02  # for all rounds, and at least for one contender in a round
_LOSS_SCALE = 1024.0


def compare(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    loss: Callable[[Any], torch.Tensor] | None = None,
    rounds: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Time, error and peak memory of ``model(*args, **kwargs)``, beside float32 and autocast.

    It is inference or, with `train`, forward and backward. `loss` turns the output into the scalar
    that backward starts from, and implies `train`. `options` are the backend's, and an 8-bit
    `dtype` adds a row. The model, its gradients, the arguments and the random state are put back.
    """
    args, kwargs = calls.checked("compare", model, args, kwargs, loss)
    if rounds is not None and (type(rounds) is not int or rounds < 2):
        raise OptionError(f"rounds must be a whole number of 2 or more, not {rounds!r}.")
    if not isinstance(train, bool):
        raise OptionError(f"train must be True or False, not {train!r}.")
    options = calls.options_of(model) | options
    parsed = Options.parse(options)
    call = Call(model, args, kwargs, train or loss is not None, loss)
    if call.device.type == "meta" or call.device.type not in compat.autocast_devices():
        raise OptionError(f"compare runs the model, and cannot on the device {call.device.type}.")
    if torch.is_autocast_enabled(call.device.type):
        raise OptionError(
            "Call compare outside torch.autocast. It opens a block for that row only."
        )
    ways = _contenders(call, parsed, options | {"policy": parsed.policy})
    try:
        with tqdm(total=len(ways) + 1, desc="compare", leave=False, disable=not progress) as bar:
            return _Session(call, bar).run(ways, rounds)
    except Exception as error:
        if isinstance(inner := getattr(error, "inner_exception", None), AmpFxError):
            raise inner from None
        raise


def _contenders(call: Call, parsed: Options, options: dict[str, Any]) -> list[Contender]:
    target = parsed.target or Target.of(call.device)
    own = torch.get_autocast_dtype(target.device)
    low = parsed.dtype or (own if parsed.policy.mimics_autocast else target.current_dtype())
    call.loss_scale = _LOSS_SCALE if formats.has_fp16_range(low) else 1.0
    is_half = any(tensor.dtype in formats.HALF for tensor in call.saved.tensors)
    ways = [
        Contender("eager, as it is" if is_half else "float32, eager", None),
        contenders.stock("autocast + Inductor", parsed, low),
        contenders.ours(f"amp_fx, {formats.FORMATS[low].name}", options | {"dtype": low}),
    ]
    if parsed.scaled:
        ways.append(contenders.ours(f"amp_fx, {formats.FORMATS[parsed.scaled].name}", options))
    return ways


class _Session:
    def __init__(self, call: Call, bar: Any) -> None:
        self._call, self._bar = call, bar
        self._notes: list[str] = []
        self._want: list[torch.Tensor] = []
        self._is_random = False

    def run(self, ways: Sequence[Contender], rounds: int | None) -> Comparison:
        rows, steps = {}, {}
        with contextlib.ExitStack() as stack:
            for way in ways:
                self._bar.set_postfix_str(f"compiling {way.name}" if way.backend else way.name)
                step = stack.enter_context(self._call.compiled(way))
                try:
                    rows[way.name], steps[way.name] = self._measure(step), step
                except Exception as error:
                    if way.autocast is None:
                        raise
                    rows[way.name] = Row(way.name)  # autocast fails on some valid programs
                    self._notes.append(f"{way.name} fails with {cause(error)}")
                self._bar.update()
            times = self._paired(steps, rounds)
        timed = (dataclasses.replace(row, times=times.get(name, ())) for name, row in rows.items())
        return Comparison(self._title(), tuple(timed), tuple(self._notes))

    def _measure(self, step: Step) -> Row:
        """All but the time. The eager run comes first, and is the reference."""
        way, compile_seconds, coverage = step.contender, None, None
        if way.backend is None:
            self._watch_writes(step)
        else:
            compile_seconds = max(step.seconds() - step.seconds(), 0.0)
        if way.is_ours:
            with collect() as seen, step.ready() as run:
                run()
            coverage = seen.report.coverage
            if coverage < 0.9 or seen.report.summary.eight_bit_flops:
                self._notes.append(f"With {way.name}, {text.headline(seen.report)}.")
        with step.ready() as run:
            peak = memory.peak_bytes(run, self._call.device)
        if self._is_random:
            with self._call.compiled(way, like_eager=True) as exact:
                got = exact.results()
        else:
            got = step.results()
        if way.backend is None:
            self._want = got
        error = _error(got, self._want) if way.backend else None
        return Row(way.name, (), error, peak, compile_seconds, coverage)

    def _watch_writes(self, step: Step) -> None:
        """Save what the call writes, and see whether it draws random numbers."""

        def hook(op: Any, args: Any, kwargs: Any) -> Any:
            self._call.saved.before_op(op, args, kwargs)
            return op(*args, **kwargs)

        device = self._call.device
        module = torch if device.type == "cpu" else torch.get_device_module(device)
        with step.ready() as run:
            before = module.get_rng_state()
            with compat.KernelHook(hook):
                run()
            self._is_random = not torch.equal(before, module.get_rng_state())
        if self._is_random:
            self._notes.append("The call draws random numbers, so its error is without dropout.")

    def _paired(
        self, steps: Mapping[str, Step], rounds: int | None
    ) -> dict[str, tuple[float, ...]]:
        """Each round gives each a turn. The order reverses, so that none always follows another."""
        rough = {name: step.seconds() for name, step in steps.items()}
        counts = {name: min(math.ceil(_TURN_SECONDS / rough[name]), 100) for name in steps}
        if rounds is None:
            fitting = int(_SECONDS / sum(rough[name] * counts[name] for name in steps))
            rounds = min(max(fitting, _FEWEST_ROUNDS), _MOST_ROUNDS)
        times: dict[str, list[float]] = {name: [] for name in steps}
        for number in range(rounds):
            self._bar.set_postfix_str(f"timing round {number + 1} of {rounds}")
            for name in list(steps)[:: -1 if number % 2 else 1]:
                turn = (steps[name].seconds() for _ in range(counts[name]))
                times[name].append(statistics.median(turn))
        self._bar.update()
        return {name: tuple(found) for name, found in times.items()}

    def _title(self) -> str:
        device = self._call.device
        where = f"{device}, {torch.get_num_threads()} threads" if device.type == "cpu" else device
        if self._call.trains:
            return f"Forward and backward on {where}. The error is the gradients' relative L2."
        return f"Inference on {where}. The error is the outputs' relative L2."


def _error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float | None:
    """What is not finite in float32, such as a masked logit, does not count."""
    if [t.shape for t in got] != [t.shape for t in want]:
        return math.inf
    counted = [t.abs() < 1e38 for t in want]
    got, want = ([t.where(c, 0) for t, c in zip(ts, counted, strict=True)] for ts in (got, want))
    return metrics.relative_l2(got, want) if want else None
