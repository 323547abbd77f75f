"""Example values: the fake tensors that give each node's traced dtype, shape and strides."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.policy import formats

DYNAMO, EXPORT, OURS = "example_value", "val", "amp_fx_example"


def key_of(node: fx.Node) -> str | None:
    """The key of ``node.meta`` that holds the example value. It tells which tracer made it."""
    return next((key for key in (DYNAMO, EXPORT, OURS) if key in node.meta), None)


def value_of(arg: Any) -> Any:
    """A node's example value, or None if it has none. An argument that is no node is its own."""
    if not isinstance(arg, fx.Node):
        return arg
    key = key_of(arg)
    return None if key is None else arg.meta[key]


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The tensors in a node's example value."""
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return [value]
    leaves = compat.pytree.tree_leaves(value) if isinstance(value, tuple | list | dict) else []
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def tensor(node: Any) -> Any:
    """A node's example value if that is a tensor, or None."""
    value = value_of(node)
    return value if isinstance(value, torch.Tensor) else None


def is_float(node: Any) -> bool:
    """Whether a node gives one tensor of float32 or of a 16-bit floating dtype."""
    return tensor(node) is not None and tensor(node).dtype in formats.MANAGED


def is_number(arg: Any) -> bool:
    """Whether an argument is a Python number, or a node that gives one."""
    return isinstance(value_of(arg), int | float | torch.SymInt | torch.SymFloat)


def holds_floats(node: fx.Node) -> bool:
    """Whether any of a node's results is a floating or a complex tensor."""
    return any(t.is_floating_point() or t.is_complex() for t in tensors_of(node))


def attribute(gm: fx.GraphModule, node: fx.Node) -> Any:
    """What a get_attr or call_module node refers to."""
    return operator.attrgetter(str(node.target))(gm)


def evaluate(gm: fx.GraphModule, node: fx.Node, mode: compat.FakeTensorMode) -> Any:
    """The value of `node`, from those of its inputs. No real tensor is read or written."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    if node.op == "get_attr":
        found = attribute(gm, node)
        return compat.to_fake(mode, found) if isinstance(found, torch.Tensor) else found
    function: Any = node.target
    if node.op == "call_module":
        function = compat.fake_copy(mode, attribute(gm, node))
    elif node.op == "call_method":
        function, args = getattr(args[0], function), args[1:]
    with compat.faking(mode):
        return function(*args, **kwargs)


def ensure(gm: fx.GraphModule, args: Sequence[Any]) -> None:
    """Give the nodes of `gm` example values, where the tracer that made it left none."""
    nodes = [node for node in gm.graph.nodes if node.op != "output"]
    keys = {key_of(node) for node in nodes}
    key = DYNAMO if DYNAMO in keys else EXPORT if EXPORT in keys else OURS
    if key == OURS:
        mode = compat.new_fake_mode()
        _bind(gm, args, mode)
        missing = [node for node in nodes if node.op != "placeholder"]
    else:
        mode = compat.fake_mode_of([value_of(node) for node in nodes]) or compat.new_fake_mode()
        missing = [node for node in nodes if key_of(node) is None and _needs_value(gm, node)]
    try:
        for node in missing:
            node.meta[key] = evaluate(gm, node, mode)
    except Exception:
        # Either a node needs real data, as a wrapped function may, or the args are wrong.
        values = _run_a_copy(gm, args)
        for node in nodes if key == OURS else missing:
            node.meta[key] = faked(values[node.name], mode)


def _run_a_copy(gm: fx.GraphModule, args: Sequence[Any]) -> dict[str, Any]:
    """The real value of each node, by name. The weights, the args and the RNG stay as they are."""
    interpreter = fx.Interpreter(copy.deepcopy(gm), garbage_collect_values=False)
    copies = compat.pytree.tree_map_only(torch.Tensor, torch.clone, args)
    on_gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(on_gpus):
            interpreter.run(*copies)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise OptionError(f"The graph does not run on the example args: {cause}") from error
    return {node.name: value for node, value in interpreter.env.items()}


def faked(value: Any, mode: compat.FakeTensorMode) -> Any:
    return compat.pytree.tree_map_only(torch.Tensor, lambda t: compat.to_fake(mode, t), value)


def _needs_value(gm: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "get_attr":
        return isinstance(attribute(gm, node), torch.Tensor)
    return bool(node.users) and any(tensors_of(arg) for arg in node.all_input_nodes)


def _bind(gm: fx.GraphModule, args: Sequence[Any], mode: compat.FakeTensorMode) -> None:
    given = list(gm.graph.process_inputs(*args))
    for node in gm.graph.find_nodes(op="placeholder"):
        if str(node.target).startswith("**"):
            node.meta[OURS] = {}
        elif str(node.target).startswith("*"):
            node.meta[OURS], given = faked(tuple(given), mode), []
        elif given or node.args:
            node.meta[OURS] = faked(given.pop(0) if given else node.args[0], mode)
        else:
            raise OptionError(f"args has no value for the graph's input {node.target!r}.")
    if given:
        raise OptionError(f"args has {len(given)} more values than the graph has inputs.")
