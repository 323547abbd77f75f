"""C++ kernels for the CPU."""

# Importing these defines their ops, which a saved artifact needs. Nothing is built until one runs.
from amp_fx.cpu_kernels import attention, convolution, masks, matmul, onednn, pooling

__all__ = ["attention", "convolution", "masks", "matmul", "onednn", "pooling"]
