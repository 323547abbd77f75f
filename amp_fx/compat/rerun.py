"""Running a graph once more beside its compiled form, and making Dynamo compile it again."""

import contextlib
from collections.abc import Iterator
from types import CodeType

import torch
from torch import fx

from amp_fx.compat.modules import clone_graph_module
from amp_fx.compat.tensors import FakeTensor


def restore_graph(gm: fx.GraphModule, source: fx.GraphModule) -> None:
    """Give `gm` copies of the graphs of `source`, in place of its own."""
    clone = clone_graph_module(source)
    gm._modules.clear()
    gm._modules.update(clone._modules)
    gm.graph = clone.graph


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def saved_tensors_are_hooked() -> bool:
    """Whether this call may be inside a checkpoint, which must recompute with the same graph."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide real ops from the user's function modes, and from a compile that is in progress."""
    with torch._guards.tracing(None), torch._C.DisableTorchFunction():
        yield


def may_recompile(code: CodeType) -> bool:
    """Whether one more compile of `code` will not raise, wait for other ranks or be refused."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo import config, eval_frame

    return (
        eval_frame._stance.stance == "default"
        and not (config.error_on_recompile or config.enable_compiler_collectives)
        and len(_debug_get_cache_entry_list(code)) + 1 < config.recompile_limit
    )
