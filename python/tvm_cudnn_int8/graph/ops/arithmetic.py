"""Ops of two operands, which broadcast. Integers wrap."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES, FLOATS, INTEGER_RANGES
from ..ir.op_graph import Constant, Node, Op, Value
from ..ir.steps import (
    AddTensor,
    Affine,
    Clamp,
    CombineConstant,
    CombineTensor,
    Function,
    IntegerAddTensor,
    IntegerAffine,
    IntegerShift,
    LeakyRelu,
    MultiplySaved,
    MultiplyTensor,
    Operator,
    Save,
    Step,
    wrapped,
)
from ..ir.tensors import Tensor
from .base import by_channel, per_channel, require, require_float
from .elementwise import Cast, Elementwise, wrap_to
from .operands import check_operands, combine_constant, constant_tensor, flow, main_operand


def _affine(value: Value, scale: np.ndarray | float = 1, bias: np.ndarray | float = 0) -> Step:
    if value.dtype in FLOATS:
        return Affine(scale, bias)
    return IntegerAffine(wrapped(scale), wrapped(bias))


def _add_tensor(value: Value, tensor: Tensor, scale: float, zero_point: int) -> Step:
    if value.dtype in FLOATS:
        return AddTensor(tensor, float(scale), zero_point)
    return IntegerAddTensor(tensor, int(scale), zero_point)


def _is_modest(node: Node, constant: np.ndarray | float = 0) -> bool:
    """Whether the steps that merge by algebra can do the work. They wrap, and hold no infinity."""
    return node.output.dtype != "int64" and bool(np.isfinite(constant).all())


class Binary(Elementwise):
    """One operand flows through the steps, which read the other. `is_first` is about that other.

    Any operator can be one step that combines the two. Ops override that where others are better.
    """

    name: str

    def operator(self, node: Node, is_first: bool) -> Operator:
        return Operator(self.name, is_first, node.output.dtype not in FLOATS)

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        operator, dtype = self.operator(node, is_first), node.inputs[0].dtype
        return [combine_constant(operator, constant, node.output, dtype)]

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        operator = self.operator(node, is_first)
        return [CombineTensor(operator, other.tensor, other.scale, other.zero_point)]

    def _constant_steps(self, node: Node) -> list[Step]:
        first, second = (value.constant for value in node.inputs)
        constant = first or second
        assert constant
        return self.with_constant(node, constant.real(), first is not None)

    def check(self, node: Node) -> None:
        check_operands(node)
        if len(node.activations()) == 1:
            self._constant_steps(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        if len(node.activations()) == 1:
            main, steps = node.activations()[0], self._constant_steps(node)
        else:
            place = main_operand(node, builder)
            main, other = node.inputs[place], node.inputs[1 - place]
            steps = self.with_tensor(node, builder.operand(other, node.output), place == 1)
        return flow(node, builder, main, [*steps, *wrap_to(node.output.dtype)])


class _Arithmetic(Binary):
    def operator(self, node: Node, is_first: bool) -> Operator:
        if node.output.dtype == "int64":
            return Operator(f"saturating_{self.name}", integer=True)
        return super().operator(node, is_first)

    def is_linear(self, node: Node) -> bool:
        counting = sum(bool(v.constant and v.constant.uncounted is not None) for v in node.inputs)
        return self.name == "add" or (self.name, counting) == ("multiply", 1)

    def check(self, node: Node) -> None:
        require(node.output.dtype != "bool", "it works on bool", Cause.DTYPE)
        super().check(node)


class Add(_Arithmetic):
    name = "add"
    second_sign = 1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] + operands[1]

    def _signs(self, other_is_first: bool) -> tuple[int, int]:
        """Those of the main operand and of the other."""
        return (self.second_sign, 1) if other_is_first else (1, self.second_sign)

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        output, (own, sign) = node.output, self._signs(is_first)
        if not _is_modest(node, constant):
            return [_affine(output, own), *super().with_constant(node, sign * constant, False)]
        bias = by_channel(constant, output)
        if bias is not None:
            return [_affine(output, own, sign * bias)]
        return [
            _affine(output, own),
            _add_tensor(output, constant_tensor(constant, output), sign, 0),
        ]

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        own, sign = self._signs(is_first)
        if not _is_modest(node):  # a - b is -(-a + b)
            addition = super().with_tensor(node, other, False)
            return [_affine(node.output, own * sign), *addition, _affine(node.output, sign)]
        added = _add_tensor(node.output, other.tensor, sign * other.scale, other.zero_point)
        return [_affine(node.output, own), added]


def widened_bytes(value: Value) -> tuple[str, int] | None:
    """The type and the zero point, if the value is cast(bytes, int32) or that less a zero point."""
    node, zero_point = value.producer, 0
    if node and isinstance(node.op, Subtract) and (constant := node.inputs[1].constant):
        if constant.values.size != 1 or node.inputs[0].shape != value.shape:
            return None
        node, zero_point = node.inputs[0].producer, constant.values.item()
    if value.dtype != "int32" or not node or not isinstance(node.op, Cast):
        return None
    low, high = BYTE_RANGES.get(node.inputs[0].dtype, (1, 0))
    return (node.inputs[0].dtype, zero_point) if low <= zero_point <= high else None


class Subtract(Add):
    second_sign = -1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] - operands[1]

    def is_view(self, node: Node) -> bool:
        return widened_bytes(node.output) is not None

    def lower(self, node: Node, builder: Builder) -> Stored:
        if (widened := widened_bytes(node.output)) is None:
            return super().lower(node, builder)
        data = builder.read(node.inputs[0])
        return dataclasses.replace(data, zero_point=data.zero_point + widened[1])


class Multiply(_Arithmetic):
    name = "multiply"

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] * operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        if _is_modest(node, constant):
            if (factors := by_channel(constant, node.output)) is not None:
                return [_affine(node.output, factors)]
            if node.output.dtype in FLOATS:
                return [MultiplyTensor(constant_tensor(constant, node.output), 0)]
        return super().with_constant(node, constant, False)

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        if node.output.dtype not in FLOATS:
            return super().with_tensor(node, other, False)
        return [Affine(other.scale), MultiplyTensor(other.tensor, other.zero_point)]


class _OfFloats(Binary):
    def check(self, node: Node) -> None:
        require_float(node.output)
        super().check(node)


class Divide(_OfFloats):
    name = "divide"

    def evaluate(self, *operands: np.ndarray) -> np.ndarray | None:
        return operands[0] / operands[1] if operands[0].dtype.kind == "f" else None

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        # floor(x / 41) must be 1 at 41, and 41 * (1 / 41) is less.
        readers = node.output.consumers
        is_touchy = any(isinstance(n.op, Elementwise) and n.op.jumps(n) for n in readers)
        if is_first or is_touchy or not (np.abs(constant) > 1e-38).all():
            return super().with_constant(node, constant, is_first)
        return Multiply().with_constant(node, 1 / constant, False)


_POWERS: dict[float, list[Step]] = {
    **{power: [Save(), *[MultiplySaved(0)] * (power - 1)] for power in (2, 3, 4)},
    1: [],
    0.5: [Function("sqrt")],
    -0.5: [Function("rsqrt")],
    -1: [CombineConstant(Operator("divide", swapped=True), 1.0)],
}


class Power(_OfFloats):
    name = "power"

    def evaluate(self, *operands: np.ndarray) -> np.ndarray | None:
        return operands[0] ** operands[1] if operands[0].dtype.kind == "f" else None

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        exponent = None if is_first else by_channel(constant, node.output)
        if isinstance(exponent, float) and exponent in _POWERS:
            return _POWERS[exponent]
        return super().with_constant(node, constant, is_first)


@dataclass
class Extreme(Binary):
    """`name` is "minimum" or "maximum"."""

    name: str

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return getattr(np, self.name)(*operands)

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        bound = by_channel(constant, node.output)
        if node.output.dtype in FLOATS and isinstance(bound, float) and np.isfinite(bound):
            return [Clamp(bound, np.inf) if self.name == "maximum" else Clamp(-np.inf, bound)]
        return super().with_constant(node, constant, False)


@dataclass
class Prelu(Elementwise):
    """Takes data, and slopes along `axis`."""

    axis: int

    def _step(self, node: Node) -> Step:
        constant = node.inputs[1].constant
        require(constant, "its slopes are not constants", Cause.NOT_CONSTANT)
        assert constant
        shape = [1] * node.output.rank
        shape[self.axis] = -1
        slopes = constant.real().reshape(shape)
        if np.isfinite(slopes).all() and np.ptp(slopes) == 0:
            return LeakyRelu(float(slopes.flat[0]))
        return combine_constant(Operator("prelu"), slopes, node.output, node.output.dtype)

    def check(self, node: Node) -> None:
        require_float(node.output)
        self._step(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.pointwise(node, node.inputs[0], [self._step(node)])


class _Shift(Binary):
    def check(self, node: Node) -> None:
        dtype = node.output.dtype
        require(dtype in INTEGER_RANGES, f"it works on {dtype}", Cause.DTYPE)
        require(node.inputs[1].constant, "its second operand is not a constant", Cause.NOT_CONSTANT)
        super().check(node)


def _bits(node: Node, constant: np.ndarray) -> np.ndarray | float:
    bits = per_channel(constant, node.output)
    width = 8 if node.output.dtype in BYTE_RANGES else 32
    require(np.min(bits) >= 0 and np.max(bits) < width, "it shifts by more than its type holds")
    return bits


class LeftShift(_Shift):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] << operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        return [_affine(node.output, 2 ** _bits(node, constant))]


class RightShift(_Shift):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] >> operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        bits = _bits(node, constant)
        require(np.ndim(bits) == 0, "its shift differs between channels")
        return [IntegerShift(int(bits))]


@dataclass
class BatchNorm(Op):
    """For inference. Takes data, gamma, beta, the mean and the variance."""

    axis: int
    epsilon: float
    is_elementwise = True

    def _affine(self, node: Node) -> Affine:
        shape = [1] * node.output.rank
        shape[self.axis] = -1
        constants: list[Constant] = [v.constant for v in node.inputs[1:] if v.constant]
        require(len(constants) == 4, "its statistics are not constants", Cause.NOT_CONSTANT)
        gamma, beta, mean, variance = (constant.real().reshape(shape) for constant in constants)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + self.epsilon)
            return Affine(
                *(per_channel(part, node.output) for part in (scale, beta - mean * scale))
            )

    def check(self, node: Node) -> None:
        require_float(node.output)
        self._affine(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.pointwise(node, node.inputs[0], [self._affine(node)])
