"""The pass over Inductor's joint graph."""

import logging

from torch import fx

from amp_fx.passes.cpu import (
    attention,
    byte_masks,
    convolutions,
    joins,
    layouts,
    matmuls,
    operands,
    pooling,
    random_masks,
    siblings,
    tied_weights,
)
from amp_fx.passes.cpu.machine import Setup

log = logging.getLogger("amp_fx.kernels")
_KINDS = (matmuls, attention, convolutions, pooling, random_masks)
_CHOOSERS = {target: kind.choose for kind in _KINDS for target in kind.TARGETS}


def rewrite(graph: fx.Graph, setup: Setup, parameters: tuple[int, ...]) -> None:
    operands.mark_weights(graph, parameters)
    joins.round_first(graph)
    siblings.merge(graph)
    tied_weights.merge_gradients(graph)
    for node in [node for node in graph.nodes if node.target in _CHOOSERS and node.users]:
        if verdict := _CHOOSERS[node.target](node, setup):
            log.debug("%s runs on the %s kernel: %s", node.name, verdict.name, verdict.reason)
    layouts.settle(graph)
    byte_masks.convert_saved(graph)
    byte_masks.convert_given(graph)
