"""What the samples show of each tensor, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import name_of
from .samples import Samples
from .session import Probe

BINS = 4096
# Below this a value is a mask or padding, such as -inf. It saturates, and has no say in the range.
MASKED = -1e30


def _unmasked(values: np.ndarray) -> np.ndarray:
    return np.where(values < MASKED, 0, values) if values.min(initial=0) < MASKED else values


class Extremes:
    """By channel, or one of each. Zero lies between them.

    `peaks` has the two sides as magnitudes: how far below zero values go, and how far above.
    """

    def __init__(self, channels: int) -> None:
        self.peaks = np.zeros((2, channels))
        self.batches = 0
        self.runner_up = np.zeros(channels)  # the magnitude, without the batch that set it
        self.values = 0  # for each channel, over all batches
        self._peak_sum = np.zeros(channels)
        self._sums = np.zeros((2, channels))  # of the values, and of their squares

    def add(self, values: np.ndarray) -> None:
        """`values` are [before, channel, after]."""
        peaks = np.array([-values.min((0, 2), initial=0), values.max((0, 2), initial=0)], float)
        self.runner_up = np.maximum(self.runner_up, np.minimum(self.magnitude, peaks.max(0)))
        self.peaks = np.maximum(self.peaks, peaks)
        self.batches += 1
        self._peak_sum += peaks.max(0)
        self._sums += np.einsum("bca->c", values), np.einsum("bca,bca->c", values, values)
        self.values += len(values) * values.shape[2]

    @property
    def variance(self) -> np.ndarray:
        mean, square = self._sums / max(self.values, 1)
        return np.maximum(square - mean**2, 0)

    @property
    def magnitude(self) -> np.ndarray:
        return self.peaks.max(0)

    @property
    def typical(self) -> np.ndarray:
        """The mean, over the batches, of each one's magnitude."""
        return self._peak_sum / max(self.batches, 1)


def measure_extremes(
    model: ir.Model, channel_axes: Mapping[ir.Value, int | None], samples: Samples
) -> dict[ir.Value, Extremes]:
    probe = Probe(model, list(map(name_of, channel_axes)))
    found: dict[ir.Value, Extremes] = {}
    for feeds in samples.batches("Measuring ranges"):
        probed = probe(feeds)
        for value, axis in channel_axes.items():
            array = _unmasked(probed[name_of(value)])
            sizes = (
                (1, 1)
                if axis is None
                else (np.prod(array.shape[:axis], dtype=int), array.shape[axis])
            )
            if value not in found:
                found[value] = Extremes(sizes[1])
            if array.size:
                found[value].add(array.reshape(*sizes, -1))
            if not np.isfinite(found[value].peaks).all():
                raise ValueError(f"tensor {value.name!r} is not finite on a calibration sample")
    return found


@dataclass
class Histogram:
    """Of the magnitudes other than zero, which every scale keeps exact."""

    largest: float
    counts: np.ndarray
    zeros: int = 0

    def add(self, values: np.ndarray) -> None:
        # Rounding up leaves place 0 to the zeros.
        places = np.abs(_unmasked(values).ravel())
        places /= np.float32(self.largest or 1)
        places *= BINS
        np.minimum(np.ceil(places, places), BINS, out=places)
        counts = np.bincount(places.astype(np.intp), minlength=BINS + 1)
        self.zeros += int(counts[0])
        self.counts += counts[1:]


def measure_histograms(
    model: ir.Model, largest: Mapping[ir.Value, float], samples: Samples
) -> dict[ir.Value, Histogram]:
    probe = Probe(model, list(map(name_of, largest)))
    found = {value: Histogram(peak, np.zeros(BINS, np.int64)) for value, peak in largest.items()}
    for feeds in samples.batches("Counting values"):
        probed = probe(feeds)
        for value, histogram in found.items():
            histogram.add(probed[name_of(value)])
    return found
