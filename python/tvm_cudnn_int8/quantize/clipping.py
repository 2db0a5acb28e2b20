"""Chooses the magnitude at which a tensor saturates. Clipping more makes every step finer."""

from __future__ import annotations

import numpy as np

from .calibration import BINS, Histogram
from .settings import Settings

_CANDIDATE_STRIDE = 8
# Divergence alone would clip most of a tensor whose values crowd into a few bins.
_LEAST_KEPT_BY_ENTROPY = 99.9


def _percentile(histogram: Histogram, percent: float) -> int:
    below = histogram.zeros + np.cumsum(histogram.counts)
    return min(BINS, 1 + int(np.searchsorted(below, percent / 100 * below[-1])))


def _least_squared_error(histogram: Histogram, steps: float) -> int:
    (filled,) = np.nonzero(histogram.counts)
    centres = filled + 0.5
    limits = np.arange(_CANDIDATE_STRIDE, BINS + 1, _CANDIDATE_STRIDE)[:, None]
    # A value below a third of a step or so errs by no more than itself.
    rounding = np.minimum(centres**2, (limits / steps) ** 2 / 12)
    errors = np.where(centres > limits, (centres - limits) ** 2 + rounding, rounding)
    return int(limits[np.argmin(errors @ histogram.counts[filled]), 0])


def _divergence(counts: np.ndarray, limit: int, steps: float) -> float:
    """Of the values as quantized from the values as clipped."""
    kept = counts[:limit].astype(np.float64)
    clipped = kept.copy()
    clipped[-1] += counts[limit:].sum()
    filled = clipped > 0
    step = np.rint((np.arange(limit) + 0.5) * steps / limit).astype(np.intp)
    # Each step's count is spread evenly over those of its bins that hold anything.
    spread = (np.bincount(step, kept) / np.maximum(np.bincount(step, filled), 1))[step]
    p, q = clipped[filled], np.maximum(spread[filled], 0.5)
    return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))


def _least_divergence(histogram: Histogram, steps: float) -> int:
    least = max(int(steps), _percentile(histogram, _LEAST_KEPT_BY_ENTROPY))
    limits = range(BINS, least - 1, -2 * _CANDIDATE_STRIDE)
    return min(limits, key=lambda limit: _divergence(histogram.counts, limit, steps))


def choose_limit(histogram: Histogram, steps: float, settings: Settings) -> float:
    """`steps` is how many lie between zero and the limit."""
    if not histogram.counts.any():
        return histogram.largest
    if settings.method == "percentile":
        bins = _percentile(histogram, settings.percentile)
    elif settings.method == "entropy":
        bins = _least_divergence(histogram, steps)
    else:
        bins = _least_squared_error(histogram, steps)
    return histogram.largest * bins / BINS
