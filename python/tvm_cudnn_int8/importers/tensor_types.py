"""Refuses the types that we do not run, and widens those that only quantization ops see."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper, numpy_helper

from .._data.onnx_file import node_attributes
from .._data.onnx_parts import names_read
from .refusals import refusal

_RUN = {
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
# The type that holds the values of each narrow one, between a quantize and a dequantize.
CARRIERS = {
    **{f"{sign}int{bits}": f"{sign}int8" for sign in ("", "u") for bits in (2, 4)},
    **{f"float8_{form}": "float32" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "float4_e2m1fn": "float32",
}
_MOVERS = ("Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _name(element_type: int) -> str:
    if element_type == TensorProto.STRING:
        return "string"
    if element_type not in helper.get_all_tensor_dtypes():
        return f"of type number {element_type}"
    return helper.tensor_dtype_to_np_dtype(element_type).name


def rename_tensorrt_ops(graph: onnx.GraphProto) -> None:
    """Its FP8 ops are the standard ones, with the type in their name."""
    for node in graph.node:
        if node.op_type in ("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"):
            node.op_type, node.domain = node.op_type.removeprefix("TRT_FP8"), ""
            if node.op_type == "QuantizeLinear":
                node.attribute.append(
                    helper.make_attribute("output_dtype", TensorProto.FLOAT8E4M3FN)
                )


def _stated_result(node: onnx.NodeProto, unusual: dict[str, int]) -> int:
    """The type of a node's result, if it names one or passes on one that is unusual."""
    attributes = node_attributes(node)
    stated = attributes.get("to") or attributes.get("output_dtype") or attributes.get("dtype")
    if isinstance(attributes.get("value"), TensorProto):
        return attributes["value"].data_type
    if isinstance(stated, int):
        return stated
    source = "".join(node.input[2:3] if node.op_type == "QuantizeLinear" else node.input[:1])
    return unusual.get(source, 0) if node.op_type in ("QuantizeLinear", *_MOVERS) else 0


def check_inputs(graph: onnx.GraphProto) -> None:
    for value in graph.input:
        kind = (value.type.WhichOneof("value") or "untyped").removesuffix("_type")
        what = _name(value.type.tensor_type.elem_type) if kind == "tensor" else f"of {kind} type"
        if what not in _RUN and all(value.name != tensor.name for tensor in graph.initializer):
            cause = f"the model's input {value.name!r} is {what}, which is not supported"
            reader = next((node for node in graph.node if value.name in node.input), None)
            raise ValueError(cause) if reader is None else refusal(reader, cause)


def widen_narrow_types(graph: onnx.GraphProto) -> None:
    """Afterwards, a quantize to a narrow type names it in `output_dtype`."""
    unusual = {t.name: t.data_type for t in graph.initializer if _name(t.data_type) not in _RUN}
    outputs = {output.name for output in graph.output}
    for node in graph.node:
        reads_narrow = node.op_type in ("Cast", "DequantizeLinear", "QuantizeLinear", *_MOVERS)
        for name in filter(unusual.__contains__, names_read(node)):
            if not reads_narrow or _name(unusual[name]) not in CARRIERS:
                raise refusal(node, f"it reads {_name(unusual[name])}, which is not supported")
        result = _stated_result(node, unusual)
        if not result or _name(result) in _RUN:
            continue
        makes_narrow = node.op_type in ("QuantizeLinear", *_MOVERS) and _name(result) in CARRIERS
        if not makes_narrow or node.output[0] in outputs:
            where = " outside Q/DQ pairs" if _name(result) in CARRIERS else ""
            raise refusal(node, f"its result is {_name(result)}, which is not supported{where}")
        unusual[node.output[0]] = result
        if node.op_type == "QuantizeLinear":
            node.attribute.append(helper.make_attribute("output_dtype", result))
    for tensor in graph.initializer:
        if tensor.name in unusual:
            dtype = _name(tensor.data_type)
            if tensor.name in outputs or dtype not in CARRIERS:
                raise ValueError(f"the constant {tensor.name!r} is {dtype}, which is not supported")
            wide = numpy_helper.to_array(tensor).astype(CARRIERS[dtype])
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
