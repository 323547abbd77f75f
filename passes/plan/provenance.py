"""Tell why a value was traced in 16 bits. Only the program's own casts fix a dtype."""

import torch
from torch import fx

from amp_fx.passes.graph import weights
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.nodes import VIEWS, NodeInfo, NodeInfos
from amp_fx.policy import formats, ops


class Provenance:
    """The values of a graph that are 16-bit because of autocast, or because its weights are."""

    def __init__(self, infos: NodeInfos, scopes: dict[fx.Node, AutocastScope]) -> None:
        self._infos = infos
        self.weights: set[fx.Node] = set()  # parameters and buffers, and views of them
        self.by_autocast: set[fx.Node] = set()  # 16-bit because autocast was on
        self.by_weights: set[fx.Node] = set()  # 16-bit because the model's weights are
        for node, info in infos.items():
            self._note(info, scopes[node])
        matmuls = (info for info in infos.values() if info.op in ops.MATRIX)
        stored = {dtype for info in matmuls for dtype in self.weight_dtypes(info)}
        self.checkpoint_dtype = stored.pop() if len(stored) == 1 else None

    def _note(self, info: NodeInfo, scope: AutocastScope) -> None:
        node = info.node
        is_input = not node.op.startswith("call")
        if weights.is_weight(node) if is_input else info.op in VIEWS and info.first in self.weights:
            self.weights.add(node)
        if info.dtype not in formats.HALF or info.op in ops.CAST or info.device is None:
            return
        state = scope.on(info.device.type)
        converted = any(self._infos[arg].dtype != info.dtype for arg in info.floats)
        if (converted and state and state.enabled) or not self.by_autocast.isdisjoint(info.floats):
            self.by_autocast.add(node)
        elif node in self.weights or not self.by_weights.isdisjoint(info.floats):
            self.by_weights.add(node)

    def weight_dtypes(self, info: NodeInfo) -> list[torch.dtype]:
        """The 16-bit dtypes that this node's weights already have."""
        found = [self._infos[arg].dtype for arg in info.floats if arg in self.weights]
        return [dtype for dtype in formats.HALF if dtype in found]
