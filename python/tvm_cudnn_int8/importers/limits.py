"""Refuses an ONNX model with tensors of absurd sizes, before anything allocates them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import onnx
import onnx_ir

from .._data.onnx_parts import label
from .._support.memory import gigabytes

_MOST_SAMPLE_ELEMENTS = 2**31 - 1
_MOST_TENSOR_BYTES = 2**37  # more than a GPU can spare for one
# Folding makes several copies of a constant, and an ONNX model holds 2 GiB in all.
_MOST_CONSTANT_BYTES = 2**29
# These make a large tensor of small operands.
_GROWERS = {"ConstantOfShape", "Expand", "EyeLike", "OneHot", "Pad", "Range", "Resize", "Tile"}
_MOST_SIZES = 1024  # a longer tensor is no list of sizes


def element_bits(data_type: int) -> int:
    """0 for a type that ONNX does not have."""
    if data_type == onnx.TensorProto.STRING:
        return 8
    try:
        return onnx_ir.DataType(data_type).bitwidth
    except (ValueError, TypeError):
        return 0


def _bytes(data_type: int, sizes: Sequence[int]) -> int:
    return math.prod(sizes) * element_bits(data_type) // 8


def _too_large(what: str, data_type: int, sizes: Sequence[int], limit: str) -> ValueError:
    size = gigabytes(_bytes(data_type, sizes))
    return ValueError(f"{what} is too large: {list(sizes)} takes {size}, and the limit is {limit}")


def check_constant(what: str, data_type: int, sizes: Sequence[int]) -> None:
    """For one that the file does not hold, and that would have to be made."""
    if _bytes(data_type, sizes) > _MOST_CONSTANT_BYTES:
        raise _too_large(what, data_type, sizes, "512 MiB for a computed constant")


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """The least that they can be."""
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else 1 for dim in dims]


def _check_value(what: str, value: onnx.ValueInfoProto, is_constant: bool = False) -> None:
    data_type, sizes = value.type.tensor_type.elem_type, _sizes(value)
    if is_constant:
        check_constant(what, data_type, sizes)
    if math.prod(sizes[1:]) > _MOST_SAMPLE_ELEMENTS:
        raise _too_large(what, data_type, sizes, "2^31 elements a sample")
    if _bytes(data_type, sizes) > _MOST_TENSOR_BYTES:
        raise _too_large(what, data_type, sizes, "128 GiB a tensor")


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Shape inference copies the model that it is given, twice."""
    graph = onnx.GraphProto(node=model.graph.node, input=model.graph.input)
    listed = {value.name for value in graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _MOST_SIZES:
            graph.initializer.append(tensor)
        elif tensor.name not in listed:
            value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(value)
    return onnx.ModelProto(
        ir_version=onnx.IR_VERSION,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )


def _check_results(graph: onnx.GraphProto, constants: set[str]) -> None:
    values = {value.name: value for value in graph.value_info}
    for node in graph.node:
        is_constant = constants.issuperset(filter(None, node.input))
        if is_constant or node.op_type == "Shape":
            constants.update(node.output)
        for name in values.keys() & set(node.output):
            is_grown = is_constant and node.op_type in _GROWERS
            _check_value(f"the result of {label(node)}", values[name], is_grown)


def check_sizes(model: onnx.ModelProto) -> None:
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        _check_value(f"input {value.name!r}", value)
    outline = _without_weights(model)
    # What is wrong with a node is for the importer to say.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = onnx.shape_inference.infer_shapes(outline).graph
        _check_results(graph, constants)
        # Following computed sizes spends memory on each element of every vector.
        vectors = [sizes for sizes in map(_sizes, (*graph.input, *graph.value_info)) if sizes]
        if all(len(sizes) > 1 or sizes[0] <= _MOST_SIZES**2 for sizes in vectors):
            graph = onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
            _check_results(graph, constants)
