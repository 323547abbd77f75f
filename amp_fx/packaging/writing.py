"""The public `package`."""

import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import fx, nn

from amp_fx import atomic, compat
from amp_fx.compat import aoti
from amp_fx.cpu_kernels import library
from amp_fx.custom_ops import experts
from amp_fx.errors import OptionError
from amp_fx.inner import Inner
from amp_fx.observe import calls, check
from amp_fx.options import Options
from amp_fx.packaging import archive, machine, outputs
from amp_fx.packaging.exporting import Call
from amp_fx.passes.graph import examples
from amp_fx.policy import ops


def package(
    model: nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> str:
    """Compile a model for inference to a file that `load` runs without a compiler.

    The file is an AOTInductor package. It holds the frozen weights, Inductor's code and amp_fx's
    kernels, built for this machine's instructions and this version of torch.

    Args:
        model: The model. It is not changed. If amp_fx has compiled it, those options apply too.
        args: Example inputs, as for ``torch.export.export``. The result is checked on them, so
            give real data.
        path: The file to write. It must end in ``.pt2``. If `package` fails, it is left as it was.
        kwargs: Example keyword arguments, such as what a tokenizer returns.
        dynamic_shapes: As for ``torch.export.export``. An argument that it leaves out is static.
        **options: The backend's options. `inner` must be Inductor.

    Returns:
        The path of the package.

    Raises:
        OptionError: An argument or an option is invalid, or a package cannot hold the model's
            inputs or its result.
        PackageError: The file cannot be written.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"package needs a torch.nn.Module, not {type(model).__name__}.")
    args, kwargs = calls.checked("package", model, args, kwargs, None)
    inherited = calls.options_of(model) | {"inner": None}
    parsed = Options.parse(inherited | options)
    is_path = isinstance(path, str | os.PathLike)
    if parsed.inner != "inductor" or not is_path or Path(path).suffix != ".pt2":
        raise OptionError(
            "package needs Inductor as the inner backend, and a path that ends in .pt2."
        )
    if name := aoti.setting_that_omits_files(parsed.inductor):
        raise OptionError(f"package needs to hold the code and the weights, so it takes no {name}.")
    with (
        atomic.replacing(Path(path), archive.PackageError) as file,
        torch.inference_mode(False),
        torch.no_grad(),
        compat.freezing(),
    ):
        call = Call(compat.uncompiled(model), args, kwargs, dynamic_shapes)
        traced = call.export(call.module)
        conditions, rows = aoti.conditions(traced), aoti.embedding_rows(traced)
        gm: Any = traced.module()
        examples.ensure(gm, call.leaves)
        plan = check.rewrite_and_warn(gm, call.leaves, parsed)
        settings = compat.settings_of(Inner(gm, call.leaves, parsed, plan).compiler)
        _without_transformers(gm)
        lowered = call.export(gm)
        with tempfile.TemporaryDirectory(prefix="amp_fx_") as folder:
            aoti.write(lowered, outputs.spec_of(call.result, call.outputs), settings, folder, file)
        # Inductor's compile adds assumptions of its own.
        conditions = list(dict.fromkeys([*conditions, *aoti.conditions(lowered)]))
        _complete(file, {"inputs": call.describe(conditions, rows), "result": call.result}, lowered)
    return os.fspath(path)


def _without_transformers(gm: fx.GraphModule) -> None:
    """Replace the one op that transformers defines, its experts' matmul, in the same dtype."""
    for module in (each for each in gm.modules() if isinstance(each, fx.GraphModule)):
        for node in module.graph.nodes:
            if compat.qualified_name(node.target) in ops.GROUPED_MATMUL:
                node.args = (
                    *compat.arguments(node).values(),
                    examples.tensor(node).dtype,
                    False,
                    "",
                )
                node.target, node.kwargs = experts.OP, {}
        module.recompile()


def _complete(file: IO[bytes], manifest: dict[str, Any], program: Any) -> None:
    """Add the manifest, and the C++ kernels if the compiled model calls them."""
    with zipfile.ZipFile(file) as zipped:
        written = archive.Archive(zipped)
        called, device = (
            written.ops(),
            aoti.device_of(program, written.metadata()["AOTI_DEVICE_KEY"]),
        )
    calls_ours = not called.isdisjoint(f"amp_fx::{name}" for name in library.NATIVE)
    kernels = library.built_file() if calls_ours else None
    manifest |= {
        "machine": machine.describe(device, kernels is not None and library.available()),
        "schemas": library.NATIVE if kernels is not None else None,
    }
    archive.add(file, manifest, kernels)
