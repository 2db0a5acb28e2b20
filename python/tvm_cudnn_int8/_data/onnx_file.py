"""Reads and sets the parts of an ONNX model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import onnx

from .signature import STATED_EMPTY, Input

# By input name. A size of -1 is open, and so is a name, which stands for one size wherever it is.
Shapes = Mapping[str, Sequence[int | str]]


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


def _is_size(size: object) -> bool:
    if isinstance(size, str):
        return size.isidentifier()
    return isinstance(size, Integral) and (int(size) > 0 or size == -1)


def _set_shape(name: str, shape: onnx.TensorShapeProto, sizes: Sequence[int | str]) -> None:
    if (shape.dim and len(shape.dim) != len(sizes)) or not all(map(_is_size, sizes)):
        raise ValueError(
            f"input {name!r} needs {len(shape.dim)} positive sizes, not {list(sizes)}; "
            "-1 or a name leaves one open"
        )
    stated = [dim.dim_param for dim in shape.dim] or [""] * len(sizes)
    del shape.dim[:]
    for size, own_name in zip(sizes, stated, strict=True):
        if isinstance(size, str) or size == -1:
            shape.dim.add(dim_param=size if isinstance(size, str) else own_name)
        else:
            shape.dim.add(dim_value=size)


def set_input_shapes(model: onnx.ModelProto, shapes: Shapes) -> None:
    """Also names each open size that has no name."""
    inputs = {value.name: value.type.tensor_type.shape for value in graph_inputs(model)}
    for name, sizes in shapes.items():
        shape = inputs.get(name, inputs.get(f"{name}:0"))  # as TensorFlow names a node's result
        if shape is None:
            raise ValueError(f"the model has no input {name!r}; its inputs are {list(inputs)}")
        _set_shape(name, shape, sizes)
        del model.graph.value_info[:]  # what the model says of its other tensors may no longer hold
    for name, shape in inputs.items():
        for axis, dim in enumerate(shape.dim):
            if axis and dim.HasField("dim_value") and dim.dim_value == 0:
                dim.dim_param = STATED_EMPTY
            elif dim.dim_value <= 0 and dim.dim_param in ("", "?"):
                # Unnamed batch axes are taken to be one and the same.
                dim.dim_param = re.sub(r"\W", "_", f"{name}_axis{axis}") if axis else "batch"


def describe_inputs(model: onnx.ModelProto) -> list[Input]:
    def describe(value: onnx.ValueInfoProto) -> Input:
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value or dim.dim_param or "?" for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Input(value.name, shape if tensor.HasField("shape") else None, str(dtype))

    return [describe(value) for value in graph_inputs(model)]
