"""Inductor's hooks for graph passes, and running real tensors in the middle of a compile."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from amp_fx.compat import TORCH_VERSION, without_saved_tensor_hooks

# Before 2.13, Inductor removes a cast down and up again, which is how a CPU spells low_inputs.
KEEPS_ROUNDINGS = TORCH_VERSION >= (2, 13)
_STATE = (descriptors.ParamAOTInput, descriptors.BufferAOTInput)


def setting(name: str) -> Any:
    """The global value of an Inductor setting."""
    return getattr(config, name)


@dataclasses.dataclass(frozen=True)
class GraphPasses(CustomGraphPass):
    """A user's passes, then ours, as the one pass that a hook takes."""

    theirs: Sequence[Callable[[fx.Graph], None]]
    ours: Sequence[Callable[[fx.Graph], None]]
    key: str

    def __call__(self, graph: fx.Graph) -> None:
        for run in (*self.theirs, *self.ours):
            run(graph)

    def uuid(self) -> Any:
        """None turns caching off, as a user's pass without an id does by itself."""
        ids = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.theirs]
        return None if None in ids else (*ids, self.key)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave the fake mode, the tracers, the dispatch modes and the hooks of a compile."""
    from torch._dispatch.python import no_python_dispatcher
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        torch._guards.tracing(None),
        unset_fake_temporarily(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        without_saved_tensor_hooks(),
    ):
        yield


def is_state(placeholder: fx.Node, parameters: Collection[int]) -> bool:
    """Whether an input of a joint graph is a weight. `parameters` index Dynamo's inputs."""
    described = placeholder.meta.get("desc")
    if isinstance(described, descriptors.PlainAOTInput):
        return described.idx in parameters
    return isinstance(described, _STATE)


def will_be_frozen(placeholder: fx.Node) -> bool:
    lifted = isinstance(placeholder.meta.get("desc"), _STATE)
    return lifted and config.freezing and not torch.is_grad_enabled()


def needing_gradients(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of a joint graph that cannot run before backward does."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_gradient = node.op == "placeholder" and node.name.startswith("tangents")
        if is_gradient or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def is_backward_op(node: fx.Node) -> bool:
    """Whether autograd made this node. The partitioner may still run it in forward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def kept_in_backward(node: fx.Node) -> fx.Node:
    node.meta["partitioner_tag"] = "must_be_in_backward"
    return node


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") is not None


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call of an ATen op by name, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    declared = node.target._schema.arguments
    given = dict(zip((a.name for a in declared), node.args, strict=False)) | dict(node.kwargs)
    return {a.name: given.get(a.name, a.default_value) for a in declared}


def fake_mode() -> Any:
    """That of the compile in progress."""
    return torch._guards.detect_fake_mode()


def rounds_float32() -> bool:
    """Whether ``set_float32_matmul_precision`` or its like lets oneDNN round float32 operands."""
    settings = (torch._C._get_fp32_precision_getter("mkldnn", op) for op in ("matmul", "conv"))
    return any(setting not in ("none", "ieee") for setting in settings)
