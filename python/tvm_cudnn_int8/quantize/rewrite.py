"""Writes a network with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from .editing import Editor
from .network import Layer, Network
from .scales import SMALLEST_SCALE, Grid

# Runtimes that turn a bias into int32 steps need it to fit.
_LARGEST_BIAS_STEPS = 2**30


def weight_scales(layer: Layer, input_scale: float) -> np.ndarray:
    """One for each place along the layer's `scale_axis`."""
    by_channel = np.moveaxis(np.abs(layer.weights), layer.scale_axis, 0)
    scales = by_channel.reshape(len(by_channel), -1).max(1).astype(np.float64) / 127
    if layer.bias is not None and layer.bias.shape == scales.shape:
        scales = np.maximum(scales, np.abs(layer.bias) / input_scale / _LARGEST_BIAS_STEPS)
    return np.clip(scales, SMALLEST_SCALE, np.finfo(np.float32).max).astype(np.float32)


def _write_int8(editor: Editor, layer: Layer, data: str, grid: Grid, symmetric: bool) -> None:
    scales = weight_scales(layer, grid.scale)
    others = [axis for axis in range(layer.weights.ndim) if axis != layer.scale_axis]
    integers = np.rint(layer.weights / np.expand_dims(scales, others)).astype(np.int8)
    name = f"{layer.name}.weight"
    parameters = [
        editor.constant(f"{name}_int8", integers),
        editor.constant(f"{name}_scale", scales),
        editor.constant(f"{name}_zero_point", np.zeros(scales.size, np.int8)),
    ]
    weights = editor.node(
        "DequantizeLinear", parameters, f"{name}_dequantized", axis=layer.scale_axis
    )
    if layer.bias is None:
        editor.copy(layer.node, [data, weights])
    elif layer.node.op_type == "Conv" and grid.zero_point == 0 and not symmetric:
        # With its bias apart, onnxruntime keeps the layer from its integer kernel, whose sums of
        # signed inputs saturate on x86 without VNNI. Our engine fuses both forms alike.
        bias = layer.bias.reshape(-1, *[1] * (layer.weights.ndim - 2))
        sums = editor.copy(layer.node, [data, weights]).output[0] = editor.fresh(f"{name}_sums")
        inputs = [sums, editor.constant(f"{layer.name}.bias", bias)]
        editor.node_for(layer.node.output[0], "Add", inputs)
    else:
        editor.copy(layer.node, [data, weights, editor.constant(f"{layer.name}.bias", layer.bias)])


def _write_float16(editor: Editor, layer: Layer) -> None:
    data, (result,) = layer.node.input[0], layer.node.output
    inputs = [editor.node("Cast", [data], f"{data}_float16", to=TensorProto.FLOAT16)]
    for part, array in (("weight", layer.weights), ("bias", layer.bias)):
        if array is not None:
            if np.abs(array).max() > np.finfo(np.float16).max:
                raise ValueError(f"the {part} of {layer.name!r} is too large for float16")
            inputs.append(editor.constant(f"{layer.name}.{part}_float16", array.astype(np.float16)))
    half = editor.copy(layer.node, inputs).output[0] = editor.fresh(f"{result}_float16")
    editor.node_for(result, "Cast", [half], to=TensorProto.FLOAT)


def write_quantized(
    network: Network, grids: Mapping[str, Grid], float16: Collection[str], symmetric: bool
) -> onnx.ModelProto:
    """Biases and the model's outputs stay float. A float16 layer reads its input unrounded."""
    editor = Editor(network.model, keep_nodes=False)
    del editor.model.graph.value_info[:]
    dequantized: dict[str, str] = {}

    def quantize(tensors: Collection[str]) -> None:
        for name in filter(grids.__contains__, tensors):
            scale, zero_point = grids[name].scale, grids[name].zero_point
            dequantized[name] = editor.round_trip(
                name, np.array(scale, np.float32), np.array(zero_point, np.int8)
            )

    quantize([value.name for value in network.model.graph.input])
    for node in network.model.graph.node:
        layer = network.layers.get(node.name)
        if layer is None:
            editor.copy(node, [dequantized.get(name, name) for name in node.input])
        elif layer.name in float16:
            _write_float16(editor, layer)
        else:
            _write_int8(editor, layer, dequantized[node.input[0]], grids[node.input[0]], symmetric)
        quantize(node.output)
    return editor.finish()
