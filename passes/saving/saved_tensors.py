"""Choose for each saved tensor: recompute it, quantize it, or leave it as it is."""

import collections
import math

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat.partitioning import Partition
from amp_fx.passes.device import AtenPassContext, tag_of
from amp_fx.passes.graph import aten_graph as g
from amp_fx.passes.graph import walks
from amp_fx.passes.graph.aten_graph import value
from amp_fx.passes.plan.decisions import SavedTensor
from amp_fx.passes.saving import quantize, recompute
from amp_fx.passes.saving.reading import elements, is_copy_of_input, storage_of
from amp_fx.passes.saving.sensitivity import Sensitivity
from amp_fx.policy import formats

MIN_ELEMENTS = 1 << 15  # a smaller tensor saves too little to pay for a kernel launch
_MAX_SHARE = 0.8  # of its bytes that a quantized tensor may still take


def shrink(partition: Partition, context: AtenPassContext) -> dict[str, list[SavedTensor]]:
    """Apply `save_dtype`, if it is given. Return what each node keeps for backward, by its tag."""
    return _Chooser(partition, context).run()


class _Chooser:
    def __init__(self, partition: Partition, context: AtenPassContext) -> None:
        self._partition, self._context = partition, context
        self._records: dict[str, list[SavedTensor]] = {}
        self._format = context.options.save_dtype
        self._sensitivity = Sensitivity(partition, context)
        self._gradients = compat.needing_gradients(partition.backward)
        self._owners = {node: self._owner(node) for node in self._tensors()}
        self._alive = set(map(storage_of, partition.results))
        self._activations = set(partition.trained)
        for node in partition.forward.nodes:
            if not self._activations.isdisjoint(node.all_input_nodes):
                self._activations.add(node)

    def run(self) -> dict[str, list[SavedTensor]]:
        if self._format is not None:
            # From the last, so that no recipe reads a tensor that is itself recomputed.
            needed: set[fx.Node] = set()
            for node in reversed(self._tensors()):
                if steps := self._recipe(node, is_needed=node in needed):
                    needed.update(read for step in steps for read in step.all_input_nodes)
                    self._record(node, "recomputed", 0, "backward computes it again")
                    recompute.apply(steps, self._partition)
        aliases = collections.defaultdict(list)
        for node in self._tensors():
            aliases[storage_of(node)].append(node)
        reasons = {storage: self._refusal_of_all(nodes) for storage, nodes in aliases.items()}
        quantizer = self._format and quantize.Quantizer(
            self._partition, self._format, for_inductor=self._context.options.inner == "inductor"
        )
        for storage, nodes in aliases.items():
            if quantizer and reasons[storage] is None:
                for node in nodes:
                    self._record(node, str(self._format), self._quantized_bytes(node), "")
                    quantizer.apply(node)
            else:
                name = formats.short_name(value(nodes[0]).dtype)
                self._record(nodes[0], name, _bytes(storage), reasons[storage] or "")
        return self._records

    def _tensors(self) -> list[fx.Node]:
        """The saved tensors in forward's order, less the graph's inputs and their views."""
        return sorted(
            node
            for node, received in self._partition.saved.items()
            if isinstance(value(node), torch.Tensor)
            and received.users
            and storage_of(node).op != "placeholder"
        )

    def _recipe(self, node: fx.Node, *, is_needed: bool) -> list[fx.Node] | None:
        # Inductor stores what a matmul reads, so forward is the same whether it is saved or not.
        readers = g.readers(storage_of(node))
        is_operand = all(each.op == "output" or g.is_library_call(each) for each in readers)
        if not is_operand or storage_of(node) in self._alive:
            return None
        if steps := recompute.recipe(node, self._partition, None):
            return steps
        if is_needed or self._refusal(node):
            return None
        return recompute.recipe(node, self._partition, self._sensitivity)

    def _refusal_of_all(self, aliases: list[fx.Node]) -> str | None:
        """Why one block of memory must stay. It is freed only if no view of it is saved."""
        if self._format is None:
            return None
        if reason := next(filter(None, map(self._refusal, aliases)), None):
            return reason
        whole = storage_of(aliases[0])
        after = sum(elements(node) * self._bytes_per_element(node) for node in aliases)
        gains = after <= _MAX_SHARE * elements(whole) * value(whole).itemsize
        return None if gains else "quantizing would save too little"

    def _refusal(self, node: fx.Node) -> str | None:
        tensor = value(node)
        if tensor.dtype not in formats.MANAGED or tensor.layout != torch.strided:
            return "only dense 16-bit and float32 tensors are quantized"
        if not all(g.hints(tensor.shape)):
            return "it is empty, or its size depends on data"
        if elements(node) < MIN_ELEMENTS:
            return "it is small"
        if storage_of(node) in self._alive:
            return "the graph returns it"
        if node not in self._activations or is_copy_of_input(node):
            return "it is no activation"
        return self._sensitivity.of(node)

    def _bytes_per_element(self, node: fx.Node) -> float:
        assert self._format is not None
        return quantize.bytes_per_element(value(node), self._format)

    def _quantized_bytes(self, node: fx.Node) -> int:
        return round(math.prod(g.hints(value(node).shape)) * self._bytes_per_element(node))

    def _owner(self, node: fx.Node) -> str:
        """The tag of the earliest node whose gradient needs this tensor, or else of its own."""
        received = self._partition.saved[node]
        readers = walks.ends(received, lambda each: each not in self._gradients)
        tags = map(tag_of, [*sorted(readers, reverse=True), node])
        return next((tag for tag in tags if tag in self._context.decisions), "")

    def _record(self, node: fx.Node, format: str, nbytes: int, reason: str) -> None:
        saved = SavedTensor(g.hints(value(node).shape), format, nbytes, reason)
        self._records.setdefault(self._owners[node], []).append(saved)


def _bytes(node: fx.Node) -> int:
    return math.prod(g.hints(value(node).shape)) * value(node).itemsize
