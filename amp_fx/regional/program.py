"""A graph as a sequence of pieces, of which like ones share their compiled code."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import pieces as compat_pieces
from amp_fx.compat.lazy import sympy
from amp_fx.passes.graph import examples, nodes
from amp_fx.passes.plan import Decision
from amp_fx.regional import cuts, pieces, tied_embeddings, tracing
from amp_fx.regional.pieces import Piece
from amp_fx.regional.tracing import Modes

FEWEST_SAVED = 60  # nodes. Each compile has a fixed cost, which fewer do not make up for.
_LEAST_SHARE = 0.25  # of the graph's nodes


@dataclasses.dataclass(eq=False)
class Region:
    """A graph to compile, and the pieces that run it. It has the names of the first."""

    gm: fx.GraphModule
    inputs: list[Any]
    trace: tracing.Trace
    only_computes: bool  # it has no gradients, autocast, writes or aliases to be handled
    users: list[Piece] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Program:
    """The pieces of a graph in order, each with its region."""

    gm: fx.GraphModule
    steps: dict[Piece, Region]
    tags: Mapping[fx.Node, list[str]]
    lifted: tied_embeddings.Lifted | None

    @property
    def regions(self) -> list[Region]:
        return list(dict.fromkeys(self.steps.values()))

    def like_tags(self, region: Region) -> Iterator[tuple[str, str]]:
        """Pair each tag in the region's graph with the tag that stands there in each piece."""
        lists = [[tag for node in piece.own for tag in self.tags[node]] for piece in region.users]
        for tags in lists:
            yield from zip(lists[0], tags, strict=True)

    def linked(self, compile: Callable[[Region], Callable[..., Any]]) -> Callable[..., Any]:
        """Compile each region, and return a function that runs the whole graph."""
        compiled, renames = {}, []
        for region in self.regions:
            first, *others = (_symbols(piece) for piece in region.users)
            renames += [dict(zip(first, each, strict=True)) for each in others if each != first]
            with compat_pieces.own_tracing_context():
                compiled[region] = compat.undisabled(compile(region))
            if region.only_computes:
                compiled[region] = compat_pieces.bypassing_wrappers(compiled[region])
        compat_pieces.repeat_guards(renames)
        run = _runner(self.gm, {piece: compiled[region] for piece, region in self.steps.items()})
        return self.lifted.wrap(run) if self.lifted else run


def split(
    gm: fx.GraphModule, inputs: Sequence[Any], decisions: Mapping[str, Decision]
) -> Program | None:
    """Cut a rewritten graph of Dynamo's into pieces, if that is safe and shortens its compile."""
    ways = [*cuts.blocks_of(decisions)]
    if not ways or not compat_pieces.can_compile_pieces():
        return None
    if lifted := tied_embeddings.lift(gm, inputs):
        gm, inputs = lifted.gm, lifted.inputs
    infos = nodes.describe_all(gm)
    if not cuts.can_cut(gm, infos, inputs):
        return None
    cutter, tags = pieces.Cutter(gm, infos), {node: cuts.tags_in(gm, node) for node in infos}

    def saving(keys: Iterable[tuple[Piece, Hashable]]) -> int:
        sizes = [(key, sum(len(tags[node]) for node in piece.own)) for piece, key in keys]
        whole = sum(size for _, size in sizes)
        saved = whole - sum(dict(sizes).values())
        return saved if saved >= max(FEWEST_SAVED, _LEAST_SHARE * whole) else 0

    found = (cutter.at(cuts.positions(cutter.body, infos, blocks, tags)) for blocks in ways)
    keyed = [
        {piece: pieces.structure(gm, pieces.graph_of(piece), decisions) for piece in each}
        for each in found
        if each
    ]
    savings = [saving(each.items()) for each in keyed]
    if not any(savings):
        return None
    # The outermost blocks make the fewest calls, so inner ones must save much more.
    best = next(each for each, n in zip(keyed, savings, strict=True) if n >= max(savings) / 2)
    steps = _with_regions(gm, inputs, best)
    return Program(gm, steps, tags, lifted) if steps and saving(steps.items()) else None


def _with_regions(
    gm: fx.GraphModule, inputs: Sequence[Any], structures: Mapping[Piece, Hashable]
) -> dict[Piece, Region] | None:
    """Give each piece its region, or return None if a write would not reach all of its readers."""
    given = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
    values = {node: examples.value_of(node) for node in given}
    regions: dict[Hashable, Region] = {}
    steps, written, shared = {}, set(), set()
    entry = modes = Modes.now()
    for number, (piece, structure) in enumerate(structures.items(), 1):
        reads, is_last = [*piece.symbols, *piece.inputs], number == len(structures)
        kinds = (compat_pieces.input_kind(node, given.get(node)) for node in reads)
        key = (structure, modes, is_last, *kinds, *_signature(piece, values))
        if key not in regions:
            made = _region(gm, piece, values, given, entry, modes, is_last)
            if made is None:
                return None
            regions[key] = made
        region = steps[piece] = regions[key]
        region.users.append(piece)
        trace, modes = region.trace, region.trace.modes
        values |= zip(piece.outputs, trace.outputs, strict=True)
        written |= {reads[at] for at in trace.written}
        aliases = zip(piece.outputs, trace.aliases, strict=True)
        shared |= {reads[at] for node, at in aliases if at is not None and node in piece.passed}
    tensors = [node for node in given if isinstance(values[node], torch.Tensor)]
    memory = [compat.storage_id(values[node]) for node in tensors]
    alone = {node for node, at in zip(tensors, memory, strict=True) if memory.count(at) == 1}
    return steps if written <= alone - shared else None


def _signature(piece: Piece, values: Mapping[fx.Node, Any]) -> Iterator[Hashable]:
    """Yield what a compile sees of a piece's inputs, with its symbols numbered in order."""
    numbered = {symbol: sympy.Symbol(f"n{at}") for at, symbol in enumerate(_symbols(piece))}
    yield from (compat_pieces.known_of(values[node]) for node in piece.symbols)
    for value in map(values.__getitem__, piece.inputs):
        yield tuple(size.xreplace(numbered) for size in compat_pieces.layout(value))
        if isinstance(value, torch.Tensor):
            yield value.dtype, value.device, value.requires_grad
    # The region's trace stands for every piece, so what it passes on must have the same symbols.
    for node in piece.outputs:
        yield node in piece.passed and compat_pieces.layout(examples.value_of(node))


def _symbols(piece: Piece) -> list[sympy.Expr]:
    return [compat_pieces.expression(examples.value_of(node)) for node in piece.symbols]


def _region(
    whole: fx.GraphModule,
    piece: Piece,
    values: Mapping[fx.Node, Any],
    given: Mapping[fx.Node, Any],
    entry: Modes,
    start: Modes,
    is_last: bool,
) -> Region | None:
    """Build a piece's graph, which is entered and left in the state `entry` of the caller."""
    graph, reads = pieces.graph_of(piece), [*piece.symbols, *piece.inputs]
    entry.switch_to(start, [*graph.nodes][len(reads) + len(piece.redone)])
    gm, mode = compat_pieces.piece_of(whole, graph), compat.current_fake_mode()
    trace = tracing.run(gm, [values[node] for node in reads], mode)
    if not is_last:
        trace.modes.switch_to(entry, graph.output_node())
    for at, (node, traced) in enumerate(zip(piece.outputs, trace.outputs, strict=True)):
        is_passed = node in piece.passed and isinstance(traced, torch.Tensor)
        if is_passed and not tracing.pin_strides(graph, at, traced):
            return None
    gm.recompile()

    def example(node: fx.Node) -> Any:
        is_made = node not in given and isinstance(values[node], torch.Tensor)
        return (
            compat_pieces.fake_like(values[node], mode)
            if is_made
            else given.get(node, values[node])
        )

    is_plain = not (entry.grad_enabled or any(enabled for _, enabled, _ in entry.switches))
    is_pure = not trace.written and all(at is None for at in trace.aliases)
    only_computes = is_plain and is_pure and start == entry == trace.modes and not is_last
    return Region(gm, [*map(example, reads)], trace, only_computes)


def _runner(
    gm: fx.GraphModule, functions: Mapping[Piece, Callable[..., Any]]
) -> Callable[..., Any]:
    """Return a function that calls each piece's, and drops a value after its last reader."""
    held = [*gm.graph.find_nodes(op="placeholder"), *(n for p in functions for n in p.outputs)]
    slots = {node: at for at, node in enumerate(held)}
    results: Any = gm.graph.output_node().args[0]
    last = {node: piece for piece in functions for node in piece.inputs if node not in results}
    steps = [
        (
            function,
            _getter([slots[node] for node in (*piece.symbols, *piece.inputs)]),
            [slots[n] for n in piece.inputs if last.get(n) is piece and n.op != "placeholder"],
        )
        for piece, function in functions.items()
    ]
    returned = _getter([slots[node] for node in results])

    def run_pieces(*args: Any) -> Any:
        values = [*args]
        for function, arguments, dropped in steps:
            values += function(*arguments(values))
            for at in dropped:
                values[at] = None
        return returned(values)

    return run_pieces


def _getter(slots: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """Like ``itemgetter``, which gives no tuple for fewer than two items."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return lambda values: tuple(values[at] for at in slots)
