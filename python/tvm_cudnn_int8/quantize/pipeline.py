"""The quantizer's steps, in order."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from .._data.photo_settings import PHOTOS_KEY, spelled_out
from .._support.replacing import replacing
from ..importers import warn_if_refused
from .accuracy import Judge, describe_output
from .calibration import measure_extremes
from .channels import ChannelFinder
from .choices import judged_tensors
from .equalization import choose_factors
from .halving import find_halved, has_room
from .names import label_layers, select_layers
from .network import Network
from .placement import Placement, decodes_boxes
from .prepare import fold, is_quantized, normalize
from .ranging import adjust_grids
from .records import CORRECTED_KEY, record_factors
from .rescaling import rescale
from .rewrite import Calibration
from .sample_checks import check_scale, check_values
from .samples import Samples
from .scales import choose_grids
from .search import Search
from .settings import Settings
from .skips import find_skips
from .subsets import first_batch, hold_back
from .verdict import ACCURACY_KEY, AccuracyWarning, most_harmful, shortfall
from .weights import round_layers


@dataclass(frozen=True)
class Quantized:
    model: onnx.ModelProto
    int8_layers: list[str]
    float16_layers: list[str]
    accuracy: dict[str, Any]


def calibrate(
    network: Network, float16: Collection[str], samples: Samples, settings: Settings
) -> Calibration:
    """Rescales the network's channels."""
    if all(name in float16 for name in network.layers):
        return Calibration()
    placement = Placement(network, float16)
    finder = ChannelFinder(network, placement)
    found = list(finder.find()) if settings.equalization else []
    axes = {value: axis for channels in found for value, axis in channels.axes.items()}
    stored = {value: axes.get(value) for group in placement.groups for value in group.tensors}
    floats = find_halved(network, placement)
    extremes = measure_extremes(network.model, dict.fromkeys(floats) | stored, samples)
    halved = [
        value for value in floats if has_room(network, value, extremes[value].magnitude.max())
    ]
    extremes = {value: extremes[value] for value in stored}
    chosen = [choose_factors(one, placement.groups, extremes, settings.symmetric) for one in found]
    rescaled = rescale(finder, zip(found, (factors for factors, _ in chosen), strict=True))
    headrooms = {rescaled.tensors[v][0]: room for _, rooms in chosen for v, room in rooms.items()}

    peaks = {}
    for value, measured in extremes.items():
        holder, factors = rescaled.tensors.get(value, (value, 1))
        peaks[holder] = (measured.peaks * factors).max(1)
    placement = Placement(network, float16)
    groups = placement.groups
    if new := [value for group in groups for value in group.tensors if value not in peaks]:
        extremes = measure_extremes(network.model, dict.fromkeys(new), samples)
        peaks |= {value: measured.peaks.max(1) for value, measured in extremes.items()}
    grids = choose_grids(network.model, groups, peaks, headrooms, samples, settings)
    if settings.method == "mse":
        grids = adjust_grids(network, placement, grids, samples, settings.bias_correction)
    rounded = round_layers(network, grids, placement, samples, settings.bias_correction)
    skips = list(find_skips(network, placement))
    return Calibration(grids, rounded, halved, rescaled.factors, skips)


def run_pipeline(model: onnx.ModelProto, all_samples: Samples, settings: Settings) -> Quantized:
    if is_quantized(model):
        raise ValueError("the model is quantized already")
    feeds = first_batch(all_samples)
    doubts = check_values(all_samples)
    original = normalize(model, feeds)
    labels = label_layers(original)
    network = Network(fold(original), feeds)
    if not network.layers:
        raise ValueError("the model has no float convolution or dense layer with constant weights")
    decoding = [name for name, layer in network.layers.items() if decodes_boxes(layer)]
    float16 = select_layers([*settings.float16, *decoding], network.layers, labels)
    for doubt in doubts or check_scale(network, all_samples):
        warnings.warn(doubt, AccuracyWarning, stacklevel=3)

    samples, held_back = hold_back(all_samples)
    calibration = calibrate(network, float16, samples, settings)
    judge = Judge(original, settings.metric, judged_tensors(network))
    search = Search(network, calibration, judge, samples, held_back, settings)
    mix = search.run(float16)
    accuracy = {
        "samples": mix.measured.samples,
        "held_back": held_back is not None,
        "outputs": mix.measured.outputs,
        "metric": mix.measured.metric,
        "poor": bool(mix.measured.poor_outputs),
        "target": settings.target,
        "target_met": search.target_met,
        "float16_layers": [labels.get(name, name) for name in mix.float16],
    }
    harmful = most_harmful({k: v for k, v in search.effects.items() if k not in mix.float16})
    to_try = [labels.get(name, name) for name in (*mix.float16, *harmful)] if harmful else []
    poor = [] if search.target_met else list(map(describe_output, mix.measured.poor_outputs))
    if warning := shortfall(accuracy, mix.measured.figure, poor, to_try):
        warnings.warn(warning, AccuracyWarning, stacklevel=3)

    result = search.write(mix.float16)
    record_factors(result, calibration.factors)
    if settings.bias_correction:
        result.metadata_props[CORRECTED_KEY] = "true"
    if all_samples.photos is not None:
        result.metadata_props[PHOTOS_KEY] = json.dumps(spelled_out(all_samples.photos))
    result.metadata_props[ACCURACY_KEY] = json.dumps(accuracy)
    int8 = [name for name in network.layers if name not in mix.float16]
    quantized = ir.to_proto(result)
    warn_if_refused(quantized)
    return Quantized(quantized, int8, mix.float16, accuracy)


def save_onnx(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    with replacing(path) as partial:
        onnx.save(model, partial, "protobuf")
