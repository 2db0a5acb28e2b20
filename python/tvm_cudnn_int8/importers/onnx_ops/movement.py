"""Ops that move, pick or make elements, also where a call decides the shape of the result."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from ..size_algebra import are_same
from .open_shapes import checked_shape
from .operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    as_tensor,
    cast,
    compute,
    dtype_of,
    is_float,
    literal,
    open_slice,
    opset_of,
    output_count,
    run_time_sizes,
    setting,
    sizes_of,
    typed,
)

op = relax.op


def _is_computed(expr: relax.Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType) and not are_known(expr)


def _int64(size: Any) -> Any:
    return tirx.const(size, "int64") if isinstance(size, int) else size


def _reshape(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    if inputs[1] is None:  # before opset 5
        inputs[1] = literal(attrs["shape"], "int64")
    if not _is_computed(inputs[1]):
        return None
    data, target = as_tensor(inputs[0]), inputs[1]
    keeps_zero, (rank,) = attrs.get("allowzero"), sizes_of(target)

    def resolved(target: te.Tensor, before: list[Any], index: Any) -> Any:
        sizes = [target[axis] for axis in range(rank)]
        for axis, size in enumerate([] if keeps_zero else before[:rank]):
            sizes[axis] = tirx.Select(sizes[axis] == 0, _int64(size), sizes[axis])
        # With a -1 among them, the product is that of the others, negated.
        rest = _int64(math.prod(before)) // tirx.max(-math.prod(sizes), _int64(1))
        size = _int64(0)
        for axis in range(rank):
            size = tirx.Select(index == axis, sizes[axis], size)
        return tirx.Select(size < 0, rest, size)

    if not isinstance(rank, int):
        raise ValueError("the rank of its result is not known")
    sizes = compute("reshape_sizes", [rank], resolved, target, sizes_of(data))
    return op.reshape(data, run_time_sizes(sizes))


def _is_cut_to(size: Any, wanted: Any) -> bool:
    is_cut = isinstance(size, tirx.Min) and isinstance(size.b, tirx.IntImm) and size.b.value > 1
    return is_cut and are_same(size.a, wanted)


def _expand(inputs: Inputs, _: Attributes) -> relax.Expr:
    data = as_tensor(inputs[0])
    before, target = sizes_of(data), run_time_sizes(inputs[1])
    # Such as min(length, 512) and length, from a buffer that was cut to the length.
    pairs = zip(before[::-1], itertools.chain(target[::-1], itertools.repeat(1)), strict=False)
    agreed = [wanted if _is_cut_to(size, wanted) else size for size, wanted in pairs][::-1]
    if not all(map(are_same, before, agreed)):
        data, before = checked_shape(data, agreed), agreed
    shape: list[Any] = []
    is_plain = True
    for size, wanted in itertools.zip_longest(before[::-1], target[::-1], fillvalue=1):
        if isinstance(size, int) and size == 1:
            size = 1 if isinstance(wanted, int) and wanted == -1 else wanted
        elif isinstance(size, int):
            if isinstance(wanted, int) and wanted not in (size, 1, -1):
                raise ValueError(f"it cannot broadcast {before} to {target}")
        elif not (wanted in (1, -1) if isinstance(wanted, int) else are_same(size, wanted)):
            # Only the call tells which of the two is 1.
            size, is_plain = tirx.Select(size == 1, _int64(wanted), size), False
        shape.insert(0, size)
    if is_plain:
        return op.broadcast_to(data, shape)

    def element(x: te.Tensor, *index: Any) -> Any:
        own = index[len(index) - len(before) :]
        return x[tuple(tirx.min(i, size - 1) for i, size in zip(own, x.shape, strict=True))]

    named = run_time_sizes(as_tensor(typed(relax.ShapeExpr(shape))))
    fixed = [a if isinstance(a, int) else b for a, b in zip(shape, named, strict=True)]
    return compute("expand", fixed, element, data)


def _constant_of_shape(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    if not _is_computed(inputs[0]):
        return None
    value = onnx.numpy_helper.to_array(attrs["value"]) if "value" in attrs else np.float32(0)
    return op.full(run_time_sizes(inputs[0]), literal(np.reshape(value, ())))


def _constant(_: Inputs, attrs: Attributes) -> relax.Expr | None:
    """Those outside a branch have become initializers by now."""
    for kind, dtype in (("int", "int64"), ("float", "float32")):
        for name in {f"value_{kind}", f"value_{kind}s"} & attrs.keys():
            return literal(attrs[name], dtype)
    return None


def _eye_like(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    dtype = dtype_of(inputs[0])
    if "dtype" in attrs:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(attrs["dtype"]).name
    offset = attrs.get("k", 0)
    return compute("eye", sizes_of(inputs[0]), lambda i, j: (j - i == offset).astype(dtype))


def _one_hot(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    indices, values = cast(inputs[0], "int64"), inputs[2]
    (depth,) = run_time_sizes(inputs[1] if are_known(inputs[1]) else op.reshape(inputs[1], [1]))
    shape, axis = sizes_of(indices), attrs.get("axis", -1) % (indices.ty.ndim + 1)
    wraps = opset_of(attrs) >= 11

    def element(indices: te.Tensor, values: te.Tensor, depth: Any, *index: Any) -> Any:
        hot = indices[index[:axis] + index[axis + 1 :]]
        is_hot = tirx.any(hot == index[axis], hot + depth * int(wraps) == index[axis])
        return tirx.if_then_else(is_hot, values[1], values[0])

    shape.insert(axis, depth)
    return compute("one_hot", shape, element, indices, values, depth)


def _part(data: relax.Expr, axis: int, start: Any, size: Any) -> relax.Expr:
    """A range along an axis, which may be empty or known only at run time."""

    if not are_same(size, 0):
        return open_slice(data, [(axis, start, size, 1)])
    shape = sizes_of(data)
    shape[axis] = size
    return op.zeros(shape, dtype_of(data))


def _parts(data: relax.Expr, axis: int, sizes: list[Any]) -> list[relax.Expr]:
    starts = [0, *itertools.accumulate(sizes[:-1])]
    if len(sizes) == 1:
        return [data]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return [_part(data, axis, *bounds) for bounds in zip(starts, sizes, strict=True)]
    builder = relax.BlockBuilder.current()
    parts = builder.emit(op.split(data, starts[1:], axis))
    return [builder.emit(relax.TupleGetItem(parts, index)) for index in range(len(sizes))]


def _split(inputs: Inputs, attrs: Attributes) -> list[relax.Expr] | None:
    data, given = inputs[:2]
    axis = attrs.get("axis", 0) % data.ty.ndim
    if given is None and "split" not in attrs:
        attrs.pop("num_outputs", None)  # TVM counts them
        return [data] if output_count(attrs) == 1 else None
    return _parts(data, axis, list(attrs["split"]) if given is None else run_time_sizes(given))


def _split_to_sequence(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, given = inputs[:2]
    if given is None:
        return None
    attrs.pop("keepdims", None)  # which counts only without sizes
    axis, sizes = attrs.get("axis", 0) % data.ty.ndim, setting(given, "sizes").tolist()
    if isinstance(sizes, int):
        total = sizes_of(data)[axis]
        if not isinstance(total, int):
            raise ValueError("the number of its parts is not known")
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    return relax.Tuple(_parts(data, axis, sizes))


def _top_k(inputs: Inputs, attrs: Attributes) -> list[relax.Expr]:
    data, axis = inputs[0], attrs.get("axis", -1) % inputs[0].ty.ndim
    (count,) = [attrs["k"]] if inputs[1] is None else run_time_sizes(inputs[1])
    keys = data  # in a type that TVM sorts
    if dtype_of(data) == "uint64":
        keys = op.bitwise_xor(cast(data, "int64"), literal(-(2**63), "int64"))
    elif dtype_of(data) not in ("float32", "float64", "int32", "int64"):
        keys = cast(data, "float32" if is_float(data) else "int64")
    largest, builder = bool(attrs.get("largest", 1)), relax.BlockBuilder.current()
    if isinstance(count, int) and count > 0:
        indices = builder.emit(op.topk(keys, count, axis, "indices", largest, "int64"))
    else:
        indices = _part(op.argsort(keys, axis, largest, "int64"), axis, 0, count)
    return [op.gather_elements(data, indices, axis), indices]


def _compress(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """By a constant. Another condition gives a counted size."""
    data, indices = inputs[0], literal(np.flatnonzero(setting(inputs[1], "condition")))
    data = data if "axis" in attrs else op.reshape(data, [-1])
    return op.take(data, indices, attrs.get("axis", 0), "wrap")


def _space_to_depth(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    (batch, channels, height, width), block = sizes_of(inputs[0]), attrs["blocksize"]
    rows, columns = height // block, width // block
    blocks = op.reshape(inputs[0], [batch, channels, rows, block, columns, block])
    order = [0, 1, 3, 5, 2, 4] if attrs.get("mode") == b"CRD" else [0, 3, 5, 1, 2, 4]
    return op.reshape(op.permute_dims(blocks, order), [batch, channels * block**2, rows, columns])


def _reverse_sequence(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    batch, time = attrs.get("batch_axis", 1), attrs.get("time_axis", 0)

    def element(x: te.Tensor, lengths: te.Tensor, *index: Any) -> Any:
        length, source = tirx.min(lengths[index[batch]], x.shape[time]), list(index)
        step = index[time].astype("int64")
        source[time] = tirx.Select(step < length, length - 1 - step, step)
        return x[tuple(source)]

    return compute("reverse_sequence", sizes_of(inputs[0]), element, *inputs[:2])


def _unique(inputs: Inputs, attrs: Attributes) -> None:
    if "axis" not in attrs:  # or TVM's inverse has the input's shape
        inputs[0] = typed(op.reshape(inputs[0], [-1]))


def _default_concat_axis(_: Inputs, attrs: Attributes) -> None:
    if opset_of(attrs) < 4:
        attrs.setdefault("axis", 1)


def _tile_along_an_axis(inputs: Inputs, attrs: Attributes) -> None:
    if opset_of(attrs) < 6:
        repeats = np.ones(inputs[0].ty.ndim, np.int64)
        repeats[int(setting(inputs[2], "axis").item())] = setting(inputs[1], "count").item()
        inputs[1:3] = literal(repeats), None


def _require_constant_size(inputs: Inputs, _: Attributes) -> None:
    inputs[1] = literal(setting(inputs[1], "size"))


def _has_element(inputs: Inputs, _: Attributes) -> relax.Expr | None:
    return literal(False) if inputs[0] is None else None


def _make_position_scalar(inputs: Inputs, _: Attributes) -> None:
    inputs[1] = literal(setting(inputs[1], "position").reshape(()))


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": _require_constant_size,
    "Compress": _compress,
    "Concat": _default_concat_axis,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "OptionalHasElement": _has_element,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "SequenceAt": _make_position_scalar,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Tile": _tile_along_an_axis,
    "TopK": _top_k,
    "Unique": _unique,
}
