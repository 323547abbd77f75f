"""Whether a graph may be cut, and where."""

import collections
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat import pieces
from amp_fx.passes.device import tag_of
from amp_fx.passes.graph import autocast, examples, nodes
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Decision
from amp_fx.policy import ops

FEWEST_BLOCKS = 4  # the first block goes with what precedes it, so fewer would save too little
FEWEST_NODES = 40  # in a piece, whose call costs microseconds. Smaller blocks go together.
_FEWEST_MATMULS = 2  # in a block. A single layer is not worth a call of its own.
AUTOCAST_GETTERS = (torch.is_autocast_enabled, torch.get_autocast_dtype)
_HARMLESS = (pieces.SET_GRAD_ENABLED, pieces.LOG_USAGE, operator.setitem, *AUTOCAST_GETTERS)
_RESIZING = ops.ANY_VIEW | {"resize", "resize_as", "set"}


def blocks_of(decisions: Mapping[str, Decision]) -> Iterator[dict[str, str]]:
    """Yield each way to group the matrix ops into blocks, as a mapping from tag to module name.

    A block is a numbered child of a container. Containers nest, so there is a way for each depth.
    """
    paths = {tag: d.module.split(".") for tag, d in decisions.items() if d.op in ops.MATRIX}
    ends = {tag: [n + 1 for n, part in enumerate(p) if part.isdigit()] for tag, p in paths.items()}
    for depth in range(max(map(len, ends.values()), default=0)):
        found = {t: ".".join(paths[t][: at[depth]]) for t, at in ends.items() if depth < len(at)}
        sizes = collections.Counter(found.values())
        large = {block for block, size in sizes.items() if size >= _FEWEST_MATMULS}
        if len(large) >= FEWEST_BLOCKS:
            yield {tag: block for tag, block in found.items() if block in large}


def can_cut(gm: fx.GraphModule, infos: NodeInfos, inputs: Sequence[Any]) -> bool:
    """Whether all that the graph's nodes share is their values, grad mode and autocast's state."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    results: Any = gm.graph.output_node().args[0]
    return (
        len(placeholders) == len(inputs)
        and all(isinstance(each, torch.Tensor | torch.SymInt) for each in inputs)
        and all(map(is_passable, placeholders))
        and isinstance(results, tuple | list)
        and all(isinstance(each, fx.Node) and is_passable(each) for each in results)
        and all(_is_self_contained(gm, info) for info in infos.values())
    )


def is_passable(node: fx.Node) -> bool:
    """Whether a node gives one tensor or size, which a compiled graph can take and return."""
    return isinstance(examples.value_of(node), torch.Tensor | torch.SymInt)


def _is_self_contained(gm: fx.GraphModule, info: NodeInfo) -> bool:
    node, value = info.node, examples.value_of(info.node)
    if node.op == "get_attr":  # a frozen weight or a constant would tie a piece to one block
        return isinstance(examples.attribute(gm, node), fx.GraphModule)
    if node.op == "call_module" or isinstance(value, torch.SymFloat):
        return False  # AOTAutograd specializes each float that the graph in hand does not read
    sizes: list[Any] = [value] if isinstance(value, torch.SymInt) else []
    sizes += [size for result in info.results for size in result.shape]
    if not all(map(compat.is_plain, info.results)) or any(compat.hint(n) is None for n in sizes):
        return False
    if info.op in ops.OBSERVING or (info.in_place and info.op in _RESIZING):
        return False
    if "c10d" in (info.op or "") or getattr(node.target, "__name__", "") == "invoke_subgraph":
        return False
    is_unknown_effect = info.observes and value is None and not node.users
    return not is_unknown_effect or node.target in _HARMLESS or autocast.changes_state(node)


def positions(
    body: Sequence[fx.Node], infos: NodeInfos, blocks: Mapping[str, str], tags: Mapping[Any, Any]
) -> list[int]:
    """Return the indices in `body` at which pieces start. `tags` has those of each node.

    A cut follows the last matmul of a block. That result is in memory anyway, so the residual sum
    stays fused with the next block's norm, in forward and in backward.
    """
    owners = [(at, blocks[t]) for at, node in enumerate(body) for t in tags[node] if t in blocks]
    runs = itertools.groupby(owners, key=operator.itemgetter(1))
    found = {_after_epilogue(body, infos, [*run][-1][0]) for _, run in runs}
    # Inductor picks one memory format for the images of a graph, which a cut would undo.
    images = [at for at, node in enumerate(body) if _convolves_images(infos[node])]
    sizes = [0, *itertools.accumulate(len(tags[node]) for node in body)]
    kept = [0]
    for at in sorted(found):
        if max(images, default=0) < at < len(body) and sizes[at] - sizes[kept[-1]] >= FEWEST_NODES:
            kept.append(at)
    return kept[1:]


def _after_epilogue(body: Sequence[fx.Node], infos: NodeInfos, at: int) -> int:
    """The index after a matmul, the items of its result, and an activation that it can fuse."""
    chain = {body[at]}
    for end in range(at + 1, len(body)):
        info = infos[body[end]]
        follows = info.op in ops.ACTIVATION or info.op == nodes.ITEM or info.in_place
        if not (follows and info.first in chain):
            return end
        chain.add(info.node)
    return len(body)


def _convolves_images(info: NodeInfo) -> bool:
    gm: Any = info.node.graph.owning_module
    inner = (nodes.of(n) for each in nodes.bodies(gm, info.node).values() for n in each.graph.nodes)
    is_one = info.op in ops.CONVOLUTION and any(each.ndim > 3 for each in info.results)
    return is_one or any(map(_convolves_images, inner))


def tags_in(gm: fx.GraphModule, node: fx.Node) -> list[str]:
    """The tag of a node, and those in the subgraphs that it runs."""
    bodies = nodes.bodies(gm, node).values()
    inner = (tag for each in bodies for n in each.graph.nodes for tag in tags_in(each, n))
    return [tag_of(node), *inner]
