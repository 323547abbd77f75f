"""Private APIs of modules and FX graphs."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import fx, nn

_GRAPH_STATE = {"_graph", "_code", "_lineno_map", "_prologue_start", "forward"}
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PART = "amp_fx_part"  # on the class of a module that ``amp_fx.compile`` has set up
CONVOLUTION_LAYER = nn.modules.conv._ConvNd


def has_hooks(module: nn.Module) -> bool:
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in module.modules()
    )


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the children by name. Unlike ``named_children``, it repeats a shared child."""
    return module._modules


def wrapped_child(module: nn.Module) -> str | None:
    """Return the child's name if `module` only wraps another (compile, DDP, checkpointing)."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return next((name for name in WRAPPER_NAMES if name in module._modules), None)


def is_compiled(module: nn.Module) -> bool:
    is_wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return is_wrapped or hasattr(type(module), PART)


def is_parametrized(module: nn.Module) -> bool:
    """Whether `module` has parametrizations. It may be empty, as it is during unpickling."""
    return "parametrizations" in vars(module).get("_modules", ())


def is_fsdp_managed(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def clone_graph_module(gm: fx.GraphModule) -> fx.GraphModule:
    """Copy the graphs of `gm`. The copy shares its parameters, buffers and layers."""
    clone = fx.GraphModule(nn.Module(), fx.Graph(), type(gm).__name__)
    for key, value in vars(gm).items():
        if key not in _GRAPH_STATE:
            vars(clone)[key] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for name, child in gm._modules.items():
        if isinstance(child, fx.GraphModule):
            clone._modules[name] = clone_graph_module(child)
    graph = copy.deepcopy(gm.graph)
    for old, new in zip(gm.graph.nodes, graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    clone.graph = graph
    return clone


def import_lines(names: Mapping[str, Any]) -> list[str]:
    """Return the import statements that give generated code its globals."""
    from torch.fx.graph_module import _format_import_statement
    from torch.package import sys_importer

    lines = []
    for name, value in names.items():
        try:
            lines.append(_format_import_statement(name, value, sys_importer))
        except Exception:  # a closure or a lambda has no name to import
            lines.append(f"# {name} cannot be imported")
    return lines
