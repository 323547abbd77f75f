"""An inner backend that has Inductor generate its H100 code, and runs that on CPU tensors.

AOTAutograd traces on the CPU, so the partitioner and the choice of attention kernel see "cpu".
Matmuls and attention run as the CPU's library kernels; the generated kernels are interpreted.
"""

import copy
from types import SimpleNamespace

import torch
import triton
from torch._dynamo import device_interface
from torch._guards import detect_fake_mode
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)
TARGET = GPUTarget("cuda", 90, 32)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
)
ON_THE_CPU = {
    "empty_strided_cuda(": "empty_strided_cpu(",
    "with torch.cuda._DeviceGuard(0):": "if True:",
    "torch.cuda.set_device(0)": "pass",
}
kernels = []  # every generated kernel, in order


def install():
    """torch.cuda.is_available() stays False, or FakeTensorMode would open a real context."""
    cuda = device_interface.CudaInterface
    torch.cuda.get_device_properties = lambda device=None: H100
    cuda.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    cuda.is_available = cuda.is_bf16_supported = staticmethod(lambda *args, **kwargs: True)
    device_interface.caching_worker_device_properties["cuda"] = [H100]
    device_interface.caching_worker_current_devices["cuda"] = 0
    torch.utils._triton.has_triton.cache_clear()
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: TARGET))
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = lambda self, *args, **kwargs: kernels.append(self)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.joint_graph_constant_folding = False  # it would allocate on the GPU
    # Otherwise a later run on the CPU is served this CUDA code.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False


def moved_to_cuda(gm, inputs):
    gm = copy.deepcopy(gm)
    for node in gm.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: CUDA if isinstance(arg, torch.device) else arg
        )
    gm.recompile()
    with detect_fake_mode(inputs):
        return gm, [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=CUDA) for t in inputs
        ]


def compile_one(gm, inputs, **kwargs):
    compiled = compile_fx_inner(*moved_to_cuda(gm, inputs), **kwargs)
    source, known = compiled.source_code, len(kernels)
    for old, new in ON_THE_CPU.items():
        source = source.replace(old, new)
    compiled.current_callable = PyCodeCache.load(source).call
    del kernels[known:]  # loading the source defines them again
    return compiled


def backend(gm, inputs):
    return compile_fx(gm, inputs, inner_compile=compile_one)
