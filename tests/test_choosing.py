"""Autotuning among kernels, and its cache. A scripted clock stands in for time."""

import collections
import itertools
import json
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from amp_fx import AmpFxWarning, timing
from amp_fx.autotune import STOCK, benchmarking, cache, fastest

CPU = torch.device("cpu")


class Autotuner:
    def __init__(self, folder):
        self.now, self.calls, self.folder = 0.0, 0, folder

    def kernel(self, seconds, compute=lambda x: x * 2):
        def run(x):
            self.now, self.calls = self.now + seconds, self.calls + 1
            return compute(x)

        return run

    def choice(self, shape="small", **others):
        kernels = {STOCK: self.kernel(0.02), **(others or {"quick": self.kernel(0.01)})}
        return fastest("double", shape, CPU, kernels, lambda: [torch.randn(9)], tolerance=1e-3).name

    def restart(self):
        cache._IN_MEMORY.clear()
        self.calls = 0


@pytest.fixture
def tuner(monkeypatch, tmp_path):
    tuner = Autotuner(tmp_path / "cache")
    clock = types.SimpleNamespace(perf_counter=lambda: tuner.now, monotonic=lambda: tuner.now)
    monkeypatch.setattr(benchmarking, "time", clock)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(benchmarking, "_spent", collections.deque())
    monkeypatch.setattr(cache, "_IN_MEMORY", {})
    monkeypatch.setenv("AMP_FX_CACHE_DIR", str(tuner.folder))
    return tuner


def test_the_fastest_is_chosen_and_a_close_result_goes_to_the_stock_kernel(tuner):
    assert tuner.choice(slow=tuner.kernel(0.03), quick=tuner.kernel(0.01)) == "quick"
    assert tuner.choice(close=tuner.kernel(0.0195)) == STOCK


def test_a_cached_shape_class_runs_nothing(tuner):
    tuner.choice()
    tuner.restart()
    assert (tuner.choice(), tuner.calls) == ("quick", 0)
    assert tuner.choice("large") == "quick" and tuner.calls > 0


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda x: x * 2.01, "differed from the stock kernel by 0.005"),
        (lambda x: x * torch.nan, "differed"),
        (lambda x: (x * 2).half(), "other shapes or dtypes"),
        (lambda x: x[99], "raised IndexError"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_a_warning(tuner, compute, cause):
    with pytest.warns(AmpFxWarning, match=f"'faulty' is not used.*{cause}"):
        assert tuner.choice(faulty=tuner.kernel(0.001, compute)) == STOCK


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40].encode(),
        lambda text: b"\xff\xfe\x00",
        lambda text: b"[" * 100_000,
        lambda text: b"[]",
        lambda text: json.dumps(json.loads(text) | {"name": ["gone"]}).encode(),
    ],
)
def test_a_damaged_entry_is_timed_again_and_repaired(tuner, damage):
    tuner.choice()
    (file,) = tuner.folder.rglob("*.json")
    file.write_bytes(damage(file.read_text()))
    tuner.restart()
    assert tuner.choice() == "quick" and tuner.calls > 0
    assert json.loads(file.read_text())["name"] == "quick"


def test_a_cache_that_cannot_be_written_lasts_for_the_process(tuner):
    tuner.folder.write_text("a file, where the folder should be")
    assert tuner.choice() == "quick"
    tuner.calls = 0
    assert (tuner.choice(), tuner.calls) == ("quick", 0)


def test_readers_see_only_whole_entries_while_others_write(tuner):
    cache.write("key", {"name": "x" * 9000})
    (file,) = tuner.folder.rglob("*.json")

    def write_then_read(letter):
        cache.write("key", {"name": letter * 9000})
        return len(json.loads(file.read_text())["name"])

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, "abcd" * 50)) == {9000}
    assert list(file.parent.iterdir()) == [file]


def test_timing_stops_when_its_allowance_is_spent_and_that_is_not_cached(tuner):
    shape = next(str(n) for n in itertools.count() if tuner.choice(str(n)) == STOCK)
    assert 12 < tuner.now < 13
    tuner.now += 100
    assert tuner.choice(shape) == "quick"


def test_the_random_state_is_left_as_it_was(tuner):
    before = torch.get_rng_state()
    tuner.choice()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("failure", [RuntimeError("no such driver"), MemoryError("no such driver")])
def test_a_benchmark_that_fails_keeps_the_stock_kernel_and_runs_again(tuner, failure):
    def fail(*_):
        raise failure

    kernels = {STOCK: tuner.kernel(0.02), "quick": tuner.kernel(0.01)}
    for candidates, inputs in ((kernels, fail), (kernels | {STOCK: fail}, lambda: [torch.ones(9)])):
        with pytest.warns(AmpFxWarning, match="keeps its stock kernel.*no such driver"):
            assert fastest("double", "small", CPU, candidates, inputs, tolerance=0).name == STOCK
    assert tuner.choice() == "quick"


def test_a_gpu_without_memory_keeps_the_stock_kernel(tuner):
    def exhausted(x):
        raise torch.OutOfMemoryError

    assert tuner.choice(hungry=tuner.kernel(0.001, exhausted)) == STOCK


def test_one_of_several_ranks_times_nothing_and_reads_no_timing(tuner, monkeypatch):
    assert tuner.choice() == "quick"
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    tuner.calls = 0
    assert (tuner.choice(), tuner.calls) == (STOCK, 0)
