"""Compile kernels for GPUs that are not there, and read what they would use."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from amp_fx.compat import gpu

# Each with the shared memory that one program may use, and its matrix instruction.
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166912, "mma.sync"),
    "sm_90": (GPUTarget("cuda", 90, 32), 232448, "wgmma.mma_async"),
    "sm_100": (GPUTarget("cuda", 100, 32), 232448, "tcgen05.mma"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65536, "v_mfma"),
}
_ONLY_FOR_FP8 = {"sm_89": (GPUTarget("cuda", 89, 32), 101376, "mma.sync")}
ALL_CARDS = CARDS | _ONLY_FOR_FP8


@dataclasses.dataclass(frozen=True)
class Built:
    name: str
    is_default: bool
    config: str
    shared_memory: int
    registers: int
    spills: int  # bytes on NVIDIA, registers on AMD
    uses_matrix_instruction: bool


def build(card, program, *, every_config=False):
    """Compile each kernel that `program` launches on CPU tensors, specialized as the JIT would."""
    target, shared_memory, instruction = ALL_CARDS[card]
    built, stock_run = [], JITFunction.run

    def compile_only(kernel, configs, programs, *args, **constants):
        for config in configs if every_config else configs[:1]:
            options = dict(config.blocks, num_warps=config.warps, num_stages=config.stages)
            binary = stock_run(kernel, *args, grid=(1,), warmup=True, **constants, **options)
            code = binary.asm["amdgcn" if target.backend == "hip" else "ptx"]
            facts = (binary.metadata.shared, *registers_and_spills(binary), instruction in code)
            built.append(Built(kernel.__name__, config is configs[0], str(config), *facts))

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: card,  # the JIT keeps one compiler for each device
        get_current_stream=lambda device: 0,
    )
    room = shared_memory if target.backend == "cuda" else 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(gpu, "nvidia_shared_memory", lambda device: room))
        for module in ("flash", "norms", "fp8", "saturated_rows"):
            stack.enter_context(mock.patch(f"amp_fx.triton_kernels.{module}.launch", compile_only))
        program()
    return built


def registers_and_spills(binary):
    if "amdgcn" in binary.asm:
        fields = ("vgpr_count", "vgpr_spill_count")
        return [int(re.search(rf"\.{name}:\s+(\d+)", binary.asm["amdgcn"])[1]) for name in fields]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    return [int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")]
