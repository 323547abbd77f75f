"""Rewrite the bodies of higher-order ops: checkpoint, cond, autograd.Function and the others.

One body can serve call sites that differ in autocast state or in the rules that match. Each
distinct result becomes a body of its own, with an identifier of its own.
"""

import dataclasses
from collections.abc import Callable

from torch import fx

from amp_fx import compat
from amp_fx.passes.context import Context
from amp_fx.passes.graph import autocast, module_names, nodes
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.closed_forms import Piecewise
from amp_fx.passes.graph.known_tensors import Inputs, KnownTensors
from amp_fx.passes.graph.nodes import NodeInfos
from amp_fx.passes.plan import Plan

Rewrite = Callable[[fx.GraphModule, Context, Inputs], Plan]


class Subgraphs:
    """The rewritten bodies of a whole compile. An identifier names one body in all its graphs."""

    def __init__(self) -> None:
        self._first_call: dict[int, tuple[fx.GraphModule, list[module_names.ModulePath]]] = {}
        self._rewritten: dict[object, tuple[fx.GraphModule, Plan, list[int]]] = {}
        self._variants: dict[object, list[tuple[str, ...]]] = {}

    def rewrite(
        self,
        gm: fx.GraphModule,
        infos: NodeInfos,
        scopes: dict[fx.Node, AutocastScope],
        known: KnownTensors,
        context: Context,
        rewrite: Rewrite,
    ) -> tuple[tuple[str, Plan], ...]:
        """Rewrite each body that `gm` calls, and return their plans by attribute name."""
        calls = {node: found for node in infos if (found := nodes.bodies(gm, node))}
        starts = {call: autocast.of_bodies(gm, call, scopes[call]) for call in calls}
        installed: dict[str, Plan] = {}
        for call, found in calls.items():
            for reference, body in found.items():
                renames = self._renames(body, call, context) + context.renames
                inner = dataclasses.replace(
                    context, scope=starts[call], renames=renames, is_subgraph=True
                )
                inputs = known.inputs_of(call, body)
                key = (
                    id(body),
                    inner.scope,
                    renames if context.options.policy.rules else (),
                    _text(inputs),
                )
                if key not in self._rewritten:
                    clone = compat.clone_graph_module(body)
                    plan = rewrite(clone, inner, inputs)
                    self._rewritten[key] = clone, plan, _erase_unread(clone, inputs)
                clone, plan, erased = self._rewritten[key]
                given = enumerate(call.args, -len(call.args))
                call.args = tuple(arg for at, arg in given if at not in erased)
                suffix = self._suffix(call, body, clone)
                if (name := f"{reference.target}{suffix}") not in installed:
                    gm.add_submodule(name, clone)
                    installed[name] = dataclasses.replace(plan, traced_as=str(reference.target))
                if suffix:
                    with gm.graph.inserting_before(call):
                        call.replace_input_with(reference, gm.graph.get_attr(name))
        return tuple(installed.items())

    def _suffix(self, call: fx.Node, body: fx.GraphModule, clone: fx.GraphModule) -> str:
        """Name this variant of a body, and add that suffix to the call's identifier."""
        has_identifier = getattr(call.target, "__name__", "") == "invoke_subgraph"
        variants = self._variants.setdefault(call.args[1] if has_identifier else id(body), [])
        code = tuple(_shape(m.graph) for m in clone.modules() if isinstance(m, fx.GraphModule))
        if code not in variants:
            variants.append(code)
        suffix = f"_variant_{number}" if (number := variants.index(code)) else ""
        if has_identifier and suffix:
            call.update_arg(1, f"{call.args[1]}{suffix}")
        return suffix

    def _renames(
        self, body: fx.GraphModule, call: fx.Node, context: Context
    ) -> module_names.Renames:
        """A shared body names the modules of its first call. Map them to those of this call."""
        owners = [module_names.owner_of(arg) or () for arg in call.args if isinstance(arg, fx.Node)]
        paths = [*owners, module_names.path_of(call)]
        _, first = self._first_call.setdefault(id(body), (body, paths))
        renames = {}
        for old, new in zip(first, paths, strict=False):
            while old != new and len(old) > 1 < len(new) and old[-1] == new[-1]:
                old, new = old[:-1], new[:-1]
            if old and old != new:
                renames[old] = context.renamed(new)
        return tuple(sorted(renames.items(), key=lambda pair: -len(pair[0])))


def _text(inputs: Inputs) -> str:
    """Closed forms as a key. A tensor's own text would round its values."""
    return str(
        [
            (at, form.tests, form.table.tolist()) if isinstance(form, Piecewise) else (at, form)
            for at, form in inputs.items()
        ]
    )


def _erase_unread(body: fx.GraphModule, inputs: Inputs) -> list[int]:
    """Erase the known inputs that a body no longer reads. Returns their positions from the end."""
    placeholders = body.graph.find_nodes(op="placeholder")
    unread = [at - len(placeholders) for at in inputs if not placeholders[at].users]
    for at in unread:
        body.graph.erase_node(placeholders[at])
    if unread:
        body.recompile()
    return unread


def _shape(graph: fx.Graph) -> str:
    """The graph as text, without the names of its nodes."""
    number = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    calls = (node for node in graph.nodes if node.op != "placeholder")
    return str([(n.target, fx.map_arg((n.args, n.kwargs), number.get)) for n in calls])
