"""Output heads: the last matmuls of a model, whose error no later layer averages."""

from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import matmuls, weights
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.passes.plan.flow import Flow
from amp_fx.policy import ops

_VOCABULARY = 4096  # the fewest columns. No hidden layer that large is also 8 times its K.
_NAMES = ("head", "heads", "classifier", "score", "logits", "embed_out", "predictions")


class Heads:
    def __init__(self, flow: Flow, context: Context) -> None:
        self._flow, self._context = flow, context
        self._inner: set[fx.Node] = set()  # a later layer depends on these
        for node, info in reversed(flow.infos.items()):
            if info.in_place and info.first in self._inner:
                self._inner.add(node)
            is_layer = info.op in ops.MATRIX and not matmuls.has_few_columns(info)
            if is_layer or (node in self._inner and info.op not in ops.METADATA):
                self._inner.update(info.floats)

    def is_small(self, info: NodeInfo) -> bool:
        """Whether this is a head of a few columns, which is bound by reading its input."""
        return info.node not in self._inner and matmuls.has_few_columns(info)

    def is_head(self, info: NodeInfo, found: matmuls.Operands) -> bool:
        """Whether a linear layer's result is read as logits, or is last and looks like a head's."""
        if self.is_small(info) or self._flow.values[info.node] in self._flow.uses.logits:
            return True
        weight = weights.behind(found.right)
        assert weight is not None
        columns, k = tensor(found.right).shape[:: 1 if info.op == "linear" else -1]
        path = self._context.modules.name(self._context.module_of(info)).lower().split(".")
        return info.node not in self._inner and (
            any(self._flow.infos[user].op == "embedding" for user in weight.users)
            or any(name.endswith(_NAMES) for name in path)
            or compat.known_true(columns >= max(_VOCABULARY, 8 * k))
        )
