"""Inline composites: replace a node that hides several ops by those ops, one node at a time.

Retracing the whole graph would drop tensor hooks and break autograd.Function and checkpointing.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes import dataflow, equivalents, examples, identify, regions, roles, sites, tracing
from amp_fx.passes.context import Context
from amp_fx.passes.cpu import dropout
from amp_fx.passes.identify import Step
from amp_fx.passes.regions import Region
from amp_fx.policy import Role, ops

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
# Their forward branches on tensors, so proxies cannot trace it.
_COMPOSITE_LAYERS = (
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.RNNCellBase,
)
_MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, *_COMPOSITE_LAYERS)


def inline(gm: fx.GraphModule, context: Context) -> identify.Steps:
    """Inline until no composite is left, and describe the nodes of the result."""
    settled: set[fx.Node] = set()
    while True:
        steps = identify.identify(gm)
        where, flow = regions.track(gm.graph, context.region), dataflow.Flow(steps)
        pending = [
            s
            for s in steps.values()
            if s.node not in settled and _wanted(s, where[s.node], flow, context)
        ]
        settled.update(step.node for step in pending)
        done = [_inline(gm, identify.describe(gm, s.node), where[s.node], context) for s in pending]
        if not any(done):
            return steps


def _wanted(step: Step, region: Region, flow: dataflow.Flow, context: Context) -> bool:
    if step.layer is not None:
        return type(step.layer).__name__ not in ops.MODULE_OPS
    if step.device is None or step.in_place or step.op in step.origins:
        return False
    policy = context.options.policy
    if step.op == "baddbmm" and not policy.mimics_autocast:
        return step.node in flow.attention_scores and bool(step.node.kwargs.get("beta", 1))
    if step.op == "scaled_dot_product_attention" and not policy.mimics_autocast:
        state = region.on("cpu")
        ours_to_lower = step.dtype == torch.float32 or (state is not None and state.enabled)
        drops = step.argument(4, "dropout_p") not in (None, 0)
        falls_back = drops and context.runs_on_cpu(step.device)
        in_fp16 = state is not None and state.dtype == torch.float16
        return falls_back and ours_to_lower and (in_fp16 or not dropout.applies(step, context))
    return _is_open(step.op, step.device, context)


def _is_open(op: str | None, device: torch.device, context: Context) -> bool:
    return op in ops.COMPOSITE and op not in context.options.policy.table(
        context.target(device).device
    )


def _inline(gm: fx.GraphModule, step: Step, region: Region, context: Context) -> bool:
    node = step.node
    tensors = [t for arg in node.all_input_nodes for t in examples.tensors_of(arg)]
    mode = compat.fake_mode_of(tensors)
    if step.layer is None:
        if roles.untouchable(step, region, context):
            return False
        rule = roles.user_rule(step, context, None)
        if rule is not None and rule.role is Role.KEEP:
            return False
    try:
        if mode is None or not all(map(compat.is_plain, tensors)):
            raise NotImplementedError("its inputs are no plain tensors")
        with as_traced(step, region):
            graph = _trace(step, mode, context)
            if graph is not None:
                _splice(gm, step, graph, mode)
    except Exception as error:
        # A program that runs under torch.compile must run here, so the node stays as it is.
        name = step.op or type(step.layer).__name__
        cause = str(error).partition("\n")[0]
        if step.layer is None or isinstance(step.layer, _MATRIX_LAYERS):
            context.warn(f"{name} is not lowered, because amp_fx cannot look inside it: {cause}.")
        return False
    return graph is not None


def _trace(step: Step, mode: compat.FakeTensorMode, context: Context) -> fx.Graph | None:
    device, layer = step.device, step.layer
    assert device is not None
    if layer is not None:
        if compat.has_hooks(layer):
            raise NotImplementedError("it has hooks, which must still run")
        if isinstance(layer, nn.RNNBase):
            raise NotImplementedError("it runs as one recurrent op")
        if not type(layer).__module__.startswith("torch.nn.modules"):
            raise NotImplementedError("it is no plain torch.nn layer")
        if not isinstance(layer, _COMPOSITE_LAYERS):
            return tracing.simple_layer(step)
    elif step.op in equivalents.BY_OP:
        return tracing.with_proxies(step.node, equivalents.BY_OP[step.op])

    def opened(overload: compat.OpOverload) -> bool:
        op = ops.from_callable(overload)
        return op is not None and _is_open(op.name, device, context)

    return tracing.with_values(step, mode, opened)


@contextlib.contextmanager
def as_traced(step: Step, region: Region) -> Iterator[None]:
    """Enter the grad mode and the autocast state in which the node was traced."""
    assert step.device is not None
    device, state = step.device.type, region.on(step.device.type)
    with torch.set_grad_enabled(step.differentiable), contextlib.ExitStack() as stack:
        if state is not None:
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_enabled(device, state.enabled)
            torch.set_autocast_dtype(device, state.dtype)
            torch.set_autocast_cache_enabled(False)
        yield


def _splice(gm: fx.GraphModule, step: Step, inner: fx.Graph, mode: compat.FakeTensorMode) -> None:
    """Put the nodes of `inner` in the place of the step's node. On an error, nothing changes."""
    node, graph = step.node, gm.graph
    key = examples.key_of(node) or examples.OURS
    inherited = {name: node.meta[name] for name in _INHERITED if name in node.meta}
    inherited[identify.ORIGINS_KEY] = (*step.origins, step.op) if step.op else step.origins
    inherited[sites.OWNER_KEY] = (
        sites.refined_path(node)
        if step.op == "_native_multi_head_attention"
        else sites.path_of(node)
    )
    added: list[fx.Node] = []

    def add(op: str, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        added.append(new := graph.create_node(op, target, args, kwargs))
        new.meta.update(inherited)
        new.meta[key] = examples.evaluate(gm, new, mode)
        return new

    def like(new: Any, old: Any) -> Any:
        """A fused op can claim another dtype or layout than its parts give, as under autocast."""
        if isinstance(old, tuple | list):
            return tuple(like(*pair) for pair in zip(new, old, strict=True))
        if not isinstance(new, fx.Node) or not isinstance(old, torch.Tensor):
            return new
        if examples.value_of(new).dtype != old.dtype:
            new = add("call_method", "to", (new, old.dtype))
        if step.op in equivalents.BY_OP and not compat.same_strides(examples.value_of(new), old):
            new = add("call_method", "contiguous", (new,))
        return new

    inputs = [n for n in inner.nodes if n.op == "placeholder"]
    copies: dict[fx.Node, Any] = dict(zip(inputs, node.all_input_nodes, strict=True))
    try:
        with graph.inserting_before(node):
            for old in inner.nodes:
                args, kwargs = fx.map_arg((old.args, old.kwargs), copies.get)
                if old.op == "output":
                    result = like(args[0], examples.value_of(node))
                elif old.op != "placeholder" and (old.users or old.op != "get_attr"):
                    copies[old] = add(old.op, old.target, args, kwargs)
    except Exception:
        for new in reversed(added):
            graph.erase_node(new)
        raise
    _replace(node, result)


def _replace(node: fx.Node, result: Any) -> None:
    """Make the readers of `node` read `result`, which may be a tuple of nodes."""
    for user in list(node.users):
        index = user.args[1] if user.target is operator.getitem else None
        if isinstance(result, tuple) and isinstance(index, int):
            _replace(user, result[index])
        else:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda arg: result if arg is node else arg
            )
    node.graph.erase_node(node)
