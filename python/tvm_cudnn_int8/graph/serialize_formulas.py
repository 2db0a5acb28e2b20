"""Writes formulas as the list of operations that the runtime evaluates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .ir.symbolic.expr import Atom, Expr
from .rules import OpenSizes

Json = dict[str, Any]


class FormulaWriter:
    """`save` adds a table to the constants, and gives its range."""

    def __init__(self, sizes: Sequence[str], save: Callable[[bytes], Json]) -> None:
        self._sizes, self._save = list(sizes), save
        self._places: dict[tuple[Any, ...], int] = {}
        self._tables: dict[bytes, tuple[int, int]] = {}
        self._atom = functools.cache(self._new_atom)

    @property
    def operations(self) -> list[tuple[Any, ...]]:
        return list(self._places)

    def _add(self, *operation: Any) -> int:
        return self._places.setdefault(operation, len(self._places))

    def _fold(self, op: str, operands: list[int]) -> int:
        return functools.reduce(functools.partial(self._add, op), operands)

    def _new_atom(self, atom: Atom) -> int:
        if atom.op == "size":
            return self._add("size", self._sizes.index(atom.args[0]))
        if atom.op == "index":
            return self._add("index", atom.args[0])
        if atom.op == "within":
            return self.place(atom.args[0])
        if atom.op != "lookup":
            return self._add(atom.op, *map(self.place, atom.args))
        at, table = atom.args
        with np.errstate(over="ignore"):
            dtype = (
                "float32" if (table.astype(np.float32) == table.astype(float)).all() else "float64"
            )
        data = table.astype(dtype).tobytes()
        if data not in self._tables:
            self._tables[data] = self._save(data)["offset"], len(data)
        return self._add(f"lookup_{dtype}", self.place(at), *self._tables[data])

    def place(self, value: Any) -> int:
        """Of the operation that gives it."""
        if isinstance(value, Expr):
            products = (
                [*map(self._atom, monomial), *[self.place(n)] * (n != 1 or not monomial)]
                for monomial, n in value.terms.items()
            )
            return self._fold("add", [self._fold("multiply", factors) for factors in products])
        if math.isfinite(value):
            return self._add("number", float(value))
        # JSON has neither infinities nor NaN.
        return self._add("divide", self.place((value > 0) - (value < 0)), self.place(0))

    def filled_in(self, item: Any) -> Any:
        """JSON, with a reference in place of each formula."""
        if isinstance(item, Expr):
            return {"formula": self.place(item)}
        if isinstance(item, dict):
            return {key: self.filled_in(value) for key, value in item.items()}
        return list(map(self.filled_in, item)) if isinstance(item, list | tuple) else item


def serialize_sizes(sizes: OpenSizes, example: Sequence[int]) -> Json:
    writer = FormulaWriter(list(sizes.inputs), lambda _: {})
    rules = [
        {"holds": writer.place(holds), "text": text} for holds, text in sizes.rules.items() if text
    ]
    named = zip(sizes.inputs.items(), example, strict=True)
    return {
        "sizes": [{"name": name, "input": own, "example": n} for (name, own), n in named],
        "formulas": writer.operations,
        "rules": rules,
    }
