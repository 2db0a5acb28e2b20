"""How far some values are from others."""

from __future__ import annotations

import math

import numpy as np

from .calibration import MASKED


class RelativeError:
    """The root mean square of a difference, as a share of the expected values'."""

    def __init__(self) -> None:
        self._noise = self._signal = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape != actual.shape:
            return
        expected, actual = (array.astype(np.float32, copy=False) for array in (expected, actual))
        if expected.min(initial=0) < MASKED:
            expected, actual = expected[expected >= MASKED], actual[expected >= MASKED]
        with np.errstate(all="ignore"):
            self._noise += float(np.square(actual - expected).sum())
            self._signal += float(np.square(expected).sum())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._noise + self._signal)

    @property
    def share(self) -> float | None:
        if not self.is_finite:
            raise ValueError("a model's values are not finite on these inputs")
        return math.sqrt(self._noise / self._signal) if self._signal else None

    @property
    def decibels(self) -> float | None:
        return -20 * math.log10(self.share) if self.share else None
