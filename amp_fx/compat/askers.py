"""Who is asking a question about a symbolic size, as the stack shows, and what it is asked for.

An asker that a version of torch or transformers has renamed is not recognised, and gets a guard.
"""

import itertools
import sys
import traceback
from typing import Any

import torch

from amp_fx.compat.lazy import sympy

# These choose strides, and a layout that is right for all large sizes is right for 1.
_LAYOUT = {"_compute_stride", "argsort", "argsort_sym", "is_preferred_layout_as_bmm_input"}
_SKIPS_MASK = ("transformers.masking_utils", "_ignore_causal_mask_sdpa")


def caller(names: set[str]) -> Any:
    """Return the nearest of the next few callers whose function has one of these names."""
    stack = itertools.islice(traceback.walk_stack(sys._getframe(2)), 11)
    return next((frame for frame, _ in stack if frame.f_code.co_name in names), None)


def picks_layout(expr: Any) -> bool:
    """Whether strides are being chosen, or ATen's C++ tests two sizes for equality.

    The C++ code for unequal sizes serves all, apart from that of ``squeeze``.
    """
    if caller(_LAYOUT) is not None:
        return True
    if not isinstance(expr, sympy.Eq | sympy.Ne) or 0 in expr.args:
        return False
    frame = caller({"guard_bool"})
    return bool(frame and frame.f_locals.get("file"))


def needs_no_guard(expr: Any) -> bool:
    """Whether the answer changes nothing in the graph."""
    return picks_conv1d_backend(expr) or slices_unread_mask() or only_validates()


def picks_conv1d_backend(expr: Any) -> bool:
    """Whether a fake conv1d asks about its batch size. Its layout is the same for any backend."""
    if (frame := caller({"conv"})) is None or frame.f_locals.get("k") != 3:
        return False
    batch = frame.f_locals["input_"].shape[0]
    is_bound = isinstance(expr, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge)
    return is_bound and isinstance(batch, torch.SymInt) and expr.free_symbols == {batch.node.expr}


def compares_saved_strides() -> bool:
    """Whether AOTAutograd compares a saved tensor's strides with their values in this call.

    If they seemed to differ, it would compile the backward graph for those values alone.
    """
    frame = caller({"guard_or_true"})
    return frame is not None and frame.f_back.f_code.co_name == "_aot_stage2b_bw_compile"


def may_give_up() -> bool:
    """Whether Inductor asks if two views overlap. If that raises, it takes them to."""
    frame = caller({"_overlap"})
    return frame is not None and "GuardOnDataDependentSymNode" in frame.f_code.co_names


def only_validates() -> bool:
    """Whether a fake op asks only to refuse bad operands, which the real one would do too.

    A copy asks if its target overlaps itself, and a scaled matmul if it has a single scale.
    """
    if caller({"_check_scaled_mm_sizes"}) is not None:
        return True
    if (frame := caller({"guard_bool"})) is None:
        return False
    name, copy = (above := frame.f_back).f_code.co_name, torch.ops.aten.copy.default
    return name == "meta_copy_" or (name == "__call__" and above.f_locals.get("self") is copy)


def skips_shortcut() -> bool:
    """Whether Dynamo is at a branch by which transformers' SDPA treats a single query apart.

    The branch for several queries is right for one too, unless it passes ``is_causal`` with more
    keys than queries.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    function, frame = _branch()
    if function != ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"):
        return function == _SKIPS_MASK
    names = ("query", "key", "attention_mask", "is_causal")
    if not frame.symbolic_locals.keys() >= set(names):
        return False
    query, key, mask, is_causal = (frame.symbolic_locals[name].realize() for name in names)
    if mask.is_tensor() or (
        is_causal.is_python_constant() and is_causal.as_python_constant() is False
    ):
        return True
    queries, keys = (each.as_proxy().node.meta["example_value"].shape[-2] for each in (query, key))
    return statically_known_true(queries == keys)


def slices_unread_mask() -> bool:
    """Whether transformers asks if a padding mask is longer than a window, to see if it is needed.

    In a trace it keeps any mask, whatever the answer.
    """
    function, frame = _branch()
    if function != _SKIPS_MASK:
        return False
    mask = frame.symbolic_locals.get("padding_mask")
    return mask is not None and mask.realize().is_tensor()


def _branch() -> tuple[Any, Any]:
    """Return the module and name of the function at whose branch Dynamo is, and its frame."""
    frame = None if (root := translator()) is None else root.output.current_tx
    if frame is None or "JUMP" not in frame.current_instruction.opname:
        return None, None
    return (frame.f_globals.get("__name__"), frame.f_code.co_name), frame


def translator() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)
