"""A strided transposed convolution that multiplies no zeros.

With stride s, output row q * s + p sees only the taps p, p + s, ... of input rows q, q - 1, ...
So each phase p is a plain convolution. One layer makes all phases side by side in its channels,
and a gather unfolds them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..ir.layers import CHANNEL_ALIGNMENT, Axis
from ..ir.steps import Step, map_channels
from ..ir.symbolic.arrays import arange


def _pad_filters(array: np.ndarray) -> np.ndarray:
    return np.pad(array, [(0, -len(array) % CHANNEL_ALIGNMENT)] + [(0, 0)] * (array.ndim - 1))


def phase_axis(axis: Axis, count: int) -> tuple[Axis, int, np.ndarray]:
    """The plain convolution's window and output size, and where the `count` outputs lie in that."""
    taps = math.ceil(axis.size / axis.stride)
    skipped, first = divmod(axis.pad_before, axis.stride)
    size = (first + count - 1) // axis.stride + 1
    return Axis(taps, pad_before=taps - 1 - skipped), size, arange(count) + first


def phase_weights(flipped: np.ndarray, phases: tuple[int, int]) -> np.ndarray:
    """From OHWI to OHWI, with all filters once for each phase."""
    (y, x), (_, height, width, channels) = phases, flipped.shape
    weights = np.pad(_pad_filters(flipped), [(0, 0), (-height % y, 0), (-width % x, 0), (0, 0)])
    taps = weights.shape[1] // y, weights.shape[2] // x
    weights = weights.reshape(-1, taps[0], y, taps[1], x, channels)[:, :, ::-1, :, ::-1]
    return weights.transpose(2, 4, 0, 1, 3, 5).reshape(-1, *taps, channels)


def for_each_phase(steps: Sequence[Step], phases: tuple[int, int]) -> list[Step]:
    count = math.prod(phases)
    return [map_channels(step, lambda v: np.tile(_pad_filters(v), count)) for step in steps]
