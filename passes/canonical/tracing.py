"""Trace one node to a small graph of the ops inside it.

Each function returns a graph with one placeholder for each of the node's ``all_input_nodes``. A
get_attr or call_module node in it names its target from the root of the enclosing module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import examples
from amp_fx.passes.graph.nodes import NodeInfo


def _call(node: fx.Node, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    given = dict(zip(node.all_input_nodes, values, strict=True))
    args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
    return function(*args, **kwargs)


def with_proxies(node: fx.Node, function: Callable[..., Any]) -> fx.Graph:
    """Trace a function that has no control flow on its tensors."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = [fx.Proxy(graph.placeholder(arg.name), tracer) for arg in node.all_input_nodes]
    for proxy, arg in zip(proxies, node.all_input_nodes, strict=True):
        proxy.node.meta[examples.OURS] = examples.value_of(arg)
    graph.output(tracer.create_arg(_call(node, function, proxies)))
    return graph


def simple_layer(info: NodeInfo) -> fx.Graph | None:
    """Trace a layer such as nn.Linear with proxies. None if its forward branches on a tensor."""

    class Wrapper(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = info.layer

        def forward(self, *inputs: Any) -> Any:
            assert self.layer is not None
            return _call(info.node, self.layer.forward, inputs)

    placeholders: Any = (fx.PH,) * len(info.node.all_input_nodes)
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    try:
        graph = tracer.trace(Wrapper(), placeholders)
    except fx.proxy.TraceError:
        return None
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.target = f"{info.node.target}{node.target.removeprefix('layer')}"
    return graph


def with_values(
    info: NodeInfo, mode: compat.FakeTensorMode, opened: Callable[..., bool]
) -> fx.Graph:
    """Trace a function or a layer by running it on fake tensors."""
    inputs = info.node.all_input_nodes
    if examples.key_of(info.node) != examples.OURS:
        return _run(info, mode, [examples.value_of(arg) for arg in inputs], opened)
    # A symbolic_trace graph runs on inputs of any size, so what is spliced into it must too.
    # Tracing takes a size of 1 for a constant, so try 2 in its place.
    mode = compat.new_fake_mode()
    try:
        return _run(info, mode, [_of_any_size(arg, mode, least=2) for arg in inputs], opened)
    except (AssertionError, RuntimeError):  # some size has to be 1
        return _run(info, mode, [_of_any_size(arg, mode, least=0) for arg in inputs], opened)


def _of_any_size(arg: fx.Node, mode: compat.FakeTensorMode, least: int) -> Any:
    value = examples.value_of(arg)
    if not isinstance(value, torch.Tensor) or arg.op == "get_attr":
        return examples.faked(value, mode)
    return compat.fake_with_symbolic_sizes(mode, value, [max(n, least) for n in value.shape])


def _run(
    info: NodeInfo, mode: compat.FakeTensorMode, values: list[Any], opened: Callable[..., bool]
) -> fx.Graph:
    node = info.node
    function: Any = node.target
    state: dict[str, torch.Tensor] = {}
    if info.layer is not None:
        function = compat.fake_copy(mode, info.layer)
        state = dict(function.named_parameters()) | dict(function.named_buffers())
    elif node.op == "call_method":
        function = getattr(torch.Tensor, function)
    with compat.faking(mode):
        # A layer's weights are passed only so that the tracer knows them as inputs.
        graph = compat.trace_ops(
            lambda *inputs: _call(node, function, inputs[: len(values)]),
            [*values, *state.values()],
            opened=opened,
        )
    if graph.find_nodes(op="get_attr"):
        raise NotImplementedError("it makes a constant tensor")
    for name, weight in zip(state, graph.find_nodes(op="placeholder")[len(values) :], strict=True):
        weight.op, weight.target = "get_attr", f"{node.target}.{name}"
    return graph
