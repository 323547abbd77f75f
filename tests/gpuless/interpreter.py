"""Run Triton kernels on CPU tensors, in an interpreter that is repaired for bf16 and fp8.

Triton 3.6 to 3.8 hold bf16 as raw bits: casts truncate, arithmetic runs on the bits, and libdevice
returns None. TRITON_INTERPRET stays unset, so that kernels remain real JITFunctions for Inductor.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

LIBDEVICE = ("rsqrt", "sqrt", "exp", "exp2", "log", "log1p", "tanh", "erf", "sin", "cos", "pow")
launches = []  # the names of the kernels that ran


def is_bf16(kind):
    return getattr(kind.scalar, "name", None) == "bf16"


def is_fp8(kind):
    return getattr(kind.scalar, "name", None) == "fp8e4nv"


def decode(handle):
    if is_fp8(handle.dtype):
        values = torch.from_numpy(np.array(handle.data)).view(torch.float8_e4m3fn).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if not is_bf16(handle.dtype):
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(torch.bfloat16).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)


def encode(data, kind):
    if is_fp8(kind):  # a card saturates
        values = torch.from_numpy(np.array(data, dtype=np.float32)).clamp(-448, 448)
        bits = values.to(torch.float8_e4m3fn).view(torch.uint8)
        return interpreter.TensorHandle(bits.numpy(), kind.scalar)
    if is_bf16(kind):
        rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), kind.scalar)
    data = np.asarray(data).astype(interpreter._get_np_dtype(kind.scalar))
    return interpreter.TensorHandle(data, kind.scalar)


def from_torch(function):
    def call(*args):
        args = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
        out = function(*(torch.from_numpy(np.array(arg.handle.data)) for arg in args)).numpy()
        kind = args[0].dtype
        is_block = any(arg.type.is_block() for arg in args)
        return tl.tensor(
            encode(out, kind), tl.block_type(kind, list(out.shape)) if is_block else kind
        )

    return call


@functools.cache
def repair_arithmetic():
    builder = interpreter.InterpreterBuilder
    stock_cast, stock_binary = builder.cast_impl, builder.binary_op
    stock_dot, stock_patch = builder.create_dot, interpreter._patch_lang_tensor

    def cast(self, x, kind):
        if any(is_bf16(each) or is_fp8(each) for each in (x.dtype, kind)):
            return encode(decode(x).data, kind)
        return stock_cast(self, x, kind)

    def binary(self, a, b, op):
        if not is_bf16(a.dtype):
            return stock_binary(self, a, b, op)
        out = op(decode(a).data, decode(b).data)
        return interpreter.TensorHandle(out, tl.int1) if out.dtype == bool else encode(out, a.dtype)

    def patch_tensor(tensor, scope):
        stock_patch(tensor, scope)
        # NumPy 2.4 rejects int(array([n])), which Triton 3.6 calls for range(scalar).
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        for name in LIBDEVICE:
            scope.set_attr(libdevice, name, from_torch(getattr(torch, name)))

    builder.cast_impl, builder.binary_op = cast, binary
    builder.create_fp_to_fp = lambda self, x, kind, mode: encode(decode(x).data, kind)
    builder.create_dot = lambda self, a, b, *rest: stock_dot(self, decode(a), decode(b), *rest)
    builder.unary_op = lambda self, x, op: encode(op(decode(x).data), x.dtype)
    builder.get_bf16 = lambda self, value: encode([value], tl.bfloat16)
    interpreter._patch_lang_tensor = patch_tensor


@functools.cache
def interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


def launch(self, *args, grid, warmup, **kwargs):
    launches.append(self.__name__)
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"core": tl.core}))
    try:
        with np.errstate(all="ignore"):  # a GPU overflows to infinity without a word
            interpreter.GridExecutor(interpreted(self.fn), self.arg_names, grid)(*args, **kwargs)
    finally:
        scope.restore()


def launch_with_first_config(self, *args, stream, **kwargs):
    config = self.configs[0]
    args, grid = self._interpret_args_grid(args, config)
    names = [param.name for param in self.fn.params if not param.is_constexpr]
    constants = {k: v for k, v in self.triton_meta["constants"].items() if k not in names}
    self.fn[grid](**dict(zip(names, args, strict=True)), **constants | config.kwargs)


def call(self, *args, **kwargs):
    return interpreted(self.fn)(*args, **kwargs)


def install(assign=setattr):
    """With pytest's ``monkeypatch.setattr`` as `assign`, launches are redirected for one test."""
    repair_arithmetic()
    assign(JITFunction, "run", launch)
    assign(JITFunction, "__call__", call)
    assign(CachingAutotuner, "run", launch_with_first_config)
