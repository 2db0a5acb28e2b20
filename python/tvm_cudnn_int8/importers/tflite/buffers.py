"""A TFLite tensor's constant data, however it is stored."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tflite

_MOST_ELEMENTS = 2**31
_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def vector(table: Any, field: str) -> np.ndarray:
    if table is None or not getattr(table, f"{field}Length")():
        return np.zeros(0, int)
    return getattr(table, f"{field}AsNumpy")()


def _indices(level: Any, field: str) -> np.ndarray:
    indices, table = _INDEX_VECTORS[getattr(level, f"{field}Type")()](), getattr(level, field)()
    indices.Init(table.Bytes, table.Pos)
    return vector(indices, "Values").astype(np.int64)


def _densified(values: np.ndarray, sparsity: Any, shape: list[int]) -> np.ndarray:
    """The values are the leaves of a tree, with a level for each axis and each axis of a block."""
    if math.prod(shape) >= _MOST_ELEMENTS:
        raise ValueError("a sparse tensor is too large")
    order, blocked = vector(sparsity, "TraversalOrder"), vector(sparsity, "BlockMap")
    paths = np.zeros((1, 0), np.int64)
    for depth in range(len(order)):
        level = sparsity.DimMetadata(depth)
        if level.Format() == tflite.DimensionType.DENSE:
            counts, children = level.DenseSize(), np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            counts = np.diff(_indices(level, "ArraySegments"))
            children = _indices(level, "ArrayIndices")
        paths = np.column_stack([np.repeat(paths, counts, 0), children])
    depths = np.argsort(order)
    places = paths[:, depths[: len(shape)]]
    for axis, depth in zip(blocked, depths[len(shape) :].tolist(), strict=True):
        block = sparsity.DimMetadata(depth).DenseSize()
        places[:, axis] = places[:, axis] * block + paths[:, depth]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places.T)] = values
    return dense


def read_data(tensor: Any, dtype: str, buffer: Any, content: bytes) -> np.ndarray | None:
    """None for a tensor that is not a constant. int4 is widened to int8."""
    shape, stored = vector(tensor, "Shape").tolist(), vector(buffer, "Data").view(np.uint8)
    if buffer.Offset() > 1:  # large models keep their weights behind the flatbuffer
        stored = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    if dtype == "int4":
        nibbles = np.stack([stored << 4, stored], -1).view(np.int8) >> 4
        values = nibbles.ravel()[: math.prod(shape)]
    else:
        values = stored.view(dtype)
    if tensor.Sparsity() is not None:
        return _densified(values, tensor.Sparsity(), shape)
    is_empty = 0 in shape and -1 not in vector(tensor, "ShapeSignature")
    return values.reshape(shape) if values.size or is_empty else None
