"""Decide which saved tensors backward can read from 8 bits.

Quantizing moves each value by up to 1/254 of the largest in its group. That is harmless where the
gradient is a polynomial or a smooth activation of the value. It is ruinous where backward divides
by the value, exponentiates it, compares it or subtracts something close to it. So every op between
a saved tensor and the incoming gradient must be one that is known to be harmless.
"""

import operator

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat.partitioning import Partition
from amp_fx.passes.device import AtenPassContext, tag_of
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import walks
from amp_fx.passes.graph.aten_graph import value
from amp_fx.passes.saving.reading import is_copy, is_copy_of_input, name_of
from amp_fx.policy import Role, formats, ops
from amp_fx.policy.tables import Authority

# ATen ops, by name.
_BATCHED = {"bmm", "baddbmm"}
_POLYNOMIAL = {
    *("add", "addcmul", "cat", "constant_pad_nd", "fma", "mean", "mul", "neg", "sum", "where"),
    *("mm", "addmm", "convolution", "convolution_backward", "cpu_matmul"),
    *("cpu_convolution_input_gradient", "cpu_convolution_weight_gradient"),
    # These read only its shape.
    *("avg_pool2d_backward", "_adaptive_avg_pool2d_backward", "max_pool2d_with_indices_backward"),
}
# The position of the threshold in ops that test ``x > threshold``.
_THRESHOLDS = {"gt": 1, "le": 1, "threshold_backward": 2}
# Ops of Dynamo's graph, whatever they are decomposed into.
_SMOOTH = {"celu", "gelu", "glu", "mish", "rms_norm", "sigmoid", "silu", "tanh"}

_OF_ATTENTION = "attention's gradients are sensitive to it"


def tests_sign(received: fx.Node) -> bool:
    """Whether backward asks which elements are positive, as the gradient of a ReLU does."""
    return any(map(_is_sign_test, walks.ends(received, _keeps_sign)))


def _keeps_sign(node: fx.Node) -> bool:
    return is_copy(node) or name_of(node) == "relu"


def _is_sign_test(node: fx.Node) -> bool:
    position = _THRESHOLDS.get(name_of(node))
    threshold = None if position is None else node.args[position]
    return isinstance(threshold, int | float) and threshold == 0


class Sensitivity:
    """Says why a saved tensor must keep its precision."""

    def __init__(self, partition: Partition, context: AtenPassContext) -> None:
        self._partition, self._context = partition, context
        self._gradients = compat.needing_gradients(partition.backward)
        # A batched matmul of two activations is a half of some manual attention.
        self._attention = {
            tag_of(node)
            for node in partition.forward.nodes
            if name_of(node) in _BATCHED
            and not any(map(is_copy_of_input, node.all_input_nodes[-2:]))
        } - {""}

    def of(self, node: fx.Node) -> str | None:
        """Return why the saved `node` must stay as it is, or None if it may be quantized."""
        if reason := self._protection(g.past_views(node)[0]):
            return reason
        pending, seen = [(self._partition.saved[node], True)], set()
        while pending:
            read, has_sign = pending.pop()
            for reader in read.users:
                is_exact = has_sign and _is_sign_test(reader)
                if reason := self._protection(reader):
                    return reason
                if is_exact or not _has_tensors(reader):
                    continue
                if reason := self.of_reader(reader, read, value(node)):
                    return reason
                step = reader, has_sign and _keeps_sign(reader)
                if reader not in self._gradients and step not in seen:
                    seen.add(step)
                    pending.append(step)
        return None

    def of_reader(self, reader: fx.Node, read: fx.Node, saved: torch.Tensor) -> str | None:
        """Return why `reader` magnifies an error in its input `read`, which comes from `saved`."""
        name, decision = name_of(reader), self._context.decisions.get(tag_of(reader))
        op = decision.op if decision else None
        if reason := self._protection(reader):
            return reason
        if is_copy(reader) or reader.target is operator.getitem:
            return None
        if op in ops.ATTENTION or tag_of(reader) in self._attention:
            return _OF_ATTENTION
        incoming = [each for each in reader.all_input_nodes if each in self._gradients]
        if incoming and all(getattr(value(each), "ndim", None) == 0 for each in incoming):
            return "it is a gradient already"
        is_harmless = op not in ops.SOFTMAX and (
            op in _SMOOTH
            or name in _POLYNOMIAL | _BATCHED
            or name == "relu"
            or (name == "div" and read is not reader.args[1] and not reader.kwargs)
            or (name == "pow" and reader.args[1] in (1, 2, 3))
            or (op in ops.NORM and _survives_centering(saved, op))
        )
        return None if is_harmless else f"backward's {name} would magnify its error"

    def _protection(self, node: fx.Node) -> str | None:
        decision = self._context.decisions.get(tag_of(node))
        if decision is None or decision.role not in (Role.FP32, Role.KEEP):
            return None
        if decision.by in (Authority.RULE, Authority.DATAFLOW):
            return f"a rule protects {decision.name}"
        if decision.by is Authority.PROGRAM and decision.is_fixed and decision.op not in ops.CAST:
            return f"the program fixes the precision of {decision.name}"
        return None


def _has_tensors(node: fx.Node) -> bool:
    """False for a node that gives a size, and so reads no values."""
    return not isinstance(value(node), torch.SymInt | int)


def _survives_centering(saved: torch.Tensor, op: str) -> bool:
    """Whether a norm may subtract its mean from the quantized values, and rescale them.

    A 16-bit input has lost about as much to a large mean already. Where channels have statistics of
    their own, a group must not span channels.
    """
    spans_channels = op != "layer_norm" and (saved.ndim < 2 or g.hints(saved.stride())[1] == 1)
    return saved.dtype in formats.HALF and not spans_channels
