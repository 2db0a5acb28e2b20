"""Ops of two operands, which broadcast. Integers wrap."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES, FLOATS
from ..ir.op_graph import Constant, Node, Op, Value, as_hwc
from ..ir.steps import (
    AddTensor,
    Affine,
    IntegerAddTensor,
    IntegerAffine,
    IntegerShift,
    MultiplyTensor,
    Step,
    wrapped,
)
from ..ir.tensors import Tensor
from .base import by_channel, per_channel, require, require_float, with_rank_of
from .elementwise import Cast, Elementwise, wrap_to


def _constant_tensor(array: np.ndarray, value: Value) -> Tensor:
    """For a constant that varies across the image."""
    array = with_rank_of(array, value)
    array = array.transpose(value.order())
    if max(array.shape[:-2], default=1) > 1:  # the axes of the height broadcast only together
        array = np.broadcast_to(array, (value.one_image[0], *value.sizes())[:-2] + array.shape[-2:])
    dtype = "float32" if value.dtype in FLOATS else "int32"
    return Tensor(dtype, *as_hwc(array.shape), "constant", data=array)


def _affine(value: Value, scale: np.ndarray | float = 1, bias: np.ndarray | float = 0) -> Step:
    if value.dtype in FLOATS:
        return Affine(scale, bias)
    return IntegerAffine(wrapped(scale), wrapped(bias))


def _add_tensor(value: Value, tensor: Tensor, scale: float, zero_point: int) -> Step:
    if value.dtype in FLOATS:
        return AddTensor(tensor, float(scale), zero_point)
    return IntegerAddTensor(tensor, int(scale), zero_point)


class _Binary(Elementwise):
    """One operand has the output's shape and flows through the steps, which read the other."""

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        raise NotImplementedError

    def check_tensors(self, node: Node) -> None:
        require(False, "its second operand is not a constant", Cause.NOT_CONSTANT)

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        raise NotImplementedError

    def _constant_steps(self, node: Node) -> list[Step]:
        first, second = (value.constant for value in node.inputs)
        constant = first or second
        assert constant
        return self.with_constant(node, constant.real(), first is not None)

    def check(self, node: Node) -> None:
        output, tensors = node.output, node.activations()
        require(
            any(value.shape == output.shape for value in tensors),
            "no tensor among its operands has the result's shape",
        )
        if len(tensors) == 1:
            self._constant_steps(node)
            return
        self.check_tensors(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        if len(node.activations()) == 1:
            main, steps = node.activations()[0], self._constant_steps(node)
        else:
            other, main = sorted(
                node.inputs,
                key=lambda v: (v.shape == node.output.shape, builder.gain_from_fusing(v)),
            )
            stored = builder.operand(other, node.output)
            steps = self.with_tensor(node, stored, other is node.inputs[0])
        return builder.pointwise(node, main, [*steps, *wrap_to(node.output.dtype)])


class Add(_Binary):
    second_sign = 1

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] + operands[1]

    def _signs(self, other_is_first: bool) -> tuple[int, int]:
        """Those of the main operand and of the other."""
        return (self.second_sign, 1) if other_is_first else (1, self.second_sign)

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        output, (own, sign) = node.output, self._signs(is_first)
        bias = by_channel(constant, output)
        if bias is not None:
            return [_affine(output, own, sign * bias)]
        return [
            _affine(output, own),
            _add_tensor(output, _constant_tensor(constant, output), sign, 0),
        ]

    def check_tensors(self, node: Node) -> None:
        pass

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        own, sign = self._signs(is_first)
        addition = _add_tensor(node.output, other.tensor, sign * other.scale, other.zero_point)
        return [_affine(node.output, own), addition]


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


class Multiply(_Binary):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] * operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        if node.output.dtype in FLOATS and by_channel(constant, node.output) is None:
            return [MultiplyTensor(_constant_tensor(constant, node.output), 0)]
        return [_affine(node.output, per_channel(constant, node.output))]

    def check_tensors(self, node: Node) -> None:
        require(node.output.dtype in FLOATS, "it multiplies two tensors of integers")

    def with_tensor(self, node: Node, other: Stored, is_first: bool) -> list[Step]:
        return [Affine(other.scale), MultiplyTensor(other.tensor, other.zero_point)]


class Divide(_Binary):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray | None:
        return operands[0] / operands[1] if operands[0].dtype.kind == "f" else None

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        require_float(node.output)
        require(not is_first, "its second operand is not a constant", Cause.NOT_CONSTANT)
        require((np.abs(constant) > 1e-38).all(), "it divides by zero")
        return Multiply().with_constant(node, 1 / constant, False)


def _bits(node: Node, constant: np.ndarray, is_first: bool) -> np.ndarray | float:
    require(not is_first, "its second operand is not a constant", Cause.NOT_CONSTANT)
    bits = per_channel(constant, node.output)
    width = 8 if node.output.dtype in BYTE_RANGES else 32
    require(np.min(bits) >= 0 and np.max(bits) < width, "it shifts by more than its type holds")
    return bits


class LeftShift(_Binary):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] << operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        return [_affine(node.output, 2 ** _bits(node, constant, is_first))]


class RightShift(_Binary):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] >> operands[1]

    def with_constant(self, node: Node, constant: np.ndarray, is_first: bool) -> list[Step]:
        bits = _bits(node, constant, is_first)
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
