"""Reductions and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from .operands import (
    Attributes,
    Converter,
    Inputs,
    cast,
    dtype_of,
    in_float32,
    is_float,
    like,
    literal,
    opset_of,
    setting,
    size_tensor,
    sizes_of,
    typed,
)

op = relax.op
# Takes the data, the axes, and whether to keep them.
Reduction = Callable[[relax.Expr, list[int], bool], relax.Expr]


def _unless_empty(result: relax.Expr, sizes: Sequence[Any], empty: float) -> relax.Expr:
    """TVM never writes the result of a reduction over no elements."""
    if all(isinstance(size, int) and size > 0 for size in sizes):
        return result
    result = typed(result)
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return op.full(sizes_of(result), like(result, empty))
    has_elements = op.greater(size_tensor(math.prod(sizes)), literal(0, "int64"))
    return op.where(has_elements, result, like(result, empty))


def _guarded(reduce: Reduction, empty: Callable[[str], float]) -> Reduction:
    def guarded(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
        data = typed(data)
        sizes = sizes_of(data) if isinstance(data.ty.shape, relax.ShapeExpr) else None
        result = reduce(data, axes, keep) if axes else data
        reduced = [sizes[axis] for axis in axes] if sizes else []
        return _unless_empty(result, reduced, empty(dtype_of(data)))

    return guarded


_sum = _guarded(op.sum, lambda _: 0)
_product = _guarded(op.prod, lambda _: 1)
_max = _guarded(op.max, lambda dtype: -math.inf if "float" in dtype else np.iinfo(dtype).min)
_min = _guarded(op.min, lambda dtype: math.inf if "float" in dtype else np.iinfo(dtype).max)


def _mean(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
    return op.mean(data, axes, keep) if axes else data


def _sum_of_squares(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
    return _sum(op.multiply(data, data), axes, keep)


def _log_sum_exp(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
    peak = typed(_max(data, axes, True))
    peak = typed(op.where(op.isfinite(peak), peak, like(data, 0)))
    result = op.add(op.log(_sum(op.exp(op.subtract(data, peak)), axes, True)), peak)
    return result if keep or not axes else op.squeeze(result, axes)


def _of_floats(reduce: Reduction) -> Reduction:
    def widened(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
        result = reduce(data if is_float(data) else cast(data, "float64"), axes, keep)
        return cast(result, dtype_of(data))

    return widened


def _is_pooling(data: relax.Expr, axes: list[int]) -> bool:
    """Whether the axes are an image's, which the engine reduces by itself."""
    rank = data.ty.ndim
    return rank > 2 and sorted(axes) in (list(range(2, rank)), list(range(1, rank - 1)))


def _extreme(reduce: Reduction, infinity: float) -> Reduction:
    def of_any_type(data: relax.Expr, axes: list[int], keep: bool) -> relax.Expr:
        if dtype_of(data) == "bool":
            return cast(reduce(cast(data, "uint8"), axes, keep), "bool")
        if not is_float(data) or _is_pooling(data, axes):
            return reduce(data, axes, keep)
        # TVM starts from the furthest finite number, and so never gives this infinity.
        has_other = _max(cast(op.not_equal(data, like(data, infinity)), "uint8"), axes, keep)
        return op.where(cast(has_other, "bool"), reduce(data, axes, keep), like(data, infinity))

    return of_any_type


def _reduced_axes(inputs: Inputs, attrs: Attributes) -> list[int]:
    rank = inputs[0].ty.ndim
    if rank < 0:
        raise ValueError("the rank of its input is not known")
    given = attrs.get("axes", ()) if inputs[1] is None else setting(inputs[1], "axes").ravel()
    if any(not -rank <= axis < rank for axis in given):
        raise ValueError(f"its axes are {list(map(int, given))}, and its input has rank {rank}")
    everything = [] if attrs.get("noop_with_empty_axes") else list(range(rank))
    return [int(axis) % rank for axis in given] or everything


def _reduce(reduce: Reduction, inputs: Inputs, attrs: Attributes) -> relax.Expr:
    return reduce(inputs[0], _reduced_axes(inputs, attrs), bool(attrs.get("keepdims", 1)))


def _reduce_mean(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    convert = functools.partial(_reduce, _of_floats(_mean))
    # Rank 3 may be a sequence's features, which TVM would sum in 16 bits.
    is_pooling = inputs[0].ty.ndim > 3 and _is_pooling(inputs[0], _reduced_axes(inputs, attrs))
    return (convert if is_pooling else in_float32(convert))(inputs, attrs)


def _softmax(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    if opset_of(attrs) < 13:
        return None
    return in_float32(lambda inputs, _: op.nn.softmax(inputs[0], attrs.get("axis", -1)))(
        inputs, attrs
    )


def _log1p(x: relax.Expr) -> relax.Expr:
    """Of what is not negative, in ops that the engine has. A series serves where 1 + x rounds."""
    series = like(x, 0)
    for power in (4, 3, 2, 1):
        series = op.multiply(x, op.subtract(like(x, 1 / power), series))
    is_small = op.less(x, like(x, 2e-4 if dtype_of(x) == "float64" else 0.04))
    return op.where(is_small, series, op.log(op.add(x, like(x, 1))))


def _log_softmax(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """The largest term stays out of the sum, or a confident class would come out as 0."""
    data, rank = inputs[0], inputs[0].ty.ndim
    is_legacy = opset_of(attrs) < 13
    first = attrs.get("axis", 1 if is_legacy else -1) % rank
    axes = list(range(first, rank if is_legacy else first + 1))
    shifted = typed(op.subtract(data, op.max(data, axes, True)))
    is_peak = typed(op.equal(shifted, like(data, 0)))
    others = op.sum(op.where(is_peak, like(data, 0), op.exp(shifted)), axes, True)
    ties = op.subtract(op.sum(cast(is_peak, dtype_of(data)), axes, True), like(data, 1))
    return op.subtract(shifted, _log1p(typed(op.add(others, ties))))


def _matmul(left: relax.Expr, right: relax.Expr) -> relax.Expr:
    left = typed(left)
    depth = sizes_of(left)[-1:] if isinstance(left.ty.shape, relax.ShapeExpr) else []
    # If the engine declines it, as it may any product but a dense layer, TVM would sum in 16 bits.
    is_narrow = dtype_of(left) in ("float16", "bfloat16") and typed(right).ty.ndim != 2
    product = op.matmul(left, right, "float32" if is_narrow else None)
    return _unless_empty(cast(product, dtype_of(left)), depth, 0)


def _einsum(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """TVM's converter writes loops, in which the engine could not see a product."""
    operands = [typed(one) for one in inputs if one is not None]
    equation = attrs["equation"].decode().replace(" ", "")
    source, _, result = equation.partition("->")
    if source.isalpha() and sorted(source) == sorted(result) == sorted(set(source)):
        return op.permute_dims(operands[0], list(map(source.index, result)))
    return op.einsum(operands, equation) if len(operands) == 2 else None


def _gemm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    def transposed(matrix: relax.Expr, flag: str) -> relax.Expr:
        if not attrs.get(flag):
            return matrix
        *batch, rows, columns = range(matrix.ty.ndim)
        return op.permute_dims(matrix, [*batch, columns, rows])

    def times(tensor: relax.Expr, name: str) -> relax.Expr:
        factor = attrs.get(name, 1)
        return tensor if factor == 1 else op.multiply(tensor, like(inputs[0], factor))

    left, right, bias = inputs[:3]
    product = times(_matmul(transposed(left, "transA"), transposed(right, "transB")), "alpha")
    if bias is None or attrs.get("beta") == 0:
        return product
    return op.add(product, times(bias, "beta"))


def _cumulative_product(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, axis = inputs[0], int(setting(inputs[1], "axis").item()) % inputs[0].ty.ndim
    turn = (lambda x: op.flip(x, axis)) if attrs.get("reverse") else (lambda x: x)
    return turn(op.cumprod(turn(data), axis, exclusive=bool(attrs.get("exclusive"))))


def _require_constant_axis(inputs: Inputs, _: Attributes) -> None:
    setting(inputs[1], "axis")


_SUMS: dict[str, Reduction] = {
    "ReduceL1": lambda data, axes, keep: _sum(op.abs(data), axes, keep),
    "ReduceL2": _of_floats(lambda *arguments: op.sqrt(_sum_of_squares(*arguments))),
    "ReduceLogSum": _of_floats(lambda *arguments: op.log(_sum(*arguments))),
    "ReduceLogSumExp": _of_floats(_log_sum_exp),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}

CONVERTERS: dict[str, Converter] = {
    **{name: in_float32(functools.partial(_reduce, reduce)) for name, reduce in _SUMS.items()},
    "CumProd": _cumulative_product,
    "CumSum": _require_constant_axis,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LogSoftmax": in_float32(_log_softmax),
    "MatMul": lambda inputs, _: _matmul(*inputs[:2]),
    "ReduceMax": functools.partial(_reduce, _extreme(_max, -math.inf)),
    "ReduceMean": _reduce_mean,
    "ReduceMin": functools.partial(_reduce, _extreme(_min, math.inf)),
    "Softmax": _softmax,
}
