"""One digit of an index map: how far each of its values moves the pixel and the channel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .algebra import at_indices, index, look_up, slope
from .arrays import from_indices
from .expr import atom, is_fixed, leaves, needs_fixed_size

UNCOUNTED = atom("size", "an unknown number")
Offset = tuple[int, int]  # in pixels and in channels


class Digit(NamedTuple):
    """`pixel`, `channel` and `inside` are formulas of `index(0, size)`."""

    size: int
    pixel: int
    channel: int
    inside: int
    inside_count: int

    @property
    def offset(self) -> Offset:
        return self.pixel, self.channel

    def at(self, value: int) -> tuple[int, int, int]:
        pixel, channel, inside = (at_indices(term, value) for term in self[1:4])
        return pixel, channel, inside

    @property
    def strides(self) -> Offset | None:
        return _strides(self)


@functools.lru_cache(4096)
def _strides(digit: Digit) -> Offset | None:
    pixel, channel = (slope(term, digit.size) for term in digit.offset)
    return None if pixel is None or channel is None or digit.inside != 1 else (pixel, channel)


def strided(size: int, pixel: int, channel: int) -> Digit:
    return Digit(size, index(0, size) * pixel, index(0, size) * channel, 1, size)


def tabulated(pixel: np.ndarray, channel: np.ndarray, inside: np.ndarray) -> Digit:
    at = index(0, len(inside))
    tables = pixel * inside, channel * inside, inside
    return Digit(len(inside), *(look_up(table, at) for table in tables), int(inside.sum()))  # type: ignore[call-arg]


def digit(size: int, place: Callable[[int], Sequence[int]], inside_count: int = UNCOUNTED) -> Digit:
    """`place` gives the pixel, the channel and whether that is inside."""
    pixel, channel, inside = place(index(0, size))
    count = inside * size if is_fixed(inside) else inside_count
    made = Digit(size, pixel, channel, inside, count)
    if not is_fixed(size) or made.strides or any(leaves(term, "size") for term in made[1:4]):
        return made
    return tabulated(*(values(made, term) for term in made[1:4]))


def values(one: Digit, term: int) -> np.ndarray:
    return from_indices([one.size], np.int64, lambda _: term)


def _follows(outer: Digit, inner: Digit) -> bool:
    steps = inner.strides
    return bool(steps and outer.strides == (steps[0] * inner.size, steps[1] * inner.size))


def _joined(outer: Digit, inner: Digit) -> Digit:
    if _follows(outer, inner):
        assert inner.strides
        (a, b, _), (c, d, _), (pixel, channel) = outer.at(0), inner.at(0), inner.strides
        return digit(outer.size * inner.size, lambda i: (a + c + i * pixel, b + d + i * channel, 1))

    def place(at: int) -> tuple[int, int, int]:
        slow, fast = outer.at(at // inner.size), inner.at(at % inner.size)
        return slow[0] + fast[0], slow[1] + fast[1], slow[2] * fast[2]

    return digit(outer.size * inner.size, place, outer.inside_count * inner.inside_count)


def as_one(digits: Sequence[Digit]) -> Digit:
    return functools.reduce(_joined, digits) if digits else strided(1, 0, 0)


def fewest(digits: Iterable[Digit]) -> list[Digit]:
    """With neighbours that have one stride between them joined."""
    result: list[Digit] = []
    for one in digits:
        result.append(_joined(result.pop(), one) if result and _follows(result[-1], one) else one)
    return result


def split(whole: Digit, size: int) -> tuple[Digit, Digit]:
    """Into a slower digit and a faster one of that size, if it is the sum of two such."""
    count, (pixel, channel, _) = whole.size // size, whole.at(0)

    def fast(at: int) -> tuple[int, int, int]:
        place = whole.at(at)
        return place[0] - pixel, place[1] - channel, 1

    def error(term: int, slow: int, at: int) -> int:
        true, start = whole.at(slow * size + at), whole.at(slow * size)
        return (
            (true[term] - start[term] - fast(at)[term]) * true[2]
            if term < 2
            else true[2] - start[2]
        )

    for term in () if whole.strides else range(3):
        if from_indices((count, size), np.int64, functools.partial(error, term)).any():
            needs_fixed_size()
    return digit(count, lambda at: whole.at(at * size)), digit(size, fast)


def nested(digits: Sequence[Digit], term: int) -> list[int] | None:
    """The digits' places, fastest first, if together they count pixels (0) or channels (1)."""
    strides, order, step = [one.strides for one in digits], [], 1
    for _ in digits:
        wanted = (step, 0) if term == 0 else (0, step)
        if wanted not in strides:
            return None
        order.append(strides.index(wanted))
        step *= digits[order[-1]].size
    return order
