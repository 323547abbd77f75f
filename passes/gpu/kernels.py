"""SHIM"""

import sys

from amp_fx.passes.gpu import triton_ops

sys.modules[__name__] = triton_ops
