"""A float model, with the weights of its convolutions and dense layers as arrays to change."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .._onnx_file import node_attributes
from .editing import Editor

WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(eq=False)
class Layer:
    """It owns its arrays, also where the model shares them between nodes."""

    node: onnx.NodeProto
    weights: np.ndarray
    bias: np.ndarray | None  # None for a MatMul over more than two axes, which has no place for one

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def groups(self) -> int:
        return node_attributes(self.node).get("group", 1)

    @property
    def scale_axis(self) -> int:
        """The axis of the weights that tells output channels apart."""
        if self.node.op_type == "ConvTranspose":
            return 0 if self.weights.shape[1] == 1 and self.groups > 1 else 1
        return 1 if self.node.op_type == "MatMul" else 0

    def grouped(self) -> np.ndarray:
        """A view of the weights: [group, output channel, input channel, tap]."""
        first, second = self.weights.shape[:2]
        view = self.weights.reshape(self.groups, first // self.groups, second, -1)
        return view.swapaxes(1, 2) if self.node.op_type in ("ConvTranspose", "MatMul") else view


class Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        """`model` is folded, so that weights are initializers and types are known."""
        self.model = model
        graph = model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = {value.name for value in graph.output}
        self._types = {
            value.name: value.type.tensor_type
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.consumers[name].append(node)
        found = (self._as_layer(node) for node in graph.node if node.op_type in WEIGHTED_OPS)
        self.layers = {layer.name: layer for layer in found if layer}

    def is_activation(self, name: str) -> bool:
        """A float32 tensor that is computed at run time."""
        is_float = name in self._types and self._types[name].elem_type == TensorProto.FLOAT
        return is_float and name not in self.constants

    def shape(self, name: str) -> list[int]:
        """With 0 for a size that is not known, and empty if the rank is not."""
        return [dim.dim_value for dim in self._types[name].shape.dim] if name in self._types else []

    def _as_layer(self, node: onnx.NodeProto) -> Layer | None:
        attributes = node_attributes(node)
        parameters = [self.constants.get(name) for name in node.input[1:] if name]
        if (
            any(tensor is None or tensor.data_type != TensorProto.FLOAT for tensor in parameters)
            or node.input[0] in self.constants
            or attributes.get("transA")
        ):
            return None
        weights, *bias = (numpy_helper.to_array(tensor) for tensor in parameters if tensor)
        if not all(np.isfinite(array).all() for array in (weights, *bias)):
            raise ValueError(f"the weights of {node.name!r} are not finite")
        if node.op_type == "MatMul" and weights.ndim != 2:
            return None
        if node.op_type == "MatMul" and len(self.shape(node.input[0])) != 2:
            return Layer(node, weights.copy(), None)
        if node.op_type in ("Gemm", "MatMul"):
            if bias and bias[0].ndim == 2 and len(bias[0]) > 1:
                return None
            weights = (weights if attributes.get("transB") else weights.T) * np.float32(
                attributes.get("alpha", 1)
            )
            bias = [array.ravel() * np.float32(attributes.get("beta", 1)) for array in bias]
            node = helper.make_node("Gemm", node.input, node.output, node.name, transB=1)
        layer = Layer(node, weights.copy(order="C"), None)
        layer.bias = np.zeros(layer.groups * layer.grouped().shape[1], np.float32) + sum(bias)
        return layer

    def to_onnx(self) -> onnx.ModelProto:
        """The float model, with the layers' arrays as they are now."""
        editor = Editor(self.model, keep_nodes=False)
        for node in self.model.graph.node:
            if layer := self.layers.get(node.name):
                arrays = (array for array in (layer.weights, layer.bias) if array is not None)
                names = [editor.constant(layer.name, array) for array in arrays]
                editor.copy(layer.node, [node.input[0], *names])
            else:
                editor.copy(node, list(node.input))
        return editor.finish()
