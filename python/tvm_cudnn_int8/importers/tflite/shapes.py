"""Ops that reshape, cut, join and fill tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import Builder, axis_order, real_type
from .operands import (
    Converters,
    finish,
    held_axis,
    in_one_layout,
    known,
    reshaped_sizes,
    slice_index,
    strided_index,
)
from .schema import OpenSize, Operator, Tensor, sizes_of

_END = 2**62


def _keeps_batch(data: Tensor, sizes: list[Any]) -> bool:
    before = sizes_of(data)
    if not before or not sizes:
        return False
    is_fixed = all(isinstance(size, int) and size >= 0 for size in (*before[1:], *sizes[1:]))
    return before[0] == sizes[0] or (is_fixed and math.prod(before[1:]) == math.prod(sizes[1:]))


def _reshape(graph: Builder, op: Operator) -> None:
    data, result, sizes = op.inputs[0], op.outputs[0], reshaped_sizes(op)
    # ONNX's 0 keeps a size, so the batch stays, whatever size it is given later.
    target = [
        size if isinstance(size, int) else 0 if size == OpenSize(data, axis) else -1
        for axis, size in enumerate(sizes)
    ]
    if _keeps_batch(data, sizes):
        target[0] = 0
    if target.count(-1) > 1:
        if None in sizes:
            shape = graph.read_sizes(op.inputs[1])
        else:
            shape = graph.emit("Concat", *map(graph.size, sizes), axis=0)
        graph.write(result, graph.emit("Reshape", graph.read(data), shape))
    elif target[1:-1] == [1, 1] and target[0] in (0, -1) and target[-1]:
        # One pixel, as in squeeze-and-excitation, is the same in both layouts.
        target = [target[axis] for axis in axis_order(4, True)]
        graph.write(result, graph.emit("Reshape", graph.read(data), graph.constant(target)), True)
    else:
        planar = graph.is_planar(data) and set(data.signature[1:-1]) == {1} and all(target[1:])
        graph.write(result, graph.emit("Reshape", graph.read(data, planar), graph.constant(target)))


def _transpose(graph: Builder, op: Operator) -> None:
    data = op.inputs[0]
    permutation = (known(op.inputs[1]) % data.rank).tolist()
    if permutation == axis_order(data.rank, True):
        graph.write(op.outputs[0], graph.read(data, True))
    elif np.argsort(permutation).tolist() == axis_order(data.rank, True):
        graph.write(op.outputs[0], graph.read(data), True)
    else:
        graph.write(op.outputs[0], graph.emit("Transpose", graph.read(data), perm=permutation))


def _sliced(graph: Builder, value: str, part: slice, axis: int, size: int) -> str:
    step = part.step or 1
    first, last = (0, _END) if step > 0 else (-1, -_END)
    start = first if part.start is None else part.start
    stop = last if part.stop is None else part.stop
    if (start, step) == (0, 1) and stop >= (size if size > 0 else _END):
        return value
    return graph.emit("Slice", value, *(graph.constant([n]) for n in (start, stop, axis, step)))


def _cut(graph: Builder, data: Tensor, result: Tensor, index: Sequence[Any]) -> None:
    """Indexes as numpy does, by TFLite's axes."""
    parts = list(index)
    if ... in parts:
        at, named = parts.index(...), sum(part is not None for part in parts) - 1
        parts[at : at + 1] = [slice(None)] * (data.rank - named)
    kept = [part for part in parts if not isinstance(part, int)]
    added = [axis for axis, part in enumerate(kept) if part is None]
    parts = [part for part in parts if part is not None]
    dropped = [axis for axis, part in enumerate(parts) if isinstance(part, int)]
    planar = graph.is_planar(data) and not dropped and not added
    value = graph.read(data, planar)
    for axis, part in enumerate(parts):
        cut = slice(part, part + 1 or None) if isinstance(part, int) else part
        value = _sliced(graph, value, cut, held_axis(data, axis, planar), data.signature[axis])
    for kind, axes in (("Squeeze", dropped), ("Unsqueeze", added)):
        if axes:
            value = graph.emit(kind, value, graph.constant(axes))
    graph.write(result, value, planar)


def _along(data: Tensor, axis: int, part: slice | int) -> list[Any]:
    return [*[slice(None)] * (axis % data.rank), part]


def _strided_slice(graph: Builder, op: Operator) -> None:
    _cut(graph, op.inputs[0], op.outputs[0], strided_index(op))


def _slice(graph: Builder, op: Operator) -> None:
    """A size that is the axis's own, though open, keeps the whole axis."""
    data, starts, sizes = op.inputs
    if sizes.sizes is not None:
        pairs = zip(sizes.sizes.tolist(), sizes_of(data), strict=True)
        settled = [-1 if size == whole else size for size, whole in pairs]
        if all(isinstance(size, int) for size in settled):
            sizes = dataclasses.replace(sizes, data=np.array(settled))
    index = slice_index(dataclasses.replace(op, inputs=[data, starts, sizes]))
    _cut(graph, data, op.outputs[0], index)


def _split(graph: Builder, op: Operator) -> None:
    data, axis = (op.inputs[1], op.inputs[0]) if op.kind == "SPLIT" else op.inputs[::2]
    along, count, start = known(axis).item(), len(op.outputs), 0
    whole = data.signature[along]
    if whole < 0:
        raise ValueError("the size of its axis must be fixed")
    sizes = [whole // count] * count if op.kind == "SPLIT" else known(op.inputs[1]).tolist()
    for result, size in zip(op.outputs, sizes, strict=True):
        stop = start + (size if size >= 0 else whole - sum(sizes) - 1)
        _cut(graph, data, result, _along(data, along, slice(start, stop)))
        start = stop


def _unpack(graph: Builder, op: Operator) -> None:
    for index, result in enumerate(op.outputs):
        _cut(graph, op.inputs[0], result, _along(op.inputs[0], op.options.Axis(), index))


def _reverse(graph: Builder, op: Operator) -> None:
    data = op.inputs[0]
    axes = known(op.inputs[1]) % data.rank
    index = [slice(None, None, -1 if axis in axes else 1) for axis in range(data.rank)]
    _cut(graph, data, op.outputs[0], index)


def _concatenation(graph: Builder, op: Operator) -> None:
    parts = [part for part in op.inputs if 0 not in part.signature] or op.inputs
    operands, planar = in_one_layout(graph, dataclasses.replace(op, inputs=parts))
    axis = held_axis(parts[0], op.options.Axis(), planar)
    finish(graph, op, graph.emit("Concat", *operands, axis=axis), planar)


def _pack(graph: Builder, op: Operator) -> None:
    axis = op.options.Axis() % (op.inputs[0].rank + 1)
    parts = [graph.emit("Unsqueeze", graph.read(t), graph.constant([axis])) for t in op.inputs]
    graph.write(op.outputs[0], graph.emit("Concat", *parts, axis=axis))


def _held_sizes(graph: Builder, op: Operator) -> None:
    """Folding has worked out which tensors they are the sizes of."""
    result = op.outputs[0]
    if result.sizes is None or None in result.sizes:
        raise ValueError("its operands must be constants, or the sizes of tensors")
    graph.write(result, graph.cast(graph.read_sizes(result), result.dtype))


def _tile(graph: Builder, op: Operator) -> None:
    """To repeat an axis of size 1 an open number of times, such as the batch, is to broadcast."""
    data, repeats = op.inputs
    counts = known(repeats).tolist() if repeats.sizes is None else repeats.sizes.tolist()
    spread = [1 if isinstance(count, int) else count for count in counts]
    if any(
        n is None or (n != 1 and size != 1) for n, size in zip(spread, data.signature, strict=True)
    ):
        raise ValueError("it repeats an open number of times: fix the sizes with --input-shape")
    fixed = [count if isinstance(count, int) else 1 for count in counts]
    value = graph.emit("Tile", graph.read(data), graph.constant(fixed))
    if fixed != counts:
        value = graph.emit("Expand", value, graph.emit("Concat", *map(graph.size, spread), axis=0))
    graph.write(op.outputs[0], value)


def _broadcast(graph: Builder, op: Operator) -> None:
    data, sizes = op.inputs[::-1] if op.kind == "FILL" else op.inputs
    graph.write(op.outputs[0], graph.emit("Expand", graph.read(data), graph.read_sizes(sizes)))


def _zeros_like(graph: Builder, op: Operator) -> None:
    data, result = op.inputs[0], op.outputs[0]
    shape = graph.emit("Shape", graph.read(data))
    graph.write(result, graph.emit("Expand", graph.constant(0, real_type(result)), shape))


CONVERTERS: Converters = {
    **dict.fromkeys(("BROADCAST_ARGS", "SHAPE"), _held_sizes),
    **dict.fromkeys(("BROADCAST_TO", "FILL"), _broadcast),
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _reshape),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "REVERSE_V2": _reverse,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
    "UNPACK": _unpack,
    "ZEROS_LIKE": _zeros_like,
}
