"""The benchmarks' timing and checking, on a clock that only the contestants move."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def timing(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("harness.timing")


class Device:
    """Work is queued at no cost, and takes its time at the wait."""

    def __init__(self, timing, monkeypatch):
        self.now = self.queued = 0.0
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)

    def call(self, milliseconds, result=None):
        self.queued += milliseconds / 1e3
        return result

    def wait(self):
        self.now, self.queued = self.now + self.queued, 0.0


@pytest.fixture
def gpu(timing, monkeypatch):
    return Device(timing, monkeypatch)


def test_a_time_includes_the_wait_and_every_input_is_used(timing, gpu):
    slow = timing.Contestant([lambda x=x: gpu.call(3, x) for x in "abc"], gpu.wait)
    fast = timing.Contestant([lambda: gpu.call(0.5)], gpu.wait)
    times = timing.take_turns({"slow": slow.milliseconds, "fast": fast.milliseconds})
    assert times == pytest.approx({"slow": 3, "fast": 0.5})
    assert slow.results == {0: "a", 1: "b", 2: "c"}


def test_a_contestant_that_fails_is_dropped_only_if_asked(timing):
    timers, dropped = {"broken": lambda _: 1 / 0, "sound": lambda _: 2.0}, []
    assert timing.take_turns(timers, lambda name, _: dropped.append(name)) == {"sound": 2.0}
    assert dropped == ["broken"]
    with pytest.raises(ZeroDivisionError):
        timing.take_turns(timers)


def test_a_sustained_run_shows_a_card_that_slows_down(timing, gpu):
    contestant = timing.Contestant([lambda: gpu.call(1 if gpu.now < 5 else 2)], gpu.wait)
    held = timing.sustain(contestant, 10, lambda: {"busy": gpu.queued > 0, "clock": gpu.now < 5})
    assert gpu.now >= 10
    assert held.milliseconds == pytest.approx(4 / 3, rel=0.05)
    assert held.last_milliseconds == pytest.approx(2)
    assert held.sensors["busy"]["min"] == 1
    assert (held.sensors["clock"]["min"], held.sensors["clock"]["max"]) == (0, 1)


@pytest.mark.slow
def test_resnet50_passes_its_check_and_results_of_other_images_do_not(timing):
    resnet50 = importlib.import_module("resnet50")
    model = resnet50.ci8.compile(resnet50.quantized_resnet50("default"), device="cpu")
    batches = resnet50.random_batches(2)[:2]
    contestant = resnet50.called(model, batches, lambda: None)
    contestant.start(2)
    row = resnet50.Row("ours", contestant, batches, resnet50.in_onnxruntime("default"), np.asarray)
    assert 0 < row.check() < 0.1
    contestant.results[1] = contestant.results[0]
    with pytest.raises(SystemExit, match="ours is wrong"):
        row.check()
