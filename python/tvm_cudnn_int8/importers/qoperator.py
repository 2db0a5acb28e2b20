"""Rewrites ONNX's QOperator ops, which TVM cannot import, in Q/DQ form.

QLinearAdd(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)
Q(Add(DQ(a, a_scale, a_zero), DQ(b, b_scale, b_zero)), y_scale, y_zero)
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper

from .._data.onnx_file import node_attributes, replace_nodes
from .refusals import refusal

_FLOAT = onnx.TensorProto.FLOAT
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_BINARY = ("Add", "Mul", "MatMul")


class _Expansion:
    """The nodes that stand for one QOperator node."""

    def __init__(
        self, node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], opset: int
    ) -> None:
        self.node, self.constants, self.opset = node, constants, opset
        self.attributes = node_attributes(node)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def fresh_name(self) -> str:
        return f"{self.node.output[0]}::{len(self.nodes)}.{len(self.initializers)}"

    def emit(self, op: str, inputs: Sequence[str], attributes: dict | None = None) -> str:
        given = list(inputs)
        while not given[-1]:
            given.pop()
        output = self.fresh_name()
        name = self.node.name or self.node.output[0]
        self.nodes.append(helper.make_node(op, given, [output], name, **attributes or {}))
        return output

    def dequantize(self, triple: Sequence[str], axis: int = 0) -> str:
        integers, scale, *zero_point = triple
        inputs = [integers, self.float32(scale), *zero_point]
        return self.emit("DequantizeLinear", inputs, {"axis": axis})

    def float32(self, scale: str) -> str:
        """QLinearMatMul's may be float16, which is too coarse for the values between."""
        is_float32 = scale in self.constants and self.constants[scale].data_type == _FLOAT
        if is_float32 or self.node.op_type != "QLinearMatMul":
            return scale
        return self.emit("Cast", [scale], {"to": _FLOAT})

    def softmax(self, data: str) -> str:
        """QLinearSoftmax names the opset whose meaning of `axis` it has."""
        axis, flattens = self.attributes.get("axis", -1), self.attributes.get("opset", 13) < 13
        if axis == -1 or flattens == (self.opset < 13):
            return self.emit("Softmax", [data], {"axis": axis})
        if not flattens:
            raise refusal(self.node, "it is of a later opset than its model")
        rows = self.emit("Softmax", [self.emit("Flatten", [data], {"axis": axis})], {"axis": -1})
        return self.emit("Reshape", [rows, self.emit("Shape", [data])])

    def bias(self, integers: str, input_scale: str, weight_scale: str) -> str:
        """Its scale is the product of the other two."""
        if not {input_scale, weight_scale} <= self.constants.keys():
            return self.dequantize([integers, self.emit("Mul", [input_scale, weight_scale])])
        a, b = (numpy_helper.to_array(self.constants[name]) for name in (input_scale, weight_scale))
        self.initializers.append(numpy_helper.from_array((a * b).squeeze(), self.fresh_name()))
        return self.dequantize([integers, self.initializers[-1].name])

    def expand(self) -> bool:
        """False if the node is not one that we know."""
        op = self.node.op_type.removeprefix("QLinear") if self.node.op_type != "QGemm" else "Gemm"
        inputs = [*self.node.input, *[""] * 9]  # an empty name is an input left out
        if op == self.node.op_type or self.attributes.pop("channels_last", 0):
            return False
        if op in _UNARY:
            operands, result = [self.dequantize(inputs[:3])], inputs[3:5]
        elif op in _BINARY:
            operands = [self.dequantize(inputs[:3]), self.dequantize(inputs[3:6], axis=-1)]
            result = inputs[6:8]
        elif op == "Where":
            operands = [inputs[0], self.dequantize(inputs[1:4]), self.dequantize(inputs[4:7])]
            result = inputs[7:9]
        elif op == "Concat":
            triples = range(2, len(self.node.input), 3)
            operands, result = [self.dequantize(inputs[i : i + 3]) for i in triples], inputs[:2]
        elif op in ("Conv", "Gemm"):
            axis = 1 if op == "Gemm" and not self.attributes.get("transB") else 0
            operands = [self.dequantize(inputs[:3]), self.dequantize(inputs[3:6], axis)]
            bias, result = (inputs[8], inputs[6:8]) if op == "Conv" else (inputs[6], inputs[7:9])
            if bias:
                operands.append(self.bias(bias, inputs[1], inputs[4]))
            if op == "Gemm":  # QGemm adds its bias to the sums, before alpha
                self.attributes["beta"] = self.attributes.get("alpha", 1.0)
        else:
            return False
        if result[0] and not result[1]:
            return False  # the result's type would be the input's, which is not known here
        is_softmax = op == "Softmax"
        value = self.softmax(*operands) if is_softmax else self.emit(op, operands, self.attributes)
        if result[0]:
            self.emit("QuantizeLinear", [value, self.float32(result[0]), result[1]])
        self.nodes[-1].output[0] = self.node.output[0]
        return True


def expand_qoperators(graph: onnx.GraphProto, opset: int = 13) -> None:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        is_candidate = node.op_type.startswith("Q")
        if is_candidate and (expansion := _Expansion(node, constants, opset)).expand():
            nodes += expansion.nodes
            graph.initializer.extend(expansion.initializers)
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)
