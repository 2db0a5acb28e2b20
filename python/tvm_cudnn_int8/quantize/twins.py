"""Measures the error that a quantized layer makes by itself, given the float model's input.

x ─┬─► layer ─► (the rest of the float model)
   └─► Q/DQ ─► the layer with its quantized weights ─► twin
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from .editing import Editor, attributes_of, name_of
from .samples import Feeds
from .session import Probe
from .stated import Pair, Rounding, StatedLayer, is_transposed


def _rounded(
    editor: Editor, value: ir.Value, rounding: Rounding, layer: StatedLayer, side: str
) -> ir.Value:
    """As the quantized model rounds it: with each channel's factor, if it has any."""
    if side not in layer.factors:
        return editor.round_trip(value, *rounding)
    name = f"{layer.name}_{side}"
    factors = editor.constant(name, layer.by_channel(layer.factors[side]))
    rounded = editor.round_trip(editor.node("Mul", [value, factors], name), *rounding)
    return editor.node("Div", [rounded, factors], name)


def _add_twin(editor: Editor, exact: StatedLayer, quantized: StatedLayer) -> ir.Value:
    """It has the float layer's attributes, since the other model may pad in a separate node."""
    data, name = editor.values[name_of(exact.node.inputs[0])], f"{exact.name}_twin"
    if quantized.input_rounding:
        data = _rounded(editor, data, quantized.input_rounding, quantized, "input")
    elif quantized.precision == "float16":
        half = editor.node("Cast", [data], name, to=ir.DataType.FLOAT16)
        data = editor.node("Cast", [half], name, to=ir.DataType.FLOAT)
    weights = quantized.weights.swapaxes(0, -1) if is_transposed(exact.node) else quantized.weights
    attributes = {k: v for k, v in attributes_of(exact.node).items() if k not in ("alpha", "beta")}
    twin = editor.node(
        exact.node.op_type, [data, editor.constant(name, weights)], name, **attributes
    )
    bias = exact.bias if quantized.bias is None else quantized.bias
    if bias is not None:
        bias = exact.by_channel(bias) if bias.ndim == 1 else bias
        twin = editor.node("Add", [twin, editor.constant(name, bias)], name)
    # Elsewhere, that rounding is the next layer's, or it stands for a ReLU.
    is_added = any(node.op_type == "Add" for node in editor.values[exact.result].consumers())
    if is_added and quantized.output_rounding:
        return _rounded(editor, twin, quantized.output_rounding, quantized, "output")
    return twin


class Twins:
    def __init__(
        self, float_model: ir.Model, pairs: Sequence[Pair], also_probed: Sequence[str] = ()
    ) -> None:
        """`pairs` holds layers of the float model, each with its quantized form."""
        editor = Editor(float_model.clone())
        self._tensors = [(pair[0].result, name_of(_add_twin(editor, *pair))) for pair in pairs]
        self.probe = Probe(editor.model, [*itertools.chain(*self._tensors), *also_probed])

    def results(self, probed: Feeds) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each pair, the float layer's result and its twin's."""
        return ((probed[exact], probed[twin]) for exact, twin in self._tensors)
