"""Turns index maps into the views that the runtime reads, and back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from .open_views import digits_of_view, view_of_digits
from .places import Places, compact
from .tensors import Tensor
from .views import MAX_MODES, Mode, View, view_of

_LARGEST_JOINED_TABLE = 2**14


def _lines(term: np.ndarray, anchor: tuple[int, ...]) -> list[np.ndarray]:
    """Through one element, along each axis. They keep the array's rank."""
    spots = [slice(at, at + 1) for at in np.minimum(anchor, np.subtract(term.shape, 1))]
    return [term[(*spots[:axis], slice(None), *spots[axis + 1 :])] for axis in range(term.ndim)]


def _as_one(outer: Mode, inner: Mode) -> Mode | None:
    size, tables = outer.size * inner.size, (np.ndim(outer.pixel), np.ndim(inner.pixel))
    if not any(tables):
        strides = inner.pixel * inner.size, inner.channel * inner.size
        follows = (outer.pixel, outer.channel) == strides
        return Mode(size, inner.pixel, inner.channel) if follows else None
    if not all(tables) or size > _LARGEST_JOINED_TABLE:
        return None
    inside = np.logical_and.outer(np.greater(outer.pixel, -1), np.greater(inner.pixel, -1)).ravel()
    pixel = np.where(inside, np.add.outer(outer.pixel, inner.pixel).ravel(), -1)
    return Mode(size, pixel, np.add.outer(outer.channel, inner.channel).ravel() * inside)


def _fewest(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    """Each mode costs a kernel a division, and each table a load."""
    result: list[Mode] = []
    for mode in modes:
        if result and (both := _as_one(result[-1], mode)):
            result[-1] = both
        else:
            result.append(mode)
    return tuple(result)


def _is_open(tensor: Tensor, places: Places) -> bool:
    return tensor.is_open or not isinstance(places, Places)


def as_view(tensor: Tensor, places: Places, zero_point: int = 0, scale: float = 1.0) -> View | None:
    """As `view_of`, without spelling out every element's place."""
    if _is_open(tensor, places):
        view: View | None = view_of_digits(tensor, places)
    else:
        view = _as_sum(tensor, places) or _with_pixel_table(tensor, places)
    return view and dataclasses.replace(view, zero_point=zero_point, scale=scale)


def _with_pixel_table(tensor: Tensor, places: Places) -> View | None:
    """Windows that wrap around the image have no stride from one to the next."""
    if len(places.shape) != 3 or places.pixel.shape[2] > 1 or places.pixel.min() < 0:
        return None
    pixels = places.pixel[..., 0]
    _, firsts, kinds = np.unique(pixels, axis=0, return_index=True, return_inverse=True)
    # Numbered as they first come, so that the numbers have strides.
    numbers = np.argsort(np.argsort(firsts))[kinds.ravel()]
    entries = numbers[:, None] * pixels.shape[1] + np.arange(pixels.shape[1])
    view = _as_sum(tensor, dataclasses.replace(places, pixel=entries[..., None]))
    return view and dataclasses.replace(view, pixel_table=pixels[np.sort(firsts)].ravel())


def _as_sum(tensor: Tensor, places: Places) -> View | None:
    inside = places.pixel >= 0
    anchor = tuple(map(int, np.unravel_index(inside.argmax(), inside.shape)))
    pixels, channels = _lines(places.pixel, anchor), _lines(places.channel, anchor)
    if (inside != functools.reduce(np.logical_and, (line >= 0 for line in pixels))).any():
        return None
    origin = []
    for term, lines in ((places.pixel, pixels), (places.channel, channels)):
        origin.append(int(lines[0].flat[anchor[0] if term.shape[0] > 1 else 0]))
        if ((term != sum(line - origin[-1] for line in lines) + origin[-1]) & inside).any():
            return None
    axes: list[tuple[Mode, ...]] = []
    pixel, channel = origin
    for size, *terms in zip(places.shape, pixels, channels, strict=True):
        along = view_of(tensor, Places((size,), *(term.ravel() for term in terms)).flat(tensor))
        assert along
        axes += map(_fewest, along.axes)
        pixel, channel = pixel + along.pixel - origin[0], channel + along.channel - origin[1]
    return View(tensor, tuple(axes), pixel, channel)


def as_flat_view(tensor: Tensor, places: Places, result: Tensor) -> View:
    """With one axis, for an array that is laid out as `result`."""
    if _is_open(tensor, places):
        return view_of_digits(tensor, places.reshape([places.size]))
    view = as_view(tensor, places.reshape((result.pixels, result.channels)))
    if view:
        modes = tuple(mode for modes in view.axes for mode in modes if mode.size > 1)
        if 0 < len(modes) <= MAX_MODES:
            return dataclasses.replace(view, axes=(modes,))
    view = view_of(tensor, places.flat(tensor).ravel())
    assert view
    return dataclasses.replace(view, axes=(_fewest(view.axes[0]),))


def places_of(view: View) -> Places:
    """Of a view that is nowhere outside."""
    if view.is_open:
        return digits_of_view(view)

    def line(modes: tuple[Mode, ...], name: str) -> np.ndarray:
        offsets = np.zeros(1, np.int32)
        for mode in modes:
            step = getattr(mode, name)
            own = step if np.ndim(step) else np.arange(mode.size) * step
            offsets = np.add.outer(offsets, own.astype(np.int32)).ravel()
        return compact(offsets)

    def term(name: str) -> np.ndarray:
        grids = np.meshgrid(*(line(modes, name) for modes in view.axes), indexing="ij", sparse=True)
        return sum(grids[1:], grids[0] + getattr(view, name))

    pixel = term("pixel") if view.pixel_table is None else view.pixel_table[term("pixel")]
    return Places(view.shape, pixel, term("channel"))
