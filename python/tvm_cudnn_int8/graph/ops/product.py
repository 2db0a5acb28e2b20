"""Products of two tensors, of which one may be a constant. A dense layer is a convolution."""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.layers import BYTE_RANGES, FLOATS, INTEGER_RANGES
from ..ir.op_graph import NHWC, Constant, Node, Op, Value, are_fixed, trial_shape
from ..ir.places import Places, compact
from ..ir.steps import Affine
from ..ir.symbolic.expr import most
from ..ir.tensors import Tensor
from ..ir.views import View
from .arithmetic import widened_bytes
from .base import channel_axis, require, require_rearrangeable, require_size
from .elementwise import wrap_to
from .shape import Transpose

_DEEPEST_EXACT = (2**31 - 1) // 255**2


class Term(NamedTuple):
    """An operand, with a letter for each axis."""

    value: Value
    letters: str

    def varies(self, letter: str) -> bool:
        return letter in self.letters and self.value.one_image[self.letters.index(letter)] > 1

    def view(
        self,
        builder: Builder,
        axes: Sequence[str],
        sizes: Mapping[str, int],
        data: Stored | None = None,
    ) -> View:
        """Each axis is some letters. The operand repeats along those that it lacks."""
        wanted = "".join(axes)
        letters = [*(letter for letter in wanted if letter not in self.letters), *self.letters]
        shape = [sizes[letter] if letter in wanted else 1 for letter in letters]
        groups = [list(map(letters.index, axis)) for axis in axes]
        return builder.view(self.value, groups, shape, data)


def constant_value(constant: Constant, dtype: str = "float32") -> Value:
    return Value(constant.values.shape, dtype, constant=constant)


def place_result(
    builder: Builder, node: Node, tensor: Tensor, places: Places, axes: Sequence[int]
) -> Stored:
    """`places` nests those axes of the node's output. The others have a size of 1."""
    nested = places.reshape([node.output.one_image[axis] for axis in axes] or [1])
    return builder.placed(tensor, nested.transpose(np.argsort(axes).tolist() or [0]), node)


def _as_bytes(constant: Constant) -> tuple[np.ndarray, int] | None:
    """With their zero point, which the values had lost."""
    values = constant.values
    if values.dtype.kind not in "iu":
        return None
    low, high = min(int(values.min()), 0), max(int(values.max()), 0)
    if high - low > 255:
        return None
    zero_point = max(-128 - low, min(127 - high, 0))
    return (values.astype(np.int64) + zero_point).astype(np.int8), zero_point


@dataclass
class Einsum(Op):
    """`letters` names the axes of both operands and of the result. Sizes of 1 broadcast.

    Integers are multiplied less their zero points.
    """

    letters: tuple[str, str, str]
    zero_points: tuple[int, int] = (0, 0)
    is_anchor = True

    def natural_layout(self, node: Node) -> str | None:
        return NHWC if node.output.rank > 2 else None

    def fold(self, node: Node) -> Constant | None:
        for value, letters in zip(node.inputs, self.letters, strict=False):
            summed = [axis for axis, letter in enumerate(letters) if letter in self.summed()]
            if not are_fixed(value, summed):
                return None
        if node.output.dtype not in FLOATS or not trial_shape(node.output.shape):
            return None
        arrays = [value.constant.real() for value in node.inputs if value.constant]
        sums = np.einsum("{},{}->{}".format(*self.letters), *arrays, optimize=True)
        return Constant(sums.astype(node.output.dtype))

    def batch_axis(self, node: Node) -> int:
        pairs = zip(node.inputs, self.letters, strict=False)
        found = {letters[value.batch_axis] for value, letters in pairs if not value.constant}
        require(len(found) == 1, "its inputs differ in their batch axis", Cause.BATCH_AXIS)
        axis = self.letters[2].find(found.pop())
        require(axis >= 0, "it sums over the batch axis", Cause.BATCH_AXIS)
        return axis

    def terms(self, node: Node) -> list[Term]:
        """A constant is cut down to one image."""
        terms, images = [], node.output.images
        assert images
        for value, letters in zip(node.inputs, self.letters, strict=False):
            axis = letters.find(self.letters[2][images.axis])
            if value.constant and axis >= 0:
                batched = Value(value.shape, value.dtype, images=images._replace(axis=axis))
                value = constant_value(value.constant.rearranged(batched.one_image_of), value.dtype)
            terms.append(Term(value, letters))
        return terms

    def sizes(self, node: Node) -> dict[str, int]:
        sizes = dict(zip(self.letters[2], node.output.one_image, strict=True))
        for value, letters in self.terms(node):
            for letter, size in zip(letters, value.one_image, strict=True):
                sizes[letter] = max(sizes.get(letter, 0), size)
        return sizes

    def summed(self) -> str:
        left, right, result = self.letters
        return "".join(letter for letter in dict.fromkeys(left + right) if letter not in result)

    def _sides(self, node: Node) -> tuple[list[int], str, str, str]:
        """The operands' order in the layer, and the letters of its groups, rows and columns."""
        terms, result = self.terms(node), self.letters[2]
        channels = result[channel_axis(node.output)]

        def suits_columns(place: int) -> tuple[bool, bool, int]:
            constant = terms[place].value.constant  # only columns can have scales of their own
            has_scales = bool(constant and constant.scale is not None and constant.scale.size > 1)
            return has_scales, terms[place].varies(channels), place

        order = sorted((0, 1), key=suits_columns)
        left, right = (terms[place] for place in order)
        groups = "".join(one for one in result if left.varies(one) and right.varies(one))
        rows = "".join(one for one in result if not right.varies(one))
        return order, groups, rows, "".join(one for one in result if one not in groups + rows)

    def check(self, node: Node) -> None:
        for value in node.inputs:
            require(not value.constant or value.constant.values.size, "it has an empty tensor")
        sizes, (_, *axes) = self.sizes(node), self._sides(node)
        require_size(*(math.prod(sizes[letter] for letter in axis) for axis in axes))
        for value in (*node.activations(), node.output):
            require_rearrangeable(value)
        if node.output.dtype in FLOATS:
            agree = all(value.dtype in FLOATS for value in node.inputs)
            require(agree, "its operands and result differ in type", Cause.DTYPE)
            return
        require(node.output.dtype in INTEGER_RANGES, "its sums are not int32", Cause.DTYPE)
        for value, zero_point in zip(node.inputs, self.zero_points, strict=True):
            if value.constant:
                fits = _as_bytes(Constant(value.constant.values - np.int64(zero_point)))
                require(fits, "its constant is not 8-bit", Cause.QUANTIZATION)
                continue
            dtype, own = widened_bytes(value) or (value.dtype, 0)
            require(dtype in BYTE_RANGES, "its input is not 8-bit", Cause.QUANTIZATION)
            low, high = BYTE_RANGES[dtype]
            require(
                low <= own + zero_point <= high,
                "its zero point is outside its type",
                Cause.QUANTIZATION,
            )

    def lower(self, node: Node, builder: Builder) -> Stored:
        terms, sizes, depth = self.terms(node), self.sizes(node), self.summed()
        order, groups, rows, columns = self._sides(node)
        sides = [
            _Side(builder, terms[place], (groups, lines, depth), sizes, self.zero_points[place])
            for place, lines in zip(order, (rows, columns), strict=True)
        ]
        is_float = node.output.dtype in FLOATS
        is_exact = most(math.prod(sizes[letter] for letter in depth)) <= _DEEPEST_EXACT
        left, right = sides[0].as_bytes(False), sides[1].as_bytes(True)
        if not (left and right and (is_exact or not is_float)):
            narrow = any(side.dtype == "float16" for side in sides)
            left, right = (
                side.as_floats(node, "float16" if narrow else "float32") for side in sides
            )
        views = left[0], right[0]
        result = Tensor(node.output.dtype, views[0].shape[0], views[0].shape[1], views[1].shape[1])
        steps = [Affine(left[1] * right[1])] if is_float else wrap_to(result.dtype)
        data = Stored(views[0].tensor, NHWC)
        tensor = builder.compute(node.name, layers.Product(views), data, result, steps).tensor
        axes = [self.letters[2].index(letter) for letter in groups + rows + columns]
        return place_result(builder, node, tensor, Places.of(tensor), axes)


_Scaled = tuple[View, np.ndarray | float]


@dataclass
class _Side:
    """Gives an operand as a view, and the scale that is left for the epilogue."""

    builder: Builder
    term: Term
    axes: tuple[str, str, str]
    sizes: Mapping[str, int]
    zero_point: int

    @property
    def dtype(self) -> str:
        value = self.term.value
        return value.dtype if value.constant else self.builder.read(value).tensor.dtype

    def _view(self, data: Stored | None = None, constant: np.ndarray | None = None) -> View:
        value = self.term.value
        if constant is not None:
            value = constant_value(Constant(constant), str(constant.dtype))
        return Term(value, self.term.letters).view(self.builder, self.axes, self.sizes, data)

    def _scale_of_lines(self, scale: np.ndarray) -> np.ndarray | None:
        """None if it varies along any other axis."""
        letters, lines = self.term.letters, self.axes[1]
        if any(n > 1 and one not in lines for one, n in zip(letters, scale.shape, strict=True)):
            return None
        nested = np.einsum(f"{letters}->{lines}", scale.astype(np.float64))
        return np.broadcast_to(nested, [self.sizes[letter] for letter in lines]).ravel()

    def as_bytes(self, has_channels: bool) -> _Scaled | None:
        constant = self.term.value.constant
        if not constant:
            if self.dtype not in BYTE_RANGES:
                return None
            view = self._view()
            return dataclasses.replace(
                view, zero_point=view.zero_point + self.zero_point
            ), view.scale
        values = constant.values - np.int64(self.zero_point) if self.zero_point else constant.values
        scales = compact(np.ones(1) if constant.scale is None else constant.scale)
        scale: np.ndarray | float | None = float(scales.flat[0])
        if scales.size > 1:
            scale = self._scale_of_lines(scales) if has_channels else None
        if scale is None or not (stored := _as_bytes(Constant(values))):
            return None
        return dataclasses.replace(self._view(constant=stored[0]), zero_point=stored[1]), scale

    def as_floats(self, node: Node, dtype: str) -> _Scaled:
        """`dtype` is for bytes, which either width holds exactly."""
        value = self.term.value
        if value.constant:
            return self._view(constant=value.constant.real().astype(value.dtype)), 1.0
        data = self.builder.read(value)
        unscaled = dataclasses.replace(data, scale=1.0)
        if data.tensor.dtype not in FLOATS:
            unscaled = self.builder.widened(node.name, unscaled, dtype)
        return self._view(unscaled), data.scale


def matmul(left_rank: int, right_rank: int) -> Einsum:
    """As numpy's, in which a vector is a row on the left and a column on the right."""
    require(min(left_rank, right_rank) > 0, "its input's rank is not known", Cause.SHAPE)
    left, right = "ik"[-left_rank:], "kj"[:right_rank]
    terms = ("..." * (len(axes) > 1) + axes for axes in (left, right))
    return Einsum(
        _letters(f"{','.join(terms)}->...{left[:-1]}{right[1:]}", (left_rank, right_rank))
    )


def einsum(equation: str, ranks: Sequence[int]) -> Op:
    if len(ranks) == 2:
        return Einsum(_letters(equation, ranks))
    require(len(ranks) == 1, "it has more than two operands")
    source, result = _letters(equation, ranks)[::2]
    require(len(source) == len(result), "it sums one operand")
    return Transpose(tuple(map(source.index, result)))


def _letters(equation: str, ranks: Sequence[int]) -> tuple[str, str, str]:
    """Of the first operand, the last and the result, with a letter for each axis of an ellipsis."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = inputs.split(",")
    require(len(terms) == len(ranks), "its equation does not fit its operands")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    shared = spare[: max(counts)]
    named = [
        term.replace("...", shared[len(shared) - count :])
        for term, count in zip((*terms, result), (*counts, len(shared)), strict=True)
    ]
    require(list(map(len, named[:-1])) == list(ranks), "its equation does not fit its operands")
    require(all(len(set(term)) == len(term) for term in named), "it takes a diagonal")
    return named[0], named[-2], named[-1]
