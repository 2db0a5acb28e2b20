"""Reads and sets the parts of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from .signature import Input


def graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Without the initializers that older exporters list as inputs."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializers]


def node_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def standard_opset(model: onnx.ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return max(versions, default=1)


def set_input_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    inputs = {value.name: value.type.tensor_type.shape for value in graph_inputs(model)}
    for name, sizes in shapes.items():
        shape = inputs.get(name, inputs.get(f"{name}:0"))  # as TensorFlow names a node's result
        if shape is None:
            raise ValueError(f"the model has no input {name!r}; its inputs are {list(inputs)}")
        dims = shape.dim
        if (dims and len(dims) != len(sizes)) or min(sizes, default=1) < 1:
            raise ValueError(f"input {name!r} needs {len(dims)} positive sizes, not {list(sizes)}")
        # What the model says of its other tensors may no longer hold.
        del dims[:], model.graph.value_info[:]
        for size in sizes:
            dims.add(dim_value=size)
    for shape in inputs.values():
        # Unnamed batch axes are taken to be one and the same.
        if shape.dim and shape.dim[0].dim_value <= 0 and not shape.dim[0].dim_param:
            shape.dim[0].dim_param = "batch"


def describe_inputs(model: onnx.ModelProto) -> list[Input]:
    def describe(value: onnx.ValueInfoProto) -> Input:
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value or dim.dim_param or "?" for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Input(value.name, shape if tensor.HasField("shape") else None, str(dtype))

    return [describe(value) for value in graph_inputs(model)]
