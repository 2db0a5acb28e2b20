"""Converts a model to an opset that has scales by channel, and checks that it computes the same."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from .._data.onnx_file import standard_opset
from .editing import Editor, array_of, name_of
from .session import Probe

PER_CHANNEL_OPSET = 13
_ADVICE = f"Export it with opset {PER_CHANNEL_OPSET} or later"
_TOLERANCE = 1e-2  # of a tensor's largest value, which leaves room for a float16 model's rounding


def _keep_old_sampling(model: ir.Model) -> None:
    """Before opset 11, Resize and Upsample align the first corners. The converter forgets that.

    Their nearest mode rounds down along an axis that grows, and up along one that shrinks.
    """
    editor = Editor(model)
    for node in [node for node in model.graph.all_nodes() if node.op_type == "Resize"]:
        aligned = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        for name, value in aligned.items():
            node.attributes.add(ir.AttrString(name, value))
        if node.attributes.get_string("mode") == "bilinear":
            node.attributes.add(ir.AttrString("mode", "linear"))
        scales = array_of(node.inputs[2])
        if scales is None or scales.min() >= 1 or node.attributes.get_string("mode") == "linear":
            continue
        node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
        if scales.max() > 1:
            shrink, grow = (
                editor.constant("scales", f(scales, 1)) for f in (np.minimum, np.maximum)
            )
            node.replace_input_with(2, shrink)
            editor.follow(node.outputs[0], "Resize", [None, grow], **aligned)
    editor.finish()


def _differ(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return not np.array_equal(expected, actual)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return not np.allclose(actual, expected, 0, _TOLERANCE * largest, equal_nan=True)


def _check(original: ir.Model, converted: ir.Model, feeds: Mapping[str, np.ndarray]) -> None:
    kept = {name_of(node.outputs[0]) for node in converted.graph}
    nodes = {name: n for n in original.graph if (name := name_of(n.outputs[0])) in kept}
    try:
        expected = Probe(original, list(nodes))(feeds)
    except ValueError as error:
        message = f"the conversion to opset {PER_CHANNEL_OPSET} is unchecked, since {error}"
        warnings.warn(message, stacklevel=2)
        return
    actual = Probe(converted, list(nodes))(feeds)
    for name, node in nodes.items():
        if isinstance(expected[name], np.ndarray) and _differ(expected[name], actual[name]):
            raise ValueError(
                f"node {node.name or name!r} ({node.op_type}) computes something else once the "
                f"model is converted to opset {PER_CHANNEL_OPSET}. {_ADVICE}"
            )


def with_recent_opset(original: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> ir.Model:
    opset = standard_opset(original)
    if opset >= PER_CHANNEL_OPSET:
        return ir.serde.deserialize_model(original)
    before = ir.serde.deserialize_model(original)
    before.graph.sort()
    before.ir_version = max(before.ir_version, 4)  # or the converter's new constants are invalid
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(before), PER_CHANNEL_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise ValueError(
            f"onnx cannot convert the model from opset {opset}: {cause}. {_ADVICE}"
        ) from None
    model = ir.serde.deserialize_model(converted)
    if opset < 11:
        _keep_old_sampling(model)
    _check(before, model, feeds)
    return model
