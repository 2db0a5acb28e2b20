"""Ops that read or write by index.

To pick from each image, exporters index the batch axis with 0, 1, 2 and so on. That becomes a
`gather_elements`, in which the engine can see that images stay apart.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ..size_algebra import are_same, as_expr, cancelled, is_open
from .open_shapes import checked_shape
from .operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    as_tensor,
    cast,
    compute,
    constant,
    dtype_of,
    is_float,
    like,
    literal,
    size_tensor,
    sizes_of,
    typed,
)

op = relax.op
_RESHAPES = ("expand_dims", "reshape", "squeeze")
_MOVES = (*_RESHAPES, "broadcast_to", "permute_dims", "strided_slice", "tile")


def _definition(expr: relax.Expr) -> relax.Expr:
    while isinstance(expr, relax.Var):
        if (bound := relax.BlockBuilder.current().lookup_binding(expr)) is None:
            break
        expr = bound
    return expr


def _made_by(expr: relax.Expr) -> tuple[str, list[relax.Expr]]:
    """The op and its operands, with the parts of a concatenation in place of their tuple."""
    call = _definition(expr)
    if not isinstance(call, relax.Call):
        return "", []
    name = getattr(call.op, "name", "").removeprefix("relax.")
    parts = _definition(call.args[0]) if name == "concat" else None
    return name, list(parts.fields if isinstance(parts, relax.Tuple) else call.args)


def _origins(indices: relax.Expr) -> set[str]:
    """The ops that give the numbers which it adds and multiplies. Those that count are "count"."""
    if (array := constant(indices)) is not None:
        return {"count" if (array >= 0).all() else "constant"}
    name, operands = _made_by(indices)
    if name in (*_MOVES, "add", "concat", "multiply"):
        return set().union(*map(_origins, operands[: 1 if name in _MOVES else None]))
    counts = name == "arange" and all(
        isinstance(x, tirx.IntImm) and x.value >= 0 for x in operands[::2]
    )
    return {"count" if counts else name}


def _is_never_negative(indices: relax.Expr) -> bool:
    return _origins(indices) <= {"count", "argmax", "argmin"}


def _from_start(indices: relax.Expr, size: Any) -> relax.Expr:
    """Without negative ones. Exporters expand indices, and that still comes last."""
    indices = typed(indices)
    if _is_never_negative(indices):
        return indices
    if (known := constant(indices)) is not None and not is_open(size):
        return literal(np.where(known < 0, known + size, known))
    name, operands = _made_by(indices)
    if name in ("broadcast_to", "tile"):
        call = _definition(indices)
        return typed(
            relax.Call(call.op, [_from_start(operands[0], size), *operands[1:]], call.attrs)
        )
    end = size_tensor(size, dtype_of(indices))
    return typed(op.where(op.less(indices, like(indices, 0)), op.add(indices, end), indices))


def _numbers_images(expr: relax.Expr, batch: Any, step: float = 1) -> bool:
    """Whether all that lies at place i of its first axis is i * step."""
    if not expr.ty.ndim or not are_same(sizes_of(expr)[0], batch):
        return False
    if (array := constant(expr)) is not None:
        return bool((np.arange(batch) * step == array.T).all())
    name, operands = _made_by(expr)
    if name == "arange":
        return all(are_same(x, wanted) for x, wanted in zip(operands[::2], (0, step), strict=True))
    if name == "multiply":
        operands.sort(key=are_known)
        if (factor := constant(operands[1])) is None or factor.size != 1 or not factor.item():
            return False
        step /= factor.item()
    is_aligned = name in ("broadcast_to", "multiply") and operands[0].ty.ndim == expr.ty.ndim
    return (is_aligned or name in _RESHAPES) and _numbers_images(operands[0], batch, step)


def _is_place_among(expr: relax.Expr, count: int) -> bool:
    name, operands = _made_by(expr)
    if name in _MOVES:
        return _is_place_among(operands[0], count)
    if name not in ("argmax", "argmin") or (axis := _definition(expr).attrs.axis) is None:
        return False
    size = sizes_of(operands[0])[int(axis)]
    return not is_open(size) and size <= count


def _pick_from_each(data: relax.Expr, rows: relax.Expr, row_shape: list[Any]) -> relax.Expr:
    """Of data that lists each image's rows, by indices [batch, ...] that are not negative."""
    batch, *listed = sizes_of(rows)
    count, width = math.prod(listed), math.prod(row_shape)
    total, _ = cancelled(sizes_of(data), [batch, *row_shape])
    indices = op.broadcast_to(op.reshape(rows, [batch, count, 1]), [batch, count, width])
    picked = op.gather_elements(op.reshape(data, [batch, total, width]), indices, 1)
    return op.reshape(picked, [batch, *listed, *row_shape])


def _gather_from_flattened(data: relax.Expr, indices: relax.Expr) -> relax.Expr | None:
    """TorchScript's x[arange(batch), y.argmax(1)], which adds each image's first row to y's."""
    name, operands = _made_by(indices)
    if name != "add" or not indices.ty.ndim:
        return None
    (total, *row_shape), shape = sizes_of(data), sizes_of(indices)
    count, rest = cancelled([total], shape[:1])
    if is_open(count) or not are_same(rest, 1) or not all(map(_is_filled, shape + row_shape)):
        return None
    for firsts, rows in (operands, operands[::-1]):
        is_aligned = firsts.ty.ndim == len(shape)
        if is_aligned and _numbers_images(firsts, shape[0], count) and _is_place_among(rows, count):
            return _pick_from_each(data, typed(op.broadcast_to(rows, shape)), row_shape)
    return None


def _is_filled(size: Any) -> bool:
    return is_open(size) or size > 0


def _gather(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """TVM's would read outside the tensor for an index that is out of range."""
    if not isinstance(inputs[0].ty, relax.TensorType):
        return None
    data, indices, axis = inputs[0], as_tensor(inputs[1]), attrs.get("axis", 0)
    known, size = constant(indices), sizes_of(data)[axis]
    if known is not None and isinstance(size, int) and ((known < -size) | (known >= size)).any():
        raise ValueError(f"an index is outside its axis of {size}")
    if axis == 0 and (picked := _gather_from_flattened(data, indices)) is not None:
        return picked
    return None if are_known(data, indices) else op.take(data, indices, axis, "wrap")


def _gather_elements(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, axis = inputs[0], attrs.get("axis", 0) % inputs[0].ty.ndim
    return op.gather_elements(data, _from_start(inputs[1], sizes_of(data)[axis]), axis)


def _flat(first: relax.Expr, others: list[relax.Expr], sizes: list[Any]) -> relax.Expr:
    for index, size in zip(others, sizes, strict=True):
        first = op.add(op.multiply(first, size_tensor(size)), _from_start(index, size))
    return typed(first)


def _gather_nd(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """As a take from the axes that it indexes, flattened."""
    data, indices = inputs[0], typed(cast(inputs[1], "int64"))
    inputs[1], shape, (*listed, depth) = indices, sizes_of(data), sizes_of(indices)
    if attrs.get("batch_dims") or not isinstance(depth, int) or not depth:
        return None
    name, columns = _made_by(indices)
    is_stack = name == "concat" and [sizes_of(x)[-1] for x in columns] == [1] * depth
    if is_stack and listed and depth > 1 and _numbers_images(columns[0], listed[0]):
        # Two inputs may name one batch differently.
        if is_open(shape[0]) and is_open(listed[0]) and not are_same(shape[0], listed[0]):
            shape[0] = listed[0]
            data = checked_shape(data, shape)
        is_computed = _origins(indices) != {"count"} and all(map(_is_filled, shape + listed))
        if is_computed and are_same(shape[0], listed[0]):
            second, *inner = (typed(op.reshape(x, listed)) for x in columns[1:])
            rows = _flat(_from_start(second, shape[1]), inner, shape[2:depth])
            last = size_tensor(math.prod(shape[1:depth]) - 1)  # TVM would read outside the tensor
            rows = typed(op.minimum(op.maximum(rows, like(rows, 0)), last))
            return _pick_from_each(data, rows, shape[depth:])
    first, *inner = (op.take(indices, literal(at, "int64"), -1, "wrap") for at in range(depth))
    rows = op.reshape(data, [math.prod(shape[:depth]), *shape[depth:]])
    return op.take(rows, _flat(first, inner, shape[1:depth]), 0, "wrap")


def _scatter(inputs: Inputs, attrs: Attributes, by_elements: bool) -> relax.Expr:
    data, indices, updates = inputs[0], cast(inputs[1], "int64"), inputs[2]
    axis, shape = attrs.get("axis", 0) % data.ty.ndim, sizes_of(data)

    def wrapped(indices: te.Tensor, sizes: list[Any], *index: Any) -> Any:
        size = as_expr(sizes[axis])
        for position, other in enumerate([] if by_elements else sizes):
            size = tirx.Select(index[-1] == position, as_expr(other), size)
        return tirx.Select(indices[index] < 0, indices[index] + size, indices[index])

    if not _is_never_negative(indices):
        indices = compute("wrap_indices", sizes_of(indices), wrapped, indices, shape)

    def scatter(data: relax.Expr, updates: relax.Expr, reduction: str) -> relax.Expr:
        if by_elements:
            return op.scatter_elements(data, indices, updates, axis, reduction)
        return op.scatter_nd(data, indices, updates, reduction)

    reduction = attrs.get("reduction", b"none").decode()
    if reduction != "mean":
        return scatter(data, updates, "update" if reduction == "none" else reduction)
    wide = "float64" if is_float(data) else "int64"
    sums = scatter(cast(data, wide), cast(updates, wide), "add")
    counts = scatter(op.ones(shape, wide), op.ones(sizes_of(updates), wide), "add")
    return cast((op.divide if is_float(data) else op.floor_divide)(sums, counts), dtype_of(data))


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Scatter": lambda inputs, attrs: _scatter(inputs, attrs, by_elements=True),
    "ScatterElements": lambda inputs, attrs: _scatter(inputs, attrs, by_elements=True),
    "ScatterND": lambda inputs, attrs: _scatter(inputs, attrs, by_elements=False),
}
