"""Group the values that share memory.

A group holds one dtype. It can differ from the traced one only if the plan controls every write to
the group and nothing watches the tensors themselves. Otherwise the group is pinned: its first value
is cast to the traced dtype at once, and all that follows runs as traced.
"""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.graph import aliasing, examples, walks
from amp_fx.passes.graph.nodes import ITEM, NodeInfos
from amp_fx.passes.plan.roles import Choice
from amp_fx.policy import Role, ops

# Autograd sums the gradients of a value's uses in that value's dtype.
_MOST_16_BIT_USES = 16


@dataclasses.dataclass(eq=False)
class Group:
    """The nodes that share one piece of memory, and those that write it."""

    members: list[fx.Node]  # in graph order; the first one makes the memory
    writers: list[fx.Node] = dataclasses.field(default_factory=list)
    mutable: bool = False
    pinned: str | None = None  # the reason

    @property
    def root(self) -> fx.Node:
        return self.members[0]


Groups = dict[fx.Node, Group]


def find(infos: NodeInfos, choices: dict[fx.Node, Choice]) -> Groups:
    """The group of each node."""
    groups, doubtful = _join(infos)
    for node, info in infos.items():
        for written in info.written:
            groups[written].writers.append(node)
        if info.observes:
            for watched in info.floats:
                groups[watched].pinned = "a hook or an unknown call may watch this tensor"
        uses = sum(infos[user].differentiable for user in node.users)
        much_used = len(info.results) == 1 and info.differentiable and uses > _MOST_16_BIT_USES
        if much_used and not choices[node].greedy:
            groups[node].pinned = "the gradients of its many uses are summed in float32"

    segment = aliasing.segments(infos)
    for group in dict.fromkeys(groups.values()):
        values = (t for member in group.members for t in infos[member].results)
        group.mutable = bool(group.writers) or any(map(compat.was_written, values))
        if group.mutable and not group.pinned:
            readers = {user for member in group.members for user in member.users}
            controlled = (
                group.writers
                and all(infos[w].in_place for w in group.writers)
                # A view that is taken again from its base would lose a squeeze_ or a transpose_.
                and not any(infos[w].op in ops.ANY_VIEW for w in group.writers)
                and all(_is_planned(n, infos, choices) for n in (*group.members, *group.writers))
                and not any(infos[member].op == "detach" for member in group.members)
                and doubtful.isdisjoint(group.members)
                and {segment[reader] for reader in readers} == {segment[group.root]}
            )
            if not controlled:
                group.pinned = "its memory is written in place, as traced"
    return groups


def _is_planned(node: fx.Node, infos: NodeInfos, choices: dict[fx.Node, Choice]) -> bool:
    call = walks.back(node, lambda each: infos[each].op == ITEM)[-1]
    return choices[call].role is not Role.KEEP


def _join(infos: NodeInfos) -> tuple[Groups, set[fx.Node]]:
    """The groups, and the members that may or may not share their group's memory."""
    groups: Groups = {}
    by_storage: dict[int, Group] = {}
    doubtful = set()
    for node, info in infos.items():
        value, source = examples.value_of(node), info.first
        storage = compat.storage_id(value) if isinstance(value, torch.Tensor) else None
        group = by_storage.get(storage) if storage is not None else None
        if group is None and source is not None:
            takes_view = info.op == ITEM and aliasing.is_view(infos[source])
            if info.in_place or takes_view or (info.op in ops.VIEW and aliasing.is_view(info)):
                group = groups[source]
            elif info.op in ops.VIEW_OR_COPY and examples.key_of(node) == examples.EXPORT:
                group = groups[source]  # a program loaded from a file has lost its storages
                doubtful.add(node)
        if group is None:
            group = Group([])
        group.members.append(node)
        groups[node] = group
        if storage is not None:
            by_storage[storage] = group
    return groups, doubtful
