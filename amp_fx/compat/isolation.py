"""Compiling in a way that leaves Dynamo's caches as they were."""

import collections
import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

_MAX_RECOMPILES = 128
_LEFT = "<isolated>"
_ISOLATING = threading.RLock()  # the state that a block swaps belongs to the process


def _never_a_local() -> None:
    """A guard object that no frame matches, so its entry escapes the recompile limit."""


@contextlib.contextmanager
def isolated(backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yield a ``torch.compile`` for `backend`, which also serves compiled callees in the block.

    Afterwards nothing that was compiled counts towards a recompile limit, and no size has become
    dynamic for the user's own compiles.
    """
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    settings = {"automatic_dynamic_local_pgo": False, "automatic_dynamic_remote_pgo": False}
    patches: dict[str, Any] = settings | {"accumulated_recompile_limit": 1 << 16}
    keywords: dict[str, Any] = {"backend": backend}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        keywords["isolate_recompiles"] = True
    else:  # torch 2.11
        patches["recompile_limit"] = 2 * config.recompile_limit
    with _ISOLATING:
        sizes, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
        compiles = convert_frame.FRAME_COMPILE_COUNTER.copy()
        known = set(convert_frame.input_codes.seen_ids)
        try:
            with config.patch(patches), torch.compiler.set_stance(force_backend=backend):
                yield lambda model, **more: torch.compile(model, **more | keywords)
        finally:
            pgo._CODE_STATE = sizes
            convert_frame.FRAME_COMPILE_COUNTER.clear()
            convert_frame.FRAME_COMPILE_COUNTER.update(compiles)
            for key, cached in list(eval_frame.cached_backends.items()):
                if _is_for(cached, backend):
                    del eval_frame.cached_backends[key]
            for reference in list(convert_frame.input_codes.seen):
                if (code := reference()) is not None:
                    _forget(code, backend, is_new=id(code) not in known)


def _is_for(found: Any, backend: Callable[..., Any]) -> bool:
    """Whether `found` is `backend`, or the wrapper that ``torch.compile`` puts around it."""
    return getattr(found, "compiler_fn", found) is backend


def _forget(code: CodeType, backend: Callable[..., Any], *, is_new: bool) -> None:
    """Drop the cache entries of `backend`. A reset also clears Dynamo's mark to skip `code`."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code

    entries = _debug_get_cache_entry_list(code)
    ours = [entry for entry in entries if _is_for(entry.backend, backend) or _is_left(entry)]
    if (ours or is_new) and len(ours) == len(entries):
        reset_code(code)
        return
    for entry in ours:  # Dynamo cannot remove one entry alone
        entry.guard_manager.id_matched_objs = {_LEFT: weakref.ref(_never_a_local)}


def _is_left(entry: Any) -> bool:
    """Whether an earlier block, such as one inside this one, could not remove its entry."""
    return _LEFT in getattr(entry.guard_manager, "id_matched_objs", ())


def capturing_everything() -> contextlib.AbstractContextManager[Any]:
    """Keep frames from falling back to eager, where float32 would hide the policy's error."""
    return torch._dynamo.config.patch(recompile_limit=_MAX_RECOMPILES, suppress_errors=False)


def recompile_limit() -> int:
    """Return how often Dynamo compiles one function before it runs that eagerly."""
    return torch._dynamo.config.recompile_limit


def failing_at_recompile_limit() -> contextlib.AbstractContextManager[Any]:
    """Make a frame that reaches the limit raise. Dynamo would run it eagerly from then on."""
    return torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
