"""Contestants take turns of back-to-back calls, so that a change of clocks affects them alike.

This imports neither TVM nor PyTorch, since some processes must not load both.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

ROUNDS = 9
TURN_MILLISECONDS = 40
_FIRST_TURN_CALLS = 4
_MORE_THAN_L2 = 128 * 2**20
_MOST_INPUTS = 16

# Gives the milliseconds for one of a number of calls.
Timer = Callable[[int], float]


def input_count(input_bytes: int) -> int:
    """How many inputs to rotate, so that a call does not find its own in L2 from the last time."""
    return min(max(math.ceil(_MORE_THAN_L2 / input_bytes), 2), _MOST_INPUTS)


class Contestant:
    """Makes its calls in rotation. Each starts the work for one input; `wait` waits for all."""

    def __init__(self, calls: Sequence[Callable[[], Any]], wait: Callable[[], object]):
        self._calls, self._wait = calls, wait
        self._places = itertools.cycle(range(len(calls)))
        # The newest result for each input, so that what was timed can be checked.
        self.results: dict[int, Any] = {}

    def start(self, count: int) -> None:
        for place in itertools.islice(self._places, count):
            self.results[place] = self._calls[place]()

    def milliseconds(self, count: int, while_busy: Callable[[], object] = lambda: None) -> float:
        """For one of `count` calls that follow each other without a wait."""
        self.start(1)
        self._wait()
        begun = perf_counter()
        self.start(count)
        while_busy()
        self._wait()
        return (perf_counter() - begun) * 1e3 / count


def _calls_in_a_turn(milliseconds: float) -> int:
    return max(1, round(TURN_MILLISECONDS / milliseconds))


def take_turns(
    timers: Mapping[str, Timer], drop: Callable[[str, Exception], None] | None = None
) -> dict[str, float]:
    """The median milliseconds of each. If there is `drop`, it is told of a timer that fails."""
    turns: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(1 + ROUNDS):
        for name, times in list(turns.items()):
            try:
                count = _calls_in_a_turn(times[-1]) if times else _FIRST_TURN_CALLS
                times.append(timers[name](count))
            except Exception as error:
                if drop is None:
                    raise
                del turns[name]
                drop(name, error)
    return {name: statistics.median(times[1:]) for name, times in turns.items()}


@dataclasses.dataclass(frozen=True)
class Sustained:
    milliseconds: float  # for a call, over the whole run
    last_milliseconds: float  # over its last tenth, when the card is hot
    sensors: dict[str, dict[str, float]]  # the min, median and max of each


def sustain(
    contestant: Contestant, seconds: float, read_sensors: Callable[[], Mapping[str, float]]
) -> Sustained:
    """Keeps the GPU busy for long enough that its power limit shows."""
    count = 5 * _calls_in_a_turn(contestant.milliseconds(_FIRST_TURN_CALLS))
    readings: list[Mapping[str, float]] = []
    times: list[float] = []
    while sum(times) * count < seconds * 1e3:
        times.append(contestant.milliseconds(count, lambda: readings.append(read_sensors())))
    summaries = {"min": min, "median": statistics.median, "max": max}
    return Sustained(
        statistics.mean(times),
        statistics.mean(times[-math.ceil(len(times) / 10) :]),
        {
            sensor: {name: of([r[sensor] for r in readings]) for name, of in summaries.items()}
            for sensor in readings[0]
        },
    )
