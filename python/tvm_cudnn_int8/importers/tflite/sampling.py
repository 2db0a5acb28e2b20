"""Ops that pad, resize, gather and deal out pixels."""

from __future__ import annotations

from functools import partial

import numpy as np
import tflite

from .builder import Builder, axis_order, real_type
from .operands import Converters, known
from .schema import Operator, Tensor


def _fixed(data: Tensor, axes: slice) -> list[int]:
    if min(data.signature[axes], default=0) < 0:
        raise ValueError(f"the sizes of {data.name!r} must be fixed, but for the batch")
    return data.signature[axes]


def _pad_symmetrically(graph: Builder, op: Operator) -> None:
    data, widths = op.inputs
    value = graph.read(data)
    for axis in np.flatnonzero(known(widths).any(1)).tolist():
        (size,) = _fixed(data, slice(axis, axis + 1))
        sources = np.pad(np.arange(size), known(widths)[axis], "symmetric")
        value = graph.emit("Gather", value, graph.constant(sources), axis=axis)
    graph.write(op.outputs[0], value)


def _pad(graph: Builder, op: Operator) -> None:
    data, widths, *fill = filter(None, op.inputs)
    planar, mode = graph.is_planar(data), "constant"
    amounts = known(widths)[axis_order(data.rank, planar)]
    if op.kind == "MIRROR_PAD":
        mode = "reflect" if op.options.Mode() == tflite.MirrorPadMode.REFLECT else "edge"
        if mode == "edge" and amounts.max() > 1:
            return _pad_symmetrically(graph, op)
    value = []
    if fill:
        number = known(fill[0]).item()
        if fill[0].scales.size:
            number = (number - fill[0].zero_points[0]) * fill[0].scales[0]
        value = [graph.constant(number, real_type(data))]
    operands = graph.read(data, planar), graph.constant(amounts.T.ravel()), *value
    return graph.write(op.outputs[0], graph.emit("Pad", *operands, mode=mode), planar)


def _resize(mode: str, graph: Builder, op: Operator) -> None:
    data, size = op.inputs
    corners, centres = op.options.AlignCorners(), op.options.HalfPixelCenters()
    if corners and centres:
        raise ValueError("it has both align_corners and half_pixel_centers")
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    # onnxruntime's optimizer fails on `axes`, and the quantizer's output may be run there.
    image = graph.read(data, True)
    sizes = graph.emit("Shape", image, end=2), graph.read_sizes(size)
    value = graph.emit(
        "Resize",
        *(image, "", "", graph.emit("Concat", *sizes, axis=0)),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    pixels = [-1, -1] if size.data is None else size.data.tolist()
    op.outputs[0].resize([data.signature[0], *pixels, data.signature[3]])
    graph.write(op.outputs[0], value, True)


def _upsampling(graph: Builder, op: Operator) -> None:
    image, factors = graph.read(op.inputs[0], True), [1, 1, *known(op.inputs[1])]
    value = graph.emit(
        "Resize",
        *(image, "", graph.constant(factors, np.float32)),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    graph.write(op.outputs[0], value, True)


def _blocks(kind: str, graph: Builder, op: Operator) -> None:
    value = graph.emit(kind, graph.read(op.inputs[0], True), blocksize=op.options.BlockSize())
    graph.write(op.outputs[0], value, True)


def _regrouped(
    graph: Builder, value: str, parts: list[int], order: list[int], rest: list[int]
) -> str:
    value = graph.emit("Transpose", graph.emit("Reshape", value, graph.constant(parts)), perm=order)
    return graph.emit("Reshape", value, graph.constant([-1, *rest]))


def _space_to_batch(graph: Builder, op: Operator) -> None:
    data, block, pads = op.inputs[0], known(op.inputs[1]), known(op.inputs[2])
    *sizes, channels = _fixed(data, slice(1, None))
    widths = np.pad(pads, ((1, 1), (0, 0))).T.ravel()
    padded = graph.emit("Pad", graph.read(data), graph.constant(widths))
    coarse, last = (sizes + pads.sum(1)) // block, 2 * len(block) + 1
    parts = [-1, *np.stack([coarse, block], 1).ravel(), channels]
    order = [*range(2, last, 2), 0, *range(1, last, 2), last]
    graph.write(op.outputs[0], _regrouped(graph, padded, parts, order, [*coarse, channels]))


def _batch_to_space(graph: Builder, op: Operator) -> None:
    data, block, crops = op.inputs[0], known(op.inputs[1]), known(op.inputs[2])
    *sizes, channels = _fixed(data, slice(1, None))
    fine, count = sizes * block, len(block)
    order = [count, *(n for axis in range(count) for n in (count + 1 + axis, axis)), 2 * count + 1]
    parts = [*block, -1, *sizes, channels]
    value = _regrouped(graph, graph.read(data), parts, order, [*fine, channels])
    bounds = crops[:, 0], fine - crops[:, 1], range(1, count + 1)
    graph.write(op.outputs[0], graph.emit("Slice", value, *map(graph.constant, bounds)))


def _indices(graph: Builder, tensor: Tensor) -> str:
    if tensor.data is not None:
        return graph.constant(tensor.data)
    return graph.cast(graph.read(tensor), "int64")


def _gather(graph: Builder, op: Operator) -> None:
    data, indices = op.inputs
    axis, batched = op.options.Axis() % data.rank, op.options.BatchDims()
    batched += indices.rank * (batched < 0)
    value, places = graph.read(data), _indices(graph, indices)
    if not batched:
        return graph.write(op.outputs[0], graph.emit("Gather", value, places, axis=axis))
    # GatherND picks along the first axis after the batches, so those between wait behind it.
    between, picked = axis - batched, indices.rank - batched
    order = [*range(batched), axis, *range(batched, axis), *range(axis + 1, data.rank)]
    value = graph.emit("Transpose", value, perm=order)
    places = graph.emit("Unsqueeze", places, graph.constant([indices.rank]))
    value = graph.emit("GatherND", value, places, batch_dims=batched)
    order = list(range(data.rank - 1 + picked))
    order[batched : axis + picked] = np.roll(order[batched : axis + picked], between).tolist()
    return graph.write(op.outputs[0], graph.emit("Transpose", value, perm=order))


def _gather_nd(graph: Builder, op: Operator) -> None:
    value = graph.emit("GatherND", graph.read(op.inputs[0]), _indices(graph, op.inputs[1]))
    graph.write(op.outputs[0], value)


def _embedding_lookup(graph: Builder, op: Operator) -> None:
    value = graph.emit("Gather", graph.read(op.inputs[1]), _indices(graph, op.inputs[0]))
    graph.write(op.outputs[0], value)


def _one_hot(graph: Builder, op: Operator) -> None:
    """An index that is negative, or too large, selects nothing."""
    indices, depth, on, off = op.inputs
    axis = op.options.Axis() % (indices.rank + 1)
    classes = np.arange(known(depth).item()).reshape(-1, *[1] * (indices.rank - axis))
    widened = graph.emit("Unsqueeze", graph.read(indices), graph.constant([axis]))
    matches = graph.emit("Equal", widened, graph.constant(classes, indices.dtype))
    graph.write(op.outputs[0], graph.emit("Where", matches, graph.read(on), graph.read(off)))


CONVERTERS: Converters = {
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _pad),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "DEPTH_TO_SPACE": partial(_blocks, "DepthToSpace"),
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "ONE_HOT": _one_hot,
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": partial(_blocks, "SpaceToDepth"),
    "UPSAMPLING": _upsampling,  # made by rewrites.py
}
