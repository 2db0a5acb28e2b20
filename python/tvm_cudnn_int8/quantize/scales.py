"""Gives each quantized tensor its scale and zero point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from .._onnx_file import node_attributes
from .calibration import Extremes, measure_histograms
from .clipping import choose_limit
from .network import Network
from .placement import Group
from .samples import Samples
from .settings import Settings

SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
# Below this ratio of its two sides, as after a SiLU, a tensor is worth a zero point of its own.
_SKEW = 0.25


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int


def _is_padded_by_a_convolution(network: Network, group: Sequence[str]) -> bool:
    """The fastest kernel for such a layer pads with 0 in int8 or uint8, and nothing else."""
    for node in (node for name in group for node in network.consumers[name]):
        attributes = node_attributes(node)
        pads = any(attributes.get("pads", ())) or b"SAME" in attributes.get("auto_pad", b"")
        if node.op_type in ("Conv", "ConvTranspose") and pads and attributes.get("group", 1) == 1:
            return True
    return False


def _zero_point(low: float, high: float, may_be_any: bool) -> int:
    if low == 0:
        return -128
    if may_be_any and -low < _SKEW * high:
        return -128 + int(np.ceil(255 * -low / (high - low)))
    return 0


def choose_grids(
    network: Network,
    model: onnx.ModelProto,
    groups: Sequence[Group],
    extremes: Mapping[str, Extremes],
    samples: Samples,
    settings: Settings,
) -> dict[str, Grid]:
    """`model` is the network as ONNX."""
    sources = [name for group in groups for name in group.sources]
    largest = {name: float(extremes[name].magnitude.max()) for name in sources}
    histograms = {} if settings.method == "minmax" else measure_histograms(model, largest, samples)
    grids = {}
    for group in groups:
        low = min(float(extremes[name].low.min()) for name in group.tensors)
        high = max(float(extremes[name].high.max()) for name in group.tensors)
        may_be_any = not _is_padded_by_a_convolution(network, group.tensors)
        steps = 127 - (0 if settings.symmetric else _zero_point(low, high, may_be_any))
        limit = max(-low, high)
        if histograms:
            limit = max(choose_limit(histograms[name], steps, settings) for name in group.sources)
        # Clipping may have changed the ratio of the two sides.
        zero_point = 0 if settings.symmetric else _zero_point(max(low, -limit), limit, may_be_any)
        scale = max((limit or 1.0) / (127 - zero_point), SMALLEST_SCALE)
        grids.update(dict.fromkeys(group.tensors, Grid(scale, zero_point)))
    return grids
