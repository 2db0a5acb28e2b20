"""Writes a network with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from .editing import Editor, name_of, redirect
from .halving import no_longer_int8
from .network import Layer, Network, along
from .placement import Placement
from .prepare import forget_types
from .rescaling import LayerFactors
from .scales import Grid
from .skips import Skip, write_skip
from .weights import Rounded


@dataclass
class Calibration:
    """All that the samples decide. It also serves with more of the layers in float16."""

    grids: Mapping[ir.Value, Grid] = field(default_factory=dict)
    layers: Mapping[Layer, Rounded] = field(default_factory=dict)
    halved: Collection[ir.Value] = ()
    factors: LayerFactors = field(default_factory=dict)
    skips: Collection[Skip] = ()  # to read as int8


def _copy_of(editor: Editor, node: ir.Node) -> ir.Node:
    copy = editor.values[name_of(node.outputs[0])].producer()
    assert copy is not None
    return copy


def _write_int8(
    editor: Editor, layer: Layer, rounded: Rounded, grid: Grid, symmetric: bool
) -> None:
    node, name = _copy_of(editor, layer.node), f"{layer.name}.weight"
    parameters = [
        editor.constant(f"{name}_int8", rounded.integers),
        editor.constant(f"{name}_scale", rounded.scales),
        editor.constant(f"{name}_zero_point", np.zeros(rounded.scales.size, np.int8)),
    ]
    weights = editor.node(
        "DequantizeLinear", parameters, f"{name}_dequantized", axis=layer.scale_axis
    )
    node.replace_input_with(1, weights)
    name = f"{layer.name}.corrected_bias"
    if node.op_type == "Conv" and grid.zero_point != -128 and not symmetric:
        # With its bias apart, onnxruntime keeps the layer from its integer kernel, whose sums of
        # signed inputs saturate on x86 without VNNI. Our engine fuses both forms alike.
        node.resize_inputs(2)
        bias = along(rounded.bias, 1, layer.weights.ndim)
        editor.follow(node.outputs[0], "Add", [editor.constant(name, bias)])
    else:
        last = _copy_of(editor, layer.last)
        last.replace_input_with(len(last.inputs) - 1, editor.constant(name, rounded.bias))


def _write_float16(editor: Editor, layer: Layer) -> None:
    node, half = _copy_of(editor, layer.node), ir.DataType.FLOAT16
    data = node.inputs[0]
    node.replace_input_with(0, editor.node("Cast", [data], f"{name_of(data)}_float16", to=half))
    parts = [("weight", layer.weights), ("bias", layer.bias)][: len(node.inputs) - 1]
    for place, (part, array) in enumerate(parts, 1):
        if np.abs(array).max() > np.finfo(np.float16).max:
            raise ValueError(f"the {part} of {layer.name!r} is too large for float16")
        constant = editor.constant(f"{layer.name}.{part}_float16", array.astype(np.float16))
        node.replace_input_with(place, constant)
    editor.follow(node.outputs[0], "Cast", to=ir.DataType.FLOAT)


def write_quantized(
    network: Network, calibration: Calibration, float16: Collection[str], symmetric: bool
) -> ir.Model:
    """Biases and the model's outputs stay float. A float16 layer reads its input unrounded."""
    editor, placement = Editor(network.model.clone()), Placement(network, float16)
    forget_types(editor.model)
    copies = dict(zip(network.model.graph, editor.model.graph, strict=True))
    for layer in network.layers.values():
        if layer.name in float16:
            _write_float16(editor, layer)
        else:
            grid = calibration.grids[layer.input]
            _write_int8(editor, layer, calibration.layers[layer], grid, symmetric)
    skips = {skip.stored: skip for skip in calibration.skips if placement.is_stored(skip.stored)}
    narrowed = {skip.value for skip in skips.values()}
    halved = [value for value in calibration.halved if value not in narrowed]
    for value in dict.fromkeys([*halved, *no_longer_int8(placement, calibration.grids, float16)]):
        half = editor.follow(editor.values[name_of(value)], "Cast", to=ir.DataType.FLOAT16)
        editor.follow(half, "Cast", to=ir.DataType.FLOAT)
    for value, grid in calibration.grids.items():
        if placement.is_stored(value):
            readers = [copies[n] for n in value.consumers() if not placement.reads_unrounded(n)]
            copy = editor.values[name_of(value)]
            rounded = editor.round_trip(copy, *grid.parameters())
            redirect(readers, copy, rounded)
            if skip := skips.get(value):
                write_skip(editor, skip, copies[skip.sum], rounded)
    return editor.finish()
