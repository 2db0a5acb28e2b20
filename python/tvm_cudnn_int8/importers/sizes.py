"""Follows the sizes that a graph computes from open axes, so that every shape stays known.

    Reshape(x, Concat(Mul(Gather(Shape(x), 0), 4), [9, 16]))
    reshape(x, (batch * 4, 9, 16))

Such a value is also an ordinary tensor, which is dropped if no op reads it as one.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from tvm import relax, tirx

from .._data.onnx_file import node_attributes
from . import size_algebra
from .folding import evaluate, fold
from .onnx_ops import open_shapes
from .onnx_ops.operands import Inputs, compute, constant, dtype_of, has_shape, sizes_of
from .size_algebra import Size, as_expr, is_open, simplified

_MOST_SIZES = 64
_TYPES = ("bool", "int32", "int64", "float32", "float64")
# These move the elements of their first input, or of all for Concat.
_MOVERS = {
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_REDUCTIONS = {"ReduceMax": tirx.max, "ReduceMin": tirx.min, "ReduceProd": operator.mul}
# The operand that these ops' converters take as a shape.
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Resize": 3, "Split": 1, "TopK": 1}


class _Sizes(NamedTuple):
    """A small tensor. numpy does not hold expressions well, so it holds their positions."""

    items: list[Size]
    shape: tuple[int, ...]

    def positions(self, first: int = 0) -> np.ndarray:
        return np.arange(first, first + len(self.items)).reshape(self.shape)


class OpenSizes:
    """Is offered each node before its converter is."""

    def __init__(self, size_tensor: Callable[[Size, str], relax.Expr]) -> None:
        self._size_tensor = size_tensor
        self._of_tensor: dict[relax.Var, _Sizes] = {}

    def convert(self, node: onnx.NodeProto, inputs: Inputs, opset: int) -> list[Any] | None:
        """None leaves the node to its converter, with any change that was made to its inputs."""
        if not all(x is None or has_shape(x) for x in inputs):
            return None
        if folded := fold(node, inputs, opset):
            return folded
        if node.op_type in ("Shape", "Size"):
            sizes, bounds = [*map(simplified, sizes_of(inputs[0]))], node_attributes(node)
            sizes = sizes[bounds.get("start") : bounds.get("end")]
            if node.op_type == "Size":
                return [self._tensor(_Sizes([simplified(math.prod(sizes))], ()), "int64")]
            return [self._tensor(_Sizes(sizes, (len(sizes),)), "int64")]
        if any(x in self._of_tensor for x in inputs) and (
            moved := self._follow(node, inputs, opset)
        ):
            return moved
        if shaped := open_shapes.convert(node, inputs, self.items):
            return shaped
        index = _SHAPE_OPERANDS.get(node.op_type, len(inputs))
        if index < len(inputs) and inputs[index] in self._of_tensor:
            inputs[index] = relax.ShapeExpr(self._of_tensor[inputs[index]].items)
        return None

    def _read(self, expr: relax.Expr) -> _Sizes | None:
        if expr in self._of_tensor:
            return self._of_tensor[expr]
        array = constant(expr) if dtype_of(expr) in _TYPES else None
        if array is None or array.size > _MOST_SIZES:
            return None
        return _Sizes(array.ravel().tolist(), array.shape)

    def items(self, expr: relax.Expr) -> list[Size] | None:
        sizes = self._read(expr)
        return None if sizes is None else list(sizes.items)

    def _tensor(self, sizes: _Sizes, dtype: str) -> relax.Expr:
        if not any(map(is_open, sizes.items)):
            return relax.const(np.array(sizes.items, dtype).reshape(sizes.shape), dtype)

        def element(items: Sequence[Any], *index: Any) -> Any:
            position, value = as_expr(0), items[0].astype(dtype)
            for at, count in zip(index, sizes.shape, strict=True):
                position = position * count + at
            for at, item in enumerate(items[1:], 1):
                value = tirx.Select(position == at, item.astype(dtype), value)
            return value

        if dtype != "bool" and all("int" in str(as_expr(item).ty) for item in sizes.items):
            parts = [relax.op.reshape(self._size_tensor(item, dtype), [1]) for item in sizes.items]
            joined = relax.op.concat(parts) if len(parts) > 1 else parts[0]
            tensor = relax.BlockBuilder.current().emit(relax.op.reshape(joined, sizes.shape))
        else:
            tensor = compute("sizes", sizes.shape, element, list(map(as_expr, sizes.items)))
        self._of_tensor[tensor] = sizes
        return tensor

    def _follow(self, node: onnx.NodeProto, inputs: Inputs, opset: int) -> list[Any] | None:
        op, attributes = node.op_type, node_attributes(node)
        given = [x for x in inputs if x is not None]
        operands = [sizes for sizes in map(self._read, given) if sizes is not None]
        if len(operands) < len(given):
            return None
        first, dtype = operands[0], dtype_of(given[-1 if op == "Where" else 0])
        if op in _MOVERS:
            moved = _move(node, operands, given, opset)
            return moved and [self._tensor(sizes, dtype) for sizes in moved]
        if op == "Cast":
            dtype = helper.tensor_dtype_to_np_dtype(attributes["to"]).name
            items = [size_algebra.cast(item, dtype) for item in first.items]
            return [self._tensor(_Sizes(items, first.shape), dtype)] if dtype in _TYPES else None
        is_vector = len(first.shape) == 1 and first.items
        if op in _REDUCTIONS and is_vector and "noop_with_empty_axes" not in attributes:
            total = functools.reduce(_REDUCTIONS[op], map(as_expr, first.items))
            shape = (1,) * attributes.get("keepdims", 1)
            return [self._tensor(_Sizes([simplified(total)], shape), dtype)]
        if op == "Clip" and len(operands) == 2:
            op = "Min" if inputs[1] is None else "Max"
        if operation := size_algebra.elementwise(op, dtype, attributes):
            positions = np.broadcast(*(operand.positions() for operand in operands))
            items = [
                operation(*(operand.items[i] for operand, i in zip(operands, at, strict=True)))
                for at in positions
            ]
            dtype = "bool" if op in _COMPARISONS else dtype
            return [self._tensor(_Sizes(items, positions.shape), dtype)]
        return None


def _move(
    node: onnx.NodeProto, operands: list[_Sizes], given: Inputs, opset: int
) -> list[_Sizes] | None:
    """Runs the op on the positions of the sizes."""
    count = len(operands) if node.op_type == "Concat" else 1
    pool: list[Size] = []
    arrays = []
    for operand in operands[:count]:
        arrays.append(operand.positions(len(pool)))
        pool += operand.items
    settings = [constant(setting) for setting in given[count:]]
    if all(setting is not None for setting in settings):
        with contextlib.suppress(ValueError):
            results = evaluate(node, arrays + settings, opset, _MOST_SIZES)
            return [_Sizes([pool[at] for at in result.flat], result.shape) for result in results]
    return None
