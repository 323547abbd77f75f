"""Writing an AOTInductor package."""

import contextlib
from typing import Any

import torch


def freezing() -> contextlib.AbstractContextManager[Any]:
    return torch._inductor.config.patch(freezing=True)


def write_package(
    program: torch.export.ExportedProgram, path: str, settings: dict[str, Any]
) -> str:
    return torch._inductor.aoti_compile_and_package(
        program, package_path=path, inductor_configs=settings
    )
