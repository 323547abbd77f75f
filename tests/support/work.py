"""How much of a program's matrix work really runs in 16 bits."""

from torch import fx
from torch.utils.flop_counter import flop_registry

from tests.support import BF16, FP16, Kernels


class MatrixWork(Kernels):
    """Counts matrix FLOPs, and those whose operands are 16-bit."""

    low = total = 0

    @property
    def share(self):
        return self.low / self.total

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        packet = getattr(func, "overloadpacket", None)
        if "scaled_dot_product" in func.__name__ and "backward" not in func.__name__:
            flops = 4 * args[0].numel() * args[1].shape[-2]
        elif packet in flop_registry:
            flops = flop_registry[packet](*args, out_val=out)
        else:
            return out
        self.total += flops
        self.low += flops * (args[0].dtype in (BF16, FP16))
        return out


class KernelsByNode(fx.Interpreter):
    """Runs a graph, and records by node name the dtypes of the matrix kernels that really run."""

    def __init__(self, gm):
        super().__init__(gm)
        self.ran = {}

    def run_node(self, node):
        with Kernels() as kernels:
            result = super().run_node(node)
        if kernels.matrix:
            self.ran[node.name] = set(kernels.matrix)
        return result
