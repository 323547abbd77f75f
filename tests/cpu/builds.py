"""The kernels as other CPUs get them, beside this one's."""

import functools
from pathlib import Path

import torch

from amp_fx.compat import cpu
from amp_fx.cpu_kernels import library
from amp_fx.policy import hardware

_SOURCES = {
    "portable": (Path(__file__).with_name("portable.h").read_text(), library.FULL),
    "plain": ("#define AMP_FX_PORTABLE\n", library.BASIC),
    "avx2": ("", library.BASIC),
    "wide": ("#undef __AVX512BF16__\n", library.WIDE),
}


@functools.cache
def built(name):
    prelude, files = _SOURCES[name]
    return cpu.build(prelude + library.source(files), name == "avx2")


def emulate_bf16(patch):
    """Makes this CPU pass for one with AVX512-BF16. `patch` sets an attribute."""
    patch(library, "_load", lambda: built("portable"))
    patch(hardware, "instruction_set", lambda: "avx512_bf16")
    built("portable").amp_fx_register(b"amp_fx")


@functools.cache
def ops(name):
    """The products of a build, under a namespace of their own."""
    if name == "native":
        return torch.ops.amp_fx
    for op in ("cpu_matmul", "cpu_int8_pack", "cpu_int8_matmul", "cpu_int8_projections"):
        schema = str(getattr(torch.ops.amp_fx, op).default._schema)
        torch.library.define(f"amp_fx_{name}::{op}", schema[schema.index("(") :])
    built(name).amp_fx_register(f"amp_fx_{name}".encode())
    return getattr(torch.ops, f"amp_fx_{name}")
