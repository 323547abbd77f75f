"""Inputs that never move, which are the only ones that a CUDA graph may write to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

_DYNAMOS_MARK, _OUR_MARK = "_dynamo_static_input_type", "_amp_fx_static"


def mark(tensor: torch.Tensor) -> None:
    """Mark a tensor as static.

    With freezing, Dynamo (2.11 to 2.14) would store a tensor that has its own mark in the graph,
    and use it for every later input. So it then gets our mark, which `declared` passes on.
    """
    if torch._inductor.config.freezing:
        setattr(tensor, _OUR_MARK, True)
    else:
        torch._dynamo.mark_static_address(tensor)


def is_marked(tensor: object) -> bool:
    return getattr(tensor, _DYNAMOS_MARK, None) is not None or hasattr(tensor, _OUR_MARK)


@contextlib.contextmanager
def declared(gm: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[None]:
    """Compile `gm` in this block, and Inductor treats the inputs with our mark as static."""
    pairs = zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=False)
    if not (marked := [node for node, value in pairs if hasattr(value, _OUR_MARK)]):
        yield
        return
    from torch._inductor import freezing

    for node in marked:
        node.meta.setdefault("tensor_dict", {})[_DYNAMOS_MARK] = "unguarded"
    original = freezing.replace_params_with_constants

    def keeping_static_inputs(graph: Any, parameters: list[Any], metadata: Any) -> list[int]:
        """Freezing forgets which inputs are static, but for the parameters."""
        static = set(metadata.static_input_indices)
        kept = original(graph, parameters, metadata)
        metadata.static_input_indices = [new for new, old in enumerate(kept) if old in static]
        return kept

    freezing.replace_params_with_constants = keeping_static_inputs  # type: ignore[assignment]
    try:
        yield
    finally:
        freezing.replace_params_with_constants = original
