"""Writing an AOTInductor package."""

import contextlib
from typing import Any

import torch


def freezing() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import config

    return config.patch(freezing=True)


def write_package(
    program: torch.export.ExportedProgram, path: str, settings: dict[str, Any]
) -> str:
    from torch._inductor import aoti_compile_and_package

    return aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
