"""Gives each quantized tensor its scale and zero point."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .calibration import measure_histograms
from .clipping import choose_limit
from .placement import Group
from .samples import Samples
from .settings import Settings

SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
# Below this ratio of its two sides, as after a SiLU, a tensor is worth a zero point of its own.
SKEW = 0.5


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scale, np.float32), np.array(self.zero_point, np.int8)

    def round(self, values: np.ndarray) -> np.ndarray:
        """What a Q/DQ pair makes of them."""
        steps = values / np.float32(self.scale)
        np.rint(steps, steps).clip(-128 - self.zero_point, 127 - self.zero_point, steps)
        return np.multiply(steps, np.float32(self.scale), steps)

    def widened(self, factor: float) -> Grid:
        return Grid(self.scale * float(factor), self.zero_point)

    def reaching(self, factor: float) -> Grid:
        """With its top times the factor. A skewed range keeps its bottom, where values crowd."""
        if self.zero_point in (0, -128):
            return Grid(max(self.scale * factor, SMALLEST_SCALE), self.zero_point)
        below, above = 128 + self.zero_point, (127 - self.zero_point) * factor
        steps_below = math.ceil(255 * below / (below + above) - 1e-9)
        scale = self.scale * above / (255 - steps_below)
        return Grid(max(scale, SMALLEST_SCALE), steps_below - 128)


def may_have_any_zero_point(group: Group) -> bool:
    """The fastest kernel for a convolution pads with 0 in int8 or uint8, and nothing else.

    A skip that only waits for its sum is not worth the steps that a zero point adds.
    """
    readers = [node for value in group.tensors for node in value.consumers()]
    if all(node.op_type in ("Add", "Sub") for node in readers):
        return False
    for node in readers:
        if node.op_type in ("Conv", "ConvTranspose") and node.attributes.get_int("group", 1) == 1:
            automatic = "SAME" in node.attributes.get_string("auto_pad", "")
            if automatic or any(node.attributes.get_ints("pads", ())):
                return False
    return True


def _zero_point(low: float, high: float, may_be_any: bool) -> int:
    if low == 0:
        return -128
    if may_be_any and -low < SKEW * high:
        return -128 + int(np.ceil(255 * -low / (high - low)))
    return 0


def choose_grids(
    model: ir.Model,
    groups: Sequence[Group],
    peaks: Mapping[ir.Value, np.ndarray],
    headrooms: Mapping[ir.Value, float],
    samples: Samples,
    settings: Settings,
) -> dict[ir.Value, Grid]:
    """`peaks` are how far each tensor goes below zero, and how far above."""
    largest = {value: float(peaks[value].max()) for group in groups for value in group.sources}
    histograms = {} if settings.method == "minmax" else measure_histograms(model, largest, samples)
    grids = {}
    for group in groups:
        below, high = np.max([peaks[value] for value in group.tensors], 0).tolist()
        low, may_be_any = -below, may_have_any_zero_point(group)
        steps = 127 - (0 if settings.symmetric else _zero_point(low, high, may_be_any))
        limit = max(-low, high)
        if histograms:
            limit = max(choose_limit(histograms[value], steps, settings) for value in group.sources)
        if settings.method == "mse":
            limit *= max(headrooms.get(value, 1) for value in group.sources)
        # Clipping may have changed the ratio of the two sides.
        zero_point = 0 if settings.symmetric else _zero_point(max(low, -limit), limit, may_be_any)
        scale = max((limit or 1.0) / (127 - zero_point), SMALLEST_SCALE)
        grids.update(dict.fromkeys(group.tensors, Grid(scale, zero_point)))
    return grids
