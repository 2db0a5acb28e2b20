"""Formulas of open sizes and of an array's indices, as polynomials, so that equal ones look alike.

Whatever is not a sum or a product, such as `(height + 1) // 2`, is an atom of the polynomial.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...._reasons import Cause
from ..decline import Decline

LARGEST_SIZE = 2**24
_REMEMBERED = 2048  # results of each operator: a network has the same few sizes over and over

# What the runtime computes for each kind of atom. It works in float64.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "multiply", "divide", "floor_divide", "power")},
    **{name: getattr(np, name) for name in ("minimum", "maximum", "floor", "sqrt", "sin", "cos")},
    "exp": np.exp,
    "log": np.log,
    "round_even": np.rint,
    "less": lambda a, b: np.less(a, b) * 1.0,
    "equal": lambda a, b: np.equal(a, b) * 1.0,
    "select": np.where,
    "float32": lambda x: np.float64(np.float32(x)),
    "float16": lambda x: np.float64(np.float16(x)),
    "lookup": lambda at, table: table.take(np.int64(at), mode="clip").astype(np.float64),
    "within": lambda at, _: at,
}
_RISING = ("add", "minimum", "maximum", "floor", "round_even", "float32", "float16")
_RANGED = ("index", "within")  # from 0 to below their second argument


def needs_fixed_size(*_: object, **__: object) -> NoReturn:
    raise Decline("in this form it needs a size that is known at compile time", Cause.SHAPE)


class Atom:
    """`op` is "size", with a name; "index", with an axis and its size; or one of OPERATIONS."""

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args = op, args
        words = [_digest(x) if isinstance(x, np.ndarray) else str(x) for x in args]
        if op == "floor_divide":
            words = [f"({word})" if " " in word else word for word in words]
            self.text = "({} // {})".format(*words)
        else:
            self.text = words[0] if op == "size" else f"{op}({', '.join(words)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @functools.cached_property
    def leaves(self) -> frozenset[Atom]:
        """The sizes and indices that its value depends on."""
        if self.op in ("size", "index"):
            return frozenset([self])
        return frozenset().union(*map(leaves, self.args[: 1 if self.op == "within" else None]))

    @property
    def formula(self) -> int:
        return Expr({(self,): 1})

    @property
    def is_whole(self) -> bool:
        if self.op not in ("minimum", "maximum", "select"):
            return self.op in (*_RANGED, "size", "floor_divide", "floor", "less", "equal")
        parts = (one for arg in self.args for one in atoms(arg))
        return float not in map(type, self.args) and all(one.is_whole for one in parts)

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        op, args = self.op, self.args
        if op in _RANGED:
            return 0, most(args[1]) - 1
        if op == "size":
            return 1, LARGEST_SIZE
        if op == "lookup":
            return args[1].min().item(), args[1].max().item()
        lows, highs = list(map(least, args)), list(map(most, args))
        if op == "select":
            return min(lows[1:]), max(highs[1:])
        with np.errstate(all="ignore"):
            if op in _RISING:
                ends = [OPERATIONS[op](*map(float, side)) for side in (lows, highs)]
            elif op == "multiply" or (op in ("divide", "floor_divide") and lows[1] > 0):
                ends = OPERATIONS[op](*np.ix_(*np.array([lows, highs], float).T)).ravel()
            else:
                ends = [0, 1] if op in ("less", "equal") else [np.nan]
        is_known = not np.isnan(ends).any()
        return (float(min(ends)), float(max(ends))) if is_known else (-math.inf, math.inf)


def _digest(table: np.ndarray) -> str:
    return hashlib.sha256(table.dtype.char.encode() + table.tobytes()).hexdigest()[:24]


Monomial = tuple[Atom, ...]
Terms = Mapping[Monomial, int]


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """An order that multiplying keeps, as long division needs."""
    return -len(monomial), [atom.text for atom in monomial]


def _whole(value: Any) -> int:
    if isinstance(value, Expr):
        return value
    return int(value) if isinstance(value, int | np.integer) else needs_fixed_size()


def terms_of(value: Any) -> Terms:
    if isinstance(value, Expr):
        return value.terms
    return {(): _whole(value)} if value else {}


def polynomial(terms: Terms) -> int:
    """A plain number if it has no atoms."""
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def atom(op: str, *args: Any) -> int:
    return Atom(op, *args).formula


def _binary(method: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The operator, and its reflection. Both leave an array of formulas to do the work."""

    remembered = functools.lru_cache(_REMEMBERED)(method)

    def forward(a: Any, b: Any) -> Any:
        if hasattr(type(b), "element_at"):
            return NotImplemented
        return remembered(a, _whole(b))

    return forward, lambda a, b: remembered(_whole(b), a)


def _add(a: Any, b: Any) -> int:
    terms = Counter(terms_of(a))
    terms.update(terms_of(b))
    return polynomial(terms)


def _multiply(a: Any, b: Any) -> int:
    terms: dict[Monomial, int] = defaultdict(int)
    for left, first in terms_of(a).items():
        for right, second in terms_of(b).items():
            terms[tuple(sorted(left + right, key=lambda one: one.text))] += first * second
    return polynomial(terms)


def long_division(a: int, b: int) -> tuple[int, int]:
    """q and r of a = q * b + r, where r keeps the terms that b's first does not divide."""
    lead = min(terms_of(b), key=_rank)
    factor, quotient, rest = terms_of(b)[lead], 0, 0
    while terms := terms_of(a):
        first = min(terms, key=_rank)
        if Counter(lead) <= Counter(first) and terms[first] % factor == 0:
            others = tuple((Counter(first) - Counter(lead)).elements())
            part = polynomial({others: terms[first] // factor})
            quotient, a = quotient + part, a - part * b
        else:
            part = polynomial({first: terms[first]})
            rest, a = rest + part, a - part
    return quotient, rest


def _by_number(a: int, divisor: int) -> int:
    """In one form however it was reached: halving twice gives (size + 3) // 4."""
    terms = terms_of(a)
    whole = polynomial({monomial: factor // divisor for monomial, factor in terms.items()})
    terms = terms_of(a := a - whole * divisor)
    if most(a) < divisor and least(a) >= 0:
        return whole
    if (common := math.gcd(divisor, *(n for monomial, n in terms.items() if monomial))) > 1:
        return whole + polynomial({m: n // common for m, n in terms.items()}) // (divisor // common)
    for monomial, factor in terms.items():
        if factor == len(monomial) == 1 and monomial[0].op == "floor_divide":
            above, below = monomial[0].args
            if isinstance(below, int):
                others = a - polynomial({monomial: 1})
                return whole + (above + others * below) // (below * divisor)
    return whole + atom("floor_divide", a, divisor)


def _floor_divide(a: Any, b: Any) -> int:
    if not terms_of(b):
        needs_fixed_size()
    quotient, rest = long_division(a, b)
    for more in (0, -1):
        if least(rest - more * b) >= 0 and least((more + 1) * b - rest) > 0:
            return quotient + more
    if not isinstance(b, Expr):
        return _by_number(a, int(b)) if b > 0 else _by_number(-a, -int(b))
    return quotient + (rest and atom("floor_divide", rest, b))


def _exceeds(a: Any, b: Any) -> bool:
    """Of sizes. An open one counts as more than 1, since things may vary along it."""
    for size, other, answer in ((a, b, True), (b, a, False)):
        if isinstance(size, Expr) and not isinstance(other, Expr) and other <= 1:
            return answer
    if least(a - b) <= 0 < most(a - b):
        needs_fixed_size()
    return least(a - b) > 0


if TYPE_CHECKING:
    _Number = int  # it stands wherever a size does
else:
    _Number = object


class Expr(_Number):
    """Never a plain number. Two are equal if they are the same formula."""

    ndim = 0
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms = {monomial: terms[monomial] for monomial in sorted(terms, key=_rank)}
        words = (
            " * ".join([str(n)] * (n != 1 or not monomial) + [one.text for one in monomial])
            for monomial, n in self.terms.items()
        )
        self._text = " + ".join(words).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __deepcopy__(self, _: object) -> Expr:
        return self

    def __neg__(self) -> int:
        return self * -1

    __add__, __radd__ = _binary(_add)
    __sub__, __rsub__ = _binary(lambda a, b: a + -1 * b)
    __mul__, __rmul__ = _binary(_multiply)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide)
    __mod__, __rmod__ = _binary(lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _binary(lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _binary(needs_fixed_size)
    __pow__, __rpow__ = _binary(needs_fixed_size)
    __gt__, __lt__ = _binary(_exceeds)
    __le__, __ge__ = _binary(lambda a, b: not _exceeds(a, b))
    __int__ = __index__ = __float__ = __abs__ = __array__ = needs_fixed_size


def is_fixed(*values: Any) -> bool:
    return not any(isinstance(value, Expr) for value in values)


def atoms(value: Any) -> Iterator[Atom]:
    """Those that it is a polynomial of."""
    terms = value.terms if isinstance(value, Expr) else ()
    return iter(dict.fromkeys(one for monomial in terms for one in monomial))


def only_atom(value: Any) -> Atom | None:
    first = next(atoms(value), None)
    return first if first and value.terms == {(first,): 1} else None


def leaves(value: Any, op: str | None = None) -> frozenset[Atom]:
    found = (leaf for one in atoms(value) for leaf in one.leaves)
    return frozenset(leaf for leaf in found if op in (None, leaf.op))


def extreme(value: int, sign: int) -> int:
    """The highest (1) or lowest (-1) that it is at any index. Some indices may be left in it."""
    for one in atoms(value):
        if one.op in _RANGED:
            slope, rest = long_division(value, one.formula)
            if least(slope * sign) >= 0 and one not in atoms(slope):
                value = rest + slope * (one.args[1] - 1)
            elif most(slope * sign) <= 0:
                value = rest
    return value


def _termwise_least(value: int) -> float:
    """With each atom counted from its own least, which shows that h * w - w is not negative."""
    ranges = {one: one.bounds for one in atoms(value)}
    if len(terms_of(value)) == 1 == len(ranges) == len(next(iter(terms_of(value)))):
        (factor,), (ends,) = terms_of(value).values(), ranges.values()
        return min(factor * end for end in ends)  # it may be no integer
    if not all(math.isfinite(low) for low, _ in ranges.values()):
        return -math.inf
    floors = {one: math.floor(low) for one, (low, _) in ranges.items()}
    shifted = replace_atoms(value, lambda one: one.formula + floors[one])
    return sum(
        factor * math.prod(ranges[one][1] - floors[one] for one in monomial)
        for monomial, factor in terms_of(shifted).items()
        if factor < 0 or not monomial
    )


def _least_without_rounding(value: int) -> float:
    """k * (x // k) lies from x - k + 1 to x, which bounds remainders."""
    is_whole = all(one.is_whole for one in atoms(value))
    for monomial, factor in terms_of(value).items():
        if is_whole and len(monomial) == 1 and monomial[0].op == "floor_divide":
            above, below = monomial[0].args
            if is_fixed(below):
                rest = value - polynomial({monomial: factor})
                low = least(rest * below + factor * (above - (below - 1) * (factor > 0)))
                return math.ceil(low / below) if math.isfinite(low) else low
    return -math.inf


@functools.lru_cache(_REMEMBERED, typed=True)
def least(value: Any) -> Any:
    """A number that it is never below."""
    if not isinstance(value, Expr):
        return value
    low = extreme(value, -1)
    plain = _termwise_least(low)
    return plain if plain > 0 else max(plain, _least_without_rounding(low))


def most(value: Any) -> Any:
    return -least(-value)


def replace_atoms(value: Any, change: Callable[[Atom], Any]) -> Any:
    """Those of the polynomial, and not those within them."""
    if one := only_atom(value):
        return change(one)
    if not isinstance(value, Expr):
        return value
    new = {one: change(one) for one in atoms(value)}
    return sum(n * math.prod(new[one] for one in monomial) for monomial, n in value.terms.items())


def evaluate(value: Any, leaf: Callable[[Atom], Any]) -> Any:
    """In float64, from a number or an array for each size and index."""

    @functools.cache
    def of_atom(one: Atom) -> Any:
        if one.op in ("size", "index"):
            return leaf(one)
        return OPERATIONS[one.op](
            *map(of_sum, one.args[:1] * 2 if one.op == "within" else one.args)
        )

    def of_sum(value: Any) -> Any:
        if not isinstance(value, Expr):
            return value if isinstance(value, np.ndarray) else np.float64(value)
        terms = value.terms.items()
        return sum(math.prod(map(of_atom, monomial), start=np.float64(n)) for monomial, n in terms)

    with np.errstate(all="ignore"):
        return of_sum(value)


def typical(size: int, each: int = 256) -> int:
    """With every open size at `each`. It weighs costs, and never decides what is right."""
    return max(int(evaluate(size, lambda _: each)), 1) if isinstance(size, Expr) else size


def smallest(size: int) -> int:
    """For the limits of the format. The runtime checks those again for each size."""
    return int(max(least(size), 1)) if isinstance(size, Expr) else size
