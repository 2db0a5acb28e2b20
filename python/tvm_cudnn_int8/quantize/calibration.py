"""What the samples show of each tensor, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from .samples import Samples
from .session import Probe

BINS = 4096


@dataclass
class Extremes:
    """By channel, or one of each. Zero lies between them."""

    low: np.ndarray
    high: np.ndarray
    typical: np.ndarray  # the mean, over the samples, of each one's largest magnitude

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


def measure_extremes(
    model: onnx.ModelProto, tensors: Sequence[str], by_channel: Sequence[str], samples: Samples
) -> dict[str, Extremes]:
    probe, channelwise = Probe(model, [*tensors, *by_channel]), set(by_channel)
    found: dict[str, Extremes] = {}
    for count, feeds in enumerate(samples.batches("Measuring ranges"), 1):
        for name, values in probe(feeds).items():
            axes = (0, *range(2, values.ndim)) if name in channelwise else None
            low, high = values.min(axes, initial=0), values.max(axes, initial=0)
            if not np.isfinite([low, high]).all():
                raise ValueError(f"tensor {name!r} is not finite on a calibration sample")
            before = found.get(name, Extremes(low, high, np.zeros_like(low)))
            typical = before.typical + (np.maximum(-low, high) - before.typical) / count
            found[name] = Extremes(
                np.minimum(before.low, low), np.maximum(before.high, high), typical
            )
    return found


@dataclass
class Histogram:
    """Of the magnitudes other than zero, which every scale keeps exact."""

    largest: float
    counts: np.ndarray
    zeros: int = 0

    def add(self, values: np.ndarray) -> None:
        # Rounding up leaves place 0 to the zeros.
        places = np.ceil(np.abs(values.ravel()) / np.float32(self.largest or 1) * BINS)
        counts = np.bincount(np.minimum(places, BINS).astype(np.intp), minlength=BINS + 1)
        self.zeros += int(counts[0])
        self.counts += counts[1:]


def measure_histograms(
    model: onnx.ModelProto, largest: Mapping[str, float], samples: Samples
) -> dict[str, Histogram]:
    probe = Probe(model, list(largest))
    found = {name: Histogram(value, np.zeros(BINS, np.int64)) for name, value in largest.items()}
    for feeds in samples.batches("Counting values"):
        for name, values in probe(feeds).items():
            found[name].add(values)
    return found
