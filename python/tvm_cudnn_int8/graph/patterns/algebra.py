"""Reads a value of the op graph as a number, a power or a square, however it is spelled."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import ops
from ..ir.layers import FLOATS
from ..ir.op_graph import Node, Op, Value
from ..ir.symbolic.arrays import compact

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Power(NamedTuple):
    """factor * base ** exponent."""

    factor: float
    base: Value
    exponent: float


def made_by(value: Value, *kinds: type[Op]) -> Node | None:
    """Looks through casts between floats, since a norm may be more precise than it is spelled."""
    while node := value.producer:
        if type(node.op) in kinds:
            return node
        if not isinstance(node.op, ops.Identity | ops.Cast) or node.inputs[0].dtype not in FLOATS:
            break
        if value.dtype not in FLOATS:
            break
        value = node.inputs[0]
    return None


def number_in(value: Value) -> float | None:
    array = compact(value.constant.real()) if value.constant else None
    values = np.unique(array).tolist() if isinstance(array, np.ndarray) else []
    return float(values[0]) if len(values) == 1 else None


def with_constant(node: Node | None) -> tuple[Value, Value] | None:
    """The operands of a product or a sum, with the constant last."""
    if not node or len(node.activations()) != 1:
        return None
    first, second = node.inputs
    return (second, first) if first.constant else (first, second)


def as_power(value: Value) -> Power:
    """Also looks through reshapes, which keep the order of the elements."""
    kinds = ops.Reshape, ops.Broadcast, ops.Function, ops.Power, ops.Multiply, ops.Divide
    node, outer = made_by(value, *kinds), None
    if node and isinstance(node.op, ops.Reshape | ops.Broadcast):
        if isinstance(node.op, ops.Reshape) or node.inputs[0].shape == value.shape:
            outer = Power(1, node.inputs[0], 1)
    elif node and isinstance(node.op, ops.Function):
        if node.op.name in _EXPONENTS:
            outer = Power(1, node.inputs[0], _EXPONENTS[node.op.name])
    elif node and (pair := with_constant(node)) and (number := number_in(pair[1])):
        is_first = pair[0] is node.inputs[0]
        if isinstance(node.op, ops.Power):
            outer = Power(1, pair[0], number) if is_first and abs(number) <= 1 else None
        elif isinstance(node.op, ops.Divide):
            outer = Power(1 / number, pair[0], 1) if is_first else Power(number, pair[0], -1)
        else:
            outer = Power(number, pair[0], 1)
    if not outer or not 1e-20 < outer.factor < 1e20:
        return Power(1, value, 1)
    factor, base, exponent = as_power(outer.base)
    return Power(outer.factor * factor**outer.exponent, base, exponent * outer.exponent)


def root_of_square(value: Value) -> Value | None:
    """What the value is the square of, signs aside."""
    node = made_by(value, ops.Square, ops.Multiply, ops.Power)
    if not node:
        return None
    root, other = node.inputs[0], node.inputs[-1]
    if not (number_in(other) == 2 if isinstance(node.op, ops.Power) else other is root):
        return None
    if root.shape != value.shape:
        return None
    size = root.producer
    return size.inputs[0] if size and size.op == ops.Function("abs") else root
