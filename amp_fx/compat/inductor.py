"""Inductor's settings, and the graphs that it hands to a pass."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from amp_fx.compat.autograd import without_saved_tensor_hooks
from amp_fx.compat.dispatcher import without_modes
from amp_fx.compat.version import TORCH_VERSION

# Before 2.13, Inductor removes a downcast that an upcast follows, as in low_inputs on a CPU.
KEEPS_CAST_PAIRS = TORCH_VERSION >= (2, 13)


def inductor_setting(name: str, options: Mapping[str, Any] | None = None) -> Any:
    """Return an Inductor setting from `options`, or else its global value."""
    return (options or {}).get(name, getattr(torch._inductor.config, name))


def inductor_option_names() -> list[str]:
    return torch._inductor.list_options()


def inductor_mode_names() -> list[str]:
    return list(torch._inductor.list_mode_options())


def inductor_backend(mode: str | None, options: Mapping[str, Any]) -> Any:
    """Return the callable, with its ``reset``, that ``torch.compile`` builds for Inductor."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


def settings_of(backend: Any) -> dict[str, Any]:
    """Return the settings of an `inductor_backend`, less CUDA graphs, which a package lacks."""
    return {key: value for key, value in backend.config.items() if key != "triton.cudagraphs"}


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave the fake mode, the tracers, the dispatch modes and the hooks of a compile."""
    from torch._dispatch.python import no_python_dispatcher
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with (
        torch._guards.tracing(None),
        unset_fake_temporarily(),
        without_modes(),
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
    from torch._functorch._aot_autograd import descriptors

    if placeholder.op == "get_attr":  # as an exported program has them
        return True
    described = placeholder.meta.get("desc")
    if isinstance(described, descriptors.PlainAOTInput):
        return described.idx in parameters
    return isinstance(described, descriptors.ParamAOTInput | descriptors.BufferAOTInput)


def needing_gradients(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes of a joint graph that depend on a tangent, and so must run in backward."""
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


def current_fake_mode() -> Any:
    """Return the fake mode of the compile in progress."""
    return torch._guards.detect_fake_mode()


def downcasts_float32() -> bool:
    """Whether ``set_float32_matmul_precision`` or its like lets oneDNN downcast float32."""
    settings = (torch._C._get_fp32_precision_getter("mkldnn", op) for op in ("matmul", "conv"))
    return any(setting not in ("none", "ieee") for setting in settings)


def has_effects(node: fx.Node) -> bool:
    """Whether a node of a post-grad graph writes, resizes or frees an input."""
    schema = getattr(node.target, "_schema", None)
    return (schema is not None and schema.is_mutable) or node.is_impure()


def sort_topologically(graph: fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def freezing() -> contextlib.AbstractContextManager[Any]:
    return torch._inductor.config.patch(freezing=True)
