"""Identify ops: what each node runs, reads and writes. By lookup, never by running it."""

import dataclasses
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples
from amp_fx.policy import ops

ORIGINS_KEY = "amp_fx_origins"  # on an inlined node: the composite ops that it came from
ITEM = "tuple_item"  # the op of a node that takes one result out of a tuple
VIEWS = ops.ANY_VIEW | {ITEM}  # the ops whose result may be their first input's memory
# The quoted lines of a stack trace are indented further.
_FRAME = re.compile(r'^ {0,2}File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_WITH_RUNNING_STATISTICS = ("batch_norm", "instance_norm")


@dataclasses.dataclass(frozen=True, eq=False)
class NodeInfo:
    """What is known about one node, as traced."""

    node: fx.Node
    op: str | None  # None for inputs, the output and functions that are no op
    results: list[torch.Tensor]
    floats: list[fx.Node]  # the inputs that hold floating or complex tensors
    in_place: bool = False  # writes its first argument
    written: tuple[fx.Node, ...] = ()
    observes: bool = False  # may depend on the identity of its inputs, as a hook does
    layer: torch.nn.Module | None = None

    @property
    def dtype(self) -> torch.dtype | None:
        """The traced dtype of the first floating result."""
        return next((t.dtype for t in self.results if t.is_floating_point()), None)

    @property
    def first(self) -> fx.Node | None:
        """The tensor that a method, a view or a norm acts on."""
        return first_input(self.node)

    @property
    def device(self) -> torch.device | None:
        inputs = (t for node in self.floats for t in examples.tensors_of(node))
        return next((t.device for t in (*self.results, *inputs)), None)

    @property
    def origins(self) -> tuple[str, ...]:
        return self.node.meta.get(ORIGINS_KEY, ())

    @property
    def is_custom(self) -> bool:
        return "::" in (self.op or "")

    @property
    def differentiable(self) -> bool:
        if examples.key_of(self.node) == examples.EXPORT:  # export drops requires_grad
            return torch.is_grad_enabled() and self.dtype is not None
        return any(t.requires_grad for t in self.results)

    def argument(self, position: int, name: str) -> Any:
        return argument(self.node, position, name)

    def constants(self) -> Iterator[Any]:
        """The arguments that are no tensors, with example values in the place of nodes."""
        for value in map(examples.value_of, (*self.node.args, *self.node.kwargs.values())):
            if not isinstance(value, torch.Tensor):
                yield value


NodeInfos = dict[fx.Node, NodeInfo]


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    """An argument of a call, whether it was given by position or by name."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def first_input(node: fx.Node) -> Any:
    """The node that a method, a view, a cast or a norm acts on, or None."""
    first = argument(node, 0, "input") or node.kwargs.get("self")
    return first if isinstance(first, fx.Node) else None


def is_export_check(node: fx.Node) -> bool:
    """Whether this is the assertion that torch.export puts before each cast."""
    return compat.qualified_name(node.target) == "aten::_assert_tensor_metadata"


def readers(node: fx.Node) -> list[fx.Node]:
    """The users of a node, without torch.export's assertions."""
    return [user for user in node.users if not is_export_check(user)]


def describe_all(gm: fx.GraphModule) -> NodeInfos:
    return {node: describe(gm, node) for node in gm.graph.nodes}


def describe(gm: fx.GraphModule, node: fx.Node) -> NodeInfo:
    """Identify the op of a node, and what it reads and writes."""
    floats = [arg for arg in node.all_input_nodes if examples.holds_floats(arg)]
    info = NodeInfo(node, None, examples.tensors_of(node), floats)
    if not node.op.startswith("call"):
        return info
    layer = examples.attribute(gm, node) if node.op == "call_module" else None
    op = _op(node, layer)
    info = dataclasses.replace(info, op=op and op.name, layer=layer)
    subgraphs = bodies(gm, node).values()
    # An op with no body to read, as a user's Triton kernel, may write any input.
    is_opaque = isinstance(node.target, compat.HigherOrderOperator) and not subgraphs
    if op is None or op.name in ops.OBSERVING or is_opaque:
        return dataclasses.replace(info, observes=True, written=tuple(floats))

    in_place = (op.in_place or _asks_in_place(info)) and info.first is not None
    written: list[Any] = [node.kwargs.get("out")]
    written += [info.argument(*where) for where in compat.written_arguments(node.target)]
    if op.in_place or in_place:
        written.append(info.argument(0, "input"))
    if op.name in _WITH_RUNNING_STATISTICS:
        written += [arg for arg in floats if arg is not info.first]
    if any(describe(body, n).written for body in subgraphs for n in body.graph.nodes):
        written += floats
    nodes: dict[fx.Node, None] = {}
    fx.map_arg(written, nodes.setdefault)
    return dataclasses.replace(info, in_place=in_place, written=tuple(nodes))


def of(node: fx.Node) -> NodeInfo:
    """Describe a node as it stands now in its graph."""
    gm = node.graph.owning_module
    assert gm is not None
    return describe(gm, node)


def op_before_split(node: fx.Node) -> str | None:
    """For an input, the op that made it, if DDP cut it off from this graph's own larger graph."""
    calls = node.meta.get("source_fn_stack") if node.op == "placeholder" else None
    target = calls[-1][1] if calls else None
    op = ops.from_name(target) if isinstance(target, str) else target and ops.from_callable(target)
    return op.name if op else None


def bodies(gm: fx.GraphModule, node: fx.Node) -> dict[fx.Node, fx.GraphModule]:
    """The subgraphs that a higher-order op runs, by the get_attr nodes that name them."""
    if not isinstance(node.target, compat.HigherOrderOperator):
        return {}
    found = {n: examples.attribute(gm, n) for n in node.all_input_nodes if n.op == "get_attr"}
    return {n: body for n, body in found.items() if isinstance(body, fx.GraphModule)}


def _op(node: fx.Node, layer: torch.nn.Module | None) -> ops.Op | None:
    if layer is not None:
        known = type(layer).__module__.startswith("torch.nn.") and not compat.has_hooks(layer)
        name = ops.MODULE_OPS.get(type(layer).__name__) if known else None
        return ops.Op(name) if name else None
    receiver = examples.value_of(node.args[0]) if node.args else None
    if node.target is operator.getitem:
        if not isinstance(receiver, torch.Tensor):
            return ops.Op(ITEM)
        result = examples.value_of(node)
        is_view = result is not None and compat.storage_id(result) == compat.storage_id(receiver)
        return ops.Op("getitem" if is_view else "index")
    if node.op == "call_function" and node.target is not getattr:
        assert callable(node.target)
        return ops.from_callable(node.target)
    if not isinstance(receiver, torch.Tensor):
        return None
    op = ops.from_name(str(node.args[1] if node.target is getattr else node.target))
    return op if op.name in ops.known_names() else None


def _asks_in_place(info: NodeInfo) -> bool:
    """Whether a call is like ``F.relu(x, inplace=True)``, with the flag given in any way."""
    if info.layer is not None:
        return bool(getattr(info.layer, "inplace", False))
    target = info.node.target
    names = inspect.getfullargspec(target).args if inspect.isfunction(target) else []
    return "inplace" in names and bool(info.argument(names.index("inplace"), "inplace"))


def is_pure_cast(info: NodeInfo) -> bool:
    """Whether a node casts a floating tensor, and changes nothing but the dtype."""
    if info.op not in ops.CAST or info.op == "_to_copy" or info.first not in info.floats:
        return False
    source, result = examples.value_of(info.first), examples.value_of(info.node)
    if not isinstance(result, torch.Tensor) or result.device != source.device:
        return False
    # Only a Dynamo graph is sure to run on the devices that it was traced on.
    named = torch.dtype | torch.device | str if examples.DYNAMO in info.node.meta else torch.dtype
    return all(value is False or isinstance(value, named) for value in info.constants())


def frames_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """The file, line and function of each call that led to a node, outermost first."""
    return _FRAME.findall(node.stack_trace or "")


def source_line(node: fx.Node) -> str:
    """The innermost ``file:line`` of the user's code behind a node."""
    frames = frames_of(node)
    users = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return ":".join(users[-1][:2]) if users else ""
