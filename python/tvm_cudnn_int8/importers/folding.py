"""Computes at import the tensors that exporters build from constants, such as anchors and masks."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tvm import relax

from .host_nodes import run_alone
from .onnx_ops.operands import Inputs, are_known, dtype_of, sizes_of

_MOST_ELEMENTS = 2**24
_MOST_FILLED = 2**20  # beyond that, the compiler holds a repeated value once
_FILLING = ("ConstantOfShape", "Expand", "Range", "Tile")
_MOST_SETTINGS = 64  # the elements of an operand that may decide a shape
_BYTES = ("int8", "uint8")
_TYPES = ("bool", *_BYTES, "int32", "int64", "float16", "float32", "float64")
# onnx's own evaluator starts faster than onnxruntime, which takes the other ops.
_PLAIN = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Concat", "ConstantOfShape", "Cos", "Div", "Equal"),
    *("Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceMax"),
    *("ReduceMin", "ReduceProd", "Reshape", "ScatterND", "Sin", "Slice", "Split", "Sqrt"),
    "Clip",
    *("Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where", "GatherElements", "GatherND"),
}
# Roundings to int8 must stay visible, and random numbers differ from call to call.
_NEVER_FOLDED = re.compile(
    "Constant|Identity|Shape|Size|Dropout|Bernoulli|Multinomial|Random.*|QLinear.*|.*[qQ]uantize.*"
)


def evaluate(
    node: onnx.NodeProto, arrays: Sequence[Any], opset: int, most_elements: int
) -> list[np.ndarray]:
    """Raises ValueError if the node is invalid, or before it allocates a result too large."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    # An operand that is given twice may stand for two arrays.
    names = [name and f"input{index}" for index, name in enumerate(node.input)]
    feeds = dict(zip(filter(None, names), arrays, strict=True))
    alone = helper.make_node(node.op_type, names, [f"output{i}" for i in range(len(node.output))])
    alone.attribute.extend(node.attribute)
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    }
    settings = {n: numpy_helper.from_array(x) for n, x in feeds.items() if x.size <= _MOST_SETTINGS}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, alone, types, settings)
        tensors = [inferred[name].tensor_type for name in alone.output]
        shapes = [tuple(dim.dim_value for dim in tensor.shape.dim) for tensor in tensors]
        if max(map(math.prod, shapes)) > most_elements:
            raise ValueError("its result is too large")
        if node.op_type in _PLAIN:
            # It would take a bare node to be of the latest opset.
            inputs, outputs = (
                list(map(helper.make_empty_tensor_value_info, one)) for one in (feeds, alone.output)
            )
            graph = helper.make_graph([alone], "alone", inputs, outputs)
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        else:
            results = run_alone(alone, feeds, opset)
    except Exception as error:
        raise ValueError(str(error)) from error
    if shapes != list(map(np.shape, results)):
        raise ValueError("its result does not have the shape that the standard gives it")
    dtypes = (helper.tensor_dtype_to_np_dtype(tensor.elem_type) for tensor in tensors)
    return list(map(np.asarray, results, dtypes))


def _may_fold(operand: relax.Expr) -> bool:
    """Quantized weights stay as the model gives them, or a cast would make them float."""
    most = _MOST_SETTINGS if dtype_of(operand) in _BYTES else _MOST_ELEMENTS
    return dtype_of(operand) in _TYPES and math.prod(sizes_of(operand)) <= most


def fold(node: onnx.NodeProto, inputs: Inputs, opset: int) -> list[relax.Expr] | None:
    if node.domain or _NEVER_FOLDED.fullmatch(node.op_type) or not are_known(*inputs):
        return None
    given = [x for x in inputs if x is not None]
    if all(map(_may_fold, given)):
        with contextlib.suppress(ValueError):  # its converter then says what is wrong
            most = _MOST_FILLED if node.op_type in _FILLING else _MOST_ELEMENTS
            results = evaluate(node, [x.value.numpy() for x in given], opset, most)
            if all(result.dtype.name in _TYPES for result in results):
                return [relax.const(result, result.dtype.name) for result in results]
    return None
