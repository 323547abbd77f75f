"""`compare`, the checks of its arguments, and the setups that they ask for."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from amp_fx import compat, library
from amp_fx.comparison import measuring
from amp_fx.comparison.attachments import Attachment
from amp_fx.comparison.result import Comparison
from amp_fx.comparison.setups import Setup
from amp_fx.comparison.workload import Call, Workload
from amp_fx.errors import AmpFxError, OptionError, cause
from amp_fx.library.calls import part_of
from amp_fx.observe import calls
from amp_fx.observe.batches import A_BATCH, arguments, take, takes_batch
from amp_fx.observe.replay import own_errors
from amp_fx.observe.state import Saved
from amp_fx.options import Options
from amp_fx.policy import formats
from amp_fx.policy.hardware import Target

_LOSS_SCALE = 1024.0


def compare(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    batches: Iterable[Any] | None = None,
    inputs: Callable[[Any], Any] | None = None,
    max_batches: int = 32,
    train: bool = False,
    loss: Callable[..., torch.Tensor] | None = None,
    loss_only: bool = False,
    dynamic: bool | None = None,
    freeze: bool | None = None,
    keep_weights: bool | None = None,
    rounds: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Measure time, error, memory and graphs, beside eager mode and autocast + Inductor.

    amp_fx's rows are what `compile` gives for a module, and ``torch.compile`` for a function. Each
    row is compiled afresh, whatever the process has compiled before, and Dynamo's recompile limit
    is raised so that no call falls back to eager mode.

    The model keeps its ``train`` or ``eval`` mode. Its state and gradients, the arguments and the
    random state are restored after each call. If the call draws random numbers, each row is
    compiled once more to measure its error, without dropout and with eager mode's random numbers.

    Args:
        model: A module or a function. If it is compiled with amp_fx, its options are the defaults.
        args: The positional arguments of one call, or one tensor.
        kwargs: The keyword arguments of that call. With `batches`, every call gets them too.
        batches: Several calls in place of `args`, as for `tune`: a list, a ``DataLoader`` or any
            iterable. A batch is a tensor, a tuple or list of arguments, or a dict of keyword
            arguments. Their order matters for the number of graphs.
        inputs: ``inputs(batch)`` gives the model's arguments, where a batch holds labels too.
        max_batches: The number of batches that are read. A warning says if there are more.
        train: Whether to measure forward and backward, with no optimizer. Backward starts as in
            `explain`. The default is inference under ``no_grad``.
        loss: ``loss(output)`` or, with `batches`, ``loss(output, batch)`` gives the scalar that
            backward starts from. It implies `train`. In float16 the loss is scaled by 1024.
        loss_only: Whether to measure `compile`'s option of this name too. It implies `train`.
        dynamic: As for ``torch.compile``, in every compiled row.
        freeze: Whether a module's weights are frozen for inference: as by `compile` in amp_fx's
            rows, and by Inductor's freezing in autocast's. The model's own are never frozen.
        keep_weights: With `freeze`, False measures amp_fx's rows without the original weights. The
            model's own are never freed, and autocast's row keeps them.
        rounds: The number of timing rounds. The default is 5 to 40, as fit in ten seconds.
        progress: Whether to show a progress bar.
        **options: The backend's options. `mode`, Inductor's options and a 16-bit `dtype` hold for
            autocast's row too. A quantized `dtype` adds a row. In training, `save_dtype` and
            `loss_only` add one together.

    Returns:
        One row of measurements for each setup.

    Raises:
        OptionError: An argument or an option is not valid, there is no batch, the model fails on
            one of `batches` or is on the meta device, or the call is inside ``torch.autocast``.
        AmpFxError: ``compile(model, keep_weights=False)`` has freed the model's weights.
    """
    if batches is None and _looks_like_batches(args):
        raise OptionError(
            f"args must be a tuple of example inputs, not {type(args).__name__}. "
            "Pass several batches as batches=."
        )
    args, kwargs = calls.checked("compare", model, args, kwargs, loss)
    _check_count("rounds", 2 if rounds is None else rounds, 2)
    _check_count("max_batches", max_batches, 1)
    named = {"dynamic": dynamic, "freeze": freeze, "keep_weights": keep_weights}
    given = {name: value for name, value in named.items() if value is not None}
    _check_flags(train=train, loss_only=loss_only, **given)
    if loss_only and loss is not None:
        raise OptionError("loss_only needs a model that returns its own loss, so pass no loss=.")
    options = calls.options_of(model) | options
    parsed, model = Options.parse(options), compat.uncompiled(model)
    trains = train or loss_only or loss is not None
    keywords = _keywords(model, given, trains)
    keywords["loss_only"] = loss is None and (loss_only or keywords.get("loss_only", False))
    limit = compat.recompile_limit()
    with contextlib.ExitStack() as stack:
        stack.enter_context(Saved())  # the random state, from which a DataLoader draws
        if batches is None:
            found = [_only_call(args, kwargs, inputs, loss)]
        else:
            _check_batches(args, inputs)
            taken = take(batches, max_batches, "compare", OptionError)
            found = [_call_of(batch, kwargs, inputs, loss) for batch in taken]
        stack.enter_context(Attachment(model, library.uncompile).applied())
        work = Workload(model, found, trains)
        _check_device(work.device)
        all_setups = _setups(work, parsed, options | {"policy": parsed.policy}, keywords)
        bar = tqdm(total=len(all_setups) + 1, desc="compare", leave=False, disable=not progress)
        for block in (own_errors(), bar, work.with_references(parsed)):
            stack.enter_context(block)
        stack.enter_context(compat.capturing_everything())
        bar.set_postfix_str("float32 reference")
        _run_references(work, has_batches=batches is not None)
        return measuring.measure(work, all_setups, rounds, limit, bar)


def _looks_like_batches(args: object) -> bool:
    is_one_call = isinstance(args, tuple | list | torch.Tensor | Mapping | str)
    return isinstance(args, Iterable) and not is_one_call


def _check_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise OptionError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def _check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise OptionError(f"{name} must be True or False, not {flag!r}.")


def _check_batches(args: Sequence[Any], inputs: object) -> None:
    if args:
        raise OptionError("Pass either args, for one call, or batches, for several.")
    if inputs is not None and not callable(inputs):
        raise OptionError(f"inputs must be a function of a batch, not {type(inputs).__name__}.")


def _check_device(device: torch.device) -> None:
    if device.type == "meta" or device.type not in compat.autocast_devices():
        raise OptionError(f"compare runs the model, and cannot on the device {device.type}.")
    if torch.is_autocast_enabled(device.type):
        raise OptionError(
            "Call compare outside torch.autocast. It opens a block for that row only."
        )


def _only_call(args: Sequence[Any], kwargs: Mapping[str, Any], inputs: object, loss: Any) -> Call:
    if inputs is not None:
        raise OptionError("inputs picks the arguments out of each batch, so it needs batches=.")
    if loss is not None and takes_batch(loss):
        raise OptionError("loss takes more than the output. loss(output, batch) needs batches=.")
    return Call(args, dict(kwargs), loss)


def _call_of(batch: Any, shared: Mapping[str, Any], inputs: Any, loss: Any) -> Call:
    args, kwargs = arguments(batch, inputs)
    if loss is not None and takes_batch(loss):
        loss = functools.partial(_loss_with_batch, loss, batch)
    return Call(args, {**shared, **kwargs}, loss)


def _loss_with_batch(loss: Callable[..., torch.Tensor], batch: Any, output: Any) -> torch.Tensor:
    return loss(output, batch)


def _keywords(model: object, given: dict[str, Any], trains: bool) -> dict[str, Any]:
    """Return the keywords of `compile` that are no backend options. The model's are defaults."""
    found = {}
    if isinstance(model, nn.Module) and (part := part_of(model)):
        names = {field.name for field in dataclasses.fields(part.compiler.settings)} - {"given"}
        found = {name: getattr(part.compiler.settings, name) for name in names}
    if trains or given.get("freeze") is False:
        found |= {"freeze": False, "keep_weights": True}
    found |= given
    if found.get("freeze") and trains:
        raise OptionError("freeze=True is for inference, so pass no train, loss or loss_only.")
    if found.get("freeze") and not isinstance(model, nn.Module):
        raise OptionError("freeze=True needs an nn.Module, as amp_fx.compile does, not a function.")
    if not (found.get("freeze") or found.get("keep_weights", True)):
        raise OptionError("keep_weights=False needs freeze=True, whose copies replace the weights.")
    return found


def _run_references(work: Workload, has_batches: bool) -> None:
    for index, call in enumerate(work.batches):
        try:
            work.run_eagerly(index)
        except AmpFxError:
            raise
        except Exception as error:
            if has_batches:
                raise OptionError(
                    f"The model fails on batch {index} in float32, with {cause(error)}. "
                    f"{A_BATCH}, and inputs= can pick them out of a batch that holds labels too."
                ) from error
            if isinstance(call.args, list):
                error.add_note("compare's args are one call. Pass several batches as batches=.")
            raise
        work.reference(index)


def _setups(
    work: Workload, parsed: Options, options: dict[str, Any], keywords: dict[str, Any]
) -> list[Setup]:
    target = parsed.target or Target.of(work.device)
    own = torch.get_autocast_dtype(target.device)
    low = parsed.dtype or (own if parsed.policy.mimics_autocast else target.current_dtype())
    work.loss_scale = _LOSS_SCALE if formats.has_fp16_range(low) else 1.0
    options, plain = options | {"save_dtype": None}, keywords | {"loss_only": False}
    all_setups = [
        Setup("eager, as it is" if work.has_half_tensors else "float32, eager"),
        Setup("autocast + Inductor", options, autocast=low, keywords=plain),
        Setup(f"amp_fx, {formats.short_name(low)}", options | {"dtype": low}, keywords=plain),
    ]
    if parsed.format:
        all_setups.append(Setup(f"amp_fx, {parsed.format}", options, keywords=plain))
    if work.trains and (parsed.save_dtype or keywords["loss_only"]):
        last, names = all_setups[-1], ["loss_only"] * keywords["loss_only"]
        names += [f"saving {parsed.save_dtype}"] * bool(parsed.save_dtype)
        lean = {**(last.options or {}), "save_dtype": parsed.save_dtype}
        all_setups.append(Setup(", ".join([last.name, *names]), lean, keywords=keywords))
    return all_setups
