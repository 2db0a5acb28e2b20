"""Sizes that depend on the data, each with the most that it can be and its value on the device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx

from ..onnx_ops.operands import cast, emit, literal, open_slice, size_tensor, sizes_of, typed
from ..size_algebra import Size, are_same, as_expr, is_open, simplified

op = relax.op
_ARITHMETIC = {
    "Add": op.add,
    "Sub": op.subtract,
    "Mul": op.multiply,
    "Min": op.minimum,
    "Max": op.maximum,
}


class Unpaddable(ValueError):
    """The node needs the tensors at their real sizes, so the host must read those."""


def need(holds: object) -> None:
    if not holds:
        raise Unpaddable("the shape of its input is not known")


def _terms(size: Size) -> dict[str, int]:
    """As a sum of multiples, with each minimum and maximum in terms of one form of max(x, 0)."""

    def added(a: dict[str, int], b: dict[str, int], factor: int) -> dict[str, int]:
        total = {term: a.get(term, 0) + factor * b.get(term, 0) for term in sorted({*a, *b})}
        return {term: times for term, times in total.items() if times}

    kind = type(size).__name__
    if kind == "IntImm":
        return added({}, {"": 1}, size.value)
    if kind == "Mul" and isinstance(size.b, tirx.IntImm):
        return added({}, _terms(size.a), size.b.value)
    if kind not in ("Add", "Sub", "Min", "Max"):
        return {str(size): 1}
    a, b = _terms(size.a), _terms(size.b)
    if kind in ("Add", "Sub"):
        return added(a, b, 1 if kind == "Add" else -1)
    if [0, *added(a, b, -1).values()][-1] < 0:
        a, b = b, a
    excess = {f"max({added(a, b, -1)}, 0)": 1}
    return added(a, excess, -1) if kind == "Min" else added(b, excess, 1)


def settled(size: Size) -> Size:
    """TVM cannot tell that min(n, 300) + max(300 - n, 0), the size of a padded list, is 300."""
    terms = _terms(as_expr(size))
    return size if terms.keys() - {""} else terms.get("", 0)


def _uncut(size: Size) -> Size:
    """Without a constant upper limit."""
    sides = (size.a, size.b) if isinstance(size, tirx.Min) else ()
    varying = [side for side in sides if not isinstance(side, tirx.IntImm)]
    return varying[0] if len(varying) == 1 else size


class Lane(NamedTuple):
    """Exporters unroll their loops over the batch. We compute for all `images`, and this is one."""

    images: Size = 1
    image: int = 0

    def is_like(self, other: Lane) -> bool:
        return self.image == other.image and are_same(self.images, other.images)

    def cut(self, rows: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        """This image's part of a padded tensor."""
        if any(are_same(size, 0) for size in shape):  # to a reshape, 0 means another size
            return emit(op.zeros(shape, rows.ty.dtype))
        first = self.image
        if is_open(self.images):  # a call with fewer images must not read outside them
            rows, first = typed(op.take(rows, literal([first], "int64"), 0, "wrap")), 0
        pairs = enumerate(zip(sizes_of(rows), [1, *shape], strict=True))
        cuts = [
            (axis, 0 if axis else first, size, 1)
            for axis, (room, size) in pairs
            if not are_same(room, size)
        ]
        return emit(op.reshape(open_slice(rows, cuts) if cuts else rows, shape))


class _Count(NamedTuple):
    values: relax.Expr  # [images, 1]
    most: Size
    lane: Lane
    on_host: relax.Var  # a shape of one size


class Counts:
    """A count is a variable that nothing defines, until `define_counts` finds it still in use."""

    def __init__(self) -> None:
        self._counts: dict[Any, _Count] = {}
        self._made: dict[Hashable, Any] = {}

    def shapes(self) -> dict[Any, relax.Var]:
        """For each count, the shape that brings it to the host."""
        return {variable: count.on_host for variable, count in self._counts.items()}

    def variable(self, values: relax.Expr, most: Size, lane: Lane) -> Size:
        if (key := (values, lane.image)) not in self._made:
            name = relax.BlockBuilder.current().get_unique_name("count")
            variable = self._made[key] = tirx.Var(name, "int64")
            on_host = emit(op.tensor_to_shape(lane.cut(values, [1])))
            self._counts[variable] = _Count(values, most, lane, on_host)
        return self._made[key]

    def within(self, *sizes: Size) -> list[Any]:
        if not self._counts:
            return []
        used = (v for size in filter(is_open, sizes) for v in tirx.analysis.undefined_vars(size))
        return [variable for variable in used if variable in self._counts]

    def lanes(self, *sizes: Size) -> list[Lane]:
        return [self._counts[variable].lane for variable in self.within(*sizes)]

    def _grows(self, size: Size) -> bool:
        """Whether it never falls as its operands rise."""
        if isinstance(size, tirx.Sub):  # a slice that starts at k has min(n, end) - min(n, k)
            return not self.within(size.b) or (
                isinstance(size.b, tirx.Min) and are_same(_uncut(size.a), _uncut(size.b))
            )
        is_negated = isinstance(size, tirx.Mul) and not is_open(k := simplified(size.b)) and k < 0
        return type(size).__name__ in _ARITHMETIC and not is_negated

    def capacity(self, size: Size) -> Size:
        if not self.within(size) or not is_open(size := settled(size)):
            return size
        if isinstance(size, tvm.ir.Var):
            return self._counts[size].most
        need(self._grows(size))
        return simplified(type(size)(*(as_expr(self.capacity(x)) for x in (size.a, size.b))))

    def values(self, size: Size) -> relax.Expr:
        """On the device: [images, 1], or one number if it depends on no count."""
        analyzer = tvm.sym.Analyzer()
        for variable in set(self.within(size)):
            if not is_open(most := self._counts[variable].most):
                analyzer.update(variable, tvm.sym.ConstIntBound(0, most))
        size = analyzer.simplify(as_expr(size))
        if not self.within(size):
            return size_tensor(simplified(size))
        if isinstance(size, tvm.ir.Var):
            return self._counts[size].values
        kind, lanes = type(size).__name__, self.lanes(size)
        need(kind in _ARITHMETIC and all(map(lanes[0].is_like, lanes)))
        if (key := (kind, self.key(size.a), self.key(size.b))) not in self._made:
            self._made[key] = emit(_ARITHMETIC[kind](self.values(size.a), self.values(size.b)))
        return self._made[key]

    def key(self, size: Size) -> Hashable:
        """Equal for the sizes that each image's copy of a node has."""
        if not self.within(size):
            return str(size)
        if isinstance(size, tvm.ir.Var):
            return self._counts[size].values
        need(type(size).__name__ in _ARITHMETIC)
        return type(size).__name__, self.key(size.a), self.key(size.b)

    def as_tensor(self, size: Size, dtype: str) -> relax.Expr:
        """One number, which comes from the device's own count where it can."""
        if lanes := self.lanes(size):
            try:
                values = self.values(size)
            except Unpaddable:
                return size_tensor(size, dtype)
            if values.ty.ndim:
                return cast(op.reshape(lanes[0].cut(values, [1]), []), dtype)
        return size_tensor(size, dtype)


def _mentioned(binding: relax.Binding) -> list[Any]:
    in_type = relax.analysis.tir_vars_in_type(binding.var.ty)
    return [*relax.analysis.free_vars(binding.value), *in_type]


def define_counts(mod: tvm.IRModule, shapes: dict[Any, relax.Var]) -> tvm.IRModule:
    """Drops what nothing needs, and reads each count that is left just before its first use."""
    main = mod["main"]
    needed = set(relax.analysis.free_vars(main.body.body))
    live: list[list[relax.Binding]] = []
    for block in reversed(main.body.blocks):
        live.insert(0, [])
        for binding in reversed(block.bindings):
            if binding.var in needed or isinstance(binding, relax.MatchCast):
                live[0].insert(0, binding)
                used = _mentioned(binding)
                needed.update(used, (shapes[one] for one in used if one in shapes))
    undefined, blocks = dict(shapes), []
    for block, bindings in zip(main.body.blocks, live, strict=True):
        ordered = []
        for binding in bindings:
            for count in _mentioned(binding):
                if count in undefined:
                    ty = relax.ShapeType([count])
                    shape = type(undefined[count])(f"{count.name}_shape", ty)
                    ordered.append(relax.MatchCast(shape, undefined.pop(count), ty))
            ordered.append(binding)
        blocks.append(type(block)(ordered))
    body = relax.SeqExpr(blocks, main.body.body)
    mod["main"] = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    return relax.transform.Normalize()(mod)
