"""Compares a quantized model with its float one, layer by layer, in onnxruntime."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from .._onnx_file import describe_inputs, graph_inputs
from .equalization import FACTORS_KEY, find_channels
from .network import Network
from .placement import SELECTING
from .prepare import fold, is_quantized, name_nodes, normalize
from .samples import Feeds, Samples
from .session import Probe
from .twins import StatedLayer, Twins, read_layers

Pair = tuple[StatedLayer, StatedLayer]
_UNRELATED = "the second model was not quantized from the first"


class _Error:
    """The root mean square of a difference, as a share of the expected values'."""

    def __init__(self) -> None:
        self._noise = self._signal = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape == actual.shape:
            expected = expected.astype(np.float32, copy=False)
            self._noise += float(np.square(actual - expected).sum())
            self._signal += float(np.square(expected).sum())

    @property
    def share(self) -> float | None:
        if not math.isfinite(self._noise + self._signal):
            raise ValueError("a model's values are not finite on these inputs")
        return math.sqrt(self._noise / self._signal) if self._signal else None

    @property
    def decibels(self) -> float | None:
        return -20 * math.log10(self.share) if self.share else None


def _distance(exact: StatedLayer, quantized: StatedLayer) -> float:
    size = np.linalg.norm(exact.weights) + np.linalg.norm(quantized.weights)
    return float(np.linalg.norm(exact.weights - quantized.weights) / (size or 1))


def _match(exact: Sequence[StatedLayer], quantized: Sequence[StatedLayer]) -> list[Pair]:
    """By name, or else by weights, since converters rename layers."""
    left, pairs = list(exact), []
    for layer in quantized:
        alike = [one for one in left if one.weights.shape == layer.weights.shape]
        named = [one for one in alike if one.node.name == layer.node.name]
        if alike:
            partner = min(named or alike, key=lambda one: _distance(one, layer))
            left.remove(partner)
            pairs.append((partner, layer))
    return pairs


def _float_forms(
    original: onnx.ModelProto, quantized: onnx.ModelProto
) -> Iterator[onnx.ModelProto]:
    """What the quantizer may have started from."""
    model = normalize(original)
    recorded = {entry.key: entry.value for entry in quantized.metadata_props}.get(FACTORS_KEY)
    if recorded is None:
        yield from (model, fold(model))
        return
    network, factors = Network(fold(model)), json.loads(recorded)
    for channels in find_channels(network, ()):
        if channels.name in factors:
            values = np.array(factors[channels.name], np.float32)
            if len(values) != network.shape(channels.tensors[0])[1]:
                raise ValueError(_UNRELATED)
            channels.rescale(values)
    yield network.to_onnx()


def _with_float_ends(model: onnx.ModelProto) -> onnx.ModelProto:
    """A full-integer model takes and gives 8-bit tensors, which the float one cannot match."""
    graph = model.graph
    parameters: dict[str, Sequence[str]] = {}  # each 8-bit tensor's scale and zero point
    for node in (*graph.node, *reversed(graph.node)):
        data, result = next(iter(node.input), ""), node.output[0]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            parameters[result if node.op_type == "QuantizeLinear" else data] = node.input[1:]
        elif node.op_type in SELECTING and (known := parameters.get(data, parameters.get(result))):
            parameters[data] = parameters[result] = known
    inputs = graph_inputs(model)
    for value in (*inputs, *graph.output):
        if value.name in parameters:
            inner, outer = value.name, f"{value.name}_float"
            if value in inputs:
                node = helper.make_node("QuantizeLinear", [outer, *parameters[inner]], [inner])
                graph.node.insert(0, node)
            else:
                node = helper.make_node("DequantizeLinear", [inner, *parameters[inner]], [outer])
                graph.node.append(node)
            value.name, value.type.tensor_type.elem_type = outer, onnx.TensorProto.FLOAT
    return model


def _missing_bias(pair: Pair, rank: int) -> np.ndarray | float:
    """Some quantizers add the bias in a separate node."""
    exact, quantized = pair
    if exact.bias is None or quantized.bias is not None:
        return 0.0
    return exact.bias.reshape(-1, *[1] * (rank - 2))


def _are_class_scores(expected: np.ndarray, actual: np.ndarray, batch: int) -> bool:
    is_matrix = expected.ndim == 2 and expected.shape == actual.shape
    return is_matrix and len(expected) == batch and expected.shape[1] > 1


def compare(original: onnx.ModelProto, quantized: onnx.ModelProto, samples: Samples) -> dict:
    """Changes `quantized`, which is in Q/DQ form. The layers come worst first."""
    if is_quantized(original) or not is_quantized(quantized):
        raise ValueError("give the float model first, and the quantized one second")
    name_nodes(quantized.graph)
    inputs = describe_inputs(_with_float_ends(quantized))
    if len(inputs) != len(samples.inputs):
        raise ValueError(f"{_UNRELATED}: their inputs differ")
    stated = read_layers(quantized)
    float_model, pairs = min(
        ((form, _match(read_layers(form), stated)) for form in _float_forms(original, quantized)),
        key=lambda found: sum(_distance(*pair) - 1 for pair in found[1]),
    )
    if not pairs or np.median([_distance(*pair) for pair in pairs]) > 0.5:
        raise ValueError(f"{_UNRELATED}: their weights differ")

    names = [value.name for value in float_model.graph.output]
    other_names = [value.name for value in quantized.graph.output]
    if set(names) == set(other_names):
        other_names = names
    twins = Twins(float_model, pairs, names)
    whole = Probe(quantized, [*(layer.result for _, layer in pairs), *other_names])
    own, accumulated = [_Error() for _ in pairs], [_Error() for _ in pairs]
    outputs = {name: _Error() for name in names[: len(other_names)]}
    same_class: Counter[str] = Counter()

    def renamed(feeds: Feeds) -> Feeds:
        arrays = [feeds[s.name] for s in inputs] if {s.name for s in inputs} == {*feeds} else None
        pairs = zip(inputs, arrays or feeds.values(), strict=True)
        return {spec.name: spec.from_host(array) for spec, array in pairs}

    left = samples.count
    for feeds in samples.batches("Comparing"):
        values, actual = twins.probe(feeds), whole(renamed(feeds))
        for index, (expected, twin) in enumerate(twins.results(values)):
            result = actual[pairs[index][1].result]
            own[index].add(expected, twin)
            accumulated[index].add(expected, result + _missing_bias(pairs[index], result.ndim))
        for name, other in zip(outputs, other_names, strict=False):
            outputs[name].add(values[name], actual[other])
            if _are_class_scores(values[name], actual[other], samples.batch_size):
                same = (values[name].argmax(1) == actual[other].argmax(1))[:left]
                same_class[name] += int(same.sum())
        left -= samples.batch_size

    layers: list[dict[str, Any]] = [
        {
            "name": exact.node.name,
            "op": exact.node.op_type,
            "position": position,
            "precision": layer.precision,
            "error": own[position].share,
            "snr_db": own[position].decibels,
            "accumulated_error": accumulated[position].share,
        }
        for position, (exact, layer) in enumerate(pairs)
    ]
    matched = {layer for _, layer in pairs}
    return {
        "samples": samples.count,
        "layers": sorted(layers, key=lambda layer: -(layer["error"] or 0)),
        "unmatched": [layer.node.name for layer in stated if layer not in matched],
        "outputs": [
            {
                "name": name,
                "error": error.share,
                "snr_db": error.decibels,
                "same_class": same_class[name] / samples.count if name in same_class else None,
            }
            for name, error in outputs.items()
        ],
    }
