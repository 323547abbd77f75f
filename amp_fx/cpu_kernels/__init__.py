"""C++ kernels for the CPU."""

# Importing these defines their ops, which stored files need. Nothing is built until an op runs.
from amp_fx.cpu_kernels import attention, convolution, int8, linear, matmul, pooling

__all__ = ["attention", "convolution", "int8", "linear", "matmul", "pooling"]
