"""Works out the sizes that exporters leave a graph to compute, so that TVM sees constants.

    Reshape(x, Concat(Unsqueeze(Gather(Shape(x), 0)), [-1]))
    Reshape(x, [0, -1])

A size that is only known at run time travels as a token: a number that no real size has.
"""

from __future__ import annotations

import contextlib
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._onnx_file import graph_inputs, node_attributes, standard_opset

_MOST_ELEMENTS = 64
_FIRST_TOKEN = -(2**23)  # survives a cast to int32 or float32
# These move the elements of their first input, or of all for Concat, so tokens may pass.
_MOVERS = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {
    *("Add", "Ceil", "ConstantOfShape", "Div", "Equal", "Floor", "Max", "Min", "Mod", "Mul"),
    *("Neg", "ReduceProd", "Sub", "Transpose", "Where"),
}
_WIDE_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.FLOAT)


class SizeFolder:
    """Is shown each node in order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.opset = model.graph, standard_opset(model)
        self.types = {value.name: value.type for value in graph_inputs(model)}
        self.constants: dict[str, onnx.TensorProto] = {}
        self.with_tokens: dict[str, np.ndarray] = {}
        self.tokens: dict[object, int] = {}
        for tensor in self.graph.initializer:
            self.note_constant(tensor)

    def note_constant(self, tensor: onnx.TensorProto) -> None:
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= _MOST_ELEMENTS:
            self.constants[tensor.name] = tensor

    def add_constant(self, array: np.ndarray, name: str) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        self.note_constant(self.graph.initializer[-1])
        return name

    def sizes_of(self, name: str) -> list[int] | None:
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        return [
            dim.dim_value
            if dim.dim_value > 0
            else self.tokens.setdefault(dim.dim_param or (name, i), _FIRST_TOKEN - len(self.tokens))
            for i, dim in enumerate(self.types[name].tensor_type.shape.dim)
        ]

    def are_tokens(self, array: np.ndarray) -> np.ndarray:
        return np.isin(array, list(self.tokens.values()))

    def evaluate(self, node: onnx.NodeProto) -> np.ndarray | None:
        op, names = node.op_type, [name for name in node.input if name]
        if op == "Shape":
            sizes, bounds = self.sizes_of(names[0]), node_attributes(node)
            part = slice(bounds.get("start"), bounds.get("end"))
            return None if sizes is None else np.array(sizes[part], np.int64)
        if op not in _MOVERS | _ARITHMETIC:
            return None
        is_narrowing = op == "Cast" and node_attributes(node)["to"] not in _WIDE_TYPES
        moved = 0 if op in _ARITHMETIC or is_narrowing else len(names) if op == "Concat" else 1
        known = {name: self.with_tokens[name] for name in names[:moved] if name in self.with_tokens}
        rest = [name for index, name in enumerate(names) if index >= moved or name not in known]
        if not all(name in self.constants for name in rest):
            return None
        known |= {name: numpy_helper.to_array(self.constants[name]) for name in rest}
        if op == "ConstantOfShape" and known[names[0]].prod() > _MOST_ELEMENTS:
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import

        with contextlib.suppress(Exception):  # TVM then says what is wrong with the node
            (result,) = ReferenceEvaluator(node, opsets={"": self.opset}).run(None, known)
            return np.asarray(result)
        return None

    def settle_reshape(self, node: onnx.NodeProto, target: np.ndarray) -> None:
        """0 keeps the input's size, and -1 is for the one size that remains."""
        source = self.sizes_of(node.input[0]) or []
        kept = [index < len(source) and size == source[index] for index, size in enumerate(target)]
        settled = np.where(self.are_tokens(target), np.where(kept, 0, -1), target)
        if (settled == -1).sum() <= 1 and target.all():
            node.input[1] = self.add_constant(settled, f"{node.output[0]}::shape")
            del node.attribute[:]

    def settle_resize(self, node: onnx.NodeProto, target: np.ndarray) -> None:
        source = self.sizes_of(node.input[0])
        if source is None or len(source) != len(target) or "axes" in node_attributes(node):
            return
        axes = np.flatnonzero(~self.are_tokens(target))
        if axes.size and np.array_equal(np.delete(source, axes), np.delete(target, axes)):
            node.input[3] = self.add_constant(target[axes], f"{node.output[0]}::sizes")
            node.attribute.append(helper.make_attribute("axes", axes.tolist()))

    def infer_types(self, node: onnx.NodeProto) -> None:
        # Resize has `axes` from opset 18 on.
        opset = max(self.opset, 18) if node.op_type == "Resize" else self.opset
        standard = helper.make_node(node.op_type, node.input, node.output)
        standard.attribute.extend(node.attribute)
        with contextlib.suppress(Exception):  # its outputs' sizes then stay unknown
            self.types |= onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                standard,
                {name: self.types[name] for name in node.input if name},
                {name: self.constants[name] for name in node.input if name in self.constants},
            )

    def fold(self, node: onnx.NodeProto) -> bool:
        """Whether the node has become a constant."""
        value = self.evaluate(node)
        if value is not None:
            has_source = node.op_type == "Shape" or self.with_tokens.keys() & set(node.input)
            if not (has_source and self.are_tokens(value).any()):
                self.add_constant(value, node.output[0])
                return True
            self.with_tokens[node.output[0]] = value
        elif node.op_type == "Reshape" and node.input[-1] in self.with_tokens:
            self.settle_reshape(node, self.with_tokens[node.input[1]])
        elif node.op_type == "Resize" and "".join(node.input[3:]) in self.with_tokens:
            self.settle_resize(node, self.with_tokens[node.input[3]])
        self.infer_types(node)
        return False
