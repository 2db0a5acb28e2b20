"""The quantizer's steps, in order."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from .._support.replacing import replacing
from .calibration import measure_extremes
from .channels import ChannelFinder
from .equalization import choose_factors
from .moments import measure_moments
from .names import label_layers, select_layers
from .network import Network
from .placement import Placement, decodes_boxes
from .prepare import fold, is_quantized, normalize
from .records import record_factors
from .rescaling import rescale
from .rewrite import Calibration, write_quantized
from .samples import Samples
from .scales import choose_grids
from .settings import Settings
from .subsets import first_batch
from .weights import round_layer


@dataclass(frozen=True)
class Quantized:
    model: onnx.ModelProto
    int8_layers: list[str]
    float16_layers: list[str]


def calibrate(
    network: Network, float16: Collection[str], samples: Samples, settings: Settings
) -> Calibration:
    """Rescales the network's channels."""
    layers = [layer for layer in network.layers.values() if layer.name not in float16]
    if not layers:
        return Calibration()
    placement = Placement(network, float16)
    finder = ChannelFinder(network, placement)
    found = list(finder.find()) if settings.equalization else []
    axes = {value: axis for channels in found for value, axis in channels.axes.items()}
    stored = {value: axes.get(value) for group in placement.groups for value in group.tensors}
    extremes = measure_extremes(network.model, stored, samples)
    chosen = [choose_factors(one, placement.groups, extremes, settings.symmetric) for one in found]
    rescaled = rescale(finder, zip(found, (factors for factors, _ in chosen), strict=True))
    headrooms = {rescaled.tensors[v][0]: room for _, rooms in chosen for v, room in rooms.items()}

    peaks = {}
    for value, measured in extremes.items():
        holder, factors = rescaled.tensors.get(value, (value, 1))
        peaks[holder] = (measured.peaks * factors).max(1)
    groups = Placement(network, float16).groups
    if new := [value for group in groups for value in group.tensors if value not in peaks]:
        extremes = measure_extremes(network.model, dict.fromkeys(new), samples)
        peaks |= {value: measured.peaks.max(1) for value, measured in extremes.items()}
    grids = choose_grids(network.model, groups, peaks, headrooms, samples, settings)

    inputs = {layer: grids[layer.input] for layer in layers}
    moments = measure_moments(network, inputs, samples)
    rounded = {
        layer: round_layer(layer, grid, moments.pop(layer, None), settings.bias_correction)
        for layer, grid in inputs.items()
    }
    return Calibration(grids, rounded, rescaled.factors)


def run_pipeline(model: onnx.ModelProto, samples: Samples, settings: Settings) -> Quantized:
    if is_quantized(model):
        raise ValueError("the model is quantized already")
    feeds = first_batch(samples)
    original = normalize(model, feeds)
    labels = label_layers(original)
    network = Network(fold(original), feeds)
    if not network.layers:
        raise ValueError("the model has no float convolution or dense layer with constant weights")
    decoding = [name for name, layer in network.layers.items() if decodes_boxes(layer)]
    float16 = select_layers([*settings.float16, *decoding], network.layers, labels)
    int8 = [name for name in network.layers if name not in float16]
    calibration = calibrate(network, float16, samples, settings)
    result = write_quantized(network, calibration, float16, settings.symmetric)
    record_factors(result, calibration.factors)
    return Quantized(ir.to_proto(result), int8, float16)


def save_onnx(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    with replacing(path) as partial:
        onnx.save(model, partial, "protobuf")
