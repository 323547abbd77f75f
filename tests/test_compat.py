"""The wrappers of torch's private APIs."""

import torch
import torch._decomp  # adds Python decompositions to both ops below

from amp_fx import compat


def test_an_op_is_composite_only_if_the_dispatcher_can_decompose_it():
    assert compat.is_composite(torch.ops.aten.matmul.default)
    assert not compat.is_composite(torch.ops.aten.native_batch_norm.default)
