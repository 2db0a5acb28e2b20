"""Arrays whose shape or elements depend on open sizes. The runtime works them out for each size.

numpy hands its functions over to them. Those here take either kind of array, or of size.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .algebra import (
    apply,
    at_indices,
    equal,
    greater,
    greater_equal,
    index,
    less,
    less_equal,
    look_up,
    maximum,
    minimum,
    not_equal,
    select,
    split_outside,
    truncated,
)
from .expr import Expr, evaluate, is_fixed, least, leaves, most, needs_fixed_size

_FUNCTIONS_OF_FLOATS = "sqrt", "sin", "cos", "exp", "log"
_OF_ANY: dict[str, Callable[..., Any]] = {
    "less": less,
    "greater": greater,
    "less_equal": less_equal,
    "greater_equal": greater_equal,
    "equal": equal,
    "not_equal": not_equal,
    "isfinite": lambda a: less(-math.inf, a) * less(a, math.inf),
    "minimum": minimum,
    "maximum": maximum,
}
_OF_KIND: dict[str, dict[str, Callable[..., Any]]] = {
    "b": {
        "bitwise_and": operator.mul,
        "bitwise_or": maximum,
        "bitwise_xor": _OF_ANY["not_equal"],
        "invert": lambda a: 1 - a,
    },
    "i": {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "negative": operator.neg,
        "floor_divide": operator.floordiv,
        "remainder": operator.mod,
        "absolute": lambda a: maximum(a, -a),
    },
    "f": {
        **{
            name: lambda *args, name=name: apply(name, *args)
            for name in ("add", "multiply", "divide", "power", "floor", *_FUNCTIONS_OF_FLOATS)
        },
        "subtract": lambda a, b: apply("add", a, apply("multiply", b, -1)),
        "negative": lambda a: apply("multiply", a, -1),
        "absolute": lambda a: maximum(a, apply("multiply", a, -1)),
        "ceil": lambda a: -apply("floor", apply("multiply", a, -1)),
        "rint": lambda a: apply("round_even", a),
        "trunc": truncated,
    },
}


def _stored_as(element: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "f" and dtype.itemsize < 8:
        return apply(dtype.name, element)
    limits = np.iinfo(dtype) if dtype.kind in "iu" and dtype.itemsize < 4 else None
    if limits and (least(element) < limits.min or most(element) > limits.max):
        needs_fixed_size()  # it would have to wrap
    return element


def _flat(indices: Sequence[int], shape: Sequence[int]) -> int:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(indices))


def from_indices(shape: Sequence[int], dtype: Any, element: Callable[..., Any]) -> Any:
    """A numpy array, if nothing about it is open."""
    value = element(*itertools.starmap(index, enumerate(shape)))
    if not is_fixed(*shape) or leaves(value, "size"):
        return OpenArray(tuple(shape), np.dtype(dtype), value)
    grids = np.indices(shape, np.float64, sparse=True)
    numbers = evaluate(value, lambda leaf: grids[leaf.args[0]])
    return np.broadcast_to(np.asarray(numbers).astype(dtype), shape)


def element_at(array: Any, *indices: int) -> Any:
    """The indices may be those of a shape that the array broadcasts to."""
    if isinstance(array, Expr):
        return array
    indices = indices[len(indices) - np.ndim(array) :]
    if isinstance(array, OpenArray):
        return array.element_at(*indices)
    array = compact(np.asarray(array))
    indices = tuple(0 if n == 1 else at for at, n in zip(indices, array.shape, strict=True))
    return look_up(array.ravel(), _flat(indices, array.shape))


def _common_shape(*arrays: Any) -> list[int]:
    shapes = (() if isinstance(x, Expr) else np.shape(x)[::-1] for x in arrays)
    sizes = [set(axis) - {1} or {1} for axis in itertools.zip_longest(*shapes, fillvalue=1)]
    return [one.pop() if len(one) == 1 else needs_fixed_size() for one in reversed(sizes)]


def _stand_in(x: Any) -> Any:
    """What numpy can work out the type of a result from."""
    return 1 if isinstance(x, Expr) else np.ones(1, x.dtype) if hasattr(x, "dtype") else x


def _mapped(work: Callable[..., Any], dtype: Any, *arrays: Any) -> Any:
    def element(*at: int) -> Any:
        return work(*(element_at(array, *at) for array in arrays))

    return from_indices(_common_shape(*arrays), dtype, element)


class OpenArray(np.lib.mixins.NDArrayOperatorsMixin):
    """`element` is a formula of the indices. What it cannot tell, it answers with caution."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, element: Any) -> None:
        self.shape, self.dtype, self.element = shape, dtype, element
        self.ndim, self.size = len(shape), math.prod(shape)

    def element_at(self, *indices: int) -> Any:
        return at_indices(self.element, *indices)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **settings: Any) -> Any:
        if ufunc is np.divmod:
            return inputs[0] // inputs[1], inputs[0] % inputs[1]
        common = np.result_type(*map(_stand_in, inputs))
        kind = "f" if ufunc is np.divide else common.kind.replace("u", "i")
        work = (_OF_ANY | _OF_KIND[kind]).get(ufunc.__name__)
        if not work or method != "__call__" or settings:
            needs_fixed_size()
        dtype = ufunc(*map(_stand_in, inputs)).dtype
        operands = (common.type(x) if isinstance(x, float) else x for x in inputs)
        return _mapped(lambda *args: _stored_as(work(*args), dtype), dtype, *operands)

    def __array_function__(self, function: Any, _: Any, args: Any, settings: Any) -> Any:
        return _FUNCTIONS.get(function, needs_fixed_size)(*args, **settings)

    __array__ = __bool__ = __len__ = __iter__ = __getitem__ = needs_fixed_size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        needs_fixed_size()

    def all(self) -> bool:
        return self.min() > 0

    def any(self) -> bool:
        return self.element != 0

    def min(self) -> float:
        return least(self.element)

    def max(self) -> float:
        return most(self.element)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype, element = np.dtype(dtype), self.element
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            element = 1 - equal(element, 0)
        elif dtype.kind != "f" and self.dtype.kind == "f":
            element = truncated(element)
        return OpenArray(self.shape, dtype, _stored_as(element, dtype))

    def transpose(self, axes: Sequence[int]) -> Any:
        shape, back = [self.shape[axis] for axis in axes], np.argsort(axes)
        return from_indices(shape, self.dtype, lambda *at: self.element_at(*(at[i] for i in back)))

    def reshape(self, *sizes: Any) -> Any:
        shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
        if -1 in shape:
            shape[shape.index(-1)] = self.size // -math.prod(shape)
        if math.prod(shape) != self.size:
            needs_fixed_size()

        def element(*at: int) -> Any:
            flat, digits = _flat(at, shape), []
            for size in reversed(self.shape[1:]):
                flat, digit = divmod(flat, size)
                digits.append(digit)
            return self.element_at(flat, *reversed(digits))

        return from_indices(shape, self.dtype, element)

    def ravel(self) -> Any:
        return self.reshape(-1)

    def take(self, indices: Any, axis: int) -> Any:
        return take(self, indices, axis)


def as_array(values: Any) -> Any:
    return values if isinstance(values, OpenArray) else np.asarray(values)


def arange(count: int, dtype: Any = np.int64) -> Any:
    if is_fixed(count):
        return np.arange(count, dtype=dtype)
    return from_indices([count], np.int64, lambda at: at).astype(dtype)


def scalar(size: int, dtype: Any = np.int64) -> Any:
    """A size, as numpy's arrays can work with it."""
    if is_fixed(size):
        return np.dtype(dtype).type(size)
    return OpenArray((), np.dtype(np.int64), size).astype(dtype)


def padded_indices(size: int, before: int, after: int, mode: str = "constant") -> Any:
    """Where each element of a padded axis comes from, or -1. The modes are numpy's."""
    if is_fixed(size, before, after):
        fill = {"constant_values": -1} if mode == "constant" else {}
        return np.pad(np.arange(size), (before, after), mode, **fill)  # type: ignore[call-overload]

    def source(at: int) -> int:
        at -= before
        if mode == "reflect" and (before or after):
            turn = at % maximum(2 * size - 2, 1)
            at = minimum(turn, 2 * size - 2 - turn)
        elif mode == "wrap":
            at %= size
        if mode == "constant":
            return select(less(-1, at) * less(at, size), at, -1)
        return maximum(minimum(at, size - 1), 0)

    return from_indices([before + size + after], np.int64, source)


def padding_of(indices: Any, size: int) -> tuple[int, int] | None:
    """The widths, if the indices are those of an axis that is padded with a constant."""
    if isinstance(indices, OpenArray):
        before = index(0, indices.size) - split_outside(indices.element)[1]
    else:
        before = int(np.argmax(indices >= 0))
    after = indices.size - before - size
    if leaves(before, "index") or min(least(before), least(after)) < 0:
        return None
    return (before, after) if np.array_equal(indices, padded_indices(size, before, after)) else None


def broadcast_to(array: Any, shape: Sequence[int]) -> Any:
    if is_fixed(*shape) and not isinstance(array, OpenArray):
        return np.broadcast_to(array, shape)
    array = as_array(array)
    if any(n not in (1, size) for n, size in zip(array.shape[::-1], shape[::-1], strict=False)):
        needs_fixed_size()
    return from_indices(shape, array.dtype, lambda *at: element_at(array, *at))


def take(array: Any, indices: Any, axis: int) -> Any:
    """The indices must lie in the axis."""
    if not isinstance(array, OpenArray) and not isinstance(indices, OpenArray):
        return np.take(array, indices, axis)
    end = axis + np.ndim(indices)

    def element(*at: int) -> Any:
        return element_at(array, *at[:axis], element_at(indices, *at[axis:end]), *at[end:])

    shape = *array.shape[:axis], *np.shape(indices), *array.shape[axis + 1 :]
    return from_indices(shape, array.dtype, element)


def compact(array: Any) -> Any:
    """With a size of 1 along each axis that it does not vary along."""
    if isinstance(array, OpenArray):
        varying = {leaf.args[0] for leaf in leaves(array.element, "index")}
        shape = [size if axis in varying else 1 for axis, size in enumerate(array.shape)]
        return from_indices(shape, array.dtype, array.element_at)
    for axis, size in enumerate(array.shape if array.size else ()):
        line = array[(0,) * axis + (slice(None),) + (0,) * (array.ndim - axis - 1)]
        first = array[(slice(None),) * axis + (slice(1),)]
        if size > 1 and (line == line[0]).all() and (array == first).all():
            array = first.copy()
    return array


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    arrays = [array for array in arrays if array.size]
    shape, axis = list(arrays[0].shape), axis % arrays[0].ndim
    *starts, shape[axis] = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)

    def element(*at: int) -> Any:
        value = None
        for start, array in zip(starts, arrays, strict=True):
            own = element_at(array, *at[:axis], at[axis] - start, *at[axis + 1 :])
            value = own if value is None else select(less(at[axis], start), value, own)
        return value

    return from_indices(shape, np.result_type(*map(_stand_in, arrays)), element)


def _split(array: OpenArray, count: int, axis: int) -> list[Any]:
    size = array.shape[axis] // count
    return [take(array, arange(size) + part * size, axis) for part in range(count)]


def _where(condition: Any, first: Any, second: Any) -> Any:
    dtype = np.result_type(_stand_in(first), _stand_in(second))
    return _mapped(select, dtype, condition, first, second)


def _are_equal(first: Any, second: Any) -> bool:
    return np.shape(first) == np.shape(second) and bool((first == second).all())


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array_equal: _are_equal,
    np.atleast_1d: lambda array: array.reshape(array.shape or (1,)),
    np.broadcast_to: broadcast_to,
    np.clip: lambda array, low, high: np.minimum(np.maximum(array, low), high),
    np.concatenate: _concatenate,
    np.ndim: lambda array: array.ndim,
    np.reshape: lambda array, shape: array.reshape(shape),
    np.shape: lambda array: array.shape,
    np.split: _split,
    np.take: take,
    np.where: _where,
    np.zeros_like: lambda array: broadcast_to(np.zeros((), array.dtype), array.shape),
}
