"""An AOTInductor package that calls amp_fx's kernels."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from amp_fx import compat
from amp_fx.errors import OptionError
from amp_fx.inner import Inner
from amp_fx.observe import check
from amp_fx.options import Options
from amp_fx.passes.graph import examples


def package(
    model: nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> str:
    """Export a model for inference with frozen weights, and compile it to an AOTInductor package.

    The process that loads the package must have run ``import amp_fx``.

    Args:
        model: The model. It is not changed.
        args: Example inputs, as for ``torch.export.export``. The result is checked on them, so
            give real data.
        path: The file to write. It must end in ``.pt2``.
        dynamic_shapes: As for ``torch.export.export``.
        **options: The backend's options. `inner` must be Inductor.

    Returns:
        The path of the package.
    """
    parsed = Options.parse(options)
    if not isinstance(model, nn.Module):
        raise OptionError(f"package needs a torch.nn.Module, not {type(model).__name__}.")
    if parsed.inner != "inductor" or Path(path).suffix != ".pt2":
        raise OptionError(
            "package needs Inductor as the inner backend, and a path that ends in .pt2."
        )
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    with torch.no_grad(), compat.freezing():
        gm: Any = torch.export.export(model, args, dynamic_shapes=dynamic_shapes).module()
        examples.ensure(gm, args)
        plan = check.rewrite_and_warn(gm, args, parsed)
        inner = Inner(gm, compat.pytree.tree_leaves(args), parsed, plan)
        settings = compat.settings_of(inner.compiler)
        lowered = torch.export.export(gm, args, dynamic_shapes=dynamic_shapes)
        return compat.write_package(lowered, os.fspath(path), settings)
