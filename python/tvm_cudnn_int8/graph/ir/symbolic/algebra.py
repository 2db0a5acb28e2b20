"""Makes the atoms of formulas, and leaves out those whose result is plain."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .expr import (
    OPERATIONS,
    Atom,
    Expr,
    atom,
    is_fixed,
    least,
    leaves,
    most,
    only_atom,
    replace_atoms,
)


def index(axis: int, size: int) -> int:
    return 0 if size == 1 else atom("index", axis, size)


def _gap(a: Any, b: Any) -> tuple[float, float]:
    """Bounds of b - a. Either may be a float."""
    if isinstance(a, float) or isinstance(b, float):
        return least(b) - most(a), most(b) - least(a)
    return least(b - a), most(b - a)


def _simpler(op: str, *args: Any) -> Any:
    if op in ("minimum", "maximum", "less", "equal"):
        (low, high), (a, b) = _gap(*args), args
        if op == "less":
            return 1 if low > 0 else 0 if high <= 0 else None
        if op == "equal":
            return 1 if low == high == 0 else 0 if low > 0 or high < 0 else None
        ordered = (a, b) if low >= 0 else (b, a) if high <= 0 else (None, None)
        return ordered[op == "maximum"]
    if op == "select" and (is_fixed(args[0]) or args[1] == args[2]):
        return args[1 if args[0] else 2]
    if op == "within" and (is_fixed(args[0]) or least(args[0]) >= 0 < least(args[1] - args[0])):
        return args[0]
    if op == "lookup" and (args[1] == args[1][0]).all():
        return apply(op, 0, args[1])
    return None


def apply(op: str, *args: Any) -> Any:
    """One of OPERATIONS. A whole result is an int, whatever type it stands for."""
    if op == "floor_divide":
        return args[0] // args[1]
    if is_fixed(*args):
        with np.errstate(all="ignore"):
            numbers = (x if isinstance(x, np.ndarray) else float(x) for x in args)
            number = float(OPERATIONS[op](*numbers))
        return int(number) if number.is_integer() and abs(number) <= 2**53 else number
    simpler = _simpler(op, *args)
    return atom(op, *args) if simpler is None else simpler


minimum, maximum, less, equal, select = (
    functools.partial(apply, op) for op in ("minimum", "maximum", "less", "equal", "select")
)


def within(at: int, size: int) -> int:
    """`at`, with the promise that it is an index into that size wherever it matters."""
    return apply("within", at, size)


def truncated(x: Any) -> int:
    def negated(x: Any) -> Any:
        return apply("multiply", x, -1)

    return select(less(x, 0), -apply("floor", negated(x)), apply("floor", x))


def look_up(table: np.ndarray, at: int) -> Any:
    """A table of evenly spaced integers becomes a product."""
    if table.dtype.kind != "f":
        steps = np.diff(table.astype(np.int64))
        if (steps == steps[:1]).all():
            return int(table[0]) + at * int(steps[:1].sum())
    return apply("lookup", at, table)


def rewrite(value: Any, change: Callable[[Atom], Any]) -> Any:
    """`change` gives what stands in for an atom, or None to have its arguments rewritten."""

    @functools.cache
    def new(one: Atom) -> Any:
        if (given := change(one)) is not None:
            return given
        if one.op in ("size", "index"):
            return one.formula
        return apply(one.op, *(replace_atoms(arg, new) for arg in one.args))

    return replace_atoms(value, new)


def at_indices(value: Any, *indices: int) -> Any:
    """With a formula in place of each axis's index."""

    def change(one: Atom) -> Any:
        if one.op == "index":
            return indices[one.args[0]]
        is_idle = all(leaf.op == "size" for leaf in one.leaves)
        return one.formula if is_idle else None

    return rewrite(value, change)


def without_promises(value: Any) -> Any:
    def change(one: Atom) -> Any:
        return rewrite(one.args[0], change) if one.op == "within" else None

    return rewrite(value, change)


def slope(value: int, size: int) -> int | None:
    """If it is linear in the index of axis 0, which has that size."""
    step = at_indices(value, 1) - at_indices(value, 0)
    return None if leaves(value - step * index(0, size), "index") else step


def split_outside(at: int) -> tuple[int, int]:
    """Of an index that is -1 where it is outside: whether it is inside, and the index there."""
    if isinstance(at, Expr) and (one := only_atom(at)) and one.op == "select" and one.args[2] == -1:
        return one.args[0], one.args[1]
    return less(-1, at), at


def greater(a: Any, b: Any) -> Any:
    return less(b, a)


def less_equal(a: Any, b: Any) -> Any:
    return 1 - less(b, a)


def greater_equal(a: Any, b: Any) -> Any:
    return 1 - less(a, b)


def not_equal(a: Any, b: Any) -> Any:
    return 1 - equal(a, b)
