"""Freeze a rewritten graph, and give it the forms of its weights on each call."""

import contextvars
import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from amp_fx import compat
from amp_fx.compat import frozen_weights
from amp_fx.freezing import store
from amp_fx.freezing.store import Stored
from amp_fx.options import Freeze, Options
from amp_fx.passes import freezing as steps
from amp_fx.passes.graph import aliasing, weights
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.frozen import Form, FrozenGraph
from amp_fx.passes.plan import Plan

_NUMBERS = itertools.count()


@dataclasses.dataclass
class Call:
    """An outermost call of a frozen model.

    Attributes:
        request: It is the same object for the steps that decode from one prompt, and None for any
            other call. A graph looks at its weights' values once for each.
        ran: The binding of each graph that has run, with the outcome of that graph's check.
        needs_originals: Whether a graph has failed its check, and will be compiled again.
    """

    request: object = None
    ran: dict["Binding", Any] = dataclasses.field(default_factory=dict)
    needs_originals: bool = False


CALL: contextvars.ContextVar[Call | None] = contextvars.ContextVar("amp_fx_frozen", default=None)


class Frozen:
    """A graph whose inputs are the forms of weights, and what is needed to call it.

    Attributes:
        gm: The graph for the inner backend. Dynamo reads its own again, so this is a copy.
        inputs: Its example inputs.
    """

    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], plan: Plan, options: Options
    ) -> None:
        self.gm = compat.clone_graph_module(gm)
        given = dict(zip(self.gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        held = [node for node, value in given.items() if _can_freeze(node, value)]
        free = [node for node in held if plan.freezes and not aliasing.may_be_written(node)]
        graph = FrozenGraph(self.gm, {node: _known_forms(given[node]) for node in free})
        if free:
            steps.run(graph, plan, options)
        used = dict.fromkeys(node for parts in graph.inputs.values() for node, _ in parts)
        is_freeing = options.freeze is Freeze.FREE_WEIGHTS
        read = [node for node in held if is_freeing and node.users and tensor(node).dim() > 1]
        watched, position = [*used | dict.fromkeys(read)], {n: i for i, n in enumerate(given)}
        index = {node: at for at, node in enumerate(watched)}
        self._positions = [position[node] for node in watched]
        self._parts = [[(index[n], form) for n, form in each] for each in graph.inputs.values()]
        self._read, self._is_inference = [index[node] for node in read], plan.freezes
        # Also a weight that is not watched, so that the inner backend never sees a freed one.
        unread = [node for node in held if not node.users]
        self._kept = [position[node] for node in given if node not in unread]
        for node in unread:
            self.gm.graph.erase_node(node)
        self.gm.recompile()
        mode = compat.current_fake_mode()
        forms = [
            frozen_weights.fake_parameter(mode, t, t.device) for t in map(tensor, graph.inputs)
        ]
        self.inputs = [*(inputs[at] for at in self._kept), *forms]

    def wrap(self, compiled: Callable[..., Any], outcome: Any) -> Callable[..., Any]:
        """Return a function that takes Dynamo's inputs. `outcome` is that of the graph's check."""
        inner, kept = compat.undisabled(compiled), _picker(self._kept)
        if not self._positions:
            return lambda *args: inner(*kept(args))
        pick, number = _picker(self._positions), next(_NUMBERS)
        parts, read = self._parts, self._read

        def with_originals(*args: Any) -> Any:
            _require(pick(args))
            return inner(*kept(args))

        def with_forms(*args: Any) -> Any:
            given, call = pick(args), CALL.get()
            request = call.request if call else None
            # Modules that are alike, and the copies of a model, share a graph.
            binding = store.BINDINGS.get(key := (number, id(given[0])))
            if binding is None or not binding.holds(given, request):
                with store.LOCK, compat.real_tensors(), torch.no_grad():
                    binding = store.BINDINGS[key] = Binding(given, parts, read, request)
            if call is not None:
                call.ran[binding] = outcome
            return inner(*kept(args), *binding.forms)

        return with_forms if self._is_inference else with_originals


class Binding:
    """The forms that one graph gets for one set of weights, for as long as those stay the same."""

    def __init__(
        self,
        given: Sequence[Tensor],
        parts: Sequence[Sequence[tuple[int, Form]]],
        read: Sequence[int],
        request: object,
    ) -> None:
        self.stored = [store.current(weight) for weight in given]
        self.is_settled = False  # nothing is left to free
        self._request, self._samples = request, _samples(self.stored)
        if not self._has_same_values():
            # A few values can stay as they are in a small update, so none of the forms is trusted.
            for stored, weight in zip(self.stored, given, strict=True):
                if stored.probe is not None:
                    stored.refresh(weight)
        for at in read:
            self.stored[at].keep(given[at])
        before = sum(len(stored.forms) for stored in self.stored)
        for each in sorted(parts, key=len, reverse=True):  # joining moves the forms
            store.joined([(self.stored[at], form) for at, form in each])
        self.forms = [store.joined([(self.stored[at], f) for at, f in each]) for each in parts]
        if sum(len(stored.forms) for stored in self.stored) > before:
            frozen_weights.return_free_memory()
        self._version = frozen_weights.version_reader(given)
        self._ids, self._versions = [*map(id, given)], [*map(self._version, given)]
        self._data, self._samples = [each.data for each in self.stored], _samples(self.stored)

    def holds(self, given: Sequence[Tensor], request: object) -> bool:
        """Whether these are the same weights, and none has changed."""
        if [*map(id, given)] != self._ids or [*map(self._version, given)] != self._versions:
            return False
        if request is not None and request is self._request:
            return True
        self._request = request
        return all(map(Tensor.is_set_to, given, self._data)) and self._has_same_values()

    def _has_same_values(self) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return True  # reading a value would break the capture
        return all(torch.equal(torch.cat(probes), sample) for probes, sample in self._samples)


def _samples(entries: Sequence[Stored]) -> list[tuple[list[Tensor], Tensor]]:
    """Return, for each device, the probes of the weights that have forms, and what they held."""
    by_device: dict[torch.device, list[Stored]] = {}
    for stored in entries:
        if stored.probe is not None and stored.forms:
            by_device.setdefault(stored.data.device, []).append(stored)
    return [
        ([each.probe for each in group], torch.cat([each.sample for each in group]))
        for group in by_device.values()
    ]


def _can_freeze(node: fx.Node, value: Any) -> bool:
    return type(value) is nn.Parameter and compat.has_data(value) and weights.can_freeze(node)


def _known_forms(weight: Tensor) -> list[Form]:
    """Return the forms that a weight has. One that a graph reads as it is counts as such a form."""
    stored = store.find(weight)
    if stored is None or not stored.has_layout_of(weight):
        return []
    return [*stored.forms, *[Form(weight.dtype)] * stored.is_read]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda args: [args[at] for at in positions]


def _require(given: Sequence[Tensor]) -> None:
    """Raise if a graph that computes gradients would read a freed weight."""
    for stored in map(store.find, filter(frozen_weights.is_freed, given)):
        if stored is not None:
            raise stored.lost("to compute gradients")
