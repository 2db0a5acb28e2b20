"""How far a tensor's channels will go on other data than the samples.

Some channels are steady, and the samples show their range well. Others, such as a late layer's
features, wake for a few kinds of image and then go far beyond anything seen. To tell which holds,
the sample that set each channel's peak is left out, and the rest must predict that peak.
"""

from __future__ import annotations

import itertools

import numpy as np

from .calibration import Extremes

_HEADROOMS = (1.0, 1.25, 1.5, 2.0, 3.0)
_FLOORS = 2.0 ** -np.arange(8)  # as shares of the largest channel
_LEAST_SHARE = 1 / 1024
_STEADY = 0.5  # a channel whose typical peak is this much of its highest needs no floor
_MOST_CLIPPED = 16
_STEPS = 200  # between a signed range's 127 and an unsigned one's 255


def predict_reach(extremes: Extremes, importance: np.ndarray) -> tuple[np.ndarray, float]:
    """A floor for each channel's peak, and a factor to allow on top of them all.

    `importance` is what a squared error costs in each channel, or all zeros if that is not known.
    """
    peak, others = extremes.magnitude, extremes.runner_up
    largest = peak.max() or 1.0
    if extremes.batches < 2:
        return np.full(len(peak), largest * _FLOORS[2]), 1.0
    importance = importance if importance.any() else np.ones(len(peak))
    unsteady = (1 - extremes.typical / np.maximum(peak, largest * 1e-9) / _STEADY).clip(0)
    # A peak that is clipped takes some of its neighbours with it.
    clipped = min(2 * np.sqrt(extremes.values / extremes.batches), _MOST_CLIPPED)

    def floors(share: float) -> np.ndarray:
        return largest * np.maximum(share * unsteady, _LEAST_SHARE)

    def error(choice: tuple[float, float]) -> float:
        limits = np.maximum(others, floors(choice[0])) * choice[1]
        rounding = extremes.values * (limits / _STEPS) ** 2 / 12
        return importance @ (rounding + clipped * (peak - limits).clip(0) ** 2)

    share, headroom = min(itertools.product(_FLOORS, _HEADROOMS), key=error)
    return floors(share), headroom
