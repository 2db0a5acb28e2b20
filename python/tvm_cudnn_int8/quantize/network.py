"""A float model, with the weights of its convolutions and dense layers as arrays to change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import Editor, array_of, attributes_of, name_of
from .session import Probe

WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def by_group(weights: np.ndarray, groups: int, inputs_first: bool) -> np.ndarray:
    """A view of a layer's weights: [group, output channel, input channel, tap]."""
    first, second = weights.shape[:2]
    view = weights.reshape(groups, first // groups, second, -1)
    return view.swapaxes(1, 2) if inputs_first else view


def scale_channels(
    grouped: np.ndarray, outputs: np.ndarray | None, inputs: np.ndarray | None
) -> None:
    """In place: the weights then take inputs, and give outputs, times these factors."""
    if outputs is not None:
        grouped *= outputs.reshape(len(grouped), -1, 1, 1)
    if inputs is not None:
        grouped /= inputs.reshape(len(grouped), 1, -1, 1)


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """One value for each channel, shaped to broadcast against a tensor."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))


@dataclass(eq=False)
class Layer:
    """Its arrays are the model's own constants, and no other layer shares them."""

    node: ir.Node
    last: ir.Node  # the node that adds the bias: the same one, or the Add after a MatMul
    weights: np.ndarray
    bias: np.ndarray

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def result(self) -> ir.Value:
        return self.last.outputs[0]

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_dense(self) -> bool:
        return self.node.op_type in ("Gemm", "MatMul")

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.grouped().shape[2] == 1

    @property
    def scale_axis(self) -> int:
        """The axis of the weights that tells output channels apart."""
        if self.node.op_type == "ConvTranspose":
            return 0 if self.weights.shape[1] == 1 and self.groups > 1 else 1
        return 1 if self.node.op_type == "MatMul" else 0

    def grouped(self, array: np.ndarray | None = None) -> np.ndarray:
        """Of the weights, or of an array like them."""
        inputs_first = self.node.op_type in ("ConvTranspose", "MatMul")
        return by_group(self.weights if array is None else array, self.groups, inputs_first)


def _computed_from_data(graph: ir.Graph) -> set[str]:
    """The tensors that depend on more of the inputs than their shapes."""
    values = set(graph.inputs)
    for node in graph:
        has_graph = any(one.type == ir.AttributeType.GRAPH for one in node.attributes.values())
        if has_graph or (
            node.op_type not in ("Shape", "Size") and values.intersection(node.inputs)
        ):
            values.update(node.outputs)
    return set(map(name_of, values))


def _measure_shapes(model: ir.Model, feeds: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    """Exporters leave most sizes for the graph to compute, so inference would not find them."""
    editor = Editor(model.clone())
    graph = editor.model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    sizes = {
        name_of(value): name_of(editor.node("Shape", [value], f"{value.name}_shape"))
        for value in values
        if value.type == ir.TensorType(ir.DataType.FLOAT)
    }
    found = Probe(editor.model, list(sizes.values()))(feeds) if sizes else {}
    # Exporters compute paddings and scales in floats, and those must never be rounded.
    of_data = _computed_from_data(graph)
    shapes = {name: found[size].tolist() for name, size in sizes.items()}
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 or name in of_data}


class Network:
    def __init__(self, model: ir.Model, feeds: Mapping[str, np.ndarray]) -> None:
        """Takes over a folded model. `feeds` are one batch, whose shapes stand for all."""
        self.model = model
        editor = Editor(model)
        shapes = _measure_shapes(model, feeds)
        self.shapes = {editor.values[name]: shape for name, shape in shapes.items()}
        nodes = [node for node in model.graph if node.op_type in WEIGHTED_OPS]
        found = [self._as_layer(editor, node) for node in nodes]
        self.layers = {layer.name: layer for layer in found if layer}
        editor.finish()

    def is_activation(self, value: ir.Value | None) -> bool:
        """A float32 tensor that is computed at run time."""
        return value in self.shapes

    def channel_axis(self, layer: Layer) -> int:
        """Of its input and of its result."""
        return len(self.shapes[layer.input]) - 1 if layer.is_dense else 1

    def multiplications(self, layer: Layer) -> int:
        side = layer.input if layer.node.op_type == "ConvTranspose" else layer.result
        shape = self.shapes[side]
        return math.prod(shape) // max(shape[self.channel_axis(layer)], 1) * layer.weights.size

    def _as_layer(self, editor: Editor, node: ir.Node) -> Layer | None:
        attributes = attributes_of(node)
        parameters = [array_of(value) for value in node.inputs[1:] if value is not None]
        arrays = [array for array in parameters if array is not None]
        data = node.inputs[0]
        if data not in self.shapes or len(arrays) < len(parameters) or attributes.get("transA"):
            return None
        if not all(np.isfinite(array).all() for array in arrays):
            raise ValueError(f"the weights of {node.name!r} are not finite")
        weights, *bias = arrays
        if node.op_type in ("Gemm", "MatMul"):
            if weights.ndim != 2 or (bias and bias[0].ndim == 2 and len(bias[0]) > 1):
                return None
            if node.op_type == "MatMul":
                return self._as_matmul_layer(editor, node, weights)
            weights = weights if attributes.get("transB") else weights.T
            weights = weights * np.float32(attributes.get("alpha", 1))
            bias = [array.ravel() * np.float32(attributes.get("beta", 1)) for array in bias]
            node.attributes.clear()
            node.attributes.add(ir.AttrInt64("transB", 1))
        filters = self.shapes[node.outputs[0]][1]
        layer = Layer(
            node, node, weights.copy(order="C"), np.zeros(filters, np.float32) + sum(bias)
        )
        node.resize_inputs(3)
        node.replace_input_with(1, editor.constant(f"{node.name}.weight", layer.weights))
        node.replace_input_with(2, editor.constant(f"{node.name}.bias", layer.bias))
        return layer

    def _as_matmul_layer(self, editor: Editor, node: ir.Node, weights: np.ndarray) -> Layer:
        """It has no place for a bias, so that is the Add after it: the model's, or a new one."""
        product, bias = node.outputs[0], np.zeros(weights.shape[1], np.float32)
        constant = editor.constant(f"{node.name}.bias", bias)
        readers = product.consumers()
        add = readers[0] if len(readers) == 1 and not product.is_graph_output() else None
        place = int(add is not None and add.inputs[0] is product)
        stated = array_of(add.inputs[place]) if add and add.op_type == "Add" else None
        if add and stated is not None and stated.shape == bias.shape and np.isfinite(stated).all():
            bias += stated
            add.replace_input_with(0, product)
            add.replace_input_with(1, constant)
        else:
            result = editor.follow(product, "Add", [constant])
            self.shapes[result], add = self.shapes[product], result.producer()
        assert add is not None
        layer = Layer(node, add, weights.copy(), bias)
        node.replace_input_with(1, editor.constant(f"{node.name}.weight", layer.weights))
        return layer
