"""SHIM"""

from amp_fx.custom_ops.float32_matmul import OP  # noqa: F401
