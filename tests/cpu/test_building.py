"""The kernels under other compilers, and the code that libtorch generates for them."""

import random
import shutil
import subprocess

import pytest
import torch

from amp_fx.compat import cpu
from amp_fx.cpu_kernels import library
from amp_fx.policy import hardware
from tests.cpu import builds
from tests.support.slices import long


@pytest.mark.parametrize("compiler", ["g++-11", long("clang++")])
@pytest.mark.parametrize(
    ("files", "cpu_name"),
    [(library.BASIC, "haswell"), (library.WIDE, "cascadelake"), long(library.FULL, "cooperlake")],
)
def test_other_compilers_take_them(compiler, files, cpu_name):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    flags = ["-std=c++20", "-fsyntax-only", f"-march={cpu_name}", f"-I{torch.__path__[0]}/include"]
    command = [compiler, *flags, "-x", "c++", "-"]
    done = subprocess.run(command, input=library.source(files), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_the_full_build_is_recognised_and_the_basic_one_is_not(kernels, monkeypatch):
    """If the full build went unrecognised, the bf16 kernels would be off without an error."""
    assert library.available()
    monkeypatch.setattr(library, "_load", lambda: builds.built("plain"))
    assert library.available(full=False) and not library.available()


@pytest.mark.skipif(hardware.instruction_set() not in library.ARCHS, reason="needs AVX512-BF16")
def test_a_cpu_with_avx512_bf16_gets_the_full_build():
    """The `kernels` fixture would fall back to the portable build."""
    assert library.available() == cpu.has_brgemm()


COUNTING = """
#include <array>
#include <set>
std::set<std::array<Int, 6>> shapes;
void at::native::counted::brgemm(Int m, Int n, Int k, Int lda, Int, Int ldc, bool adds,
                                 const float*, const float*, float*, bool) {
  shapes.insert({m, n, k, lda, ldc, adds});
}
void at::native::counted::brgemm(Int, Int, Int, Int, Int, Int, bool, const c10::BFloat16*,
                                 const c10::BFloat16*, float*, bool) {}
void at::native::counted::brgemm_release(bool) {}
extern "C" int multiply(int rows, int columns, int depth) {
  static Word a[96 * 1024], b[1024 * PANEL];
  static float c[96 * PANEL];
  tile_matmul(false, rows, columns, depth, a, depth, b, c, PANEL, false);
  return shapes.size();
}
"""


def test_the_number_of_generated_tile_kernels_levels_off():
    """libtorch frees none, so each new shape would be a leak."""
    built = cpu.build("#define cpublas counted\n" + library.source(["runtime"]) + COUNTING)
    draw = random.Random(0)
    counts = [
        built.multiply(draw.randint(1, 96), 16 * draw.randint(1, 4), draw.randint(1, 1024))
        for _ in range(20_000)
    ]
    assert counts[99] == 100 and counts[-1] < 2200 and counts[-1] - counts[10_000] < 50
