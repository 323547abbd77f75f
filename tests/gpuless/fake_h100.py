"""Have Inductor generate its H100 code, and run that on CPU tensors.

AOTAutograd traces on the CPU, so the partitioner and the choice of attention kernel see "cpu".
Matmuls and attention run as the CPU's library kernels; the generated kernels are interpreted.
"""

import copy
import dataclasses
import functools
import re
from types import SimpleNamespace

import torch
import triton
from torch._dynamo import device_interface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx as inductor
from torch._inductor import ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import extern_kernels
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
    "empty_strided_cuda(": "torch._C._dynamo.guards._empty_strided_cpu(",
    "with torch.cuda._DeviceGuard(0):": "if True:",
    "torch.cuda.set_device(0)": "pass",
}
LAUNCH = re.compile(r"(\w+)\.run\(|extern_kernels\.(\w+)\(|torch\.ops\.(\w+\.\w+)\.\w+\(")
estimates = []
kernels = []  # every kernel that has been generated, in order


@dataclasses.dataclass(frozen=True)
class Graph:
    """What Inductor made of one forward or backward graph."""

    is_backward: bool
    source: str
    kernels: dict  # by the name under which the source launches them
    bytes: int  # Inductor's own estimate, over all of its scheduler's nodes

    @property
    def launches(self):
        """The name of each Triton kernel and library call, once for each time that it runs."""
        body = self.source[self.source.index("def call(") :].partition("def benchmark_")[0]
        lines = [line for line in body.splitlines() if not line.lstrip().startswith("#")]
        return [next(filter(None, found)) for found in LAUNCH.findall("\n".join(lines))]

    @property
    def cast_only_launches(self):
        return [name for name in self.launches if only_casts(self.kernels.get(name))]


graphs = []  # every Graph, in order


def only_casts(kernel):
    """Inductor names a kernel after its origin nodes, not its work, so read its body."""
    if kernel is None or not (values := re.findall(r"tmp\d+ = (.*)", kernel.fn.src)):
        return False
    pointers = {kind for kind in kernel.triton_meta["signature"].values() if kind.startswith("*")}
    moves = all(re.match(r"tl\.load\(|tmp\d+\.to\([\w.]+\)$", value) for value in values)
    return moves and len(pointers & {"*fp32", "*bf16", "*fp16"}) > 1


def install(*, execute=True):
    """Make every Inductor compile of this process generate H100 code.

    With `execute` that code runs, for which the interpreter must be installed. Without, each graph
    returns uninitialized tensors. torch.cuda.is_available() stays False, or FakeTensorMode would
    open a real context.
    """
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
    inductor._compile_fx_inner = functools.partial(compile_one, inductor._compile_fx_inner, execute)
    extern_kernels.mm_dtype = float32_mm
    GraphLowering.codegen = counting(GraphLowering.codegen)


def counting(codegen):
    def generate(lowering):
        code = codegen(lowering)
        # Inductor counts what a kernel of ours writes as read too.
        ours = [op for op in lowering.operations if isinstance(op, ir.UserDefinedTritonKernel)]
        written = [buffer for op in ours for buffer in op.mutable_args]
        twice = sum(buffer.get_numel() * buffer.get_dtype().itemsize for buffer in written)
        estimates.append(lowering.count_bytes()[0] - int(twice))
        return code

    return generate


def float32_mm(a, b, *, out_dtype, out):
    """The CPU has no such kernel. Products of 16-bit numbers are exact in float32."""
    return torch.mm(a.to(out_dtype), b.to(out_dtype), out=out)


def moved_to_cuda(gm, inputs):
    gm = copy.deepcopy(gm)
    for node in gm.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: CUDA if isinstance(arg, torch.device) else arg
        )
    gm.recompile()
    with detect_fake_mode(inputs):
        return gm, [empty_like(t, CUDA) if torch.is_tensor(t) else t for t in inputs]


def empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def compile_one(stock_compile, execute, gm, inputs, **kwargs):
    results = [getattr(node, "meta", {}).get("val") for node in gm.graph.output_node().args[0]]
    compiled = stock_compile(*moved_to_cuda(gm, inputs), **kwargs)
    source, known = compiled.source_code, len(kernels)
    for old, new in ON_THE_CPU.items():
        source = source.replace(old, new)
    module = PyCodeCache.load(source)
    del kernels[known:]  # loading the source defines them again
    defined = {name: k for name, k in vars(module).items() if isinstance(k, CachingAutotuner)}
    graphs.append(Graph(kwargs.get("is_backward", False), source, defined, estimates.pop()))

    def allocate(args):
        return [empty_like(t, "cpu") if torch.is_tensor(t) else t for t in results]

    compiled.current_callable = module.call if execute else allocate
    return compiled
