"""Measures the error that a quantized layer makes by itself, given the float model's input.

x ─┬─► layer ─► (the rest of the float model)
   └─► Q/DQ ─► the layer with its quantized weights ─► twin
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from .._onnx_file import node_attributes
from .editing import Editor
from .network import WEIGHTED_OPS
from .placement import SELECTING
from .samples import Feeds
from .session import Probe

# A scale and a zero point.
Rounding = tuple[np.ndarray, np.ndarray]


@dataclass(eq=False)
class StatedLayer:
    """A layer as a float or quantized model states it, with its constants worked out."""

    node: onnx.NodeProto
    result: str  # the tensor that has the bias in it
    weights: np.ndarray  # for a dense layer, [outputs, inputs]
    bias: np.ndarray | None
    precision: str
    input_rounding: Rounding | None
    output_rounding: Rounding | None


def _constant_names(graph: onnx.GraphProto) -> set[str]:
    names = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if names.issuperset(node.input):
            names.update(node.output)
    return names


def is_transposed(node: onnx.NodeProto) -> bool:
    """Whether a dense layer's weights are [inputs, outputs]."""
    return node.op_type in ("Gemm", "MatMul") and not node_attributes(node).get("transB")


def read_layers(model: onnx.ModelProto) -> list[StatedLayer]:
    graph, constants = model.graph, _constant_names(model.graph)
    producers = {name: node for node in graph.node for name in node.output}
    quantizers = {n.input[0]: n for n in graph.node if n.op_type == "QuantizeLinear"}
    nodes = [
        node
        for node in graph.node
        if node.op_type in WEIGHTED_OPS
        and node.input[0] not in constants
        and constants.issuperset(node.input[1:])
    ]
    pairs = [node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    uses = Counter(name for node in graph.node for name in node.input)
    adds = {n.input[0]: n for n in graph.node if n.op_type == "Add" and uses[n.input[0]] == 1}
    sources = (*nodes, *pairs, *adds.values())
    wanted = [name for node in sources for name in node.input[1:] if name in constants]
    values = Probe(model, list(filter(None, wanted)))({}) if nodes else {}

    def rounding(node: onnx.NodeProto | None) -> Rounding | None:
        if node is None or node.input[1] not in values:
            return None
        zero_point = values.get(node.input[2]) if len(node.input) > 2 else None
        scale = values[node.input[1]].astype(np.float32)
        return scale, np.zeros(scale.shape, np.uint8) if zero_point is None else zero_point

    def dequantizer(tensor: str) -> onnx.NodeProto | None:
        while (node := producers.get(tensor)) and node.op_type in SELECTING - {"Concat"}:
            tensor = node.input[0]
        return node if node and node.op_type == "DequantizeLinear" else None

    def read(node: onnx.NodeProto) -> StatedLayer:
        weights, *bias = (values[name] for name in node.input[1:] if name)
        attributes, result = node_attributes(node), node.output[0]
        added = values.get(adds[result].input[1]) if result in adds else None
        by_channel = (len(weights), *[1] * (weights.ndim - 2))
        if node.op_type == "Conv" and not bias and added is not None and added.shape == by_channel:
            bias, result = [added.ravel()], adds[result].output[0]
        precision = "int8" if dequantizer(node.input[1]) else str(weights.dtype)
        weights = weights.astype(np.float32) * np.float32(attributes.get("alpha", 1))
        return StatedLayer(
            node,
            result,
            weights.swapaxes(0, -1) if is_transposed(node) else weights,
            bias[0].astype(np.float32) * np.float32(attributes.get("beta", 1)) if bias else None,
            precision,
            rounding(dequantizer(node.input[0])),
            rounding(quantizers.get(result)),
        )

    return [read(node) for node in nodes]


def _add_twin(editor: Editor, exact: StatedLayer, quantized: StatedLayer, is_added: bool) -> str:
    """It has the float layer's attributes, since the other model may pad in a separate node."""
    data, name = exact.node.input[0], f"{exact.node.name}_twin"
    if quantized.input_rounding:
        data = editor.round_trip(data, *quantized.input_rounding)
    elif quantized.precision == "float16":
        half = editor.node("Cast", [data], name, to=TensorProto.FLOAT16)
        data = editor.node("Cast", [half], name, to=TensorProto.FLOAT)
    weights = quantized.weights.swapaxes(0, -1) if is_transposed(exact.node) else quantized.weights
    bias = exact.bias if quantized.bias is None else quantized.bias
    arrays = [weights] if bias is None or exact.node.op_type == "MatMul" else [weights, bias]
    attributes = {
        k: v for k, v in node_attributes(exact.node).items() if k not in ("alpha", "beta")
    }
    inputs = [data, *(editor.constant(name, array) for array in arrays)]
    twin = editor.node(exact.node.op_type, inputs, name, **attributes)
    # Elsewhere, that rounding is the next layer's, or it stands for a ReLU.
    if is_added and quantized.output_rounding:
        return editor.round_trip(twin, *quantized.output_rounding)
    return twin


class Twins:
    def __init__(
        self,
        float_model: onnx.ModelProto,
        pairs: Sequence[tuple[StatedLayer, StatedLayer]],
        also_probed: Sequence[str] = (),
    ) -> None:
        """`pairs` holds layers of the float model, each with its quantized form."""
        editor = Editor(float_model, keep_nodes=True)
        added = {x for node in float_model.graph.node if node.op_type == "Add" for x in node.input}
        self._tensors = []
        for exact, quantized in pairs:
            result = exact.result
            self._tensors.append((result, _add_twin(editor, exact, quantized, result in added)))
        self.probe = Probe(editor.model, [*itertools.chain(*self._tensors), *also_probed])

    def results(self, probed: Feeds) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each pair, the float layer's result and its twin's."""
        return ((probed[exact], probed[twin]) for exact, twin in self._tensors)
