"""Pass ``enable_gqa`` in place of keys and values whose heads the program repeats.

Only flash attention and cuDNN take grouped queries on a GPU. Where neither can run, SDPA would
fall back to its math kernel, so the repeat stays.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from amp_fx import compat
from amp_fx.compat.attention import selects_sdpa_kernels
from amp_fx.passes.canonical import causal_masks
from amp_fx.passes.context import Context
from amp_fx.passes.graph import aliasing, autocast, editing, examples, form_rules, nodes, saturation
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.passes.plan import Plan
from amp_fx.policy import formats, ops

_OPERANDS = ((1, "key"), (2, "value"))
_NOTE = "enable_gqa replaces its repeated keys and values"
_KEEP_THE_ORDER = ("getitem", "slice", "unsqueeze", "view", "reshape", "flatten", "contiguous")
_BROADCASTS = ("expand", "broadcast_to", "repeat")
_MOST_STEPS = 12  # from SDPA back to the keys. A bound keeps the search linear.
# What PyTorch's flash attention runs on. Only GPUs with much shared memory train any head size.
_FLASH_GPUS, _LARGE_GPUS = range(80, 122), (80, 90, 100, 103)
_MAX_HEAD_DIM, _MAX_TRAINED_HEAD_DIM, _ALIGNMENT = 256, 192, 8
_TASKS_PER_THREAD = 8  # with this many, an uneven split among a CPU's threads costs little


class _Repeat(NamedTuple):
    source: fx.Node
    order: list[int]  # the permutation that gives `source` the dimensions of SDPA
    steps: list[fx.Node]  # the nodes from SDPA's argument back to `source`, without it

    @property
    def heads(self) -> Any:
        return tensor(self.source).shape[self.order[1]]


def flash_is_enabled(gm: fx.GraphModule) -> bool:
    """Whether SDPA is free to choose flash attention, in a graph and in all its bodies."""
    graphs = (each.graph for each in gm.modules() if isinstance(each, fx.GraphModule))
    selects = any(selects_sdpa_kernels(node) for graph in graphs for node in graph.nodes)
    return torch.backends.cuda.flash_sdp_enabled() and not selects  # the CPU obeys this flag too


def group(gm: fx.GraphModule, infos: NodeInfos, context: Context) -> dict[fx.Node, int]:
    """Rewrite each SDPA that a fused kernel can then run. Returns the size of each one's groups."""
    # Under other backends SDPA chooses its kernel at each call, by flags that may have changed.
    if context.options.planned.inner != "inductor":
        return {}
    scopes, barriers = autocast.track(gm.graph, context.scope), aliasing.barriers(infos)
    stretch, count, grouped = {}, 0, {}
    for node, info in infos.items():
        stretch[node] = count = count + (node in barriers)
        if examples.OURS in node.meta or not causal_masks.may_rewrite(info, scopes[node], context):
            continue
        key, value = (_find(info.argument(*where), info, infos) for where in _OPERANDS)
        if key is None or value is None or not _has_kernel(info, key, context):
            continue
        heads = tensor(info.argument(1, "key")).shape[1], key.heads, value.heads
        is_undisturbed = stretch[key.steps[-1]] == stretch[value.steps[-1]] == count
        if is_undisturbed and all(isinstance(n, int) for n in heads) and heads[1] == heads[2]:
            _rewrite(gm, info, key, value)
            grouped[node] = heads[0] // heads[1]
    return grouped


def in_float32(
    grouped: dict[fx.Node, int], infos: NodeInfos, plan: Plan, context: Context
) -> dict[fx.Node, int]:
    """The grouped nodes that a GPU is to run in float32, and so cannot. The others get a note."""
    others = {}
    for (node, info), decision in zip(infos.items(), plan.decisions, strict=True):
        if node in grouped and info.device is not None:
            if decision.dtype in formats.HALF or context.runs_on_cpu(info.device):
                causal_masks.note(node, _NOTE)
            else:
                others[node] = grouped[node]
    return others


def repeat_again(gm: fx.GraphModule, grouped: dict[fx.Node, int]) -> None:
    """Repeat the keys and values of these nodes after all."""
    for node, size in grouped.items():
        with editing.inserting(gm, node) as new:
            for where in _OPERANDS:
                repeated = new.proxy(nodes.argument(node, *where)).repeat_interleave(size, 1)
                editing.set_argument(node, *where, repeated.node)
        node.update_kwarg("enable_gqa", False)


def _rewrite(gm: fx.GraphModule, info: NodeInfo, key: _Repeat, value: _Repeat) -> None:
    with torch.set_grad_enabled(info.differentiable), editing.inserting(gm, info.node) as new:
        for where, (source, order, _) in zip(_OPERANDS, (key, value), strict=True):
            operand = new.proxy(source)
            operand = operand if order == sorted(order) else operand.permute(order)
            if not compat.known_equal(tensor(source).stride(order[-1]), 1):
                operand = operand.contiguous()
            editing.set_argument(info.node, *where, operand.node)
    info.node.update_kwarg("enable_gqa", True)
    steps = {*key.steps, *value.steps}
    editing.erase_export_checks(steps)
    editing.erase_unused([key.steps[0], value.steps[0]], steps.__contains__)


def _find(node: fx.Node, attention: NodeInfo, infos: NodeInfos) -> _Repeat | None:
    """Follow an operand back through transposes, to an op that repeats each of its heads."""
    order, steps = [0, 1, 2, 3], list[fx.Node]()

    def step() -> fx.Node | None:
        """The input of `node`, if only SDPA reads its values. A hook or an output would show."""
        first, reader = infos[node].first, steps[-1] if steps else attention.node
        others = (user for user in nodes.readers(node) if user is not reader)
        if infos[node].in_place or tensor(first) is None or len(steps) == _MOST_STEPS:
            return None
        is_private = all(user in infos and infos[user].op in ops.METADATA for user in others)
        return first if is_private and tensor(first).dtype == tensor(node).dtype else None

    if tensor(node).dim() != len(order):
        return None
    dim, is_repeated = 1, False
    while node in infos and not (is_repeated and tensor(node).dim() == len(order)):
        if (first := step()) is None:
            return None
        info, old, new = infos[node], tensor(first).shape, tensor(node).shape
        if len(old) == len(new) == len(order) and (moved := form_rules.permutation(info)):
            order = [moved[each] for each in order]
            dim = order[1]
        elif not is_repeated and _repeats_heads(info, dim):
            is_repeated = True
        elif not _keeps_the_order(info) or not _fits(old, new, dim, is_repeated):
            return None
        steps.append(node)
        node = first
    # Backward reads the source in place of a copy, so the graph must not write to it.
    if not is_repeated or (attention.differentiable and compat.was_written(tensor(node))):
        return None
    return _Repeat(node, order, steps)


def _repeats_heads(info: NodeInfo, dim: int) -> bool:
    """Whether a node repeats each head in turn. The heads are dimension `dim`."""
    old, new = tensor(info.first).shape, tensor(info.node).shape
    if info.op == "repeat_interleave":
        given = info.argument(2, "dim")
        is_even = isinstance(info.argument(1, "repeats"), int) and len(new) == 4
        return is_even and given in (dim, dim - len(new))
    dim += len(new) - 4  # five dimensions have the copies next to the heads
    return (
        info.op in _BROADCASTS
        and compat.same_shape(old, (*new[:dim], 1, *new[dim + 1 :]))
        and not compat.known_equal(new[dim], 1)
    )


def _keeps_the_order(info: NodeInfo) -> bool:
    """Whether a node keeps the order of the elements that it keeps."""
    is_cast = info.op in ops.CAST and tensor(info.first).device == tensor(info.node).device
    return is_cast or info.op in (*_KEEP_THE_ORDER, "clone")


def _fits(old: Any, new: Any, dim: int, is_repeated: bool) -> bool:
    """Whether two shapes are equal, or differ as the steps around an ``expand`` of heads do."""
    if compat.same_shape(old, new):
        return True
    four, five = (old, new) if is_repeated else (new, old)
    if (len(four), len(five)) != (4, 5):
        return False
    return compat.same_shape(four, (*five[:dim], five[dim] * five[dim + 1], *five[dim + 2 :]))


def _has_kernel(info: NodeInfo, key: _Repeat, context: Context) -> bool:
    """Whether a fused kernel takes grouped queries here, and is no slower for them."""
    assert info.device is not None
    q, k, v = (tensor(info.argument(*where)) for where in ((0, "query"), *_OPERANDS))
    if not compat.same_shape(k.shape, v.shape) or not compat.same_shape(q.shape[:-2], k.shape[:-2]):
        return False
    if context.runs_on_cpu(info.device):
        # The stock backward gives each thread whole key heads, so too few would leave threads idle.
        batch, threads = q.shape[0] if isinstance(q.shape[0], int) else 1, torch.get_num_threads()
        tasks = batch * (compat.size_hint(key.heads) or 1)
        is_balanced = tasks % threads == 0 or tasks >= _TASKS_PER_THREAD * threads
        has_fill = info.node.meta.get(saturation.REPLACES_KEY)  # see `masks.without_leaks`
        return (is_balanced or not info.differentiable) and not has_fill
    generation, head_dim = context.target(info.device).generation, q.shape[-1]
    is_large = generation in _LARGE_GPUS or not info.differentiable
    return (
        generation in _FLASH_GPUS
        and (info.device.type != "cuda" or torch.backends.cuda.is_flash_attention_available())
        and info.argument(3, "attn_mask") is None
        and (not info.argument(5, "is_causal") or compat.known_equal(q.shape[2], k.shape[2]))
        and compat.known_true(head_dim <= (_MAX_HEAD_DIM if is_large else _MAX_TRAINED_HEAD_DIM))
        and compat.known_equal(head_dim % _ALIGNMENT, 0)
        and compat.known_equal(q.stride(-1), 1)
    )
