"""Reads TVM's expressions of sizes as formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from ..graph.ir.symbolic.algebra import (
    apply,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    select,
    truncated,
)
from ..graph.ir.symbolic.expr import needs_fixed_size


def _toward_zero(a: int, b: int) -> int:
    return select(less(a * b, 0), -(-a // b), a // b)


_OF_ANY: dict[str, Callable[..., Any]] = {
    "Min": minimum,
    "Max": maximum,
    "LT": less,
    "GT": greater,
    "LE": less_equal,
    "GE": greater_equal,
    "EQ": equal,
    "NE": not_equal,
    "And": operator.mul,
    "Or": maximum,
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Div": _toward_zero,
    "Mod": lambda a, b: a - b * _toward_zero(a, b),
}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: apply("add", a, b),
    "Sub": lambda a, b: apply("add", a, apply("multiply", b, -1)),
    "Mul": lambda a, b: apply("multiply", a, b),
    "Div": lambda a, b: apply("divide", a, b),
}
_CALLS: dict[str, Callable[..., Any]] = {
    "if_then_else": select,
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: -apply("floor", apply("multiply", x, -1)),
}


def as_formula(expr: Any, variable: Callable[[Any], int]) -> Any:
    """Raises Decline for an expression that has none."""

    def of(*parts: Any) -> list[Any]:
        return [as_formula(part, variable) for part in parts]

    kind, dtype = type(expr).__name__, str(expr.ty)
    is_float = "float" in dtype
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return expr.value
    if isinstance(expr, tvm.ir.Var):
        return variable(expr)
    if isinstance(expr, tirx.Select):
        return select(*of(expr.condition, expr.true_value, expr.false_value))
    if isinstance(expr, tirx.Not):
        return 1 - of(expr.a)[0]
    if isinstance(expr, tirx.Cast) and "bool" not in dtype:
        (value,) = of(expr.value)
        value = truncated(value) if "float" in str(expr.value.ty) and not is_float else value
    elif work := (_OF_ANY | (_OF_FLOATS if is_float else _OF_INTEGERS)).get(kind):
        value = work(*of(expr.a, expr.b))
    elif kind == "Call" and (work := _CALLS.get(expr.op.name.rpartition(".")[2])):
        value = work(*of(*expr.args))
    else:
        needs_fixed_size()
    return apply("float32", value) if "float32" in dtype else value
