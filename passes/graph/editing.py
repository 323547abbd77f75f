"""Add, change and erase the nodes of a graph."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, module_names, nodes

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", "recompute")


def inherit(node: fx.Node, source: fx.Node) -> None:
    """Make a new node count as written on the line, and in the module, of `source`."""
    keys = (*_INHERITED, module_names.OWNER_KEY)
    node.meta.update({key: source.meta[key] for key in keys if key in source.meta})


class Inserted(fx.proxy.GraphAppendingTracer):
    """A tracer that inserts a node for each op on its proxies, and lists those nodes."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.nodes: list[fx.Node] = []
        self.known: dict[fx.Node, Any] = {}  # example values that must not come from running the op

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        self.nodes.append(super().create_node(*args, **kwargs))
        return self.nodes[-1]

    def proxy(self, value: Any) -> Any:
        return fx.Proxy(value, self) if isinstance(value, fx.Node) else value

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", target, args, kwargs)


@contextlib.contextmanager
def inserting(
    gm: fx.GraphModule, before: fx.Node, like: fx.Node | None = None
) -> Iterator[Inserted]:
    """Insert nodes before `before`. They inherit from `like`, and get example values."""
    new, like = Inserted(gm.graph), like or before
    with gm.graph.inserting_before(before):
        yield new
    mode = compat.fake_mode_of(examples.value_of(like))
    assert mode is not None
    with compat.without_guards(mode):
        for node in new.nodes:
            inherit(node, like)
            value = new.known[node] if node in new.known else examples.evaluate(gm, node, mode)
            node.meta[str(examples.key_of(like))] = value


def become(node: fx.Node, last: fx.Node) -> None:
    """Make `node` the call that `last` is, and erase `last`. The plan then still names it."""
    node.op, node.target, node.args, node.kwargs = last.op, last.target, last.args, last.kwargs
    node.graph.erase_node(last)


def lasting_copy(value: Any) -> Any:
    """Copy a result that backward reads and the program may write. Inductor drops a clone."""
    return value.neg().neg()


def set_argument(node: fx.Node, position: int, name: str, value: Any) -> None:
    """Change an argument of a call, whether it was given by position or by name."""
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def erase_unused(
    candidates: Iterable[fx.Node], may_erase: Callable[[fx.Node], bool] | None = None
) -> None:
    """Erase the `candidates` that have no user, and then their inputs that have none left.

    A node is erased only if `may_erase` accepts it. By default, that is a call with no side effect.
    """
    pending = dict.fromkeys(candidates)
    while pending:
        node, _ = pending.popitem()
        is_in_graph = node.prev.next is node
        if is_in_graph and not node.users and (may_erase or _is_pure_call)(node):
            pending.update(dict.fromkeys(node.all_input_nodes))
            node.graph.erase_node(node)


def erase_export_checks(checked: Iterable[fx.Node]) -> None:
    """Erase torch.export's assertions on these nodes."""
    for check in {user for node in checked for user in node.users if nodes.is_export_check(user)}:
        check.graph.erase_node(check)


def _is_pure_call(node: fx.Node) -> bool:
    return node.op == "call_function" and not node.is_impure()
