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
_TIED = "keep_weights=False stores its tied table in 16 bits, and it computes in float32"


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
        tied = [each for each in readers if each not in lookups]
        slow = [each for each in tied if _lacks_16_bits(infos[each], choices[each], context)]
        default = context.options.dtype or (torch.bfloat16 if tensor(table).is_cpu else None)
        dtypes = [*(choices[each].dtype for each in tied), *used, default]
        dtype = next((each for each in dtypes if each in formats.HALF), None)
        if dtype and all(each in slow or choices[each].role in LOW_ROLES for each in tied):
            choices[node] = Choice(Role.LOW_INPUTS, Authority.TABLE, _REASON, dtype)
            choices |= dict.fromkeys(slow, Choice(Role.LOW_INPUTS, Authority.TABLE, _TIED, dtype))
    return choices


def _lacks_16_bits(info: nodes.NodeInfo, choice: Choice, context: Context) -> bool:
    """Whether a linear layer stays in float32 only because its CPU has no fast 16-bit type."""
    if info.op != "linear" or choice.by is not Authority.COST_MODEL:
        return False
    target = context.target_of(info)
    return target.device == "cpu" and not target.fast_dtypes()


def _is_free_lookup(info: nodes.NodeInfo, choice: Choice) -> bool:
    """Whether a node is a float32 embedding that no rule and no block of the program protects."""
    is_lookup = info.op == "embedding" and info.dtype == torch.float32
    return is_lookup and choice.by is Authority.TABLE and info.argument(3, "max_norm") is None
