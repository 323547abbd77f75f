"""Packages with no manifest, as release 5e85c9f wrote them: what AOTInductor's own files tell.

They hold no kernels, so the installed ones must keep reading their packed weights.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import torch

from amp_fx.cpu_kernels import library
from amp_fx.packaging.archive import Archive, PackageError

# Inductor's names of x86 instruction sets, and those of ``torch.cpu``.
_INSTRUCTIONS = {
    "AVX2": "avx2",
    "AVX512": "avx512_f",
    "AVX512_VNNI": "avx512_vnni",
    "AMX_TILE": "amx_tile",
}
_DICTS = ("builtins.dict", "collections.OrderedDict")
# The checks of inputs in AOTInductor's source, which it runs only when it is debugged.
_INPUT = re.compile(r"void check_input_\d+\(.*?\n}\n", re.DOTALL)
_CONDITIONS = {
    r"if \((\d+) != \w+_size\[(\d+)\]\)": "{t}.shape[{1}] == {0}",
    r"if \(\w+_size\[(\d+)\] > (\d+)\)": "{t}.shape[{0}] <= {1}",
    r"if \((\d+) != \w+_stride\[(\d+)\]\)": "{t}.stride({1}) == {0} or {t}.shape[{1}] == 1",
}


def needs_of(files: Archive) -> dict[str, Any]:
    """Return as much as the package says of what `machine.describe` gives."""
    known = files.metadata()
    sets, gpu = known.get("AOTI_CPU_ISA", "").split(), known.get("AOTI_COMPUTE_CAPABILITY", "")
    is_nvidia = known["AOTI_DEVICE_KEY"] == "cuda" and gpu.isdigit()
    return {
        "platform": f"{known['AOTI_PLATFORM']} {known['AOTI_MACHINE']}",
        "instructions": [_INSTRUCTIONS[name] for name in sets if name in _INSTRUCTIONS],
        "device": known["AOTI_DEVICE_KEY"],
        "gpu": f"sm_{gpu}" if is_nvidia else None,
    }


def build_kernels(ops: set[str]) -> None:
    """Build the installed kernels if one of `ops` needs them, and not in the first call."""
    names = {op.removeprefix("amp_fx::") for op in ops} & library.NATIVE.keys()
    basic = {"cpu_matmul", "cpu_int8_matmul", "cpu_int8_pack"}
    if names and not library.available(full=not names <= basic):
        raise PackageError(
            "It holds none of the CPU kernels that it calls, and they cannot be built here. That "
            "needs a C++ compiler, oneDNN, and the instructions of the machine that made it. "
            "A package that this version of amp_fx makes needs no compiler."
        )


def call_of(files: Archive, in_spec: str, out_spec: str) -> dict[str, Any]:
    """Return the manifest's entries for the inputs and the result."""
    args, kwargs = map(_input_tree, json.loads(in_spec)[1]["children_spec"])
    tree = ["dict", [*([f"args_{i}", arg] for i, arg in enumerate(args[1])), *kwargs[1]]]
    source = files.read(f"{files.stem}.cpp").decode()
    tensors, conditions = [], []
    for i, check in enumerate(_INPUT.findall(source)):
        (dtype,) = re.findall(r"_expected_dtype = aoti_torch_dtype_(\w+)\(\)", check)
        (device,) = re.findall(r'_expected_device_type << "\d+\((\w+)\)', check)
        rank = max(map(int, re.findall(r"_(?:size|stride)\[(\d+)\]", check)), default=-1) + 1
        spec = {"dtype": str(getattr(torch, dtype)), "device": device, "rank": rank}
        tensors.append(spec | {"order": None, "is_written": False})
        for pattern, text in _CONDITIONS.items():
            conditions += [text.format(*each, t=f"{{{i}}}") for each in re.findall(pattern, check)]
    return {
        "inputs": {"names": [], "tree": tree, "tensors": tensors, "conditions": conditions},
        "result": _result_tree(json.loads(out_spec)[1], itertools.count()),
    }


def _keys(spec: dict[str, Any]) -> list[str] | None:
    """The keys of a dict, or the fields of a ``ModelOutput``."""
    is_list = str(spec["context"]).startswith("[")
    keys = json.loads(spec["context"]) if is_list else None
    is_named = keys and all(isinstance(key, str) for key in keys)
    is_named = is_named and len(keys or ()) == len(spec["children_spec"])
    return keys if is_named or spec["type"] in _DICTS else None


def _input_tree(spec: dict[str, Any]) -> list[Any]:
    if spec["type"] is None:
        return ["any", None]
    children, keys = [*map(_input_tree, spec["children_spec"])], _keys(spec)
    return ["tuple", children] if keys is None else ["dict", [*zip(keys, children, strict=True)]]


def _result_tree(spec: dict[str, Any], places: Iterator[int]) -> list[Any]:
    if (kind := spec["type"]) is None:
        return ["tensor", next(places)]
    children = [_result_tree(child, places) for child in spec["children_spec"]]
    if kind in ("builtins.tuple", "builtins.list"):
        return [kind.removeprefix("builtins."), children]
    if (keys := _keys(spec)) is None:
        leaves: Any = [{"type": None, "context": None, "children_spec": []}] * len(children)
        return ["pytree", children, json.dumps([1, spec | {"children_spec": leaves}])]
    fields = dict(zip(keys, children, strict=True))
    if kind in _DICTS:
        return ["dict", [*fields.items()]]
    return ["dataclass", fields, *kind.rpartition(".")[::2]]
