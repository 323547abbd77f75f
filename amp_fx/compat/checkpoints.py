"""Access to the checkpoints that Dynamo does not capture, which recompute in backward."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from amp_fx.compat import frames

Block = Callable[[], contextlib.AbstractContextManager[Any]]
_HOOKS = torch._C._autograd
_NAMES = "amp_fx_blocks"  # on a checkpoint's state


def on_replay(name: str, block: Block) -> None:
    """Make each checkpoint around this call recompute inside `block`, once for each `name`."""
    for state, attribute in (*_hooked(), *_reentrant()):
        if name not in (names := vars(state).setdefault(_NAMES, set())):
            names.add(name)
            setattr(state, attribute, _inside(block, getattr(state, attribute)))


def _inside(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    def replay(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    frames.skip_frames_of(replay)
    return replay


def _hooked() -> list[tuple[Any, str]]:
    """Find the checkpoints with ``use_reentrant=False``, by their saved-tensor hooks.

    Only the top of the stack of hooks can be read, so this pops each one and puts it back.
    """
    if (hooks := _HOOKS._top_saved_tensors_default_hooks(True)) is None:
        return []
    _HOOKS._pop_saved_tensors_default_hooks()
    try:
        found = _hooked()
    finally:
        _HOOKS._push_saved_tensors_default_hooks(*hooks)
    pack: Any = hooks[0]
    if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        cell = pack.__closure__[pack.__code__.co_freevars.index("frame")]
        found.append((cell.cell_contents, "recompute_fn"))
    return found


def _reentrant() -> Iterator[tuple[Any, str]]:
    """Find reentrant checkpoints, also other libraries'. They all turn forward-mode AD off."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            state = frame.f_locals.get("ctx")
            if callable(getattr(state, "run_function", None)):
                yield state, "run_function"
