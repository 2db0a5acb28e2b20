"""Index maps whose sizes are open. In place of tables, each axis has a list of digits."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .decline import Decline
from .symbolic.algebra import (
    at_indices,
    index,
    less,
    look_up,
    select,
    slope,
    split_outside,
    within,
    without_promises,
)
from .symbolic.arrays import OpenArray, arange, compact, from_indices
from .symbolic.digits import (
    Digit,
    Offset,
    as_one,
    digit,
    fewest,
    nested,
    split,
    strided,
    tabulated,
    values,
)
from .symbolic.expr import is_fixed, leaves, needs_fixed_size
from .tensors import Tensor

Axes = Iterable[Iterable[Digit]]


def _divides(part: int, whole: int) -> bool:
    return whole % part == 0


def _line(one: Digit, term: int) -> Any:
    """With -1 where it is outside."""
    element = without_promises(select(one.inside, term, -1))
    return from_indices([one.size], np.int64, lambda at: at_indices(element, at))


@dataclass(frozen=True)
class OpenPlaces:
    """As `Places`. An element lies at `origin` plus the offsets of its digits, the last fastest."""

    axes: tuple[tuple[Digit, ...], ...]
    origin: Offset

    @staticmethod
    def from_digits(axes: Axes, origin: Offset = (0, 0)) -> Any:
        """In one form for each map: digits with strides start at 0, and are as few as can be."""
        (pixel, channel), result = origin, []
        for digits in axes:
            kept = []
            for one in digits:
                if one.strides:
                    first = one.at(0)
                    pixel, channel = pixel + first[0], channel + first[1]
                    one = strided(one.size, *one.strides)
                if one != strided(1, 0, 0):
                    kept.append(one)
            result.append(tuple(fewest(kept)))
        return OpenPlaces(tuple(result), (pixel, channel))

    @staticmethod
    def of(tensor: Tensor) -> Any:
        axes = [strided(tensor.pixels, 1, 0)], [strided(tensor.channels, 0, 1)]
        return OpenPlaces.from_digits(axes)

    @staticmethod
    def outside(shape: Sequence[int]) -> Any:
        return OpenPlaces.from_digits([Digit(size, 0, 0, 0, 0)] for size in shape)

    @staticmethod
    def like(places: Any) -> OpenPlaces:
        """From tables, if they are a sum of one term for each axis."""
        if isinstance(places, OpenPlaces):
            return places
        if not places.count_inside():
            return OpenPlaces.outside(places.shape)
        pixel, channel = places.broadcast()
        first = np.unravel_index(places.inside.argmax(), places.inside.shape)
        origin, axes = (int(pixel[first]), int(channel[first])), []
        for axis in range(pixel.ndim):
            line = (*first[:axis], slice(None), *first[axis + 1 :])
            axes.append(
                [tabulated(pixel[line] - origin[0], channel[line] - origin[1], pixel[line] >= 0)]
            )
        made = OpenPlaces.from_digits(axes, origin)
        is_wrong = (made._table(0) != places.pixel) | (made._table(1) != places.channel)
        if (made.inside != places.inside).any() or (is_wrong & places.inside).any():
            needs_fixed_size()
        return made

    @staticmethod
    def concatenate(parts: Sequence[Any], axis: int) -> Any:
        parts = list(map(OpenPlaces.like, parts))
        *starts, size = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        pieces = [pair for pair in zip(starts, parts, strict=True) if pair[1].count_inside()]
        first = pieces[0][1] if pieces else parts[0]
        if any(
            part._with_axis(axis, ()).axes != first._with_axis(axis, ()).axes for _, part in pieces
        ):
            needs_fixed_size()
        lines = [as_one(part.axes[axis]) for _, part in pieces]
        count = sum(line.inside_count for line in lines)

        def place(at: int) -> Sequence[int]:
            total = [0, 0, 0]
            for (start, part), line in zip(pieces, lines, strict=True):
                *offset, inside = line.at(within(at - start, line.size))
                inside *= less(start - 1, at) * less(at, start + line.size)
                for term in (0, 1):
                    own = offset[term] + part.origin[term] - first.origin[term]
                    total[term] += own * inside if len(pieces) > 1 else own
                total[2] += inside
            return total[0], total[1], 1 if count == size else total[2]

        return first._with_axis(axis, [digit(size, place, count)])

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(one.size for one in digits) for digits in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def digits(self) -> list[Digit]:
        return [one for digits in self.axes for one in digits]

    def count_inside(self) -> int:
        return math.prod(one.inside_count for one in self.digits)

    def _table(self, term: int) -> np.ndarray:
        """The pixel (0), the channel (1) or whether it is inside (2), with open digits left out."""
        join, total = (np.multiply, 1) if term == 2 else (np.add, self.origin[term])
        lines = []
        for digits in self.axes:
            line = np.full(1, join.identity, np.int64)
            for one in digits:
                own = one[1 + term]
                if not is_fixed(one.size) or leaves(own, "size"):
                    own = 1 if term == 2 else own and needs_fixed_size()
                if is_fixed(one.size):
                    line = join.outer(line, values(one, own)).ravel()
            lines.append(compact(line))
        return functools.reduce(join, np.ix_(*lines), np.asarray(int(total)))

    @property
    def channel(self) -> np.ndarray:
        """For passes that work on channels. Raises Decline if it moves along an open size."""
        return self._table(1)

    @property
    def inside(self) -> np.ndarray:
        """Whether an element is inside at some size."""
        return self._table(2) > 0

    @property
    def pixel(self) -> np.ndarray:
        needs_fixed_size()

    broadcast = flat = needs_fixed_size

    def _with_axis(self, axis: int, digits: Iterable[Digit]) -> OpenPlaces:
        return self.from_digits((*self.axes[:axis], digits, *self.axes[axis + 1 :]), self.origin)

    def transpose(self, axes: Sequence[int]) -> OpenPlaces:
        return OpenPlaces(tuple(self.axes[axis] for axis in axes), self.origin)

    def broadcast_to(self, shape: Sequence[int]) -> Any:
        own, axes = self.reshape((1,) * (len(shape) - len(self.axes)) + self.shape), []
        for digits, old, new in zip(own.axes, own.shape, shape, strict=True):
            if old not in (1, new):
                needs_fixed_size()
            axes.append(digits if old == new else (*digits, strided(new, 0, 0)))
        return self.from_digits(axes, self.origin)

    def reshape(self, shape: Sequence[int]) -> OpenPlaces:
        if tuple(shape) == self.shape:
            return self
        if math.prod(shape) != self.size:
            needs_fixed_size()
        left, axes = fewest(self.digits), [[] for _ in shape]  # type: ignore[var-annotated]
        for digits, size in zip(reversed(axes), reversed(shape), strict=True):
            while size != 1:
                one = left.pop()
                if not _divides(one.size, size):
                    if not _divides(size, one.size):
                        needs_fixed_size()
                    rest, one = split(one, size)
                    left.append(rest)
                digits.insert(0, one)
                size //= one.size
        axes[0][:0] = left  # digits of one value, which may be outside
        return self.from_digits(axes, self.origin)

    def take(self, indices: Any, axis: int) -> Any:
        size, (count,) = self.shape[axis], indices.shape
        if np.array_equal(indices, arange(size)):
            return self
        line = as_one(self.axes[axis])

        def place(at: int) -> Sequence[int]:
            if not isinstance(indices, OpenArray):
                inside, source = look_up(indices >= 0, at), look_up(np.maximum(indices, 0), at)
            elif slope(indices.element, count) is None:
                inside, source = split_outside(indices.element_at(at))
                source = within(source, size)
            else:
                inside, source = 1, indices.element_at(at)
            *offset, was_inside = line.at(source)
            return *offset, inside * was_inside

        return self._with_axis(axis, [digit(count, place)])

    def windows(self, axis: int, starts: int, count: int, step: int) -> Any:
        """With two axes for one: [i, j] is its element i + j * step."""
        pixel, channel = as_one(self.axes[axis]).strides or needs_fixed_size()
        both = [strided(starts, pixel, channel)], [strided(count, pixel * step, channel * step)]
        return self.from_digits((*self.axes[:axis], *both, *self.axes[axis + 1 :]), self.origin)

    def varies_along(self, axis: int) -> bool:
        return any(one.strides != (0, 0) for one in self.axes[axis])

    def through(self, inner: Any, tensor: Tensor) -> Any:
        """These are places in `tensor`, whose own elements lie at `inner` in another."""
        inner = self.like(inner).reshape((tensor.pixels, tensor.channels))
        try:
            return self._through(inner)
        except Decline:  # a shuffle of channels is no sum of digits, but one table holds it
            return OpenPlaces(tuple(map(_with_one_table, self.axes)), self.origin)._through(inner)

    def _through(self, inner: OpenPlaces) -> OpenPlaces:
        (by_pixel, first), (by_channel, second) = (
            self._along(term, inner.axes[term]) for term in (0, 1)
        )
        parts = iter(map(_sum_of, self.digits, by_pixel, by_channel))
        axes = [[one for _ in digits for one in next(parts)] for digits in self.axes]
        axes[0][:0] = first, second
        return self.from_digits(axes, inner.origin)

    def _along(self, term: int, inner: Sequence[Digit]) -> tuple[list[list[Digit]], Digit]:
        """What each digit, and the origin, becomes when its pixel or channel indexes `inner`."""
        digits, start, line = self.digits, self.origin[term], as_one(inner)
        moving = [at for at, one in enumerate(digits) if one.offset[term] != 0]
        result: list[list[Digit]] = [[] for _ in digits]

        def looked_up(outer: Digit, shift: int) -> list[Digit]:
            return [digit(outer.size, lambda _: line.at(outer.offset[term] + shift))]

        if line.strides or not moving:
            for at in moving:
                result[at] = looked_up(digits[at], 0)
            return result, digit(1, lambda _: line.at(start))
        order = [moving[at] for at in nested([digits[at] for at in moving], term) or ()][::-1]
        sizes = [digits[at].size for at in order]
        if start == 0 and math.prod(sizes) == line.size:
            cut = OpenPlaces((tuple(inner),), (0, 0)).reshape(sizes)
            for at, own in zip(order, cut.axes, strict=True):
                result[at] = list(own)
            return result, Digit(1, *cut.origin, 1, 1)
        if len(moving) > 1:
            needs_fixed_size()
        result[moving[0]] = looked_up(digits[moving[0]], start)
        return result, strided(1, 0, 0)

    def by_pixel(self, tensor: Tensor) -> tuple[Any, Any] | None:
        matrix = self.reshape((tensor.pixels, tensor.channels))
        (rows, columns), (pixel, channel) = map(as_one, matrix.axes), matrix.origin
        if rows.channel != 0 or columns.pixel != 0:
            return None
        return _line(rows, rows.pixel + pixel), _line(columns, columns.channel + channel)

    def rows_and_columns(self, source: Tensor, result: Tensor) -> tuple[Any, Any] | None:
        """Of a map that moves pixels and channels apart, if it moves those two apart too."""
        grid = self.reshape(result.hwc)
        y, x = map(as_one, grid.axes[:2])
        row, column = divmod(grid.origin[0] + y.pixel + x.at(index(1, x.size))[0], source.width)
        if any(
            one.args[0] != axis
            for axis, at in enumerate((row, column))
            for one in leaves(at, "index")
        ):
            return None
        return _line(y, row), _line(x, at_indices(column, 0, index(0, x.size)))

    def lists_as(self, other: Any) -> bool:
        """Whether both list the same elements in the same order, whatever their axes."""
        other = self.like(other)
        return (fewest(self.digits), self.origin) == (fewest(other.digits), other.origin)

    def is_in_order(self, tensor: Tensor) -> bool:
        return self.lists_as(self.of(tensor))

    def grouping(self, tensor: Tensor) -> tuple[int, bool] | None:
        """If each row is a run of channels, in one pixel or all: the runs, and whether in all."""

        def extent(digits: Iterable[Digit], term: int) -> int | None:
            own = [one for one in digits if one.offset[term] != 0]
            return None if nested(own, term) is None else math.prod(one.size for one in own)

        whole = extent(self.digits, 0), extent(self.digits, 1), self.size
        if whole != (tensor.pixels, tensor.channels, tensor.pixels * tensor.channels):
            return None
        pixels, width = extent(self.axes[1], 0), extent(self.axes[1], 1)
        if width is None or pixels not in (1, tensor.pixels):
            return None
        return tensor.channels // width, pixels != 1


def _with_one_table(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """For each run of digits that stay in one pixel."""
    runs = itertools.groupby(digits, lambda one: one.pixel == 0 and is_fixed(one.size))
    return tuple(one for stays, run in runs for one in ([as_one([*run])] if stays else run))


def _sum_of(outer: Digit, *parts: list[Digit]) -> list[Digit]:
    """What a digit becomes, from what its pixel and its channel do."""
    parts = tuple(filter(None, parts))
    if len(parts) == 1 and outer.inside == 1:
        return parts[0]
    lines = list(map(as_one, parts))
    pixel, channel = sum(one.pixel for one in lines), sum(one.channel for one in lines)
    inside = math.prod(one.inside for one in (outer, *lines))
    if inside == outer.inside:
        return [digit(outer.size, lambda _: (pixel, channel, inside), outer.inside_count)]
    return [digit(outer.size, lambda _: (pixel, channel, inside))]
