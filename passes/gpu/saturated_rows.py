"""Insert ``amp_fx::with_saturated_rows`` after fused attention whose queries were zeroed."""

from typing import Any

from torch import fx

from amp_fx import sources
from amp_fx.custom_ops.saturated_rows import OP, backward_kernel
from amp_fx.passes.apply import masks
from amp_fx.passes.context import Context
from amp_fx.passes.device import Kernel
from amp_fx.passes.graph import editing, saturation
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Plan


def _install(gm: fx.GraphModule, infos: NodeInfos, plan: Plan, context: Context) -> Plan:
    """Nodes that already run on our Triton attention are skipped, since it gets such rows right."""
    shares: dict[fx.Node, Any] = {}
    for (node, info), decision in zip(infos.items(), plan.decisions, strict=True):
        if not node.meta.pop(saturation.SATURATES_KEY, False) or decision.kernel:
            continue
        zeroed, key, value, mask = tuple[Any, ...](node.args[:4])
        if not (decision.averages and info.differentiable and tensor(key).requires_grad):
            continue
        backward_kernel(tensor(node))  # imports Triton now, outside any trace
        (query, rows), readers = masks.zero_queries_arguments(zeroed), list(node.users)
        with editing.inserting(gm, node.next, node) as new:
            if mask not in shares:
                shares[mask] = (new.proxy(rows) / new.proxy(mask).float().exp().sum(-1, True)).node
            given = (node, query, key, value, mask, shares[mask], node.kwargs["scale"])
            result = new.call(OP, *map(new.proxy, given), sources.digest()).node
            new.known[result] = tensor(node)
        for reader in readers:
            reader.replace_input_with(node, result)
    return plan


KERNEL = Kernel("saturated_rows", accepts=lambda format: not format.is_quantized, install=_install)
