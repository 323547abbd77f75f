"""Group the values that share memory.

A group holds one dtype. It can differ from the traced one only if the plan controls every write to
the group and nothing watches the tensors themselves. Otherwise the group is pinned: its first value
is cast to the traced dtype at once, and all that follows runs as traced.
"""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes import examples, identify
from amp_fx.passes.identify import ITEM, Step, Steps
from amp_fx.passes.roles import Choice
from amp_fx.policy import Role, ops

# Autograd sums the gradients of a value's uses in that value's dtype.
_MOST_16_BIT_USES = 16


@dataclasses.dataclass(eq=False)
class Group:
    members: list[fx.Node]  # in graph order; the first one makes the memory
    writers: list[fx.Node] = dataclasses.field(default_factory=list)
    mutable: bool = False
    pinned: str | None = None  # the reason

    @property
    def root(self) -> fx.Node:
        return self.members[0]


Groups = dict[fx.Node, Group]


def is_view(step: Step) -> bool:
    """Whether a node only re-presents its first argument, so that it has that value's dtype."""
    if step.in_place or step.first not in step.floats:
        return False
    if step.op in ops.ANY_VIEW:
        return True
    # Such as dropout in eval mode, which returns its input.
    return step.op in ops.HAS_16_BIT_KERNEL and step.op not in ops.MATRIX and shares_input(step)


def shares_input(step: Step) -> bool:
    inputs = {compat.storage_id(t) for arg in step.floats for t in examples.tensors_of(arg)}
    return any(compat.storage_id(result) in inputs for result in step.results)


def may_be_written(node: fx.Node) -> bool:
    """Whether the graph, or its caller afterwards, could write to the memory of this value."""
    own = examples.tensors_of(node)
    if any(map(compat.was_written, own)):
        return True
    memory = set(map(compat.storage_id, own))
    for user in node.users:
        op = identify.of(user) if user.op != "output" else None
        if op is None or node in op.written:
            return True
        shares = not memory.isdisjoint(map(compat.storage_id, op.results))
        # A copy that only changes strides becomes a view once the strides are the wanted ones.
        if (shares or op.op in ops.ANY_VIEW) and may_be_written(user):
            return True
    return False


def segments(steps: Steps) -> dict[fx.Node, int]:
    """Number the stretches in which grad mode and the like are constant. No cast spans two."""
    numbers, current = {}, 0
    for node, step in steps.items():
        current += step.observes and not step.results and examples.value_of(node) is None
        numbers[node] = current
    return numbers


def find(steps: Steps, choices: dict[fx.Node, Choice]) -> Groups:
    groups, doubtful = _join(steps)
    for node, step in steps.items():
        for written in step.written:
            groups[written].writers.append(node)
        if step.observes:
            for watched in step.floats:
                groups[watched].pinned = "a hook or an unknown call may watch this tensor"
        uses = sum(steps[user].differentiable for user in node.users)
        much_used = len(step.results) == 1 and step.differentiable and uses > _MOST_16_BIT_USES
        if much_used and not choices[node].greedy:
            groups[node].pinned = "the gradients of its many uses are summed in float32"

    segment = segments(steps)
    for group in dict.fromkeys(groups.values()):
        values = (t for member in group.members for t in steps[member].results)
        group.mutable = bool(group.writers) or any(map(compat.was_written, values))
        if group.mutable and not group.pinned:
            readers = {user for member in group.members for user in member.users}
            controlled = (
                group.writers
                and all(steps[w].in_place for w in group.writers)
                # A view that is taken again from its base would lose a squeeze_ or a transpose_.
                and not any(steps[w].op in ops.ANY_VIEW for w in group.writers)
                and all(_is_planned(n, steps, choices) for n in (*group.members, *group.writers))
                and not any(steps[member].op == "detach" for member in group.members)
                and doubtful.isdisjoint(group.members)
                and {segment[reader] for reader in readers} == {segment[group.root]}
            )
            if not controlled:
                group.pinned = "its memory is written in place, as traced"
    return groups


def _is_planned(node: fx.Node, steps: Steps, choices: dict[fx.Node, Choice]) -> bool:
    first = steps[node].first
    if steps[node].op == ITEM and first is not None:
        return _is_planned(first, steps, choices)
    return choices[node].role is not Role.KEEP


def _join(steps: Steps) -> tuple[Groups, set[fx.Node]]:
    """The groups, and the members that may or may not share their group's memory."""
    groups: Groups = {}
    by_storage: dict[int, Group] = {}
    doubtful = set()
    for node, step in steps.items():
        value, source = examples.value_of(node), step.first
        storage = compat.storage_id(value) if isinstance(value, torch.Tensor) else None
        group = by_storage.get(storage) if storage is not None else None
        if group is None and source is not None:
            takes_view = step.op == ITEM and is_view(steps[source])
            if step.in_place or takes_view or (step.op in ops.VIEW and is_view(step)):
                group = groups[source]
            elif step.op in ops.VIEW_OR_COPY and examples.key_of(node) == examples.EXPORT:
                group = groups[source]  # a program loaded from a file has lost its storages
                doubtful.add(node)
        if group is None:
            group = Group([])
        group.members.append(node)
        groups[node] = group
        if storage is not None:
            by_storage[storage] = group
    return groups, doubtful
