"""Give a module parameters and hooks that can be changed in place of its own."""

import copy
from collections.abc import Callable

from torch import nn

_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")


def replace_parameters(module: nn.Module, replaced: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Rebind attributes of `module`, and write to none of the containers that it had."""
    state = vars(module)
    state["_parameters"] = {
        name: replaced(value) if type(value) is nn.Parameter else value
        for name, value in module._parameters.items()
    }
    state.update({name: copy.copy(state[name]) for name in _HOOKS})
    if isinstance(module, nn.RNNBase):  # it lists its parameters a second time
        module._init_flat_weights()
