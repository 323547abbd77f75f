"""Under ``keep_weights=False``, keep large embedding tables in 16 bits."""

import torch
from torch import fx

from amp_fx.options import Freeze
from amp_fx.passes.context import Context
from amp_fx.passes.graph import nodes, walks, weights
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, formats
from amp_fx.policy.tables import LOW_ROLES, Authority

_MIN_ELEMENTS = 1 << 16
_REASON = "keep_weights=False stores a large table in 16 bits, and its rows are upcast"


def lower(
    infos: NodeInfos, choices: dict[fx.Node, Choice], context: Context
) -> dict[fx.Node, Choice]:
    """Return `choices` with a 16-bit table for each lookup whose table no node needs in float32."""
    if not context.freezes or context.options.freeze is not Freeze.FREE_WEIGHTS:
        return choices
    used = [each.dtype for each in choices.values() if each.role in LOW_ROLES]
    lookups = {node for node, info in infos.items() if _is_free_lookup(info, choices[node])}
    choices = dict(choices)
    for node in lookups:
        table = infos[node].floats[0]
        if not weights.can_freeze(table) or tensor(table).numel() < _MIN_ELEMENTS:
            continue
        readers = walks.ends(table, lambda each: infos[each].op in nodes.VIEWS)
        tied = [choices[each] for each in readers if each not in lookups]
        default = context.options.dtype or (torch.bfloat16 if tensor(table).is_cpu else None)
        dtypes = [*(each.dtype for each in tied), *used, default]
        dtype = next((each for each in dtypes if each in formats.HALF), None)
        if dtype is not None and all(each.role in LOW_ROLES for each in tied):
            choices[node] = Choice(Role.LOW_INPUTS, Authority.TABLE, _REASON, dtype)
    return choices


def _is_free_lookup(info: nodes.NodeInfo, choice: Choice) -> bool:
    """Whether a node is a float32 embedding that no rule and no block of the program protects."""
    is_lookup = info.op == "embedding" and info.dtype == torch.float32
    return is_lookup and choice.by is Authority.TABLE and info.argument(3, "max_norm") is None
