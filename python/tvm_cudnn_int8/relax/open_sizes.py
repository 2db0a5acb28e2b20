"""Reads the sizes of a function's tensors as formulas of those that its inputs leave open.

A network may hold only where two formulas are equal, as when it joins an upsampled map to an
earlier one. That becomes a rule, which each call checks first, and one formula stands for both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from .._data.signature import STATED_EMPTY
from ..graph import ops
from ..graph.ir.decline import Decline
from ..graph.ir.op_graph import Multiple
from ..graph.ir.symbolic.algebra import rewrite
from ..graph.ir.symbolic.expr import (
    LARGEST_SIZE,
    Atom,
    atom,
    atoms,
    is_fixed,
    leaves,
    long_division,
    replace_atoms,
    terms_of,
    typical,
)
from ..graph.rules import OpenSizes, must_equal
from .formulas import as_formula

_OTHER = "?"  # starts the name of a variable that is no open size
Equalities = list[tuple[Atom, int]]  # an atom, and what stands for it


def _shape_of(expr: relax.Expr) -> list[Any]:
    shape = getattr(expr.ty, "shape", None)
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else []


def _op_of(binding: relax.Binding) -> str:
    op = binding.value.op if isinstance(binding.value, relax.Call) else None
    return op.name.removeprefix("relax.") if isinstance(op, tvm.ir.Op) else ""


def _others(formula: int) -> list[Atom]:
    return [leaf for leaf in leaves(formula) if leaf.args[0].startswith(_OTHER)]


def _solved(difference: int) -> Equalities:
    """For one atom, if the difference is 0: the finest derived size, or else an input's."""
    terms = terms_of(difference)
    alone = [
        one
        for one in atoms(difference)
        if terms.get((one,)) in (1, -1) and sum(one in monomial for monomial in terms) == 1
    ]
    old = max(alone, key=lambda one: (one.op != "size", one.bounds[1], one.text), default=None)
    return [(old, old.formula - difference * terms[old,])] if old else []


def _given(equalities: Equalities, size: int) -> int:
    for old, new in equalities:
        change: Any = {old: new}.get
        if old.op == "size" and old not in leaves(new):
            size = rewrite(size, change)
        else:  # not within other atoms, where it would never end
            size = replace_atoms(size, lambda one: change(one, one.formula))  # noqa: B023
    return size


def _extended_sizes(function: relax.Function) -> Iterator[Any]:
    """Those along which an input is joined to more, as a decoder's cache is."""
    for block in function.body.blocks:
        for binding in block.bindings:
            if _op_of(binding) == "concat" and isinstance(binding.value.args[0], relax.Tuple):
                for part in binding.value.args[0].fields:
                    if any(map(part.same_as, function.params)) and (shape := _shape_of(part)):
                        yield shape[int(binding.value.attrs.axis or 0)]


class SizeReader:
    """A variable on the first axis of an input is a batch. One on any other is an open size.

    A size that grows with every call is left to TVM, since each size costs a first call.
    """

    def __init__(self, main: relax.Function | None = None, names: Mapping[str, str] | None = None):
        params, extended = (main.params, {*_extended_sizes(main)}) if main else ((), set())
        shapes = [((names or {}).get(one.name, one.name), _shape_of(one)) for one in params]
        firsts = (size for _, shape in shapes for size in shape[:1])
        batches = {var for size in firsts for var in tirx.analysis.undefined_vars(size)}
        self.variables: dict[Any, str] = {}
        self.sizes = OpenSizes({})
        for input_name, shape in shapes:
            for size in shape:
                is_open = isinstance(size, tvm.ir.Var) and size.name != STATED_EMPTY
                if is_open and size not in {*batches, *extended, *self.variables}:
                    name = size.name.lstrip(_OTHER) or "size"
                    while name in self.sizes.inputs:
                        name += "_"
                    self.variables[size], self.sizes.inputs[name] = name, input_name
        self._equalities: Equalities = []

    def _formula(self, size: Any) -> int | None:
        def variable(var: Any) -> int:
            return atom("size", self.variables.get(var, _OTHER + var.name))

        try:
            return _given(self._equalities, as_formula(size, variable)) if self.variables else None
        except Decline:
            return None

    def _formulas_of(self, sizes: Sequence[Any]) -> list[int] | None:
        formulas = [formula for formula in map(self._formula, sizes) if formula is not None]
        return formulas if sizes and len(formulas) == len(sizes) else None

    def size(self, size: Any) -> int | str | None:
        """A formula of open sizes, or a batch times one. None if it is neither."""
        if (formula := self._formula(size)) is None or not (others := _others(formula)):
            return formula
        factor, rest = long_division(formula, others[0].formula)
        if rest or _others(factor) or (is_fixed(factor) and factor < 1):
            return None
        return Multiple(others[0].args[0].removeprefix(_OTHER), factor)

    def _equate(self, name: str, first: int, second: int) -> None:
        first, second = (_given(self._equalities, size) for size in (first, second))
        if not _others(first) and not _others(second) and not is_fixed(first, second):
            self.sizes.require([must_equal(name, first, second)])
            self._equalities += _solved(first - second)

    def learn(self, binding: relax.Binding, name: str) -> None:
        """The rules that the binding needs. Call it for all before any size is read."""
        is_cast = isinstance(binding, relax.MatchCast)
        if not is_cast and _op_of(binding) != "reshape":
            return
        source = binding.value if is_cast else binding.value.args[0]
        old, new = (self._formulas_of(_shape_of(tensor)) for tensor in (source, binding.var))
        if old and new and is_cast:
            for first, second in zip(old, new, strict=False):
                self._equate(name, first, second)
        elif old and new and math.prod(old) != math.prod(new):
            self._keep_elements(name, old, new)

    def _keep_elements(self, name: str, old: list[int], new: list[int]) -> None:
        """Most often an axis is cut into blocks, whose size must divide it."""
        cuts = [
            (whole, part * times)
            for whole, part in itertools.product(old, new)
            if leaves(whole) == leaves(part) and not is_fixed(whole)
            if (times := typical(whole, LARGEST_SIZE) // typical(part, LARGEST_SIZE)) > 1
        ]
        counts = [math.prod(old), math.prod(new)]
        solved = [one for whole, blocks in cuts for one in _solved(whole - blocks)]
        if _given(solved, counts[0] - counts[1]) != 0:
            for batch in _others(counts[0]):
                each = [long_division(count, batch.formula) for count in counts]
                counts = counts if any(rest for _, rest in each) else [one for one, _ in each]
            common = math.gcd(*(n for count in counts for n in terms_of(count).values()))
            cuts = [(counts[0] // common, counts[1] // common)]
        for pair in cuts:
            self._equate(name, *pair)

    def _open(self, numbers: Sequence[Any]) -> list[int] | None:
        """If they depend on open sizes, and on nothing else."""
        formulas = self._formulas_of(numbers)
        is_constant = all(isinstance(n, tirx.IntImm | tirx.FloatImm) for n in numbers)
        is_whole = not any("float" in str(n.ty) for n in numbers)
        return (
            formulas
            if formulas and is_whole and not is_constant and not any(map(_others, formulas))
            else None
        )

    def translate(self, binding: relax.Binding) -> tuple[str, ops.Op, list[relax.Expr]] | None:
        """The bindings that have formulas for settings, and those that rules have made idle."""
        kind, call = _op_of(binding), binding.value
        if isinstance(binding, relax.MatchCast) or kind == "reshape":
            source = call.args[0] if kind else call
            old, new = (self._formulas_of(_shape_of(tensor)) for tensor in (source, binding.var))
            if old and old == new and source.ty.dtype == binding.var.ty.dtype:
                return "reshape", ops.Identity(), [source]
        if kind == "arange" and (numbers := self._open(list(call.args))):
            return kind, ops.Count(numbers[0], numbers[2]), []
        if kind == "strided_slice" and all(isinstance(x, relax.Tuple) for x in call.args[1:]):
            data, *settings = call.args
            numbers = self._open([field for setting in settings for field in setting.fields])
            if numbers and len(settings) == 4:
                count = len(numbers) // 4
                axes, *bounds = (numbers[at * count : (at + 1) * count] for at in range(4))
                if is_fixed(*bounds[2]):
                    ranges = zip(
                        (axis % data.ty.ndim for axis in axes), map(slice, *bounds), strict=True
                    )
                    return kind, ops.Slice(dict(ranges)), [data]
        return None
