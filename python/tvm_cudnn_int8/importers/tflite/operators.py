"""TFLite's ops, as ONNX ops on real values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tflite

from .builder import Builder, axis_order, onnx_type
from .schema import Operator, Tensor

_FUSED = tflite.ActivationFunctionType
_CLIPS = {_FUSED.RELU6: (0, 6), _FUSED.RELU_N1_TO_1: (-1, 1)}
_END = 2**62


def _known(tensor: Tensor) -> np.ndarray:
    if tensor.data is None:
        raise ValueError(f"{tensor.name!r} must be a constant")
    return tensor.data


def _held_axis(tensor: Tensor, axis: int, planar: bool) -> int:
    return axis_order(tensor.rank, planar).index(axis % tensor.rank)


def _clip(graph: Builder, value: str, *bounds: float) -> str:
    return graph.emit("Clip", value, *(graph.constant(bound, np.float32) for bound in bounds))


def _finish(graph: Builder, op: Operator, value: str, planar: bool) -> None:
    """Applies the fused activation, and writes the result."""
    activation = getattr(op.options, "FusedActivationFunction", lambda: _FUSED.NONE)()
    if activation in _CLIPS:
        value = _clip(graph, value, *_CLIPS[activation])
    elif activation != _FUSED.NONE:
        value = graph.emit({_FUSED.RELU: "Relu", _FUSED.TANH: "Tanh"}[activation], value)
    graph.write(op.outputs[0], value, planar)


def _by_axis(op: Operator, field: str) -> list[int]:
    """An option such as "Stride{}", for each spatial axis."""
    axes = "DHW"[2 - op.outputs[0].rank :]
    return [getattr(op.options, field.format(axis))() for axis in axes]


def _window(op: Operator) -> dict[str, Any]:
    same = op.options.Padding() == tflite.Padding.SAME
    return {"strides": _by_axis(op, "Stride{}"), "auto_pad": "SAME_UPPER" if same else "VALID"}


def _bias(graph: Builder, op: Operator, index: int) -> list[str]:
    return [graph.read(tensor) for tensor in op.inputs[index:] if tensor is not None]


def _convolution(order: list[int], graph: Builder, op: Operator) -> None:
    data, weights = op.inputs[:2]
    operands = graph.read(data, True), graph.weights(weights, order), *_bias(graph, op, 2)
    window = op.window or {**_window(op), "dilations": _by_axis(op, "Dilation{}Factor")}
    value = graph.emit("Conv", *operands, group=data.shape[-1] // weights.shape[order[1]], **window)
    _finish(graph, op, value, True)


def _transposed_convolution(graph: Builder, op: Operator) -> None:
    target, weights, data = op.inputs[:3]
    strides, window = np.array(_by_axis(op, "Stride{}")), np.array(weights.shape[1:3])
    same = op.options.Padding() == tflite.Padding.SAME
    # How far the output falls short of all that the windows cover.
    short = window - strides if same else np.minimum(window - strides, 0)
    sizes = op.outputs[0].signature if target.data is None else target.data
    if min(*sizes[1:3], *data.signature[1:3]) > 0:
        short = (np.array(data.shape[1:3]) - 1) * strides + window - sizes[1:3]
    total = np.maximum(short, 0)
    operands = graph.read(data, True), graph.weights(weights, [3, 0, 1, 2]), *_bias(graph, op, 3)
    value = graph.emit(
        "ConvTranspose",
        *operands,
        strides=strides.tolist(),
        pads=[*(total // 2).tolist(), *(total - total // 2).tolist()],
        output_padding=(total - short).tolist(),
    )
    _finish(graph, op, value, True)


def _pool(kind: str, graph: Builder, op: Operator) -> None:
    window = [op.options.FilterHeight(), op.options.FilterWidth()]
    value = graph.emit(kind, graph.read(op.inputs[0], True), kernel_shape=window, **_window(op))
    _finish(graph, op, value, True)


def _fully_connected(graph: Builder, op: Operator) -> None:
    data, weights = op.inputs[:2]
    if op.options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise ValueError("its weights are shuffled")
    value = graph.read(data)
    if data.shape[-1] != weights.shape[1] or data.rank != op.outputs[0].rank:
        value = graph.emit("Reshape", value, graph.constant([-1, weights.shape[1]]))
    value, bias = graph.emit("MatMul", value, graph.weights(weights, [1, 0])), _bias(graph, op, 2)
    _finish(graph, op, graph.emit("Add", value, *bias) if bias else value, False)


def _batch_matmul(graph: Builder, op: Operator) -> None:
    def operand(tensor: Tensor, transposed: bool) -> str:
        *leading, rows, columns = range(tensor.rank)
        return (
            graph.weights(tensor, [*leading, columns, rows]) if transposed else graph.read(tensor)
        )

    operands = map(operand, op.inputs, (op.options.AdjX(), op.options.AdjY()))
    graph.write(op.outputs[0], graph.emit("MatMul", *operands))


def _operands(graph: Builder, op: Operator) -> tuple[list[str], bool]:
    """The inputs in one layout, and whether that is planar."""
    rank = op.outputs[0].rank
    planar = any(map(graph.is_planar, op.inputs)) and all(
        tensor.data is not None or tensor.rank in (0, rank) for tensor in op.inputs
    )
    return [graph.read(tensor, planar, rank if planar else None) for tensor in op.inputs], planar


def _elementwise(kind: str, graph: Builder, op: Operator, **attributes: Any) -> None:
    operands, planar = _operands(graph, op)
    _finish(graph, op, graph.emit(kind, *operands, **attributes), planar)


def _bounded(low: float, high: float, graph: Builder, op: Operator) -> None:
    (value,), planar = _operands(graph, op)
    graph.write(op.outputs[0], _clip(graph, value, low, high), planar)


def _change_of_type(graph: Builder, op: Operator) -> None:
    data, result = op.inputs[0], op.outputs[0]
    if data.data is not None and data.dtype == "float16":
        result.data = data.data.astype(np.float32)
    elif data.data is not None and op.kind == "DEQUANTIZE":
        vars(result).update(vars(dataclasses.replace(data, name=result.name)))
    elif op.kind == "CAST" or "float16" in (data.dtype, result.dtype):
        _elementwise("Cast", graph, op, to=onnx_type(result.dtype))
    else:
        (value,), planar = _operands(graph, op)
        graph.write(result, value, planar)


def _softmax(kind: str, graph: Builder, op: Operator) -> None:
    (value,), planar = _operands(graph, op)
    if kind == "Softmax" and op.options.Beta() != 1:
        value = graph.emit("Mul", value, graph.constant(op.options.Beta(), np.float32))
    axis = _held_axis(op.inputs[0], -1, planar)
    graph.write(op.outputs[0], graph.emit(kind, value, axis=axis), planar)


def _concatenation(graph: Builder, op: Operator) -> None:
    operands, planar = _operands(graph, op)
    axis = _held_axis(op.outputs[0], op.options.Axis(), planar)
    _finish(graph, op, graph.emit("Concat", *operands, axis=axis), planar)


def _reduce(kind: str, graph: Builder, op: Operator) -> None:
    data, keeps = op.inputs[0], op.options.KeepDims()
    axes = sorted({axis % data.rank for axis in _known(op.inputs[1]).ravel().tolist()})
    planar = graph.is_planar(data) and (keeps or axes == list(range(1, data.rank - 1)))
    held = graph.constant([_held_axis(data, axis, planar) for axis in axes])
    value = graph.emit(kind, graph.read(data, planar), held, keepdims=int(keeps))
    graph.write(op.outputs[0], value, planar)


def _index_of_extreme(kind: str, graph: Builder, op: Operator) -> None:
    value = graph.emit(kind, graph.read(op.inputs[0]), axis=_known(op.inputs[1]).item(), keepdims=0)
    graph.write(op.outputs[0], graph.emit("Cast", value, to=onnx_type(op.outputs[0].dtype)))


def _pad(graph: Builder, op: Operator) -> None:
    data, widths, *fill = op.inputs
    planar, mode = graph.is_planar(data), "constant"
    amounts = _known(widths)[axis_order(data.rank, planar)]
    if op.kind == "MIRROR_PAD":
        mode = "reflect" if op.options.Mode() == tflite.MirrorPadMode.REFLECT else "edge"
        if mode == "edge" and amounts.max() > 1:
            raise ValueError("symmetric padding is supported up to a width of 1")
    value = []
    if fill:
        number = _known(fill[0]).item()
        if fill[0].scales.size:
            number = (number - fill[0].zero_points[0]) * fill[0].scales[0]
        value = [graph.constant(number, np.float32 if data.scales.size else data.dtype)]
    operands = graph.read(data, planar), graph.constant(amounts.T.ravel()), *value
    graph.write(op.outputs[0], graph.emit("Pad", *operands, mode=mode), planar)


def _sizes(graph: Builder, tensor: Tensor) -> str:
    if tensor.data is not None:
        return graph.constant(tensor.data)
    return graph.emit("Cast", graph.read(tensor), to=onnx_type("int64"))


def _resize(mode: str, graph: Builder, op: Operator) -> None:
    corners = op.options and op.options.AlignCorners()
    centres = op.options and op.options.HalfPixelCenters()
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    # onnxruntime's optimizer fails on `axes`, and the quantizer's output may be run there.
    image = graph.read(op.inputs[0], True)
    sizes = graph.emit("Shape", image, end=2), _sizes(graph, op.inputs[1])
    value = graph.emit(
        "Resize",
        *(image, "", "", graph.emit("Concat", *sizes, axis=0)),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    graph.write(op.outputs[0], value, True)


def _blocks(kind: str, graph: Builder, op: Operator) -> None:
    value = graph.emit(kind, graph.read(op.inputs[0], True), blocksize=op.options.BlockSize())
    graph.write(op.outputs[0], value, True)


def _reshape(graph: Builder, op: Operator) -> None:
    data, result = op.inputs[0], op.outputs[0]
    target = result.signature.copy()
    if data.shape[:1] == result.shape[:1] and data.signature[:1] == target[:1] != []:
        target[0] = 0  # the batch stays, whatever size it is given later
    given = op.inputs[1] if op.kind == "RESHAPE" and len(op.inputs) > 1 else None
    if target.count(-1) > 1 and given is not None:
        value = graph.emit("Reshape", graph.read(data), _sizes(graph, given))
        graph.write(result, value)
    elif target[1:-1] == [1, 1] and target[0] in (0, -1):
        # One pixel, as in squeeze-and-excitation, is the same in both layouts.
        target = [target[axis] for axis in axis_order(4, True)]
        graph.write(result, graph.emit("Reshape", graph.read(data), graph.constant(target)), True)
    else:
        planar = graph.is_planar(data) and set(data.signature[1:-1]) == {1}
        graph.write(result, graph.emit("Reshape", graph.read(data, planar), graph.constant(target)))


def _transpose(graph: Builder, op: Operator) -> None:
    data, permutation = op.inputs[0], _known(op.inputs[1]).tolist()
    if permutation == axis_order(data.rank, True):
        graph.write(op.outputs[0], graph.read(data, True))
    elif np.argsort(permutation).tolist() == axis_order(data.rank, True):
        graph.write(op.outputs[0], graph.read(data), True)
    else:
        graph.write(op.outputs[0], graph.emit("Transpose", graph.read(data), perm=permutation))


def _cut(graph: Builder, data: Tensor, result: Tensor, parts: dict[int, slice | int]) -> None:
    """Indexes as numpy does, by TFLite's axes."""
    dropped = [axis for axis, part in parts.items() if isinstance(part, int)]
    planar = graph.is_planar(data) and not dropped
    value = graph.read(data, planar)
    for axis, part in parts.items():
        if isinstance(part, int):
            part = slice(part, part + 1 or None)
        step = part.step or 1
        first, last = (0, _END) if step > 0 else (-1, -_END)
        bounds = (
            first if part.start is None else part.start,
            last if part.stop is None else part.stop,
        )
        size = data.signature[axis] if data.signature[axis] > 0 else _END
        if (bounds[0], min(bounds[1], size), step) != (0, size, 1):
            numbers = *bounds, _held_axis(data, axis, planar), step
            value = graph.emit("Slice", value, *(graph.constant([n]) for n in numbers))
    if dropped:
        value = graph.emit("Squeeze", value, graph.constant(dropped))
    graph.write(result, value, planar)


def _slice(graph: Builder, op: Operator) -> None:
    pairs = enumerate(zip(*(_known(tensor).tolist() for tensor in op.inputs[1:]), strict=True))
    parts = {axis: slice(at, at + size if size >= 0 else None) for axis, (at, size) in pairs}
    _cut(graph, op.inputs[0], op.outputs[0], {**parts})


def _strided_slice(graph: Builder, op: Operator) -> None:
    options, parts = op.options, dict[int, slice | int]()
    if options.EllipsisMask() or options.NewAxisMask() or options.Offset():
        raise ValueError("an ellipsis, a new axis and an offset are not supported")
    triples = zip(*(_known(tensor).tolist() for tensor in op.inputs[1:]), strict=True)
    for axis, (start, stop, step) in enumerate(triples):
        open_start, open_stop = options.BeginMask() >> axis & 1, options.EndMask() >> axis & 1
        part = slice(None if open_start else start, None if open_stop else stop, step)
        parts[axis] = start if options.ShrinkAxisMask() >> axis & 1 else part
    _cut(graph, op.inputs[0], op.outputs[0], parts)


def _split(graph: Builder, op: Operator) -> None:
    data, axis = (op.inputs[1], op.inputs[0]) if op.kind == "SPLIT" else op.inputs[::2]
    along, start = _known(axis).item() % data.rank, 0
    if data.signature[along] < 0:
        raise ValueError("the size of its axis must be fixed")
    for result in op.outputs:
        _cut(graph, data, result, {along: slice(start, start + result.shape[along])})
        start += result.shape[along]


def _unpack(graph: Builder, op: Operator) -> None:
    for index, result in enumerate(op.outputs):
        _cut(graph, op.inputs[0], result, {op.options.Axis() % op.inputs[0].rank: index})


def _pack(graph: Builder, op: Operator) -> None:
    axis = op.options.Axis()
    parts = [graph.emit("Unsqueeze", graph.read(t), graph.constant([axis])) for t in op.inputs]
    graph.write(op.outputs[0], graph.emit("Concat", *parts, axis=axis))


def _shape(graph: Builder, op: Operator) -> None:
    data, result = op.inputs[0], op.outputs[0]
    planar = graph.is_planar(data)
    order = graph.constant(np.argsort(axis_order(data.rank, planar)))
    sizes = graph.emit("Gather", graph.emit("Shape", graph.read(data, planar)), order)
    graph.write(result, graph.emit("Cast", sizes, to=onnx_type(result.dtype)))


def _tile(graph: Builder, op: Operator) -> None:
    value = graph.emit("Tile", graph.read(op.inputs[0]), _sizes(graph, op.inputs[1]))
    graph.write(op.outputs[0], value)


def _gather(graph: Builder, op: Operator) -> None:
    if op.options.BatchDims():
        raise ValueError("batch_dims is not supported")
    value = graph.emit("Gather", *map(graph.read, op.inputs), axis=op.options.Axis())
    graph.write(op.outputs[0], value)


_SAME_NAME = (
    *("Abs", "Add", "Div", "Elu", "Exp", "Floor", "Log", "Mul"),
    *("Neg", "Pow", "PRelu", "Relu", "Sqrt", "Sub", "Tanh"),
)

OPERATORS: dict[str, Callable[[Builder, Operator], None]] = {
    **{name.upper(): partial(_elementwise, name) for name in _SAME_NAME},
    **dict.fromkeys(("CAST", "DEQUANTIZE", "QUANTIZE"), _change_of_type),
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _reshape),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _pad),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "ARG_MAX": partial(_index_of_extreme, "ArgMax"),
    "ARG_MIN": partial(_index_of_extreme, "ArgMin"),
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _batch_matmul,
    "CONCATENATION": _concatenation,
    "CONV_2D": partial(_convolution, [0, 3, 1, 2]),
    "CONV_3D": partial(_convolution, [4, 3, 0, 1, 2]),
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "DEPTHWISE_CONV_2D": partial(_convolution, [3, 0, 1, 2]),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "HARD_SWISH": partial(_elementwise, "HardSwish"),
    "LEAKY_RELU": lambda graph, op: _elementwise("LeakyRelu", graph, op, alpha=op.options.Alpha()),
    "LOG_SOFTMAX": partial(_softmax, "LogSoftmax"),
    "LOGISTIC": partial(_elementwise, "Sigmoid"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "MAXIMUM": partial(_elementwise, "Max"),
    "MEAN": partial(_reduce, "ReduceMean"),
    "MINIMUM": partial(_elementwise, "Min"),
    "PACK": _pack,
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "RELU6": partial(_bounded, 0, 6),
    "RELU_0_TO_1": partial(_bounded, 0, 1),
    "RELU_N1_TO_1": partial(_bounded, -1, 1),
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SHAPE": _shape,
    "SLICE": _slice,
    "SOFTMAX": partial(_softmax, "Softmax"),
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
    "STRIDED_SLICE": _strided_slice,
    "SUM": partial(_reduce, "ReduceSum"),
    "TILE": _tile,
    "TRANSPOSE": _transpose,
    "TRANSPOSE_CONV": _transposed_convolution,
    "UNPACK": _unpack,
    "UPSAMPLING": partial(_resize, "nearest"),  # made by rewrites.py
}
