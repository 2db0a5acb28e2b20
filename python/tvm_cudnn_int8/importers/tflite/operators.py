"""TFLite's ops, as ONNX ops on real values: the table of all, and those with windows or weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import tflite

from . import elementwise, recurrent, reductions, sampling, shapes
from .builder import Builder
from .operands import Converters, finish
from .schema import Operator, Tensor


def _by_axis(op: Operator, field: str) -> list[int]:
    """An option such as "Stride{}", for each spatial axis."""
    axes = "DHW" if "3D" in op.kind else "HW"
    return [getattr(op.options, field.format(axis))() for axis in axes]


def _window(op: Operator) -> dict[str, Any]:
    same, strides = op.options.Padding() == tflite.Padding.SAME, _by_axis(op, "Stride{}")
    if min(strides) < 1:
        raise ValueError("its strides must be positive")
    return {"strides": strides, "auto_pad": "SAME_UPPER" if same else "VALID"}


def _bias(graph: Builder, op: Operator, index: int) -> list[str]:
    return [graph.read(tensor) for tensor in op.inputs[index:] if tensor and tensor.shape != [0]]


def _convolution(order: list[int], graph: Builder, op: Operator) -> None:
    data, weights = op.inputs[:2]
    if data.signature[-1] < 0:
        raise ValueError("its number of input channels must be fixed")
    operands = graph.read(data, True), graph.weights(weights, order), *_bias(graph, op, 2)
    window = op.window or {**_window(op), "dilations": _by_axis(op, "Dilation{}Factor")}
    value = graph.emit("Conv", *operands, group=data.shape[-1] // weights.shape[order[1]], **window)
    finish(graph, op, value, True)


def _transposed_convolution(order: list[int], graph: Builder, op: Operator) -> None:
    target, weights, data = op.inputs[:3]
    strides = np.array(_window(op)["strides"])
    dilations = _by_axis(op, "Dilation{}Factor") if "3D" in op.kind else [1, 1]
    window = (np.array(weights.shape)[order[2:]] - 1) * dilations + 1
    same = op.options.Padding() == tflite.Padding.SAME
    # How far the output falls short of all that the windows cover.
    short = window - strides if same else np.minimum(window - strides, 0)
    stated = target.sizes if target.data is None else target.data
    sizes = (op.outputs[0].signature if stated is None else stated.tolist())[1:-1]
    if all(isinstance(size, int) and size > 0 for size in (*sizes, *data.signature[1:-1])):
        short = (np.array(data.shape[1:-1]) - 1) * strides + window - sizes
    total = np.maximum(short, 0)
    # Without SAME, nothing is cut off at the start.
    before = total // 2 * same
    operands = graph.read(data, True), graph.weights(weights, order), *_bias(graph, op, 3)
    value = graph.emit(
        "ConvTranspose",
        *operands,
        strides=strides.tolist(),
        dilations=dilations,
        pads=[*before.tolist(), *(total - before).tolist()],
        output_padding=(total - short).tolist(),
    )
    finish(graph, op, value, True)


def _pool(kind: str, graph: Builder, op: Operator) -> None:
    value, window = graph.read(op.inputs[0], True), _window(op)
    window["kernel_shape"] = [op.options.FilterHeight(), op.options.FilterWidth()]
    if op.kind == "L2_POOL_2D":
        value = graph.emit("Sqrt", graph.emit(kind, graph.emit("Mul", value, value), **window))
    else:
        value = graph.emit(kind, value, **window)
    finish(graph, op, value, True)


def _fully_connected(graph: Builder, op: Operator) -> None:
    data, weights = op.inputs[:2]
    if op.options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise ValueError("its weights are shuffled")
    value = graph.read(data)
    if not op.options.KeepNumDims() and data.signature[1:] != weights.shape[1:]:
        value = graph.emit("Reshape", value, graph.constant([-1, weights.shape[1]]))
    value, bias = graph.emit("MatMul", value, graph.weights(weights, [1, 0])), _bias(graph, op, 2)
    finish(graph, op, graph.emit("Add", value, *bias) if bias else value, False)


def _batch_matmul(graph: Builder, op: Operator) -> None:
    def operand(tensor: Tensor, transposed: bool) -> str:
        *leading, rows, columns = range(tensor.rank)
        return (
            graph.weights(tensor, [*leading, columns, rows]) if transposed else graph.read(tensor)
        )

    operands = map(operand, op.inputs, (op.options.AdjX(), op.options.AdjY()))
    graph.write(op.outputs[0], graph.emit("MatMul", *operands))


OPERATORS: Converters = {
    **elementwise.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **sampling.CONVERTERS,
    **shapes.CONVERTERS,
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": partial(_convolution, [0, 3, 1, 2]),
    "CONV_3D": partial(_convolution, [4, 3, 0, 1, 2]),
    "CONV_3D_TRANSPOSE": partial(_transposed_convolution, [4, 3, 0, 1, 2]),
    "DEPTHWISE_CONV_2D": partial(_convolution, [3, 0, 1, 2]),
    "FULLY_CONNECTED": _fully_connected,
    "L2_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "TRANSPOSE_CONV": partial(_transposed_convolution, [3, 0, 1, 2]),
}
