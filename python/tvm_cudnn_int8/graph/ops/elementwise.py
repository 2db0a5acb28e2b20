"""Functions of one tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import steps
from ..ir.layers import BYTE_RANGES, FLOATS, INTEGER_RANGES, Move, Part, Pointwise
from ..ir.op_graph import NHWC, Constant, Node, Op
from ..ir.steps import BEYOND_INT32, Operator
from ..ir.symbolic.arrays import as_array
from .base import require, require_float

# Divides an int64 by whether it fitted, so that one that did not cannot pass for 2.1e9.
_INFINITE_IF_BEYOND: list[steps.Step] = [
    steps.Save(),
    steps.Function("abs"),
    steps.CombineConstant(Operator("less"), 2.0**31),
    steps.CombineSaved(Operator("divide", swapped=True)),
]


def wrap_to(dtype: str) -> list[steps.Step]:
    """What takes an int32 into an integer type."""
    return [steps.Wrap(BYTE_RANGES[dtype][0])] if dtype in BYTE_RANGES else []


class Elementwise(Op):
    is_elementwise = True

    def jumps(self, node: Node) -> bool:
        """Whether the slightest error in an input can change the result by a whole unit."""
        return False

    def evaluate(self, *operands: np.ndarray) -> np.ndarray | None:
        """For constants, which come in their own types."""
        return None

    def fold(self, node: Node) -> Constant | None:
        operands = [
            c.values if c.scale is None else c.real().astype(np.float32)
            for c in (value.constant for value in node.inputs)
            if c
        ]
        with np.errstate(all="ignore"):
            result = self.evaluate(*operands)
            if result is None or node.output.dtype not in np.sctypeDict:
                return None
            return Constant(as_array(result).astype(node.output.dtype))


class Identity(Elementwise):
    keeps_quantization = True

    def fold(self, node: Node) -> Constant | None:
        return node.inputs[0].constant

    def is_view(self, node: Node) -> bool:
        return True

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.read(node.inputs[0])


class Cast(Elementwise):
    """Integers wrap, and floats lose their fraction."""

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0]

    def jumps(self, node: Node) -> bool:
        return node.output.dtype not in FLOATS

    def natural_layout(self, node: Node) -> str | None:
        data = node.inputs[0]
        is_photo = data.dtype == "uint8" and data.rank == 4 and (data.shape or ())[3:] == (3,)
        return NHWC if is_photo else None

    def check(self, node: Node) -> None:
        wraps = node.inputs[0].dtype == "int64" and node.output.dtype in BYTE_RANGES
        require(not wraps, "it takes the low bits of an int64", Cause.DTYPE)

    def is_view(self, node: Node) -> bool:
        source, result = node.inputs[0].dtype, node.output.dtype
        if source in (*BYTE_RANGES, "bool"):
            return result in (source, "int32", "int64", "float32")
        widens = ("float16", "float32"), ("int32", "int64")
        return result == source or (source, result) in widens

    def _steps(self, source: str, result: str) -> list[steps.Step]:
        if result == "bool":
            return [steps.CombineConstant(Operator("not_equal", integer=source not in FLOATS), 0)]
        if result in FLOATS:
            return _INFINITE_IF_BEYOND if source == "int64" else []
        if source not in FLOATS:
            return wrap_to(result)
        limit = [steps.NARROWING] if result == "int64" else []
        return [steps.Truncate(), *limit, *wrap_to(result)]

    def lower(self, node: Node, builder: Builder) -> Stored:
        value = node.inputs[0]
        if self.is_view(node):
            return builder.read(value)
        if value.dtype == "int64" and node.output.dtype in FLOATS:
            data, move = builder.elements(value)
            narrowing = builder.writer(move.parts[0].tensor)
            if len(move.parts) == 1 and narrowing and narrowing.input.dtype == "int64":
                # From the caller's own values, which need not fit int32.
                port, result = (
                    data.held_in(narrowing.input),
                    narrowing.input.like(node.output.dtype),
                )
                floats = builder.compute(node.name, Pointwise(), port, result)
                part = Part(floats.tensor, move.parts[0].places)
                return builder.arrange(node, floats, Move((part,), move.fill))
        return builder.pointwise(node, value, self._steps(value.dtype, node.output.dtype))


@dataclass
class Clip(Elementwise):
    low: float
    high: float

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.clip(operands[0].astype(np.float64), self.low, self.high)

    def check(self, node: Node) -> None:
        require(node.output.dtype != "bool", "it works on bool", Cause.DTYPE)
        if node.output.dtype == "int64":
            fits = self.low < BEYOND_INT32 and self.high > -BEYOND_INT32
            require(fits, "its bound does not fit int32", Cause.LIMIT)
        limits = (np.finfo if node.output.dtype in FLOATS else np.iinfo)(node.output.dtype)
        least, most = float(limits.min), float(limits.max)
        require(self.low <= min(self.high, most) and self.high >= least, "its range is empty")

    def lower(self, node: Node, builder: Builder) -> Stored:
        value = node.inputs[0]
        if value.dtype in FLOATS:
            with np.errstate(over="ignore"):
                bounds = np.array([self.low, self.high], np.float16).tolist()
            bounds = bounds if value.dtype == "float16" else [self.low, self.high]
            return builder.pointwise(node, value, [steps.Clamp(*map(float, bounds))])
        least, most = INTEGER_RANGES.get(value.dtype, (-BEYOND_INT32, BEYOND_INT32))
        low, high = int(max(self.low, least)), int(min(self.high, most))
        if value.dtype not in BYTE_RANGES:
            return builder.pointwise(node, value, [steps.IntegerClamp(low, high)])
        # Bytes stay as they are stored, which may be shifted to the other type.
        data = builder.read(value)
        clamp = steps.IntegerClamp(low + data.zero_point, high + data.zero_point)
        return data.held_in(
            builder.layer(node, Pointwise(), data, [clamp], data.tensor.dtype).tensor
        )


class _FloatFunction(Elementwise):
    def as_steps(self) -> list[steps.Step]:
        raise NotImplementedError

    def check(self, node: Node) -> None:
        require_float(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.pointwise(node, node.inputs[0], self.as_steps())


class RoundAway(_FloatFunction):
    """To the nearest integer, ties away from zero."""

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.trunc(operands[0].astype(np.float64) + np.copysign(0.5, operands[0]))

    def as_steps(self) -> list[steps.Step]:
        return [steps.RoundAway()]


class Truncate(_FloatFunction):
    def jumps(self, node: Node) -> bool:
        return True

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.trunc(operands[0])

    def as_steps(self) -> list[steps.Step]:
        return [steps.Truncate()]


class Sigmoid(_FloatFunction):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-operands[0].astype(np.float64)))

    def as_steps(self) -> list[steps.Step]:
        return [steps.Sigmoid()]


class Tanh(_FloatFunction):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.tanh(operands[0].astype(np.float64))

    def as_steps(self) -> list[steps.Step]:
        return [steps.Tanh()]


class Silu(_FloatFunction):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] * Sigmoid().evaluate(*operands)

    def as_steps(self) -> list[steps.Step]:
        return [steps.Save(), steps.Sigmoid(), steps.MultiplySaved(0)]


@dataclass
class LeakyRelu(_FloatFunction):
    slope: float

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.where(operands[0] < 0, operands[0] * self.slope, operands[0])

    def check(self, node: Node) -> None:
        super().check(node)
        require(math.isfinite(self.slope), "its slope is not finite")

    def as_steps(self) -> list[steps.Step]:
        return [steps.LeakyRelu(float(self.slope))]
