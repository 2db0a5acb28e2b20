"""What the converters of ops share: reading operands and options, and writing results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from .builder import Builder, axis_order, real_type
from .schema import Operator, Tensor, sizes_of

Converters = dict[str, Callable[[Builder, Operator], None]]

FUSED = tflite.ActivationFunctionType
_BOUNDS = {FUSED.RELU6: (0, 6), FUSED.RELU_N1_TO_1: (-1, 1)}


def known(tensor: Tensor) -> np.ndarray:
    if tensor.data is None:
        advice = "" if tensor.sizes is None else ": fix the inputs' sizes with --input-shape"
        raise ValueError(f"{tensor.name!r} must be a constant{advice}")
    return tensor.data


def held_axis(tensor: Tensor, axis: int, planar: bool) -> int:
    return axis_order(tensor.rank, planar).index(axis % tensor.rank)


def in_one_layout(graph: Builder, op: Operator) -> tuple[list[str], bool]:
    """The inputs, and whether their layout is planar."""
    rank = max(tensor.rank for tensor in op.inputs)
    planar = any(map(graph.is_planar, op.inputs)) and all(
        tensor.data is not None or tensor.rank in (0, rank) for tensor in op.inputs
    )
    return [graph.read(tensor, planar, rank if planar else None) for tensor in op.inputs], planar


def clip(graph: Builder, value: str, low: float, high: float, dtype: str = "float32") -> str:
    return graph.emit("Clip", value, graph.constant(low, dtype), graph.constant(high, dtype))


def activate(graph: Builder, value: str, activation: int, dtype: str = "float32") -> str:
    if activation in _BOUNDS:
        return clip(graph, value, *_BOUNDS[activation], dtype)
    if activation not in (FUSED.NONE, FUSED.RELU):
        raise ValueError("its fused activation is no ReLU, and the interpreter would ignore it")
    return graph.emit("Relu", value) if activation == FUSED.RELU else value


def finish(graph: Builder, op: Operator, value: str, planar: bool) -> None:
    """Applies the fused activation, and writes the result."""
    activation = getattr(op.options, "FusedActivationFunction", lambda: FUSED.NONE)()
    result = op.outputs[0]
    graph.write(result, activate(graph, value, activation, real_type(result)), planar)


def reshaped_sizes(op: Operator) -> list[Any]:
    """Those that a RESHAPE, EXPAND_DIMS or SQUEEZE asks for. One may be -1."""
    sizes, rank = sizes_of(op.inputs[0]), op.inputs[0].rank
    if op.kind == "EXPAND_DIMS":
        axis = known(op.inputs[1]).item() % (rank + 1)
        return [*sizes[:axis], 1, *sizes[axis:]]
    if op.kind == "SQUEEZE":
        axes = [op.options.SqueezeDims(i) % rank for i in range(op.options.SqueezeDimsLength())]
        return [n for axis, n in enumerate(sizes) if not (axis in axes if axes else n == 1)]
    given = op.inputs[1] if len(op.inputs) > 1 else None
    if given is None or given.rank != 1:
        sizes = [op.options.NewShape(i) for i in range(op.options.NewShapeLength())]
        return [] if sizes == [0] else sizes  # as early files write a scalar
    values = given.sizes if given.data is None else given.data
    return [None] * given.shape[0] if values is None else values.tolist()


def slice_index(op: Operator) -> tuple[Any, ...]:
    """A SLICE, as numpy's index."""
    pairs = zip(*(known(tensor).tolist() for tensor in op.inputs[1:]), strict=True)
    return tuple(slice(at, at + size if size >= 0 else None) for at, size in pairs)


def strided_index(op: Operator) -> tuple[Any, ...]:
    """A STRIDED_SLICE, as numpy's index."""
    options, index = op.options, list[Any]()
    triples = zip(*(known(tensor).tolist() for tensor in op.inputs[1:]), strict=True)
    for place, (start, stop, step) in enumerate(triples):
        bit = 1 << place
        stop = None if options.EndMask() & bit else stop + start * options.Offset()
        start = None if options.BeginMask() & bit else start
        if options.EllipsisMask() & bit:
            index.append(...)
        elif options.NewAxisMask() & bit:
            index.append(None)
        elif options.ShrinkAxisMask() & bit:
            index.append((0 if step > 0 else -1) if start is None else start)
        else:
            index.append(slice(start, stop, step))
    return tuple(index)
