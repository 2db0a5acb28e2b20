"""Arithmetic on sizes, each a Python number or an expression in those that only a call tells."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ..graph.ir.decline import Decline
from ..graph.ir.symbolic.expr import atom, evaluate, most
from ..relax.formulas import as_formula

Size = Any
_LARGEST_SIZE = 2**31


def is_open(size: Size) -> bool:
    return isinstance(size, tvm.ir.Expr)


def as_expr(size: Size) -> tvm.ir.Expr:
    """A float that is whole becomes an integer, so that the algebra stays exact."""
    if is_open(size):
        return size
    is_whole = not isinstance(size, float) or (size.is_integer() and abs(size) < _LARGEST_SIZE)
    return tirx.const(int(size), "int64") if is_whole else tirx.const(size, "float32")


def _is_float(size: Size) -> bool:
    return "float" in str(as_expr(size).ty)


def simplified(size: Size) -> Size:
    """Unlike TVM, this knows that no size is negative."""
    if not is_open(size):
        return size
    analyzer = tvm.sym.Analyzer()
    for var in tirx.analysis.undefined_vars(size):
        analyzer.update(var, tvm.sym.ConstIntBound(0, _LARGEST_SIZE))
    size = analyzer.simplify(size)
    return size.value if isinstance(size, tirx.IntImm | tirx.FloatImm) else size


def _formula(size: Size) -> int:
    return as_formula(size, lambda var: atom("size", f"{var.name}{hash(var)}"))


def upper_bound(size: Size) -> int:
    """Where TVM finds none, it may still be a remainder, such as n - n // 2 * 2."""
    if not is_open(size):
        return size
    found = tvm.sym.Analyzer().const_int_bound(size).max_value
    with contextlib.suppress(Decline):
        found = min(found, most(_formula(size)))
    return int(found)


def are_same(a: Size, b: Size) -> bool:
    if not is_open(a) and not is_open(b):
        return a == b
    difference = simplified(as_expr(a) - as_expr(b))
    return not is_open(difference) and difference == 0


def seem_same(a: Size, b: Size) -> bool:
    """Whether they agree at many large sizes. Exporters round divisions as if none were small."""
    random = np.random.default_rng(0)
    trial_sizes = functools.cache(lambda _: random.integers(2**12, 2**15, 256).astype(float))
    with contextlib.suppress(Decline):
        return not np.any(evaluate(_formula(as_expr(a) - b), trial_sizes))
    return False


def factors(size: Size) -> list[Size]:
    size = simplified(size)
    return [*factors(size.a), *factors(size.b)] if isinstance(size, tirx.Mul) else [size]


def cancelled(above: list[Size], below: list[Size]) -> tuple[Size, Size]:
    """A ratio of products in its lowest terms. TVM cannot tell that 8n / 2n is 4."""
    top, bottom = ([f for size in side for f in factors(size)] for side in (above, below))
    up, down = (math.prod(f for f in side if not is_open(f)) for side in (top, bottom))
    top, left = [f for f in top if is_open(f)], []
    for factor in filter(is_open, bottom):
        twin = next((i for i, other in enumerate(top) if are_same(factor, other)), None)
        if twin is None:
            left.append(factor)
        else:
            del top[twin]
    common = math.gcd(up, down) or 1
    return math.prod(top, start=up // common), math.prod(left, start=down // common)


def _divide(a: Size, b: Size, of_floats: bool) -> Size:
    if not _is_float(a) and not _is_float(b):
        a, b = map(as_expr, cancelled([a], [b]))
        if not of_floats or are_same(b, 1):
            is_plain = simplified(tirx.all(a >= 0, b >= 0))
            return a // b if not is_open(is_plain) and is_plain else tirx.truncdiv(a, b)
    return a.astype("float32") / b.astype("float32")


def _as_ratio(size: Size) -> tuple[Size, int] | None:
    """If it is an integer over a whole number, in floats, which is how Python divides sizes."""
    if not isinstance(size, tirx.Div | tirx.Mul) or not isinstance(size.b, tirx.FloatImm):
        return None
    below = size.b.value ** (1 if isinstance(size, tirx.Div) else -1) if size.b.value > 0 else 0.5
    is_whole = isinstance(size.a, tirx.Cast) and not _is_float(size.a.value) and below % 1 == 0
    return (size.a.value, int(below)) if is_whole else None


def _rounded(size: Size, up: bool) -> Size:
    if ratio := _as_ratio(size):
        return (ratio[0] + (ratio[1] - 1) * up) // ratio[1]
    return (tirx.ceil if up else tirx.floor)(size).astype("int64") if _is_float(size) else size


def _truth(compare: Callable[..., Size]) -> Callable[..., Size]:
    return lambda *sizes: compare(*sizes).astype("int64")


def cast(size: Size, dtype: str) -> Size:
    """Whatever their type, whole numbers and truth values are held as int64."""
    size = as_expr(size)
    if dtype == "bool":
        return simplified(tirx.Select(size == 0, as_expr(0), as_expr(1)))
    if "float" not in dtype and (ratio := _as_ratio(size)):
        return simplified(_divide(ratio[0], as_expr(ratio[1]), of_floats=False))
    return simplified(size if "float" in dtype else size.astype("int64"))


def elementwise(op: str, dtype: str, attributes: dict[str, Any]) -> Callable[..., Size] | None:
    """The ONNX op for operands of that type, on single sizes."""
    operations: dict[str, Callable[..., Size]] = {
        "Abs": tirx.abs,
        "Add": operator.add,
        "And": operator.mul,
        "Ceil": functools.partial(_rounded, up=True),
        "Div": lambda a, b: _divide(a, b, "float" in dtype),
        "Equal": _truth(lambda a, b: tirx.all(a >= b, a <= b)),
        "Floor": functools.partial(_rounded, up=False),
        "Greater": _truth(operator.gt),
        "GreaterOrEqual": _truth(operator.ge),
        "Less": _truth(operator.lt),
        "LessOrEqual": _truth(operator.le),
        "Max": lambda *sizes: functools.reduce(tirx.max, sizes),
        "Min": lambda *sizes: functools.reduce(tirx.min, sizes),
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Not": lambda truth: 1 - truth,
        "Or": tirx.max,
        "Sub": operator.sub,
        "Where": lambda truth, a, b: tirx.if_then_else(truth > 0, a, b),
    }
    if "int" in dtype:
        operations["Mod"] = tirx.truncmod if attributes.get("fmod") else tirx.floormod
    if op not in operations:
        return None
    return lambda *sizes: simplified(operations[op](*map(as_expr, sizes)))
