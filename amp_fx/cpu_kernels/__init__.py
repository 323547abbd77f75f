"""C++ kernels for the CPU."""

# Importing these defines their ops, which a saved artifact needs. Nothing is built until one runs.
from amp_fx.cpu_kernels import attention, convolution, int8, linear, masks, matmul, pooling

__all__ = ["attention", "convolution", "int8", "linear", "masks", "matmul", "pooling"]
