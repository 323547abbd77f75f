"""Disable the dropout in a graph, without changing its plan.

Dropout masks differ between dtypes on CUDA, and between Inductor and eager mode. That would swamp
the rounding error.
"""

from typing import Any

from torch import fx

from amp_fx.passes.graph import editing
from amp_fx.policy import ops

_NEVER = 1e-30  # not 0, which would change the plan: such a dropout returns its input itself
LAYERS: tuple[str, ...] = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout")
LAYERS += ("alpha_dropout", "feature_alpha_dropout")
# Where each op takes its probability, and its `training` flag.
_ARGUMENTS = {
    **dict.fromkeys(LAYERS, (1, "p", 2)),
    "scaled_dot_product_attention": (4, "dropout_p", None),
    "amp_fx::attention": (4, "dropout_p", None),
    "multi_head_attention_forward": (10, "dropout_p", 13),
}


def without(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the arguments of a call of `op`, with a dropout probability of 0 if it has one."""
    if op not in _ARGUMENTS:
        return args, kwargs
    position, name, _ = _ARGUMENTS[op]
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: 0.0}


def disable(gm: fx.GraphModule) -> None:
    for body in (m for m in gm.modules() if isinstance(m, fx.GraphModule)):
        for node in body.graph.nodes:
            op = ops.from_callable(node.target) if node.op == "call_function" else None
            if op is not None and op.name in _ARGUMENTS:
                _disable(node, *_ARGUMENTS[op.name])
        body.recompile()


def _disable(node: fx.Node, position: int, name: str, flag: int | None) -> None:
    args, kwargs = node.args, node.kwargs
    training = args[flag] if flag is not None and flag < len(args) else kwargs.get("training")
    probability = args[position] if position < len(args) else kwargs.get(name, flag and 0.5)
    if training is not False and probability:
        editing.set_argument(node, position, name, _NEVER)
