"""Apply a plan: insert the casts. Nothing is decided here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.passes.apply import masks
from amp_fx.passes.graph import aliasing, editing, examples, saturation, strides
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos, is_pure_cast
from amp_fx.passes.plan import Decision, Plan, dataflow
from amp_fx.policy import Role, formats
from amp_fx.policy.tables import Authority

_LAID_OUT = "amp_fx_laid_out"  # on a node whose traced strides a rewrite restores


def insert(gm: fx.GraphModule, infos: NodeInfos, plan: Plan) -> dict[fx.Node, torch.dtype]:
    """Rewrite the graph in place, and return the dtype of each floating value in it."""
    return _Rewriter(gm, infos, plan).run()


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, infos: NodeInfos, plan: Plan) -> None:
        self._gm, self._graph, self._infos = gm, gm.graph, infos
        self._plan = dict(zip(infos, plan.decisions, strict=True))
        self._traced_args = {node: (node.args, node.kwargs) for node in infos}
        self._first = {node: info.first for node, info in infos.items()}
        self._same_tensor: dict[fx.Node, fx.Node] = {}  # for nodes that return their input itself
        for node, info in infos.items():
            if info.first and (info.in_place or (self._plan[node].view and info.layer is not None)):
                self._same_tensor[node] = self._same_tensor.get(info.first, info.first)
        self._casts = {node for node, info in infos.items() if is_pure_cast(info)}
        self._segment = aliasing.segments(infos)
        self._value: dict[fx.Node, fx.Node] = {}  # what stands for each traced node
        self._dtype: dict[fx.Node, torch.dtype] = {}
        self._like: dict[fx.Node, fx.Node] = {}  # for a new node, the traced one of its shape
        self._key: dict[fx.Node, str | None] = {}  # where a helper node's example value goes
        self._shared: dict[tuple[Any, ...], Any] = {}
        self._upcast_from: dict[fx.Node, fx.Node] = {}
        self._rounded_copies: set[fx.Node] = set()  # float32 again, but not the traced value

    def run(self) -> dict[fx.Node, torch.dtype]:
        for node, info in self._infos.items():
            is_dataflow = self._plan[node].by is Authority.DATAFLOW
            node.meta[dataflow.RULE_KEY] = self._plan[node].decider if is_dataflow else None
            self._feed(info, self._plan[node])
            self._value[node] = self._finish(info, self._plan[node])
        self._remove_unread()
        self._refresh_examples()
        return self._dtype

    # ------------------------------------------------------------ a node's inputs

    def _feed(self, info: NodeInfo, decision: Decision) -> None:
        node, wanted = info.node, dict(decision.inputs)
        given: dict[fx.Node, fx.Node] = {}
        for arg in node.all_input_nodes:
            if arg.name not in wanted:
                given[arg] = self._as_traced(arg, node)
                continue
            given[arg] = self._cast(arg, wanted[arg.name], node)
            if decision.role is Role.LOW_INPUTS and wanted[arg.name] != torch.float32:
                given[arg] = self._upcast(given[arg], arg, node)
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        if node.meta.pop(saturation.REPLACES_KEY, False):
            self._stop_leaks(info)
        if decision.mask is not None:
            self._fit_mask(info, decision.mask, decision.averages)
        if decision.fold:
            assert info.first is not None
            rows = self._emit(lambda x: x.contiguous(), info.first, source=node)
            self._dtype[rows] = self._dtype[info.first]
            node.update_arg(0, rows)

    def _cast(self, arg: fx.Node, dtype: torch.dtype, reader: fx.Node) -> fx.Node:
        value, decision = self._value[arg], self._plan[arg]
        if self._dtype.get(value, dtype) == dtype:
            return value
        if (half := self._upcast_from.get(value)) is not None and self._dtype[half] == dtype:
            return half
        if dtype == self._infos[arg].dtype == torch.float32 and not decision.view:
            return self._as_traced(arg, reader)
        # The uses of one 16-bit copy would have their gradients summed in 16 bits.
        has_gradient = self._infos[arg].differentiable and self._infos[reader].differentiable
        private = decision.mutable or (has_gradient and dtype in formats.HALF)
        key = (value, dtype, reader if private else self._segment[reader])
        return self._once(key, lambda: self._emit_cast(value, dtype, arg, before=reader))

    def _upcast(self, rounded: fx.Node, arg: fx.Node, reader: fx.Node) -> fx.Node:
        """Cast `rounded` back to float32. After an earlier rewrite, `arg` is that cast."""
        if self._upcast_from.get(arg) is rounded and self._value[arg] is arg and arg.args:
            return arg
        copy = self._emit_cast(rounded, torch.float32, arg, before=reader)
        self._rounded_copies.add(copy)
        return copy

    def _as_traced(self, arg: fx.Node, reader: fx.Node) -> fx.Node:
        """`arg` with its traced dtype, strides and aliasing: views are taken again from the base.

        The cast goes where the value is made, in the same grad mode, unless a write may follow.
        """
        views: list[tuple[fx.Node, fx.Node | None]] = []  # to take again, last first
        while True:
            value, traced, decision = self._value[arg], self._infos[arg].dtype, self._plan[arg]
            place = reader if decision.mutable else None
            if traced is None or self._dtype.get(value, traced) == traced:
                break
            if (same := self._same_tensor.get(arg)) is not None:
                arg = same
            elif (arg, place) in self._shared:
                value = self._shared[arg, place]
                break
            elif decision.view and value is arg and (base := self._first[arg]) is not None:
                views.append((arg, place))
                arg = base
            else:
                cast = self._emit_cast(value, traced, arg, before=place or value.next)
                if traced == torch.float32 and not decision.mutable:
                    self._upcast_from[cast] = value
                value = self._shared[arg, place] = cast
                break
        for view, place in reversed(views):
            value = self._shared[view, place] = self._view_again(view, value, place or view.next)
        return value

    def _view_again(self, view: fx.Node, base: fx.Node, before: fx.Node) -> fx.Node:
        args, kwargs = fx.map_arg(
            self._traced_args[view], lambda n: base if n is self._first[view] else self._value[n]
        )
        with self._graph.inserting_before(before):
            again = self._graph.create_node(view.op, view.target, args, kwargs, view.name)
        return self._note(again, self._infos[view].dtype, view)

    def _stop_leaks(self, info: NodeInfo) -> None:
        node, (query, key, _, mask) = info.node, tuple[Any, ...](info.node.args[:4])
        dtype = self._dtype[key]
        sees = self._of_mask(node, masks.visible, mask, dtype)
        operands = self._emit(masks.without_leaks, query, key, sees, dtype, source=node)
        self._dtype |= dict.fromkeys(operands, dtype)
        node.args = (*operands, *node.args[2:])

    def _fit_mask(self, info: NodeInfo, dtype: torch.dtype, by_query: bool) -> None:
        node, mask = info.node, info.argument(3, "attn_mask")
        fitted, lost = self._of_mask(node, masks.fit, mask, dtype, by_query)
        self._dtype[fitted] = dtype
        editing.set_argument(node, 3, "attn_mask", fitted)
        if lost is not None:
            query = info.argument(0, "query")
            zeroed = self._emit(masks.zero_queries, query, lost, source=node)
            self._dtype[zeroed] = dtype
            editing.set_argument(node, 0, "query", zeroed)

    def _of_mask(self, reader: fx.Node, body: Callable[..., Any], mask: fx.Node, *args: Any) -> Any:
        """Apply `body` to a mask, once for all the layers that share that mask."""
        origin = self._like.get(mask, mask)
        private = self._plan[origin].mutable or self._infos[origin].differentiable
        key = (mask, body, *args, reader if private else self._segment[reader])
        return self._once(key, lambda: self._emit(body, mask, *args, source=reader))

    # ------------------------------------------------------------ a node's result

    def _finish(self, info: NodeInfo, decision: Decision) -> fx.Node:
        node = value = info.node
        if node in self._casts and (same := self._instead_of_cast(info, decision)) is not None:
            return same
        if decision.result is not None:
            self._dtype[node] = decision.result
        traced = examples.value_of(node)
        if decision.stored is None or not isinstance(traced, torch.Tensor):
            return node
        if decision.separate_bias:
            bias = info.argument(2, "bias")
            editing.set_argument(node, 2, "bias", None)
            value = self._then(value, node, lambda matmul, bias: matmul + bias, bias)
        if decision.relayout and not node.meta.get(_LAID_OUT):
            node.meta[_LAID_OUT] = True
            value = self._then(value, node, lambda v: strides.restore(v, traced))
        if decision.stored != decision.result:
            value = self._emit_cast(value, decision.stored, node, before=value.next)
        elif node in self._casts and decision.stored == torch.float32 and self._is_bypassable(info):
            assert info.first is not None
            self._upcast_from[node] = info.first
        return value

    def _is_bypassable(self, cast: NodeInfo) -> bool:
        """Whether a reader of this cast of the program's could as well read the cast's input."""
        decision, source = self._plan[cast.node], self._first[cast.node]
        assert source is not None
        if decision.mutable or decision.pinned or self._plan[source].mutable:
            return False
        same_gradient = self._infos[source].differentiable == cast.differentiable
        return same_gradient and strides.dense_order(examples.value_of(source)) is not None

    def _instead_of_cast(self, info: NodeInfo, decision: Decision) -> fx.Node | None:
        """What replaces a cast of the program's whose input already has the dtype, if anything."""
        source, original = info.first, self._first[info.node]
        assert source is not None and original is not None
        if decision.result is None or self._dtype.get(source) != decision.result:
            return None
        if self._infos[original].dtype == info.dtype:  # it did nothing as traced either
            # A symbolic_trace graph may yet be called with other dtypes than its example's.
            return None if examples.OURS in info.node.meta and source is original else source
        # It made a copy. Only one cast may give that up, or two results would share memory.
        if self._is_bypassable(info) and self._once((source, "replaces"), lambda: info) is info:
            return source
        copy = self._emit(lambda v: v.clone(), source, source=info.node)
        return self._note(copy, decision.result, info.node)

    # ------------------------------------------------------------ building nodes

    def _once(self, key: tuple[Any, ...], build: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]

    def _emit_cast(
        self, value: fx.Node, dtype: torch.dtype, like: fx.Node, *, before: fx.Node
    ) -> fx.Node:
        name = f"{like.name}_{formats.short_name(dtype)}"
        with self._graph.inserting_before(before):
            cast = self._graph.create_node("call_method", "to", (value, dtype), name=name)
        return self._note(cast, dtype, like)

    def _emit(
        self, body: Callable[..., Any], *args: Any, source: fx.Node, before: fx.Node | None = None
    ) -> Any:
        """Insert the ops that `body` runs on proxies of `args`, by default before `source`."""
        new = editing.Inserted(self._graph)
        with self._graph.inserting_before(before or source):
            result = body(*map(new.proxy, args))
        for node in new.nodes:
            editing.inherit(node, source)
            self._key[node] = examples.key_of(source)
        return fx.node.map_aggregate(result, lambda proxy: getattr(proxy, "node", None))

    def _then(
        self, value: fx.Node, node: fx.Node, body: Callable[..., Any], *others: fx.Node
    ) -> fx.Node:
        """Pass `value`, which stands for `node`, through `body`, which keeps shape and dtype."""
        result = self._emit(body, value, *others, source=node, before=value.next)
        return value if result is value else self._note(result, self._plan[node].result, node)

    def _note(self, node: fx.Node, dtype: torch.dtype | None, like: fx.Node) -> fx.Node:
        self._like[node] = like
        if dtype is not None:
            self._dtype[node] = dtype
        editing.inherit(node, like)
        return node

    def _remove_unread(self) -> None:
        """Drop the casts and the 16-bit views that nothing reads any more."""
        for node in reversed(self._graph.nodes):
            info = self._infos.get(node)
            changed = info is not None and self._dtype.get(node) != info.dtype
            spare = info is None or node in self._casts or (changed and self._plan[node].view)
            if spare and not node.users:
                self._graph.erase_node(node)

    def _refresh_examples(self) -> None:
        """The new values share memory as the new nodes do, which a later rewrite relies on."""
        traced = {node: (examples.key_of(node), examples.value_of(node)) for node in self._infos}
        for node in self._graph.nodes:
            key, value = traced.get(self._like.get(node, node), (None, None))
            if key is None:
                if helper_key := self._key.get(node):
                    node.meta[helper_key] = self._helper_example(node)
                continue
            dtype = self._dtype.get(node)
            changed = isinstance(value, torch.Tensor) and value.dtype != dtype
            if dtype is not None and (changed or node in self._rounded_copies):
                base = self._viewed(node)
                value = compat.retyped(value, dtype, examples.value_of(base) if base else None)
                node.meta.pop("tensor_meta", None)
            node.meta[key] = value

    def _viewed(self, node: fx.Node) -> fx.Node | None:
        """The tensor whose memory a node of the program's shares, if there is one."""
        info = self._infos.get(node)
        if info is None or not (info.in_place or self._plan[node].view):
            return None
        base = info.first
        while base in self._infos and not isinstance(examples.value_of(base), torch.Tensor):
            base = self._infos[base].first  # through the tuple of a split
        return base

    def _helper_example(self, node: fx.Node) -> Any:
        """AOTAutograd's cache refuses a method call on a node that has no example value."""
        values = [examples.value_of(arg) for arg in node.all_input_nodes]
        mode = compat.fake_mode_of(values)
        if mode is None or not all(map(compat.is_plain, values)):
            return values[0]
        with compat.without_guards(mode):
            return examples.evaluate(self._gm, node, mode)
