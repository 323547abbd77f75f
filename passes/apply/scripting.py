"""Keep a rewritten symbolic_trace graph acceptable to ``torch.jit.script``."""

import inspect

import torch
from torch import fx, nn

from amp_fx import compat
from amp_fx.passes.graph import examples, nodes

_PRESENT = "amp_fx_present"


def present(tensor: torch.Tensor | None) -> torch.Tensor:
    """Unwrap an optional tensor. Saved graphs import this function by its name."""
    assert tensor is not None
    return tensor


class Present(nn.Module):
    """`present` as a module, because ``to_folder`` saves modules but imports no function."""

    def forward(self, tensor: torch.Tensor | None) -> torch.Tensor:
        return present(tensor)


def make_scriptable(gm: fx.GraphModule) -> None:
    """Edit a rewritten graph so that TorchScript can compile it."""
    # TorchScript reads `aten.transpose` but not `aten.transpose.int`.
    for node in gm.graph.nodes:
        inlined = nodes.ORIGINS_KEY in node.meta and examples.OURS in node.meta
        if inlined and isinstance(node.target, compat.OpOverload):
            node.target = node.target.overloadpacket
    # It takes a convolution's bias as Optional, as declared, and refuses to cast that.
    for weight in gm.graph.find_nodes(op="get_attr"):
        path, _, name = str(weight.target).rpartition(".")
        owner = type(gm.get_submodule(path))
        declared = (inspect.get_annotations(base).get(name) for base in owner.__mro__)
        casts = [user for user in weight.users if user.op == "call_method"]
        if casts and examples.OURS in weight.meta and torch.Tensor | None in declared:
            gm.add_submodule(_PRESENT, Present())
            with gm.graph.inserting_after(weight):
                unwrapped = gm.graph.call_module(_PRESENT, (weight,))
            unwrapped.meta[examples.OURS] = examples.value_of(weight)
            for cast in casts:
                cast.replace_input_with(weight, unwrapped)
    gm.recompile()
