"""Plan the op of one layer that runs eagerly, outside any graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from amp_fx import compat
from amp_fx.options import Options
from amp_fx.passes.context import Context
from amp_fx.passes.devices import DEVICES
from amp_fx.passes.graph import autocast, examples, module_names, nodes
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.plan import Decision, planner

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT += tuple(f"{name}_cell" for name in RECURRENT)  # type: ignore[assignment]


def decide(
    function: Callable[..., Any], args: Sequence[Any], model: nn.Module, name: str, options: Options
) -> tuple[Decision, list[str]]:
    """Decide a call by the layer that has this `name` in `model`. Also return the warnings."""
    origins: tuple[str, ...] = ()
    if function.__name__ in RECURRENT:  # it is planned as the matmul with its first weight
        is_packed = isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
        weight = compat.pytree.tree_leaves(args[2 + is_packed])[0]
        origins, function, args = (function.__name__,), F.linear, (args[0], weight)
    with compat.without_modes():
        gm, node = _graph(function, args)
        node.meta[nodes.ORIGINS_KEY] = origins
        node.meta[module_names.OWNER_KEY] = ("L[]", "self", *filter(None, name.split(".")))
        context = Context.of(_eager(options), Caller.capture(gm, running=model), DEVICES)
        infos = nodes.describe_all(gm)
        context = context.for_graph(infos)
        plan = planner.make(infos, autocast.track(gm.graph, context.scope), context)
    return plan.decisions[-2], list(context.warnings)


def _eager(options: Options) -> Options:
    """The options without kernels of ours, which do not run here, and so without quantization."""
    return Options(
        options.dtype, options.policy, options.cost_model, "inductor", options.target, "eager"
    )


def _graph(function: Callable[..., Any], args: Sequence[Any]) -> tuple[fx.GraphModule, fx.Node]:
    graph, mode, weights = fx.Graph(), compat.new_fake_mode(), {}
    given = list(args)
    for index, value in enumerate(args):
        if isinstance(value, torch.Tensor):
            like = value.detach().requires_grad_(value.requires_grad)
            if index:
                weights[f"weight_{index}"] = like = nn.Parameter(like, value.requires_grad)
            given[index] = graph.get_attr(f"weight_{index}") if index else graph.placeholder("x")
            given[index].meta[examples.OURS] = examples.faked(like, mode)
    graph.output(node := graph.call_function(function, tuple(given)))
    gm = fx.GraphModule(weights, graph)
    node.meta[examples.OURS] = examples.evaluate(gm, node, mode)
    return gm, node
