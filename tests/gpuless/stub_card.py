"""Real ``torch.cuda`` tensors on a card that runs no kernel.

Import this before torch, in a process of its own. Dynamo, CUDA autocast, SDPA's choice of kernel,
the partitioner and Inductor then take their CUDA branches. Values are garbage, so this shows what
would run, and never how fast or how well. ``STUB_SM`` picks the compute capability.
"""

import ctypes
import dataclasses
import gc
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

assert "torch" not in sys.modules, "the stub runtime must be loaded before torch"
_FOLDER = tempfile.TemporaryDirectory()
_LAUNCH = re.compile(r"(\w+)\.run\(|extern_kernels\.(\w+)\(|torch\.ops\.(\w+\.\w+)\.\w+\(")


def _load_runtime():
    torch_home, triton_home = (
        Path(importlib.util.find_spec(name).origin).parent for name in ("torch", "triton")
    )
    source, build = Path(__file__).with_name("stub_runtime.c"), Path(_FOLDER.name)
    needed = subprocess.check_output(["nm", "-Du", torch_home / "lib/libtorch_cuda.so"], text=True)
    calls = set(re.findall(r"\bcublas\w+", needed)) - set(re.findall(r"\w+", source.read_text()))
    (build / "cublas_calls.inc").write_text("\n".join(f"SUCCEEDS({name})" for name in calls))
    headers = [
        build,
        torch_home.parent / "nvidia/cu13/include",
        triton_home / "backends/nvidia/include",
    ]
    flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", *(f"-I{at}" for at in headers)]
    subprocess.run(["gcc", *flags, source, "-o", build / "libcuda.so.1"], check=True)
    ctypes.CDLL(build / "libcuda.so.1", ctypes.RTLD_GLOBAL)


for _name in ("TORCHINDUCTOR_CACHE_DIR", "AMP_FX_CACHE_DIR", "TRITON_CACHE_DIR"):
    os.environ[_name] = f"{_FOLDER.name}/{_name}"  # a real run must never be served this code
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
_load_runtime()

import torch  # noqa: E402


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One graph that Inductor compiled."""

    is_backward: bool
    code: str
    moved: int  # Inductor's static estimate of the bytes that all its kernels read and write
    made: int  # the bytes of the results that it makes, which include what backward keeps

    @property
    def launches(self):
        body = self.code.partition("def call(")[2].partition("def benchmark_")[0]
        return ["".join(found) for found in _LAUNCH.findall(re.sub(r"(?m)^\s*#.*", "", body))]


@dataclasses.dataclass(frozen=True)
class Step:
    graphs: list[Compiled]

    @property
    def launches(self):
        return [name for graph in self.graphs for name in graph.launches]

    @property
    def moved(self):
        return sum(graph.moved for graph in self.graphs)

    @property
    def kept(self):
        return sum(graph.made for graph in self.graphs if not graph.is_backward)


_compiled = []
_runs_wrappers = False


def measure(step):
    """What one call of `step`, which compiles something, would launch, move and keep."""
    torch.compiler.reset()
    _compiled.clear()
    step()
    return Step(list(_compiled))


def measure_peak(step):
    """`measure`, and the most bytes that a second call holds above what was held before it.

    Inductor's wrappers really run here, with their Triton launches skipped, so CUDA's caching
    allocator sees each allocation and each free. Libraries' workspaces are missing. cuDNN and
    row-wise fp8 matmuls ask the GPU for more than the stub can answer, and do not run.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from triton.runtime.jit import JITFunction

    attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with (
        mock.patch.dict(globals(), _runs_wrappers=True),
        mock.patch.object(CachingAutotuner, "run", _skip),
        mock.patch.object(JITFunction, "run", _skip),
        sdpa_kernel(attention),
    ):
        found = measure(step)
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return found, torch.cuda.max_memory_allocated() - before


def _skip(*args, **kwargs):
    pass


def _hint(size):
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _blank(value):
    if not torch.is_tensor(value):
        return _hint(value)
    shape, strides = [*map(_hint, value.shape)], [*map(_hint, value.stride())]
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


def _install():
    import sympy
    import triton
    from torch._inductor import compile_fx, config, ir, scheduler
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", int(os.environ.get("STUB_SM", 90)), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda._raw_device_count_nvml = lambda: -1
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.precompile = lambda *args, **kwargs: None
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.shape_padding = False  # it times real matmuls
    config.joint_graph_constant_folding = False  # it would read garbage from the card
    config.compile_threads = 1
    codegen, compile_graph, moved = GraphLowering.codegen, compile_fx._compile_fx_inner, []

    def counting(self):
        result = codegen(self)
        # Inductor counts what a kernel of ours writes as read too.
        ours = [op for op in self.operations if isinstance(op, ir.UserDefinedTritonKernel)]
        written = [buffer for op in ours for buffer in op.mutable_args]
        twice = sum(buffer.get_numel() * buffer.get_dtype().itemsize for buffer in written)
        hints = self.sizevars.shape_env.backed_var_to_val
        # It also counts at most 1e9 elements of each buffer of a fused or an extern node.
        uncounted = sum(
            self.get_numel(name) * self.get_dtype(name).itemsize - size
            for node in self.scheduler.nodes
            if not isinstance(node, scheduler.SchedulerNode)
            for name, size in node.get_read_write_buffer_accesses(True, True).items()
            if size and size % 10**9 == 0 and size // 10**9 == self.get_dtype(name).itemsize
        )
        moved.append(int(self.count_bytes()[0]) + int(sympy.S(uncounted - twice).xreplace(hints)))
        return result

    def recording(gm, inputs, **options):
        nodes = gm.graph.output_node().args[0]
        values = [getattr(node, "meta", {}).get("val") for node in nodes]
        given = (node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder"))
        old, new = (
            {t.untyped_storage()._cdata: t.untyped_storage() for t in each if torch.is_tensor(t)}
            for each in (given, values)
        )
        made = sum(_hint(new[key].nbytes()) for key in new.keys() - old.keys())
        result = compile_graph(gm, inputs, **options)
        is_backward = options.get("is_backward", False)
        _compiled.append(Compiled(is_backward, result.source_code, moved.pop(), made))
        if not _runs_wrappers:
            result.current_callable = lambda args: [*map(_blank, values)]
        return result

    GraphLowering.codegen, compile_fx._compile_fx_inner = counting, recording


_install()
