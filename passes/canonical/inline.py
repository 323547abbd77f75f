"""Inline composite ops and layers: replace each by the ops inside it, one node at a time.

Retracing the whole graph would drop tensor hooks and break autograd.Function and checkpointing.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.canonical import decompositions, tracing
from amp_fx.passes.context import Context
from amp_fx.passes.device import Feature
from amp_fx.passes.graph import autocast, editing, examples, module_names, nodes
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.nodes import NodeInfo
from amp_fx.passes.plan import dataflow, roles
from amp_fx.policy import Role, formats, ops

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
_MATRIX_LAYERS = (nn.Linear, compat.CONVOLUTION_LAYER, nn.RNNBase, *_COMPOSITE_LAYERS)


def inline(gm: fx.GraphModule, context: Context) -> nodes.NodeInfos:
    """Inline until no composite is left, and describe the nodes of the result."""
    settled: set[fx.Node] = set()
    while True:
        infos = nodes.describe_all(gm)
        scopes, flow = autocast.track(gm.graph, context.scope), dataflow.Flow(infos)
        pending = [
            node
            for node, info in infos.items()
            if node not in settled and _should_inline(info, scopes[node], flow, context)
        ]
        settled.update(pending)
        done = [_inline(gm, nodes.describe(gm, node), scopes[node], context) for node in pending]
        if not any(done):
            return infos


def _should_inline(
    info: NodeInfo, scope: AutocastScope, flow: dataflow.Flow, context: Context
) -> bool:
    if info.layer is not None:
        return type(info.layer).__name__ not in ops.MODULE_OPS
    if info.device is None or info.in_place or info.op in info.origins:
        return False
    policy = context.options.policy
    if decompositions.is_plain_chunked_loss(info):
        return not policy.mimics_autocast
    if info.op == "baddbmm" and not policy.mimics_autocast:
        return info.node in flow.attention_scores and bool(info.node.kwargs.get("beta", 1))
    if info.op == "scaled_dot_product_attention" and not policy.mimics_autocast:
        state = scope.on("cpu")
        ours_to_lower = info.dtype == torch.float32 or (state is not None and state.enabled)
        drops = info.argument(4, "dropout_p") not in (None, 0)
        falls_back = drops and context.runs_on_cpu(info.device)
        in_fp16 = state is not None and formats.has_fp16_range(state.dtype)
        if not (falls_back and ours_to_lower):
            return False
        return in_fp16 or not context.device(info).offers(Feature.ATTENTION_DROPOUT, info, context)
    return _is_decomposed(info.op, info, context)


def _is_decomposed(op: str | None, info: NodeInfo, context: Context) -> bool:
    device = context.target_of(info).device
    return op in ops.COMPOSITE and op not in context.options.policy.table(device)


def _inline(gm: fx.GraphModule, info: NodeInfo, scope: AutocastScope, context: Context) -> bool:
    node = info.node
    tensors = [t for arg in node.all_input_nodes for t in examples.tensors_of(arg)]
    mode = compat.fake_mode_of(tensors)
    if info.layer is None:
        # The dtype that the chunked loss names is that of its sums, which stay float32.
        if roles.untouchable(info, scope, context) and info.op != compat.CHUNKED_LOSS:
            return False
        rule = roles.user_rule(info, context, None)
        if rule is not None and rule.role is Role.KEEP:
            return False
    try:
        if mode is None or not all(map(compat.is_plain, tensors)):
            raise NotImplementedError("its inputs are no plain tensors")
        with as_traced(info, scope):
            graph = _trace(info, mode, context)
            if graph is not None:
                _splice(gm, info, graph, mode)
    except Exception as error:
        # A program that runs under torch.compile must run here, so the node stays as it is.
        name = info.op or type(info.layer).__name__
        cause = str(error).partition("\n")[0]
        if info.layer is None or isinstance(info.layer, _MATRIX_LAYERS):
            context.warn(f"{name} is not lowered, because amp_fx cannot look inside it: {cause}.")
        return False
    return graph is not None


def _trace(info: NodeInfo, mode: compat.FakeTensorMode, context: Context) -> fx.Graph | None:
    layer = info.layer
    if layer is not None:
        if compat.has_hooks(layer):
            raise NotImplementedError("it has hooks, which must still run")
        if isinstance(layer, nn.RNNBase):
            raise NotImplementedError("it runs as one recurrent op")
        if not type(layer).__module__.startswith("torch.nn.modules"):
            raise NotImplementedError("it is no plain torch.nn layer")
        if not isinstance(layer, _COMPOSITE_LAYERS):
            return tracing.simple_layer(info)
    elif info.op in decompositions.BY_OP:
        return tracing.with_proxies(info.node, decompositions.BY_OP[info.op])

    def opened(overload: compat.OpOverload) -> bool:
        op = ops.from_callable(overload)
        return op is not None and _is_decomposed(op.name, info, context)

    return tracing.with_values(info, mode, opened)


@contextlib.contextmanager
def as_traced(info: NodeInfo, scope: AutocastScope) -> Iterator[None]:
    """Enter the grad mode and the autocast state in which the node was traced."""
    assert info.device is not None
    device, state = info.device.type, scope.on(info.device.type)
    switches = () if state is None else ((device, state.enabled, state.dtype),)
    with torch.set_grad_enabled(info.differentiable), autocast.switched_to(switches):
        yield


def _splice(
    gm: fx.GraphModule, info: NodeInfo, inner: fx.Graph, mode: compat.FakeTensorMode
) -> None:
    """Put the nodes of `inner` in the place of this node. On an error, nothing changes."""
    node, graph = info.node, gm.graph
    key = examples.key_of(node) or examples.OURS
    origins = (*info.origins, info.op) if info.op else info.origins
    uses_weights = info.op == "_native_multi_head_attention"
    owner = module_names.refined_path(node) if uses_weights else module_names.path_of(node)
    added: list[fx.Node] = []

    def add(op: str, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        added.append(new := graph.create_node(op, target, args, kwargs))
        editing.inherit(new, node)
        new.meta.update({nodes.ORIGINS_KEY: origins, module_names.OWNER_KEY: owner})
        if info.op == compat.CHUNKED_LOSS:
            rows = node.args[8]
            new.meta[decompositions.CHUNK_ROWS_KEY] = rows if isinstance(rows, int) else 1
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
        if info.op in decompositions.BY_OP and not compat.same_strides(examples.value_of(new), old):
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
