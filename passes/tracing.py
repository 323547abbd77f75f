"""Trace one node to a small graph of the ops inside it.

Each function returns a graph with one placeholder for each of the node's ``all_input_nodes``. A
get_attr or call_module node in it names its target from the root of the enclosing module.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes import examples
from amp_fx.passes.identify import Step


def _call(node: fx.Node, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    given = dict(zip(node.all_input_nodes, values, strict=True))
    args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
    return function(*args, **kwargs)


def with_proxies(node: fx.Node, function: Callable[..., Any]) -> fx.Graph:
    """Trace a function that has no control flow on its tensors."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = [fx.Proxy(graph.placeholder(arg.name), tracer) for arg in node.all_input_nodes]
    graph.output(tracer.create_arg(_call(node, function, proxies)))
    return graph


def simple_layer(step: Step) -> fx.Graph | None:
    """Trace a layer such as nn.Linear with proxies. None if its forward branches on a tensor."""

    class Caller(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = step.layer

        def forward(self, inputs: Any) -> Any:
            assert self.layer is not None
            count = len(step.node.all_input_nodes)
            return _call(step.node, self.layer.forward, [inputs[i] for i in range(count)])

    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    try:
        graph = tracer.trace(Caller())
    except fx.proxy.TraceError:
        return None
    packed = next(iter(graph.nodes))
    for item in list(packed.users):
        with graph.inserting_before(packed):
            item.replace_all_uses_with(graph.placeholder(item.name))
        graph.erase_node(item)
    graph.erase_node(packed)
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.target = f"{step.node.target}{node.target.removeprefix('layer')}"
    return graph


def with_values(step: Step, mode: compat.FakeTensorMode, opened: Callable[..., bool]) -> fx.Graph:
    """Trace a function or a layer by running it on fake tensors."""
    node, layer = step.node, step.layer
    values = [examples.value_of(arg) for arg in node.all_input_nodes]
    with contextlib.ExitStack() as stack:
        if examples.key_of(node) == examples.OURS:
            mode, values = stack.enter_context(_for_any_size(node, values))
        state: dict[str, torch.Tensor] = {}
        if layer is not None:
            layer = compat.fake_copy(mode, layer)
            state = dict(layer.named_parameters()) | dict(layer.named_buffers())

        def function(*args: Any, **kwargs: Any) -> Any:
            if node.op == "call_method":
                return getattr(args[0], str(node.target))(*args[1:], **kwargs)
            return (node.target if layer is None else layer)(*args, **kwargs)  # type: ignore[operator]

        # A layer's weights are passed only so that the tracer knows them as inputs.
        stack.enter_context(compat.faking(mode))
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


@contextlib.contextmanager
def _for_any_size(
    node: fx.Node, values: list[Any]
) -> Iterator[tuple[compat.FakeTensorMode, list[Any]]]:
    """A symbolic_trace graph runs on inputs of any size, so what is spliced into it must too."""
    mode = compat.new_fake_mode()

    def symbolic(arg: fx.Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return compat.to_fake(mode, value, dynamic=arg.op != "get_attr")

    with compat.keeping_size_one_symbolic():
        yield mode, list(map(symbolic, node.all_input_nodes, values))
