"""Ops that combine the elements along an axis: sums, extremes, softmax and norms."""

from __future__ import annotations

from functools import partial

import numpy as np

from .buffers import vector
from .builder import Builder, onnx_type, real_type
from .operands import Converters, finish, held_axis, in_one_layout, known
from .schema import Operator

_LEAST_NORM = 1e-6


def _softmax(kind: str, graph: Builder, op: Operator) -> None:
    (value,), planar = in_one_layout(graph, op)
    if kind == "Softmax" and op.options.Beta() != 1:
        value = graph.emit("Mul", value, graph.constant(op.options.Beta(), np.float32))
    axis = held_axis(op.inputs[0], -1, planar)
    graph.write(op.outputs[0], graph.emit(kind, value, axis=axis), planar)


def _reduce(kind: str, graph: Builder, op: Operator) -> None:
    data, keeps = op.inputs[0], op.options.KeepDims()
    listed = known(op.inputs[1]).ravel().tolist() if data.rank else []
    axes = sorted({axis % data.rank for axis in listed})
    planar = graph.is_planar(data) and (keeps or axes == list(range(1, data.rank - 1)))
    value = graph.read(data, planar)
    if axes:  # to ONNX, no axes are all axes
        held = graph.constant([held_axis(data, axis, planar) for axis in axes])
        numbers = graph.cast(value, "int32") if data.dtype == "bool" else value
        value = graph.emit(kind, numbers, held, keepdims=int(keeps))
    if "float" not in real_type(data):  # TVM widens the mean of integers
        value = graph.emit("Cast", value, to=onnx_type(data.dtype))
    graph.write(op.outputs[0], value, planar)


def _index_of_extreme(kind: str, graph: Builder, op: Operator) -> None:
    value = graph.emit(kind, graph.read(op.inputs[0]), axis=known(op.inputs[1]).item(), keepdims=0)
    graph.write(op.outputs[0], graph.cast(value, op.outputs[0].dtype))


def _top_k(graph: Builder, op: Operator) -> None:
    count = graph.constant(known(op.inputs[1]).ravel())
    values, indices = graph.emit_several(2, "TopK", graph.read(op.inputs[0]), count)
    graph.write(op.outputs[0], values)
    graph.write(op.outputs[1], graph.cast(indices, op.outputs[1].dtype))


def _cumulative_sum(graph: Builder, op: Operator) -> None:
    data, axis = op.inputs
    flags = {"exclusive": int(op.options.Exclusive()), "reverse": int(op.options.Reverse())}
    along = graph.constant(known(axis).item() % data.rank)
    graph.write(op.outputs[0], graph.emit("CumSum", graph.read(data), along, **flags))


def _bucketize(graph: Builder, op: Operator) -> None:
    """Counts the boundaries that each element has reached."""
    last = graph.constant([op.inputs[0].rank])
    values = graph.emit("Unsqueeze", graph.cast(graph.read(op.inputs[0]), "float32"), last)
    boundaries = graph.constant(vector(op.options, "Boundaries"), np.float32)
    reached = graph.cast(graph.emit("GreaterOrEqual", values, boundaries), "int32")
    graph.write(op.outputs[0], graph.emit("ReduceSum", reached, last, keepdims=0))


def _l2_normalization(graph: Builder, op: Operator) -> None:
    (value,), planar = in_one_layout(graph, op)
    axis = graph.constant([held_axis(op.inputs[0], -1, planar)])
    norm = graph.emit("Sqrt", graph.emit("ReduceSum", graph.emit("Mul", value, value), axis))
    norm = graph.emit("Max", norm, graph.constant(_LEAST_NORM, np.float32))
    finish(graph, op, graph.emit("Div", value, norm), planar)


def _local_response(graph: Builder, op: Operator) -> None:
    options, size = op.options, 2 * op.options.Radius() + 1
    settings = {"alpha": options.Alpha() * size, "beta": options.Beta(), "bias": options.Bias()}
    value = graph.emit("LRN", graph.read(op.inputs[0], True), size=size, **settings)
    graph.write(op.outputs[0], value, True)


CONVERTERS: Converters = {
    "ARG_MAX": partial(_index_of_extreme, "ArgMax"),
    "ARG_MIN": partial(_index_of_extreme, "ArgMin"),
    "BUCKETIZE": _bucketize,
    "CUMSUM": _cumulative_sum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "MEAN": partial(_reduce, "ReduceMean"),
    "REDUCE_ALL": partial(_reduce, "ReduceMin"),
    "REDUCE_ANY": partial(_reduce, "ReduceMax"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "SOFTMAX": partial(_softmax, "Softmax"),
    "SUM": partial(_reduce, "ReduceSum"),
    "TOPK_V2": _top_k,
}
