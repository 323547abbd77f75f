"""`load`, and the calls of what it returns. All these tests share one package."""

import ctypes
import json
import re
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import amp_fx
from amp_fx import OptionError, PackageError, compat
from amp_fx.compat import aoti
from amp_fx.cpu_kernels import library
from amp_fx.packaging import archive
from amp_fx.policy.hardware import Target
from tests.packages.support import Result, call_of, edited, made_for, without_compiler
from tests.support import assert_rounded, python


@pytest.fixture(scope="module")
def fast(small):
    return amp_fx.load(small[1])


def ops_of(function, **kwargs):
    with torch.profiler.profile() as profile:
        function(**kwargs)
    return {event.name for event in profile.events() if event.name.startswith("amp_fx")}


def as_released(files):
    del files[archive.MANIFEST], files[archive.KERNELS]


FRESH = """
call, want = torch.load(sys.argv[2])
got = amp_fx.load(sys.argv[1])(**call)
assert torch.equal(got.hidden, want) and got["hidden"] is got[0] is got.hidden
assert got.loss is None and got.extras == (None, 3, 4) and list(got) == ["hidden", "extras"]
"""


def test_it_runs_without_a_compiler_or_the_models_classes(small, fast, tmp_path):
    torch.save((call := call_of(4), fast(**call).hidden), tmp_path / "call.pt")
    assert without_compiler(FRESH, tmp_path, small[1], tmp_path / "call.pt") == ""


@pytest.mark.parametrize("batch", [1, 5, 64])
def test_it_gives_the_models_result_in_int8(small, fast, batch):
    got, want = fast(**(call := call_of(batch))), small[0](**call)
    assert type(got) is Result and (got.extras, got.loss) == ((None, 3, batch), None)
    assert type(got.extras[2]) is int
    assert_rounded(got.hidden, want.hidden)
    (op,) = ops_of(fast, **call)
    assert re.fullmatch(r"amp_fx_\w{16}::cpu_int8_matmul", op)


def test_arguments_go_by_position_or_by_keyword_in_any_order(fast):
    want = fast(**(call := call_of(3))).hidden
    assert torch.equal(fast(**dict(reversed(call.items()))).hidden, want)
    assert torch.equal(fast(*call.values()).hidden, want)
    with pytest.raises(OptionError, match="x is given twice"):
        fast(call["x"], **call)


def test_any_strides_give_the_same_result_and_receive_the_models_writes(fast):
    want = fast(**(call := call_of(3))).hidden
    assert call["total"].eq(1).all()
    spaced, x = torch.zeros(3, 4), call["x"]
    for same in (x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2], torch._neg_view(-x)):
        assert torch.equal(fast(**call | {"x": same, "total": spaced[:, ::2].T}).hidden, want)
    assert spaced.tolist() == [[3, 0, 3, 0]] * 3
    expanded = fast(**call | {"x": x[:1].expand(3, -1)}).hidden
    assert torch.equal(expanded, fast(**call | {"x": x[:1].repeat(3, 1)}).hidden)


def test_the_callers_modes_change_nothing(fast):
    want = fast(**(call := call_of(3))).hidden
    with torch.autocast("cpu"):
        got = fast(**call | {"x": call["x"].clone().requires_grad_()}).hidden
    assert torch.equal(got, want) and not got.requires_grad
    with torch.inference_mode():
        assert torch.equal(fast(**call | {"total": torch.zeros(2, 3)}).hidden, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("gate"), "needs a value for gate"),
        (lambda c: c.update(gates=c.pop("gate")), "argument 'gates'. Did you mean 'gate'"),
        (lambda c: c.update(scale=3), "made for scale=2, not 3"),
        (lambda c: c.update(gate=None), "gate must be a tensor, not NoneType"),
        (lambda c: c.update(x=c["x"].double()), "x must have dtype torch.float32"),
        (lambda c: c.update(x=c["x"].to("meta")), "x must be on cpu"),
        (lambda c: c.update(x=c["x"].to_sparse()), "x must be a plain dense tensor"),
        (lambda c: c.update(x=c["x"][None]), "x must have 2 dimensions"),
        (lambda c: c.update(x=c["x"][:, :8]), "x.shape[1] == 512, but x has shape [3, 8]"),
        (lambda c: c.update(gate=c["gate"][:2]), "gate.shape[0] == x.shape[0], but x has"),
        (lambda c: c.update(call_of(65)), "x.shape[0] <= 64"),
        (lambda c: c.update(call_of(0)), "x.shape[0] >= 1"),
        (lambda c: c.update(total=c["x"][:2, :3]), "writes to total, so x must not overlap"),
    ],
)
def test_a_call_that_it_was_not_made_for_is_refused(fast, change, message):
    change(call := call_of(3))
    with pytest.raises(OptionError, match=re.escape(message)):
        fast(**call)


def test_threads_load_and_call_it(small, fast):
    calls = [call_of(1 + i % 7) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        loaded = [fast, *pool.map(amp_fx.load, [small[1]] * 3)]
        got = list(pool.map(lambda i: loaded[i % 3](**calls[i]).hidden, range(40)))
    assert all(torch.equal(a, fast(**call).hidden) for a, call in zip(got, calls, strict=True))


def test_its_loops_run_on_any_number_of_threads(small):
    with archive.opened(small[1]) as files:
        (source,) = (files.read(name) for name in files.names if name.endswith("kernel.cpp"))
    assert b"#pragma omp parallel\n" in source and b"num_threads(" not in source


def test_it_holds_no_float32_copy_of_a_packed_weight(small):
    assert small[0].linear.weight[7].numpy().tobytes() not in small[1].read_bytes()
    assert small[0].linear.bias.numpy().tobytes() in small[1].read_bytes()


def test_each_build_of_the_kernels_has_ops_of_its_own(small, fast, tmp_path):
    def other_build(files):
        files[archive.KERNELS] += b"\0"

    other = amp_fx.load(edited(small[1], tmp_path / "other.pt2", other_build))
    names = [ops_of(each, **call_of(3)) for each in (fast, other, amp_fx.load(small[1]))]
    assert names[0] == names[2] != names[1]
    assert torch.equal(other(**(call := call_of(3))).hidden, fast(**call).hidden)


def test_torchs_loader_runs_it_on_the_installed_kernels(small, fast):
    stock, call = torch._inductor.aoti_load_package(str(small[1])), call_of(3)
    want, x = fast(**call), call.pop("x")
    assert torch.equal((got := stock(x, **call)).hidden, want.hidden) and got.extras == want.extras
    assert ops_of(lambda: stock(x, **call)) == {"amp_fx::cpu_int8_matmul"}


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"instructions": ["avx10_9"]}, "instructions that this CPU lacks: avx10_9"),
        ({"platform": "linux s390x"}, "made for linux s390x, and this machine is"),
        ({"torch": "torch 2.3.0"}, "made for torch 2.3.0, and this process has torch 2"),
        ({"sve_length": 3}, "SVE vectors of length 3"),
        ({"device": "cuda"}, r"made for a GPU \(cuda\), and this process has none"),
        ({"full_build": True}, "ONEDNN_MAX_CPU_ISA"),
    ],
)
def test_another_machines_package_is_refused_before_any_code_loads(
    small, tmp_path, monkeypatch, needs, message
):
    path = edited(small[1], tmp_path / "model.pt2", made_for(**needs))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2" if "full_build" in needs else "ALL")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(archive.Archive, "extract", None)
    with pytest.raises(PackageError, match=message):
        amp_fx.load(path)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"gpu": "sm_90"}, "made for sm_90, and this GPU is sm_80"),
        ({"runtime": "CUDA 9"}, "made for CUDA 9, and this torch is built for"),
    ],
)
def test_another_gpus_package_is_refused(small, tmp_path, monkeypatch, needs, message):
    path = edited(small[1], tmp_path / "model.pt2", made_for(device="cuda", **needs))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Target, "of", lambda device: Target("cuda", "sm_80"))
    with pytest.raises(PackageError, match=message):
        amp_fx.load(path)


def test_it_needs_each_instruction_that_inductor_may_have_used(small, monkeypatch):
    monkeypatch.setattr(compat, "cpu_features", set)
    monkeypatch.setattr(ctypes, "CDLL", None)
    monkeypatch.setattr(aoti, "runner", None)
    with pytest.raises(PackageError, match=r"this CPU lacks: .*(sse2|neon)"):
        amp_fx.load(small[1])


def test_a_bad_file_is_refused_and_nothing_is_left_behind(small, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    whole, path = small[1].read_bytes(), tmp_path / "model.pt2"
    flipped = bytearray(whole)
    flipped[whole.index(small[0].linear.bias.numpy().tobytes())] ^= 1

    def replaced(ending, new):
        def change(files):
            name = next(name for name in files if name.endswith(ending))
            files[name] = new(files[name])

        return lambda: edited(small[1], path, change)

    cases = [
        (lambda: None, "No such file"),
        (lambda: path.write_bytes(b""), "damaged, cut short or no package"),
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "damaged, cut short or no package"),
        (lambda: path.write_bytes(flipped), "Bad CRC"),
        (lambda: path.write_bytes(b"xxx".join(whole.rsplit(b"amp", 1))), "damaged"),
        (lambda: torch.save({}, path), "holds no compiled model"),
        (lambda: zipfile.ZipFile(path, "w").close(), "holds no compiled model"),
        (lambda: edited(small[1], path, lambda f: f.pop(archive.KERNELS)), "kernels.so is missing"),
        (replaced(archive.KERNELS, lambda _: b"no code"), "Its code does not load"),
        (replaced(".wrapper.so", lambda _: b"no code"), "Its code does not load"),
        (replaced(archive.MANIFEST, lambda _: json.dumps({"version": 2})), "A newer amp_fx"),
        (replaced(".wrapper.json", lambda j: j.replace(b"amp_fx::", b"x::")), "It calls x::cpu_"),
    ]
    for write, message in cases:
        write()
        with pytest.raises(PackageError, match=f"Cannot load {path}: .*{message}"):
            amp_fx.load(path)
    assert not list(scratch.iterdir())
    with pytest.raises(OptionError, match="path of a package"):
        amp_fx.load(small[0])


def test_a_package_without_a_manifest_runs_on_the_installed_kernels(small, fast, tmp_path):
    old = amp_fx.load(edited(small[1], tmp_path / "old.pt2", as_released))
    want, x = fast(**(call := call_of(3))).hidden, call.pop("x")
    assert torch.equal(old(x, **call).hidden, want)
    assert ops_of(lambda: old(x, **call)) == {"amp_fx::cpu_int8_matmul"}
    for bad, message in [(x.half(), "dtype"), (x[:, :8], "== 512"), (x.T.contiguous().T, "stride")]:
        with pytest.raises(OptionError, match=message):
            old(bad, **call)


def test_a_package_without_a_manifest_says_that_it_needs_a_compiler(small, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: None)
    with pytest.raises(PackageError, match="holds none of the CPU kernels"):
        amp_fx.load(edited(small[1], tmp_path / "old.pt2", as_released))


BESIDE_COMPILE = """
import sys, torch, amp_fx
call, want = torch.load(sys.argv[2])
model = torch.nn.Linear(512, 512).requires_grad_(False)
plain = model(call["x"])
amp_fx.compile(model, dtype="int8", target="cpu:avx512_bf16", cost_model=False, inner="eager")
steps = {
    "package": lambda: torch.equal(amp_fx.load(sys.argv[1])(**call).hidden, want),
    "compile": lambda: 1e-3 < (model(call["x"]) - plain).norm() / plain.norm() < 2e-2,
}
print(*(bool(steps[name]()) for name in sys.argv[3:] * 2))
"""


@pytest.mark.long
@pytest.mark.parametrize("order", [("package", "compile"), ("compile", "package")])
def test_it_runs_beside_a_compiled_model(small, fast, tmp_path, order):
    torch.save((call := call_of(4), fast(**call).hidden), tmp_path / "call.pt")
    printed = python("-c", BESIDE_COMPILE, small[1], tmp_path / "call.pt", *order)
    assert printed.split() == ["True"] * 4
