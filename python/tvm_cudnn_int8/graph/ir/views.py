"""A view reads a tensor as an array with other axes, so that moving its elements takes no copy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .symbolic.arrays import OpenArray
from .symbolic.expr import Expr
from .tensors import Tensor

MAX_VIEWS = 8
MAX_MODES = 16
_PIXEL = 2**32  # a place is coded as pixel * _PIXEL + channel, so that places add as numbers do


@dataclass(frozen=True, eq=False)
class Mode:
    """One digit of an index: its strides, or a table of `size` offsets in which -1 is outside."""

    size: int
    pixel: int | np.ndarray
    channel: int | np.ndarray


@dataclass(frozen=True, eq=False)
class View:
    """An element lies at the sum of its digits' offsets, and is (stored - zero_point) * scale."""

    tensor: Tensor
    axes: tuple[tuple[Mode, ...], ...]  # the last mode of each is the fastest
    pixel: int = 0
    channel: int = 0
    zero_point: int = 0
    scale: float = 1.0
    # For three axes, of which the last stays in one pixel: the sum is looked up here for the pixel.
    pixel_table: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(mode.size for mode in modes) for modes in self.axes)

    @property
    def is_open(self) -> bool:
        numbers = (n for modes in self.axes for mode in modes for n in vars(mode).values())
        return self.tensor.is_open or any(
            isinstance(n, Expr | OpenArray) for n in (self.pixel, self.channel, *numbers)
        )


class _Places(NamedTuple):
    codes: np.ndarray
    inside: np.ndarray


def _decode(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pixels = (codes + _PIXEL // 2) // _PIXEL
    return pixels, codes - pixels * _PIXEL


def _as_sum(codes: np.ndarray, inside: np.ndarray) -> tuple[_Places, _Places] | None:
    """A matrix as a column plus a row."""
    rows, columns = np.asarray(inside.any(1)), np.asarray(inside.any(0))
    row, column = rows.argmax(), columns.argmax()
    outer, inner = codes[:, column], codes[row] - codes[row, column]
    if (inside != np.outer(rows, columns)).any():
        return None
    if (inside & (codes != outer[:, None] + inner)).any():
        return None
    return _Places(outer, rows), _Places(inner, columns)


def _split(places: _Places, inner: int) -> tuple[_Places, _Places] | None:
    codes, inside = (array.reshape(-1, inner) for array in places)
    corner = np.s_[:16, :1024]  # most sizes fail there, at a fraction of the cost
    return _as_sum(codes[corner], inside[corner]) and _as_sum(codes, inside)


def _even_run(places: _Places) -> int:
    """How many of the first places lie one stride apart."""
    codes, inside = places
    even = inside & (codes == codes[0] + np.arange(len(codes)) * (codes[:2][-1] - codes[0]))
    return len(codes) if even.all() else int(even.argmin())


def _fastest_digit(places: _Places) -> tuple[_Places, _Places] | None:
    """The rest and that digit: the longest one with a stride, or else the shortest table."""
    count, run = len(places.codes), _even_run(places)
    if run == count:
        return None
    small = [size for size in range(2, math.isqrt(count) + 1) if count % size == 0]
    sizes = sorted({*small, *(count // size for size in small)})
    order = [*(s for s in reversed(sizes) if s <= run), *(s for s in sizes if s > run)]
    return next(filter(None, (_split(places, size) for size in order)), None)


def _mode(places: _Places) -> tuple[Mode, int]:
    """And the code that is left for the view's own offset."""
    codes, inside = places
    if _even_run(places) == len(codes):
        strides = map(int, _decode(codes[:2][-1] - codes[0]))
        return Mode(len(codes), *strides), int(codes[0])
    pixels, channels = _decode(codes)
    pixel, channel = (int(part[inside].min()) if inside.any() else 0 for part in (pixels, channels))
    tables = np.where(inside, pixels - pixel, -1), np.where(inside, channels - channel, 0)
    return Mode(len(codes), *tables), pixel * _PIXEL + channel


def view_of(
    tensor: Tensor, places: np.ndarray, zero_point: int = 0, scale: float = 1.0
) -> View | None:
    """`places` has the view's shape, and holds pixel * channels + channel, or -1 for outside.

    None if a place is not a sum of one term for each axis.
    """
    pixels, channels = np.divmod(places.ravel().astype(np.int64), tensor.channels)
    rest = _Places(pixels * _PIXEL + channels, places.ravel() >= 0)
    axes: list[tuple[Mode, ...]] = []
    offset = 0
    for axis in reversed(range(places.ndim)):
        along = rest
        if axis:
            if not (parts := _split(rest, places.shape[axis])):
                return None
            rest, along = parts
        digits: list[_Places] = []
        while len(digits) + 1 < MAX_MODES and (parts := _fastest_digit(along)):
            along, digit = parts
            digits.insert(0, digit)
        modes, offsets = zip(*map(_mode, (along, *digits)), strict=True)
        axes.insert(0, modes)
        offset += sum(offsets)
    pixel, channel = map(int, _decode(np.asarray(offset)))
    return View(tensor, tuple(axes), pixel, channel, zero_point, scale)
