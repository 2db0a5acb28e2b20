"""Index maps: where each element of an array lies in a tensor. They rearrange as arrays do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .open_places import OpenPlaces
from .symbolic.arrays import OpenArray, compact
from .symbolic.expr import is_fixed
from .tensors import Tensor


def _matching_runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have as many elements in both shapes."""
    start = end = 0, 0
    while end != (len(old), len(new)):
        have, want = math.prod(old[: end[0]]), math.prod(new[: end[1]])
        takes_old = end[0] < len(old) and have <= want
        end = end[0] + takes_old, end[1] + (not takes_old)
        if math.prod(old[: end[0]]) == math.prod(new[: end[1]]):
            yield slice(start[0], end[0]), slice(start[1], end[1])
            start = end


def _along(line: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return line.reshape([-1 if other == axis else 1 for other in range(rank)])


@dataclass(frozen=True, eq=False)
class Places:
    """`pixel` and `channel` broadcast to `shape`. A pixel of -1 is outside the tensor.

    Most maps move pixels and channels apart, so both are far smaller than the array. Where a size
    is open, an `OpenPlaces` stands in.
    """

    shape: tuple[int, ...]
    pixel: np.ndarray
    channel: np.ndarray

    @staticmethod
    def of(tensor: Tensor) -> Places:
        """Its own elements, as [pixels, channels]."""
        if tensor.is_open:
            return OpenPlaces.of(tensor)
        pixel, channel = (np.arange(n, dtype=np.int32) for n in (tensor.pixels, tensor.channels))
        return Places((tensor.pixels, tensor.channels), pixel[:, None], channel[None])

    @staticmethod
    def from_flat(places: np.ndarray, tensor: Tensor) -> Places:
        """From pixel * channels + channel."""
        return Places(places.shape, *map(compact, np.divmod(places, tensor.channels)))

    @staticmethod
    def outside(shape: Sequence[int]) -> Places:
        if not is_fixed(*shape):
            return OpenPlaces.outside(shape)
        zero = np.zeros((1,) * len(shape), np.int32)
        return Places(tuple(shape), zero - 1, zero)

    @staticmethod
    def concatenate(parts: Sequence[Places], axis: int) -> Places:
        if not all(isinstance(part, Places) for part in parts):
            return OpenPlaces.concatenate(parts, axis)

        def sized(shape: Sequence[int], size: int) -> tuple[int, ...]:
            return *shape[:axis], size, *shape[axis + 1 :]

        def joined(terms: list[np.ndarray]) -> np.ndarray:
            common = np.broadcast_shapes(*(sized(term.shape, 1) for term in terms))
            shapes = (sized(common, part.shape[axis]) for part in parts)
            return compact(np.concatenate(list(map(np.broadcast_to, terms, shapes)), axis))

        shape = sized(parts[0].shape, sum(part.shape[axis] for part in parts))
        # Outside, any channel will do, and another part's keeps the array small.
        known = next((part.channel for part in parts if part.count_inside()), parts[0].channel)
        spare = known if known.shape[axis] == 1 else known.take([0], axis)
        channels = [part.channel if part.count_inside() else spare for part in parts]
        return Places(shape, joined([part.pixel for part in parts]), joined(channels))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inside(self) -> np.ndarray:
        return self.pixel >= 0

    def count_inside(self) -> int:
        return int(self.inside.sum()) * (self.size // self.pixel.size)

    def broadcast(self) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.pixel, self.shape), np.broadcast_to(self.channel, self.shape)

    def flat(self, tensor: Tensor) -> np.ndarray:
        """pixel * channels + channel, or -1, for every element."""
        places = np.where(self.pixel < 0, -1, self.pixel * tensor.channels + self.channel)
        return np.broadcast_to(places, self.shape)

    def _each(self, shape: Sequence[int], change: Callable[[np.ndarray], np.ndarray]) -> Places:
        return Places(tuple(shape), change(self.pixel), change(self.channel))

    def transpose(self, axes: Sequence[int]) -> Places:
        return self._each([self.shape[axis] for axis in axes], lambda term: term.transpose(axes))

    def broadcast_to(self, shape: Sequence[int]) -> Places:
        if not is_fixed(*shape):
            return OpenPlaces.like(self).broadcast_to(shape)
        new = (1,) * (len(shape) - len(self.shape))
        return self._each(shape, lambda term: term.reshape(new + term.shape))

    def reshape(self, shape: Sequence[int]) -> Places:
        if tuple(shape) == self.shape:
            return self
        assert math.prod(shape) == self.size
        runs = list(_matching_runs(self.shape, shape))

        def change(term: np.ndarray) -> np.ndarray:
            spread, result = list(term.shape), [1] * len(shape)
            for old, new in runs:
                if math.prod(term.shape[old]) > 1:
                    spread[old], result[new] = self.shape[old], shape[new]
            return compact(np.broadcast_to(term, spread).reshape(result))

        return self._each(shape, change)

    def take(self, indices: np.ndarray, axis: int) -> Places:
        """An index of -1 is outside."""
        if isinstance(indices, OpenArray):
            return OpenPlaces.like(self).take(indices, axis)
        if np.array_equal(indices, np.arange(self.shape[axis])):
            return self
        shape = *self.shape[:axis], len(indices), *self.shape[axis + 1 :]
        taken = self._each(
            shape, lambda term: term if term.shape[axis] == 1 else compact(term.take(indices, axis))
        )
        if indices.min() >= 0:
            return taken
        pixel = np.where(_along(indices, axis, len(shape)) < 0, -1, taken.pixel)
        return Places(shape, compact(pixel), taken.channel)

    def varies_along(self, axis: int) -> bool:
        return any(compact(term).shape[axis] > 1 for term in (self.pixel, self.channel))

    def through(self, inner: Places, tensor: Tensor) -> Places:
        """These are places in `tensor`, whose own elements lie at `inner` in another."""
        if not isinstance(inner, Places):
            return OpenPlaces.like(self).through(inner, tensor)
        inner = inner.reshape((tensor.pixels, tensor.channels))
        zero = np.zeros((1,) * len(self.shape), np.int32)

        def looked_up(term: np.ndarray) -> np.ndarray:
            rows, columns = term.shape
            return term[self.pixel if rows > 1 else zero, self.channel if columns > 1 else zero]

        pixel = looked_up(inner.pixel)
        if self.pixel.min() < 0:
            pixel = np.where(self.pixel < 0, -1, pixel)
        return Places(self.shape, compact(pixel), compact(looked_up(inner.channel)))

    def by_pixel(self, tensor: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        """For an array laid out as `tensor`: each pixel's pixel and each channel's channel.

        None unless the two move apart. Either may be -1.
        """
        matrix = self.reshape((tensor.pixels, tensor.channels))
        if matrix.channel.shape[0] > 1:
            return None
        pixels, kept = matrix.pixel.max(1), (matrix.pixel >= 0).any(0)
        if matrix.pixel.shape[1] > 1 and (matrix.pixel[:, kept] != pixels[:, None]).any():
            return None
        channels = np.where(kept, matrix.channel[0], -1)
        return np.broadcast_to(pixels, tensor.pixels), np.broadcast_to(channels, tensor.channels)

    def is_in_order(self, tensor: Tensor) -> bool:
        """Whether it lists all of the tensor's elements, as they lie."""
        if self.size != tensor.pixels * tensor.channels:
            return False
        if self.shape[-1] > 1 and tensor.channels > 1 and self.channel.shape[-1] == 1:
            return False
        own, matrix = Places.of(tensor), self.reshape((tensor.pixels, tensor.channels))
        return np.array_equal(matrix.pixel, own.pixel) and np.array_equal(
            matrix.channel, own.channel
        )
