"""The autocast state in which each node was traced, for each device."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import checkpoints
from amp_fx.passes.graph import nodes, stack
from amp_fx.policy import formats

_CUSTOM_WRAPPERS = ("decorate_fwd", "decorate_bwd")  # of torch.amp.custom_fwd and custom_bwd
_STATE_CHANGES = (
    compat.ENTER_AUTOCAST,
    compat.EXIT_AUTOCAST,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
)

Switches = tuple[tuple[str, bool, torch.dtype], ...]  # each device, whether it is on, its dtype


@dataclasses.dataclass(frozen=True)
class Autocast:
    """One device's state. With no autocast block around, it is neither enabled nor disabled."""

    dtype: torch.dtype
    enabled: bool = False
    disabled: bool = False
    dtype_is_chosen: bool = False  # by an autocast(dtype=...) inside the graph


@dataclasses.dataclass(frozen=True)
class AutocastScope:
    """The autocast state of every device at one point of a program."""

    devices: tuple[tuple[str, Autocast], ...]
    as_traced: str | None = None  # why nothing here may change, on any device
    guard: str | None = None  # the device that the innermost block names, if that block disables

    def on(self, device: str) -> Autocast | None:
        """The state of `device`, or None if it has no autocast."""
        return dict(self.devices).get(device)

    def governing(self, device: str, target: str, own_device_only: bool = False) -> Autocast | None:
        """The state of a node's own device or, where that says nothing, of the target.

        Where neither says anything, a disabled block that names a third device counts: its author
        meant to protect this work, and named the only device that they thought of.
        """
        own = self.on(device)
        state = own if own is not None and (own.enabled or own.disabled) else self.on(target)
        if state is None or state.enabled or self.guard is None or own_device_only:
            return state
        return dataclasses.replace(state, disabled=True)

    def entering(
        self, device: str, dtype: torch.dtype | None, enabled: bool = True
    ) -> "AutocastScope":
        """The scope inside an autocast block."""
        inside = self.switched(device, dtype, enabled)
        state = inside.on(device)
        return dataclasses.replace(inside, guard=device if state and state.disabled else None)

    def switched(self, device: str, dtype: torch.dtype | None, enabled: bool) -> "AutocastScope":
        if (old := self.on(device)) is None:
            return self
        enabled = enabled and (dtype is None or dtype in formats.HALF)
        chosen = old.dtype_is_chosen or (enabled and dtype is not None)
        return self.with_state(device, Autocast(dtype or old.dtype, enabled, not enabled, chosen))

    def with_state(self, device: str, state: Autocast) -> "AutocastScope":
        states = dict(self.devices) | {device: state}
        return dataclasses.replace(self, devices=tuple(states.items()))


def outside_blocks() -> AutocastScope:
    """The scope in which no autocast block is open."""
    devices = compat.autocast_devices()
    return AutocastScope(tuple((device, Autocast(torch.bfloat16)) for device in devices))


def current_switches() -> Switches:
    """Read whether autocast is enabled on this thread, and its dtype, for each device."""
    return tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in compat.autocast_devices()
    )


@contextlib.contextmanager
def switched_to(switches: Switches) -> Iterator[None]:
    """Set autocast's state for a block. Its cache is off, so that it keeps no fake tensor."""

    def switch(switches: Switches, cache: bool) -> None:
        torch.set_autocast_cache_enabled(cache)
        for device, enabled, dtype in switches:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    before = current_switches(), torch.is_autocast_cache_enabled()
    try:
        switch(switches, False)
        yield
    finally:
        switch(*before)


def current_scope() -> AutocastScope:
    """Read the scope that the running code is in, from the thread and the Python stack."""
    blocked = inside_disabled_block()
    states = []
    for device, enabled, dtype in current_switches():
        disabled = dtype not in formats.HALF if enabled else blocked
        states.append((device, Autocast(dtype, enabled and not disabled, disabled)))
    scope = AutocastScope(tuple(states))
    if compat.in_compiled_autograd():
        reason = "it is a backward op, whose dtype the forward pass decided"
        return dataclasses.replace(scope, as_traced=reason)
    in_custom_fwd = any(frame.f_code.co_name in _CUSTOM_WRAPPERS for frame in stack.frames())
    return _custom_fwd(scope) if in_custom_fwd else scope


@dataclasses.dataclass
class _Replay:
    """A checkpoint's recomputation, which opens its own blocks whatever was open in forward."""

    first: int  # the disabled blocks that were open at the first compiled call in forward
    offset: int | None = None  # from those of the same call in this replay


_REPLAY: contextvars.ContextVar[_Replay | None] = contextvars.ContextVar("replay", default=None)


@contextlib.contextmanager
def _replaying(first: int) -> Iterator[None]:
    token = _REPLAY.set(_Replay(first))
    try:
        yield
    finally:
        _REPLAY.reset(token)


def inside_disabled_block() -> bool:
    """Whether the running code is inside ``autocast(enabled=False)``.

    Such a block shows only in the nesting depth, less the blocks that are enabled.
    """
    if blocks := compat.autocast_depth():
        blocks -= sum(map(torch.is_autocast_enabled, compat.autocast_devices()))
    if (replay := _REPLAY.get()) is not None:
        if replay.offset is None:
            replay.offset = replay.first - blocks
        blocks += replay.offset
    checkpoints.on_replay("autocast", functools.partial(_replaying, blocks))
    return blocks > 0


def changes_state(node: fx.Node) -> bool:
    """Whether a node enters or leaves an autocast block, or sets autocast's state."""
    return node.op == "call_function" and node.target in _STATE_CHANGES


def track(graph: fx.Graph, start: AutocastScope) -> dict[fx.Node, AutocastScope]:
    """The scope in force when each node starts to run."""
    scopes: dict[fx.Node, AutocastScope] = {}
    scope = start
    for node in graph.nodes:
        scopes[node] = _custom_fwd(scope) if _in_custom_fwd(node) else scope
        if changes_state(node):
            scope = _after(node, scope, start, scopes)
    return scopes


def of_bodies(gm: fx.GraphModule, call: fx.Node, scope: AutocastScope) -> AutocastScope:
    """The scope in which the subgraphs of a higher-order op start."""
    name = getattr(call.target, "__name__", "")
    if name == "wrap_with_autocast":  # how torch.export records an autocast block
        return scope.entering(*call.args[:3])  # type: ignore[arg-type]
    if name == "autograd_function_apply":
        forward = next(iter(nodes.bodies(gm, call).values()))
        if any(_in_custom_fwd(node) for node in forward.graph.nodes):
            return _custom_fwd(scope)
    return scope


def _custom_fwd(scope: AutocastScope) -> AutocastScope:
    return dataclasses.replace(scope, as_traced="it is in the body of a custom_fwd function")


def _in_custom_fwd(node: fx.Node) -> bool:
    functions = (function for _, _, function in nodes.frames_of(node))
    return node.op != "placeholder" and any(name in _CUSTOM_WRAPPERS for name in functions)


def _after(
    node: fx.Node, scope: AutocastScope, start: AutocastScope, before: dict[fx.Node, AutocastScope]
) -> AutocastScope:
    args: tuple = node.args
    if node.target is compat.EXIT_AUTOCAST:
        entered = before.get(args[0], start)
        return dataclasses.replace(entered, as_traced=scope.as_traced)
    if node.target is compat.ENTER_AUTOCAST:
        return scope.entering(args[0], *(args[1:3] or [None]))
    device, value = args[0] if len(args) == 2 else "cuda", args[-1]
    if (old := scope.on(device)) is None:
        return scope
    if isinstance(value, fx.Node):  # puts back a state that the graph read earlier
        return scope.with_state(device, before[value].on(device) or old)
    if node.target is torch.set_autocast_enabled:
        return scope.switched(device, None, value)
    return scope.with_state(device, dataclasses.replace(old, dtype=value, dtype_is_chosen=True))
