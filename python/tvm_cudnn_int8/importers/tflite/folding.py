"""Works out constants, loop counters and sizes, so that later ops see plain numbers.

Sizes of which some are open are kept as arrays of objects.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .operands import reshaped_sizes, slice_index, strided_index
from .schema import Operator, Tensor, sizes_of

_MOST_IN_RANGE = 2**24


def _closed(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Gives None for an open size."""
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _arithmetic(function: Callable[[Any, Any], Any], op: Operator, a: Any, b: Any) -> Any:
    if object in (a.dtype, b.dtype):
        return np.frompyfunc(_closed(function), 2, 1)(a.astype(object), b.astype(object))
    return np.frompyfunc(function, 2, 1)(a, b) if function in (min, max) else function(a, b)


def _product(op: Operator, values: np.ndarray, axes: np.ndarray) -> Any:
    if values.ndim != 1 or axes.size != 1:
        return NotImplemented
    product = functools.reduce(_closed(operator.mul), values.tolist(), 1)
    return [product] if op.options.KeepDims() else product


def _range(op: Operator, start: np.ndarray, stop: np.ndarray, step: np.ndarray) -> Any:
    if object in (start.dtype, stop.dtype, step.dtype):
        return NotImplemented
    if (stop.item() - start.item()) / step.item() > _MOST_IN_RANGE:
        raise ValueError(f"it has more than {_MOST_IN_RANGE:,} elements")
    return np.arange(start.item(), stop.item(), step.item())


def _broadcast_sizes(op: Operator, a: np.ndarray, b: np.ndarray) -> Any:
    rank = max(a.size, b.size)
    pairs = zip(*([1] * (rank - sizes.size) + sizes.tolist() for sizes in (a, b)), strict=True)
    return [y if x == 1 or (isinstance(y, int) and y != 1) else x for x, y in pairs]


def _reshape(op: Operator, values: np.ndarray, *_: np.ndarray) -> Any:
    return values.reshape(reshaped_sizes(op))


def _gather(op: Operator, values: np.ndarray, indices: np.ndarray) -> Any:
    return NotImplemented if op.options.BatchDims() else values.take(indices, op.options.Axis())


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "ADD": operator.add,
    "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "LOGICAL_AND": operator.and_,
    "MAXIMUM": max,
    "MINIMUM": min,
    "MUL": operator.mul,
    "SUB": operator.sub,
}
# Only their first operand may hold open sizes.
_MOVERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), _reshape),
    **{kind: lambda op, values: values for kind in ("CAST", "DENSIFY", "DEQUANTIZE")},
    "GATHER": _gather,
    "REDUCE_PROD": _product,
    "SLICE": lambda op, values, *_: values[slice_index(op)],
    "STRIDED_SLICE": lambda op, values, *_: values[strided_index(op)],
}
FOLDED: dict[str, Callable[..., Any]] = {
    **{kind: functools.partial(_arithmetic, function) for kind, function in _BINARY.items()},
    **_MOVERS,
    "BROADCAST_ARGS": _broadcast_sizes,
    "CONCATENATION": lambda op, *parts: np.concatenate(parts, op.options.Axis()),
    "PACK": lambda op, *parts: np.stack(parts, op.options.Axis()),
    "RANGE": _range,
    "RANK": lambda op: op.inputs[0].rank,
    "SHAPE": lambda op: sizes_of(op.inputs[0]),
}


def _fold_quantized(op: Operator) -> bool:
    """Weights keep their integers, for the layer that reads them."""
    source, result = op.inputs[0], op.outputs[0]
    if source.data is None or op.kind not in ("DENSIFY", "DEQUANTIZE"):
        return False
    result.resize(source.shape)
    if op.kind == "DENSIFY":
        result.data = source.data
        return True
    shape = [-1 if axis == source.axis else 1 for axis in range(source.rank)]
    steps = source.data - source.zero_points.reshape(shape)
    result.data = steps.astype(np.float32) * source.scales.reshape(shape)
    result.integers = source
    return True


def _operands(op: Operator) -> list[Any] | None:
    """Their values, if the op can be folded with them."""
    if op.kind in ("RANK", "SHAPE"):
        return []
    tensors: list[Tensor] = list(filter(None, op.inputs))
    values = [t.sizes if t.data is None else t.data for t in tensors]
    if any(value is None for value in values):
        return None
    if any(t.scales.size or t.integers for t in (*tensors, *op.outputs)):
        return None
    if op.kind in _MOVERS and any(t.data is None for t in tensors[1:]):
        return None
    is_float_math = "float" in tensors[0].dtype and op.kind in (*_BINARY, "REDUCE_PROD")
    has_activation = getattr(op.options, "FusedActivationFunction", int)()
    return None if is_float_math or has_activation else values


def fold(op: Operator) -> bool:
    """Whether its result has become a constant."""
    if op.kind not in FOLDED:
        return False
    if op.inputs[0].scales.size and _fold_quantized(op):
        return True
    result, operands = op.outputs[0], _operands(op)
    values = NotImplemented if operands is None else FOLDED[op.kind](op, *operands)
    if values is NotImplemented:
        return False
    values = np.asarray(values)
    result.resize(values.shape)
    if values.dtype != object or all(isinstance(value, int) for value in values.flat):
        result.data = values.astype(result.dtype)
    elif result.dtype in ("int32", "int64"):
        result.sizes = values
    return result.data is not None
