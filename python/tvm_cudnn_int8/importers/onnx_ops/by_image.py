"""Holds a number that all images share, such as a dynamic scale, once for each image.

The engine takes only tensors that have the batch axis. The model still sees the number, and TVM
drops that if every reader looks through it.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from ...relax.block_graph import describe
from .operands import sizes_of, typed

_KEEP_IMAGES_ALIKE = {
    *("add", "astype", "broadcast_to", "clip", "divide", "equal", "maximum", "multiply"),
    *("round", "where"),
}


def _maker(expr: relax.Expr) -> tuple[str, Any]:
    made = (
        relax.BlockBuilder.current().lookup_binding(expr) if isinstance(expr, relax.Var) else expr
    )
    is_op = isinstance(made, relax.Call) and isinstance(made.op, tvm.ir.Op)
    return made.op.name.removeprefix("relax.") if is_op else "", made


def _shape(expr: relax.Expr) -> tuple[int | str, ...]:
    return describe(expr).shape or ()


def _is_alike_for_all(expr: relax.Expr, rank: int) -> bool:
    if (
        not isinstance(expr.ty, relax.TensorType)
        or 0 <= expr.ty.ndim < rank
        or _shape(expr)[:1] == (1,)
    ):
        return True
    kind, made = _maker(expr)
    return kind in _KEEP_IMAGES_ALIKE and all(_is_alike_for_all(arg, rank) for arg in made.args)


def largest_of_batch(by_image: relax.Expr) -> relax.Expr:
    """For each image."""
    if _shape(by_image := typed(by_image))[0] == 1:
        return by_image
    return typed(op.broadcast_to(op.max(by_image, [0], True), sizes_of(by_image)))


def without_batch_axis(by_image: relax.Expr, rank: int) -> relax.Expr:
    """Its last axes. The others have size 1, but for the first."""
    by_image = typed(by_image)
    leading = by_image.ty.ndim - rank
    if _shape(by_image)[0] == 1:
        return op.reshape(by_image, sizes_of(by_image)[leading:])
    return op.max(by_image, list(range(leading)))


def with_batch_axis(expr: relax.Expr, beside: relax.Expr | None = None) -> relax.Expr:
    """Undoes `without_batch_axis`, if the result broadcasts to the shape of `beside`."""
    kind, made = _maker(expr)
    if kind not in ("reshape", "max") or expr.ty.ndim not in (0, 1):
        return expr
    source = made.args[0]
    before, after = _shape(source), _shape(expr)
    leading = len(before) - len(after)
    if leading < 1 or before[1:] != (1,) * (leading - 1) + after:
        return expr
    if kind == "max" and [*map(int, made.attrs.axis or ())] != list(range(leading)):
        return expr
    other = before if beside is None else _shape(beside)
    if before[0] == 1:
        return source if len(before) <= len(other) else expr
    fits = (len(other), other[:1]) == (len(before), before[:1])
    return source if fits and _is_alike_for_all(source, len(before)) else expr
