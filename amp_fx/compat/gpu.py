"""What the GPU kernels and passes need of torch's and Triton's internals.

Inductor and Triton are imported on first use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from amp_fx.compat.inductor import real_tensors

SCALED_MM = torch.ops.aten._scaled_mm.default


def is_real(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is real, and not a fake or meta tensor of a trace."""
    return not (tensor.is_meta or is_fake(tensor))


def realized(matrix: torch.Tensor) -> torch.Tensor:
    """Return `matrix` contiguous and realized, or Inductor recomputes it for each extern kernel."""
    if is_real(matrix):
        return matrix.contiguous()
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(matrix.contiguous(), (matrix.shape[1], 1))


def triton_is_interpreted() -> bool:
    """Whether something has redirected Triton's launches, as an interpreter for tests does."""
    from triton.runtime.jit import JITFunction

    return JITFunction.run.__module__ != JITFunction.__module__


def nvidia_shared_memory(device: torch.device) -> int:
    """Return the bytes that one program may use on an NVIDIA GPU, or 0 for any other device."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return 0
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    row_scales: torch.Tensor,
    column_scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    use_fast_accum: bool,
) -> torch.Tensor:
    """Multiply fp8 matrices with row-wise scales. `a` is row-major and `b` is column-major."""
    if a.device.type != "cpu":
        return SCALED_MM(a, b, row_scales, column_scales, bias, None, dtype, use_fast_accum)
    # A GPU scales the sum. The CPU scales the operands, where an infinite scale would give NaN,
    # and in torch 2.11 it takes no row scales.
    one = row_scales.new_ones(())
    result = SCALED_MM(a, b, one, one, None, None, torch.float32) * column_scales * row_scales
    return (result if bias is None else result + bias).to(dtype)


def fp8_writes_float32(operand: torch.Tensor) -> bool:
    """Whether `scaled_mm` can return float32 on the device of `operand`.

    With row-wise scales, torch 2.11 leaves that to cuBLAS, which has it on sm_90 from CUDA 12.9.
    """
    if not operand.is_cuda:
        return True
    is_recent = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    return is_recent and torch.cuda.get_device_capability(operand.device) == (9, 0)


def int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply int8 matrices exactly, into int32."""
    if a.device.type == "cpu" and _cpu_saturates():
        return (a.double() @ b.double()).int()
    return torch._int_mm(a, b)


@functools.cache
def _cpu_saturates() -> bool:
    """Whether the CPU's int8 matmul saturates. Without VNNI, oneDNN adds pairs in 16 bits."""
    with real_tensors():
        full = torch.full((64, 256), 127, dtype=torch.int8, device="cpu")
        return bool((torch._int_mm(full, full.T) != 256 * 127**2).any())


def spin(seconds: float) -> None:
    """Queue a kernel that lasts at least about this long, on a GPU of up to 2.5 GHz."""
    torch.cuda._sleep(int(seconds * 2.5e9))


def compiled_alone(
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], max_autotune: bool
) -> Any:
    """Compile `function` with Inductor alone, since Dynamo is in the middle of another compile."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    gm = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*inputs)
    for node in gm.graph.nodes:
        node.meta.clear()  # these values belong to a fake mode that the compile does not use
    settings = {"triton.cudagraphs": False, "coordinate_descent_tuning": max_autotune}
    settings["max_autotune"] = max_autotune
    # A backward pass that is compiled on first use collides with the outer compile's metrics.
    with config.patch(force_non_lazy_backward_lowering=True):
        return compile_fx(gm, list(inputs), config_patches=settings)


def float32_mm() -> Any:
    """Return an op for ``mm(a, b, torch.float32)`` that Inductor's settings allow, or None."""
    from torch._inductor import config, utils

    # The op has one kernel, cuBLAS's, which the C++ wrapper of some versions cannot call.
    if config.cpp_wrapper or config.triton.native_matmul or not utils.use_aten_gemm_kernels():
        return None
    if config.emulate_precision_casts:  # the user wants every cast that was traced
        return None
    if config.max_autotune or config.max_autotune_gemm:
        return _tuned_float32_mm()
    return torch.ops.aten.mm.dtype


@functools.cache
def _tuned_float32_mm() -> Any:
    """Define an op that autotunes among Inductor's matmul templates, which ``out_dtype`` disables.

    A template stores its float32 accumulator in the result's dtype. All candidates therefore have
    the same precision, and autotuning decides only the speed.
    """
    from torch._inductor import lowering, select_algorithm, utils
    from torch._inductor.kernel import mm
    from torch._inductor.virtualized import V

    @torch.library.custom_op("amp_fx::tuned_float32_mm", mutates_args=())
    def matmul(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.mm(a, b, out_dtype=dtype)

    matmul.register_fake(lambda a, b, dtype: a.new_empty(a.shape[0], b.shape[1], dtype=dtype))
    op = torch.ops.amp_fx.tuned_float32_mm.default

    def lower(a: Any, b: Any, dtype: torch.dtype) -> Any:
        *_, layout, a, b = mm.mm_args(a, b, out_dtype=dtype)
        inputs = mm.MMKernelInputs([a, b], out_dtype=dtype)
        templates: list[Any] = [mm.aten_mm_dtype]
        if mm._is_static_problem(layout)[1] and utils.use_triton_template(layout):
            templates.append(mm.mm_template)
        overrides = {mm.aten_mm_dtype.uid: {"out_dtype": dtype}}
        choices = V.choices.get_template_configs(inputs, templates, "mm", kwarg_overrides=overrides)
        best = select_algorithm.autotune_select_algorithm("mm", choices, inputs.nodes(), layout)
        return best[0] if isinstance(best, tuple) else best  # a tuple in later versions

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(op)
    return op
