"""Which values share memory, and which of them may be written."""

from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy import ops


def is_view(info: NodeInfo) -> bool:
    """Whether a node is a view of its first argument, and so has that value's dtype."""
    if info.in_place or info.first not in info.floats:
        return False
    if info.op in ops.ANY_VIEW:
        return True
    # Such as dropout in eval mode, which returns its input.
    return info.op in ops.HAS_16_BIT_KERNEL and info.op not in ops.MATRIX and shares_input(info)


def shares_input(info: NodeInfo) -> bool:
    """Whether a node's result shares memory with one of its floating inputs."""
    inputs = {compat.storage_id(t) for arg in info.floats for t in examples.tensors_of(arg)}
    return any(compat.storage_id(result) in inputs for result in info.results)


def may_be_written(node: fx.Node) -> bool:
    """Whether the graph, or its caller afterwards, could write to the memory of this value."""
    pending, seen = [node], {node}
    while pending:
        own = examples.tensors_of(node := pending.pop())
        if any(map(compat.was_written, own)):
            return True
        memory = set(map(compat.storage_id, own))
        for user in node.users:
            op = nodes.of(user) if user.op != "output" else None
            if op is None or node in op.written:
                return True
            shares = not memory.isdisjoint(map(compat.storage_id, op.results))
            # A copy that only changes strides becomes a view once the strides are the wanted ones.
            if (shares or op.op in ops.ANY_VIEW) and user not in seen:
                seen.add(user)
                pending.append(user)
    return False


def barriers(infos: NodeInfos) -> set[fx.Node]:
    """The nodes that no read may move across, because they write memory or change grad mode."""
    calls = (info for node, info in infos.items() if node.target is not getattr)  # as in `x.dtype`
    return {info.node for info in calls if info.written or _changes_mode(info)}


def segments(infos: NodeInfos) -> dict[fx.Node, int]:
    """Number the stretches in which grad mode and the like are constant. No cast spans two."""
    numbers, current = {}, 0
    for node, info in infos.items():
        current += _changes_mode(info)
        numbers[node] = current
    return numbers


def _changes_mode(info: NodeInfo) -> bool:
    """An unknown call that returns nothing is there for its effect."""
    return info.observes and examples.value_of(info.node) is None
