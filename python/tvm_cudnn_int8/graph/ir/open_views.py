"""Turns open index maps into views, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from .open_places import OpenPlaces
from .symbolic.algebra import select
from .symbolic.arrays import element_at
from .symbolic.digits import Digit, as_one, digit, strided, values
from .symbolic.expr import least
from .tensors import Tensor
from .views import MAX_MODES, Mode, View


def _in_runs(mode: Mode) -> tuple[Mode, ...]:
    """A table of runs of neighbouring channels becomes two modes, so that kernels load vectors."""
    pixel, channel = mode.pixel, mode.channel
    if isinstance(pixel, np.ndarray) and isinstance(channel, np.ndarray):
        for run in (run for run in (16, 8, 4) if mode.size % run == 0):
            pixels, channels = pixel.reshape(-1, run), channel.reshape(-1, run)
            in_line = (channels == channels[:, :1] + np.arange(run)) | (pixels < 0)
            if in_line.all() and (pixels == pixels[:, :1]).all():
                return Mode(mode.size // run, pixel[::run], channel[::run]), Mode(run, 0, 1)
    return (mode,)


def view_of_digits(tensor: Tensor, places: Any) -> View:
    places = OpenPlaces.like(places)
    (pixel, channel), axes = places.origin, []
    for digits in places.axes:
        modes = []
        if not 0 < len(digits) <= MAX_MODES:
            digits = as_one(digits[: 1 - MAX_MODES]), *digits[1 - MAX_MODES :]
        for one in digits:
            if one.strides and one.at(0) == (0, 0, 1):
                modes.append(Mode(one.size, *one.strides))
                continue
            # A table's pixel is negative only where it is outside.
            shift = 0 if least(one.pixel) >= 0 else tensor.pixels
            terms = select(one.inside, one.pixel + shift, -1), one.inside * one.channel
            modes.append(Mode(one.size, *(values(one, term) for term in terms)))
            pixel -= shift
        if len(modes) < MAX_MODES:
            modes += _in_runs(modes.pop())
        axes.append(tuple(modes))
    return View(tensor, tuple(axes), pixel, channel)


def digits_of_view(view: View) -> Any:
    """Of one that is nowhere outside."""

    def as_digit(mode: Mode) -> Digit:
        if np.ndim(mode.pixel):
            return digit(
                mode.size, lambda at: (element_at(mode.pixel, at), element_at(mode.channel, at), 1)
            )
        return strided(mode.size, mode.pixel, mode.channel)  # type: ignore[arg-type]

    axes = (map(as_digit, modes) for modes in view.axes)
    return OpenPlaces.from_digits(axes, (view.pixel, view.channel))
