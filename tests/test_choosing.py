"""The contest between kernels and its cache. A scripted clock stands in for time."""

import collections
import itertools
import json
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from amp_fx import AmpFxWarning
from amp_fx.autotune import STOCK, benchmarking, cache, fastest

CPU = torch.device("cpu")


class Race:
    def __init__(self, folder):
        self.now, self.calls, self.folder = 0.0, 0, folder

    def kernel(self, seconds, compute=lambda x: x * 2):
        def run(x):
            self.now, self.calls = self.now + seconds, self.calls + 1
            return compute(x)

        return run

    def winner(self, shape="small", **others):
        kernels = {STOCK: self.kernel(0.02), **(others or {"quick": self.kernel(0.01)})}
        return fastest("double", shape, CPU, kernels, lambda: [torch.randn(9)], tolerance=1e-3).name

    def restart(self):
        cache._IN_MEMORY.clear()
        self.calls = 0


@pytest.fixture
def race(monkeypatch, tmp_path):
    race = Race(tmp_path / "cache")
    clock = types.SimpleNamespace(perf_counter=lambda: race.now, monotonic=lambda: race.now)
    monkeypatch.setattr(benchmarking, "time", clock)
    monkeypatch.setattr(benchmarking, "_spent", collections.deque())
    monkeypatch.setattr(cache, "_IN_MEMORY", {})
    monkeypatch.setenv("AMP_FX_CACHE_DIR", str(race.folder))
    return race


def test_the_fastest_wins_and_a_close_result_goes_to_the_stock_kernel(race):
    assert race.winner(slow=race.kernel(0.03), quick=race.kernel(0.01)) == "quick"
    assert race.winner(close=race.kernel(0.0195)) == STOCK


def test_a_cached_shape_class_runs_nothing(race):
    race.winner()
    race.restart()
    assert (race.winner(), race.calls) == ("quick", 0)
    assert race.winner("large") == "quick" and race.calls > 0


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda x: x * 2.01, "differed from the stock kernel by 0.005"),
        (lambda x: x * torch.nan, "differed"),
        (lambda x: (x * 2).half(), "other shapes or dtypes"),
        (lambda x: x[99], "raised IndexError"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_a_warning(race, compute, cause):
    with pytest.warns(AmpFxWarning, match=f"'faulty' is not used.*{cause}"):
        assert race.winner(faulty=race.kernel(0.001, compute)) == STOCK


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
def test_a_damaged_entry_is_timed_again_and_repaired(race, damage):
    race.winner()
    (file,) = race.folder.rglob("*.json")
    file.write_bytes(damage(file.read_text()))
    race.restart()
    assert race.winner() == "quick" and race.calls > 0
    assert json.loads(file.read_text())["name"] == "quick"


def test_a_cache_that_cannot_be_written_lasts_for_the_process(race):
    race.folder.write_text("a file, where the folder should be")
    assert race.winner() == "quick"
    race.calls = 0
    assert (race.winner(), race.calls) == ("quick", 0)


def test_readers_see_only_whole_entries_while_others_write(race):
    cache.write("key", {"name": "x" * 9000})
    (file,) = race.folder.rglob("*.json")

    def write_then_read(letter):
        cache.write("key", {"name": letter * 9000})
        return len(json.loads(file.read_text())["name"])

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, "abcd" * 50)) == {9000}
    assert list(file.parent.iterdir()) == [file]


def test_timing_stops_when_its_allowance_is_spent_and_that_is_not_cached(race):
    shape = next(str(n) for n in itertools.count() if race.winner(str(n)) == STOCK)
    assert 12 < race.now < 13
    race.now += 100
    assert race.winner(shape) == "quick"


def test_the_random_state_is_left_as_it_was(race):
    before = torch.get_rng_state()
    race.winner()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("failure", [RuntimeError("no such driver"), MemoryError("no such driver")])
def test_a_contest_that_fails_keeps_the_stock_kernel_and_is_held_again(race, failure):
    def fail(*_):
        raise failure

    kernels = {STOCK: race.kernel(0.02), "quick": race.kernel(0.01)}
    for candidates, inputs in ((kernels, fail), (kernels | {STOCK: fail}, lambda: [torch.ones(9)])):
        with pytest.warns(AmpFxWarning, match="keeps its stock kernel.*no such driver"):
            assert fastest("double", "small", CPU, candidates, inputs, tolerance=0).name == STOCK
    assert race.winner() == "quick"


def test_a_card_without_memory_keeps_the_stock_kernel(race):
    def exhausted(x):
        raise torch.OutOfMemoryError

    assert race.winner(hungry=race.kernel(0.001, exhausted)) == STOCK


def test_one_of_several_ranks_times_nothing_and_reads_no_timing(race, monkeypatch):
    assert race.winner() == "quick"
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    race.calls = 0
    assert (race.winner(), race.calls) == (STOCK, 0)
