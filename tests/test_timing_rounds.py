"""Interleaved rounds and paired speed-ups. A scripted clock stands in for time."""

import types

import pytest
import torch

from amp_fx import timing


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, order="")

    def timer(name, *durations):
        def run():
            seconds = durations[clock.order.count(name) % len(durations)]
            clock.now, clock.order = clock.now + seconds, clock.order + name
            return seconds

        return run

    clock.timer, clock.perf_counter = timer, lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.mark.parametrize(("alternate", "order"), [(True, "abbaab"), (False, "ababab")])
def test_each_round_runs_each_timer(clock, alternate, order):
    timers, seen = {"a": clock.timer("a", 1), "b": clock.timer("b", 2)}, []
    times = timing.interleaved(timers, 3, alternate=alternate, on_round=seen.append)
    assert (times, clock.order, seen) == ({"a": [1] * 3, "b": [2] * 3}, order, [1, 2, 3])


@pytest.mark.parametrize(("budget", "rounds"), [(0, 3), (4.5, 5), (100, 10)])
def test_the_budget_ends_the_rounds_after_the_minimum(clock, budget, rounds):
    times = timing.interleaved({"a": clock.timer("a", 1)}, 10, budget=budget, min_rounds=3)
    assert len(times["a"]) == rounds


def test_a_short_timer_is_repeated_and_its_median_counts(clock):
    timers = {"a": clock.timer("a", 1, 2, 9), "b": clock.timer("b", 0)}
    assert timing.interleaved(timers, 1, sample_seconds=10) == {"a": [2], "b": [0]}
    assert clock.order == "aaa" + "b" * 100


def test_wall_times_are_those_of_one_call(clock):
    calls = {"a": clock.timer("a", 1 / 32), "b": clock.timer("b", 1)}
    assert timing.wall_times(calls, torch.device("cpu"), 2) == {"a": [1 / 32] * 2, "b": [1] * 2}
    assert clock.order == "aabb" + "aaabbb" + "bbbaaa"


def test_a_speedup_pairs_the_rounds():
    found = timing.speedup([1, 10, 100], over=[3, 20, 100])
    assert (found, str(found)) == ((2, 1.5, 2.5), "2.00x (1.50-2.50)")
