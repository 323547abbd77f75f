"""AOTAutograd's split into a forward and a backward graph. Importing this imports Inductor."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import test_operators  # noqa: F401  (it defines REALIZE)
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from amp_fx import compat

# Makes Inductor store its argument, as it does a graph's output, and leaves the layout free.
REALIZE = torch.ops._inductor_test.realize.default
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Partition:
    """A forward and a backward graph, and the values that the first saves for the second.

    Forward returns its results, the saved tensors and the saved sizes. Backward takes the sizes,
    the tensors and then the gradients.
    """

    def __init__(
        self, forward: fx.Graph, backward: fx.Graph, results: int, weights: Collection[int]
    ) -> None:
        self.forward, self.backward, self._count = forward, backward, results
        returned = self._returned()
        inputs = forward.find_nodes(op="placeholder")
        gradients: Any = backward.output_node().args[0]
        taken = {node.name: node for node in backward.find_nodes(op="placeholder")}
        self.results = [node for node in returned[:results] if isinstance(node, fx.Node)]
        # The parameters and buffers that backward will find as forward found them.
        self.weights = {n for i, n in enumerate(inputs) if i in weights and not _is_written(n)}
        self.trained = {node for node, gradient in zip(inputs, gradients, strict=False) if gradient}
        # Each saved node of forward, with the input of backward that receives it.
        self.saved = {node: taken[node.name] for node in returned[results:] if node.name in taken}

    def save(self, node: fx.Node) -> fx.Node:
        """Save one more tensor or size, and return the input of backward that receives it."""
        if node not in self.saved:
            inputs = self.backward.find_nodes(op="placeholder")
            first = next(each for each in inputs if not isinstance(each.meta.get("val"), _SYMBOLIC))
            with self.backward.inserting_before(first):
                self.saved[node] = self.backward.placeholder(node.name)
            self.saved[node].meta.update(node.meta)
            self.saved[node].target = self.saved[node].name
            at = len(self._returned()) if isinstance(node.meta["val"], _SYMBOLIC) else self._count
            self._splice(slice(at, at), [node])
        return self.saved[node]

    def replace(self, node: fx.Node, substitute: fx.Node) -> None:
        """Stop saving `node`. Backward reads its own node `substitute` instead."""
        received = self.saved.pop(node)
        received.replace_all_uses_with(substitute)
        self.backward.erase_node(received)
        at = self._returned().index(node, self._count)
        self._splice(slice(at, at + 1), [])

    def _returned(self) -> list[Any]:
        returned: Any = self.forward.output_node().args[0]
        return list(returned)

    def _splice(self, where: slice, nodes: Sequence[fx.Node]) -> None:
        output, returned = self.forward.output_node(), self._returned()
        returned[where] = nodes
        output.args = (tuple(returned),)
        for key in {"desc", "output_stack_traces"} & output.meta.keys():  # one for each output
            output.meta[key] = list(output.meta[key])
            output.meta[key][where] = [None] * len(nodes)


def _is_written(placeholder: fx.Node) -> bool:
    """Whether the graph, or AOTAutograd's epilogue after it, writes to this input."""
    results = placeholder.graph.output_node().meta.get("desc") or ()
    written = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    users = (user for user in placeholder.users if user.op != "output")
    return placeholder.meta.get("desc") in written or any(map(compat.has_effects, users))


@dataclasses.dataclass(frozen=True)
class Partitioner(CustomPartitionerFn):
    """Runs the user's partitioner, or else the stock one, and then edits what it saves."""

    edit: Callable[[Partition], None]
    key: str = ""
    theirs: Any = None

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        split = self.theirs or min_cut_rematerialization_partition
        forward, backward = split(gm, joint_inputs, **kwargs)
        weights = set(kwargs.get("static_lifetime_input_indices") or ())
        self.edit(Partition(forward.graph, backward.graph, kwargs["num_fwd_outputs"], weights))
        forward.recompile()
        backward.recompile()
        return forward, backward

    def uuid(self) -> Any:
        """Return the cache key, or None, which disables caching, if the user's has none."""
        ids = [self.theirs.uuid()] if self.theirs else []
        return None if None in ids else (*ids, self.key)

    def __reduce__(self) -> Any:
        """AOTAutograd's cache key pickles Inductor's settings, and `edit` is a closure."""
        if (key := self.uuid()) is None:
            raise TypeError("A partitioner with no uuid cannot be part of a cache key.")
        return tuple, (key,)

    def __deepcopy__(self, memo: Any) -> "Partitioner":
        return self

    def aot_eager(self, like: object) -> compat.Compiler:
        """Return ``aot_eager`` with this partitioner, and the decompositions of backend `like`."""
        table: Any = select_decomp_table() if like == "inductor" else {}
        return aot_autograd(
            fw_compiler=boxed_nop,
            bw_compiler=boxed_nop,
            partition_fn=self,
            decompositions=table,
            keep_inference_input_mutations=True,
        )


def trace(function: Callable[..., Any], values: Sequence[torch.Tensor]) -> fx.Graph:
    """Trace a function of fake tensors to the ops that Inductor lowers."""
    mode = compat.fake_mode_of(values)
    assert mode is not None
    with compat.faking(mode):
        graph = make_fx(function, select_decomp_table())(*values).graph
    graph.eliminate_dead_code()
    return graph
