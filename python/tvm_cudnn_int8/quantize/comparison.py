"""Compares a quantized model with its float one, layer by layer, in onnxruntime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .._data.onnx_file import describe_inputs
from .editing import Editor, redirect
from .effects import measure_effects
from .errors import RelativeError
from .names import label_layers
from .placement import SELECTING
from .prepare import fold, is_quantized, normalize, tidy
from .records import CORRECTED_KEY, recorded_factors
from .samples import Feeds, Samples
from .session import Probe, output_names
from .stated import UNRELATED, Pair, distance, match, read_layers, require_related
from .subsets import first_batch
from .twins import Twins

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def _give_float_ends(model: ir.Model) -> None:
    """A full-integer model takes and gives 8-bit tensors, which the float one cannot match."""
    graph, editor = model.graph, Editor(model)
    # Each 8-bit tensor's scale and zero point.
    parameters: dict[ir.Value | None, Sequence[ir.Value | None]] = {}
    for node in (*graph, *reversed(graph)):
        data, result = next(iter(node.inputs), None), node.outputs[0]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            parameters[result if node.op_type == "QuantizeLinear" else data] = node.inputs[1:]
        elif node.op_type in SELECTING and (known := parameters.get(data, parameters.get(result))):
            parameters[data] = parameters[result] = known
    for value in filter(parameters.__contains__, list(graph.outputs)):
        editor.follow(value, "DequantizeLinear", parameters[value]).type = _FLOAT
    for value in filter(parameters.__contains__, graph.inputs):
        readers, value.type = value.consumers(), _FLOAT
        integers = editor.node("QuantizeLinear", [value, *parameters[value]], f"{value.name}_int8")
        redirect(readers, value, integers)
    editor.finish()


def _pair_layers(original: ir.Model, quantized: ir.Model) -> tuple[ir.Model, list[Pair], list[str]]:
    """The form of the float model that was quantized, the pairs, and the layers left over."""
    factors = recorded_factors(quantized)
    stated = read_layers(quantized, factors)
    forms = [fold(original)] if factors is not None else [original, fold(original)]
    float_model, pairs = min(
        ((form, match(read_layers(form), stated)) for form in forms),
        key=lambda found: sum(distance(*pair) - 1 for pair in found[1]),
    )
    require_related(pairs)
    matched = {layer for _, layer in pairs}
    return float_model, pairs, [layer.name for layer in stated if layer not in matched]


def _as_in_the_float_model(pair: Pair, result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    exact, quantized = pair
    if "output" in quantized.factors:
        result = result / quantized.by_channel(quantized.factors["output"])
    # Some quantizers add the bias in a separate node, or give a dense layer all rows at once.
    if exact.bias is not None and quantized.bias is None:
        result = result + exact.by_channel(exact.bias)
    is_flat = exact.weights.ndim == 2 and result.size == expected.size
    return result.reshape(expected.shape) if is_flat else result


def _are_class_scores(expected: np.ndarray, actual: np.ndarray, batch: int) -> bool:
    is_matrix = expected.ndim == 2 and expected.shape == actual.shape
    return is_matrix and len(expected) == batch and expected.shape[1] > 1


class _Classes:
    def __init__(self) -> None:
        self._count = self._labelled = self._same = self._right = self._float_right = 0

    def add(self, expected: np.ndarray, actual: np.ndarray, labels: Sequence[int]) -> None:
        theirs, ours = expected.argmax(1), actual.argmax(1)
        self._count += len(ours)
        self._same += int((ours == theirs).sum())
        # Numbers past the last class, such as dates, are no labels.
        if labels and max(labels) < expected.shape[1]:
            self._labelled += len(labels)
            self._right += int((ours == labels).sum())
            self._float_right += int((theirs == labels).sum())

    def shares(self) -> dict[str, float | None]:
        is_labelled = self._labelled == self._count > 0
        return {
            "same_class": self._same / self._count if self._count else None,
            "top1": self._right / self._count if is_labelled else None,
            "float_top1": self._float_right / self._count if is_labelled else None,
        }


def compare(original: onnx.ModelProto, quantized: onnx.ModelProto, samples: Samples) -> dict:
    """`quantized` is in Q/DQ form. The layers come worst first, by their effect on the outputs."""
    if is_quantized(original) or not is_quantized(quantized):
        raise ValueError("give the float model first, and the quantized one second")
    model = tidy(ir.serde.deserialize_model(quantized))
    _give_float_ends(model)
    inputs = describe_inputs(ir.to_proto(model))
    if len(inputs) != len(samples.inputs):
        raise ValueError(f"{UNRELATED}: their inputs differ")
    normalized = normalize(original, first_batch(samples))
    labels = label_layers(normalized)
    float_model, pairs, unmatched = _pair_layers(normalized, model)

    names, other_names = output_names(float_model), output_names(model)
    if set(names) == set(other_names):
        other_names = names
    twins = Twins(float_model, pairs, names)
    whole = Probe(model, [*(layer.result for _, layer in pairs), *other_names])
    own, accumulated = [RelativeError() for _ in pairs], [RelativeError() for _ in pairs]
    outputs = {name: RelativeError() for name in names[: len(other_names)]}
    classes: dict[str, _Classes] = defaultdict(_Classes)

    def renamed(feeds: Feeds) -> Feeds:
        arrays = [feeds[s.name] for s in inputs] if {s.name for s in inputs} == {*feeds} else None
        pairs = zip(inputs, arrays or feeds.values(), strict=True)
        return {spec.name: spec.from_host(array) for spec, array in pairs}

    done = 0
    for feeds in samples.batches("Comparing"):
        values, actual = twins.probe(feeds), whole(renamed(feeds))
        for index, (expected, twin) in enumerate(twins.results(values)):
            result = actual[pairs[index][1].result]
            own[index].add(expected, twin)
            accumulated[index].add(expected, _as_in_the_float_model(pairs[index], result, expected))
        for name, other in zip(outputs, other_names, strict=False):
            outputs[name].add(values[name], actual[other])
            if _are_class_scores(values[name], actual[other], samples.batch_size):
                rows = min(samples.count - done, samples.batch_size)
                known = samples.labels[done : done + rows]
                classes[name].add(values[name][:rows], actual[other][:rows], known)
        done += samples.batch_size

    del twins, whole
    effects = measure_effects(float_model, pairs, samples, CORRECTED_KEY in model.metadata_props)
    layers: list[dict[str, Any]] = [
        {
            "name": exact.name,
            "label": labels.get(exact.name, exact.name),
            "op": exact.node.op_type,
            "position": position,
            "precision": layer.precision,
            "effect": effects[position],
            "error": own[position].share,
            "snr_db": own[position].decibels,
            "accumulated_error": accumulated[position].share,
        }
        for position, (exact, layer) in enumerate(pairs)
    ]
    return {
        "samples": samples.count,
        "layers": sorted(layers, key=lambda layer: -layer["effect"]),
        "unmatched": unmatched,
        "outputs": [
            {
                "name": name,
                "error": error.share,
                "snr_db": error.decibels,
                **classes[name].shares(),
            }
            for name, error in outputs.items()
        ],
    }
