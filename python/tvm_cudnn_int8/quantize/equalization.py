"""Chooses a factor for each channel, so that one scale suits a whole tensor.

A tensor's largest channel sets the steps of all the others. Scaling a small channel up scales the
weights that read it down, and makes them coarser. A depthwise layer does not mind, since each of
its channels has a scale of its own. For the others the excess is split between the tensor and the
weights, as in Nagel et al., "Data-Free Quantization", and Xiao et al., "SmoothQuant", at the ratio
that an estimate of the layers' noise likes best.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from .calibration import Extremes
from .channels import Channels
from .network import Layer
from .placement import Group
from .reach import predict_reach
from .scales import SKEW, may_have_any_zero_point

_SPLITS = (1.0, 0.875, 0.75, 0.625, 0.5)  # how much of the excess the tensor is relieved of
_LEAST_WEIGHT_SHARE = 1 / 32
# Rounding against the input's covariance removes about this much of the weights' noise.
_WEIGHT_NOISE = 0.5


def _spans(peaks: np.ndarray, importance: np.ndarray, may_be_skewed: bool) -> np.ndarray:
    """For each channel, the width of the narrowest range that has the tensor's zero point."""
    below, above = peaks
    if not below.any():
        return above
    ratios = [1.0, *(np.geomspace(SKEW, 1 / 128, 11) if may_be_skewed else ())]
    spans = (np.maximum(above, below / ratio) * (1 + ratio) for ratio in ratios)
    return min(
        spans, key=lambda span: importance @ span**2 if importance.any() else np.log(span).mean()
    )


class _Reader:
    """Estimates the noise in a layer's result, as a share of its variance."""

    def __init__(self, layer: Layer, indexes: np.ndarray, extremes: Extremes) -> None:
        weights = layer.grouped()
        self.indexes, self.taps = indexes.reshape(layer.groups, -1), weights.shape[3]
        self.largest = np.abs(weights).max(3)
        self.power = np.einsum("goit,goit->gi", weights, weights, dtype=np.float64)
        self.variance = extremes.variance.reshape(layer.groups, -1)
        self.signal = (self.power * self.variance).sum()

    def weight_shares(self) -> np.ndarray:
        """For each input channel, the most of a filter's range that its weights use."""
        ranges = self.largest.max(2, keepdims=True)
        return (self.largest / np.where(ranges > 0, ranges, 1)).max(1)

    def noise(self, all_factors: np.ndarray, step: float) -> float:
        factors = all_factors[self.indexes]
        of_input = step**2 * (self.power / factors**2).sum()
        steps = (self.largest / factors[:, None].astype(np.float32)).max(2).astype(float) / 127
        of_weights = (steps**2).sum(1) @ (self.variance * factors**2).sum(1) * self.taps
        return (of_input + _WEIGHT_NOISE * of_weights) / (self.signal or 1)


def choose_factors(
    channels: Channels,
    groups: Sequence[Group],
    extremes: Mapping[ir.Value, Extremes],
    symmetric: bool,
) -> tuple[np.ndarray, dict[ir.Value, float]]:
    """The factors, and the headroom that each stored tensor needs. `groups` are the model's."""
    readers = {
        layer: _Reader(layer, channels.indexes[layer.input], extremes[layer.input])
        for layer in channels.readers
        if layer.input in extremes
    }
    importance = np.zeros(channels.count)
    weights = np.full(channels.count, _LEAST_WEIGHT_SHARE)
    for reader in readers.values():
        np.add.at(importance, reader.indexes, reader.power / (reader.signal or 1))
        np.maximum.at(weights, reader.indexes, reader.weight_shares())

    shares, spans, headrooms = np.zeros(channels.count), {}, {}
    for group in (group for group in groups if group.tensors[0] in channels.axes):
        peaks = np.zeros((2, channels.count))
        for value in group.sources:
            indexes = channels.indexes[value]
            floors, headroom = predict_reach(extremes[value], importance[indexes])
            below, above = extremes[value].peaks
            np.maximum.at(peaks[0], indexes, below)
            np.maximum.at(peaks[1], indexes, np.maximum(above, floors))
            headrooms[value] = headroom
        used, span = peaks[1] > 0, np.zeros(channels.count)
        span[used] = _spans(
            peaks[:, used], importance[used], not symmetric and may_have_any_zero_point(group)
        )
        shares = np.maximum(shares, span / span.max())
        spans.update(dict.fromkeys(group.tensors, span))
    shares[shares == 0] = 1

    def noise(factors: np.ndarray) -> float:
        steps = {layer: (spans[layer.input] * factors).max() / 255 for layer in readers}
        return sum(reader.noise(factors, steps[layer]) for layer, reader in readers.items())

    best = min((weights ** (1 - split) / shares**split for split in _SPLITS), key=noise)
    # Few digits keep the model's record of them short.
    return np.array([f"{factor:.3g}" for factor in best], np.float32), headrooms
