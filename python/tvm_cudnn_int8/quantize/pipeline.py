"""The quantizer's steps, in order."""

from __future__ import annotations

import difflib
import fnmatch
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from .._replacing import replacing
from .bias_correction import correct_biases
from .calibration import measure_extremes
from .equalization import FACTORS_KEY, equalize, find_channels
from .network import Network
from .placement import place
from .prepare import fold, is_quantized, normalize
from .rewrite import write_quantized
from .samples import Samples
from .scales import choose_grids
from .settings import Settings


@dataclass(frozen=True)
class Quantized:
    model: onnx.ModelProto
    int8_layers: list[str]
    float16_layers: list[str]


def _select_layers(patterns: Sequence[str], names: Collection[str]) -> list[str]:
    selected = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            nearest = difflib.get_close_matches(pattern, list(names), 3, cutoff=0)
            raise ValueError(
                f"no convolution or dense layer is named {pattern!r}; the nearest are {nearest}"
            )
        selected.update(matches)
    return [name for name in names if name in selected]


def run_pipeline(model: onnx.ModelProto, samples: Samples, settings: Settings) -> Quantized:
    if is_quantized(model):
        raise ValueError("the model is quantized already")
    network = Network(fold(normalize(model)))
    if not network.layers:
        raise ValueError("the model has no float convolution or dense layer with constant weights")
    float16 = _select_layers(settings.float16, network.layers)
    int8 = [name for name in network.layers if name not in float16]
    if not int8:
        return Quantized(write_quantized(network, {}, float16, settings.symmetric), int8, float16)

    groups = place(network, float16)
    stored = [name for group in groups for name in group.tensors]
    channel_sets = find_channels(network, float16) if settings.equalization else []
    by_channel = [name for one in channel_sets for name in one.tensors if name in stored]
    extremes = measure_extremes(network.model, stored, by_channel, samples)
    factors = {one.name: equalize(one, extremes).tolist() for one in channel_sets}
    float_model = network.to_onnx()
    grids = choose_grids(network, float_model, groups, extremes, samples, settings)
    if settings.bias_correction:
        uncorrected = write_quantized(network, grids, float16, settings.symmetric)
        correct_biases(network, float_model, uncorrected, samples)
    result = write_quantized(network, grids, float16, settings.symmetric)
    result.metadata_props.add(key=FACTORS_KEY, value=json.dumps(factors))
    return Quantized(result, int8, float16)


def save_onnx(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    with replacing(path) as partial:
        onnx.save(model, partial, "protobuf")
