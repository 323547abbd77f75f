"""Match SDPA for the Triton kernel, with the casts around it that the kernel can absorb."""

import operator
from typing import Any

import torch
from torch import fx

from amp_fx.passes.apply import masks
from amp_fx.passes.gpu.reading import ATTENTION, Match, Reader
from amp_fx.passes.graph import nodes
from amp_fx.passes.graph.examples import tensor
from amp_fx.passes.graph.nodes import first_input
from amp_fx.policy import Role, formats, ops


def match(node: fx.Node, reader: Reader) -> Match | None:
    if reader.op(node) != "scaled_dot_product_attention":
        return None
    arguments: dict[str, Any] = dict.fromkeys(("q", "k", "v", "attn_mask"))
    arguments |= {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    arguments |= dict.fromkeys(("compute_dtype", "out_dtype", "fill"))
    found = Match(ATTENTION, arguments, [node], [node], node, [])
    names = {"q": "query", "k": "key", "v": "value"}
    for position, name in enumerate(list(arguments)[:8]):
        arguments[name] = nodes.argument(node, position, names.get(name, name), arguments[name])
    if reader.plan[node].mask is not None:  # our kernel takes the float32 mask as it is
        for name, fitting in (("attn_mask", masks.STEPS), ("q", (operator.sub,))):
            while arguments[name] not in reader.infos and arguments[name].target in fitting:
                found.absorbed.append(arguments[name])
                arguments[name] = arguments[name].args[0]
    # The steps that put the traced strides back come after the new op instead.
    while reader.plan[node].relayout and len(users := list(found.inside[-1].users)) == 1:
        if users[0] in reader.infos or reader.op(users[0]) not in ("permute", "contiguous"):
            break
        found.inside.append(users[0])
    found.result = found.inside[-1]
    _choose_dtypes(found, reader)
    return found


def _choose_dtypes(found: Match, reader: Reader) -> None:
    arguments = found.arguments
    info, decision = reader.infos[found.core[0]], reader.plan[found.core[0]]
    compute = info.dtype if decision.role is Role.KEEP else decision.dtype
    if compute not in formats.HALF:
        found.refusal = "it is not planned in 16 bits"
        return
    arguments["compute_dtype"] = compute
    for name in "qkv":
        given = reader.past_upcasts(arguments[name], found.absorbed)
        # Inductor fuses a cast into the pointwise op before it, which then writes half the bytes.
        if reader.is_cast(given) and tensor(given).dtype == compute and reader.can_bypass(given):
            made_by = reader.base(first_input(given))
            if not made_by.op.startswith("call") or reader.op(made_by) in ops.MATRIX:
                found.absorbed.append(given)
                given = first_input(given)
        arguments[name] = given
    users = nodes.readers(found.result)
    if len(users) == 1 and reader.is_cast(users[0]) and reader.can_bypass(users[0]):
        is_returned = all(user.op == "output" for user in reader.final_readers(users[0]))
        if is_returned and tensor(users[0]).dtype == torch.float32:
            found.inside.append(users[0])
            found.result = users[0]
    arguments["out_dtype"] = tensor(found.result).dtype
