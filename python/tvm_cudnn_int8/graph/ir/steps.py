"""What an epilogue is made of. Each step replaces v, the value of one element.

docs/program-format.md defines them, under their names in snake case.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from .tensors import Tensor

MAX_STEPS = 24
REGISTERS = 6
# An int64 is held in an int32. This and its negative stand for all that do not fit.
BEYOND_INT32 = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Affine:
    """v * scale + bias. Each is a scalar or one value a channel, in float64 until it is saved."""

    scale: np.ndarray | float = 1.0
    bias: np.ndarray | float = 0.0


@dataclass(frozen=True)
class AddTensor:
    """v + (tensor - zero_point) * scale."""

    tensor: Tensor
    scale: float
    zero_point: int


@dataclass(frozen=True)
class MultiplyTensor:
    """v * (tensor - zero_point)."""

    tensor: Tensor
    zero_point: int


@dataclass(frozen=True)
class Clamp:
    low: float
    high: float


@dataclass(frozen=True)
class Round:
    """To the nearest integer from low to high, ties to even."""

    low: int
    high: int


@dataclass(frozen=True)
class LeakyRelu:
    scale: float


@dataclass(frozen=True)
class Sigmoid:
    pass


@dataclass(frozen=True)
class Tanh:
    pass


@dataclass(frozen=True)
class RoundAway:
    """To the nearest integer, ties away from zero."""


@dataclass(frozen=True)
class Truncate:
    pass


@dataclass(frozen=True)
class RoundFloat16:
    pass


@dataclass(frozen=True)
class Save:
    """Keeps v for later steps."""

    register: int = 0


@dataclass(frozen=True)
class MultiplySaved:
    """v * (saved - zero_point)."""

    zero_point: int
    register: int = 0


@dataclass(frozen=True)
class Function:
    """One of functions.FUNCTIONS."""

    name: str


@dataclass(frozen=True)
class Operator:
    """Of a and b, which are v and an operand, or the other way round if they are swapped."""

    name: str
    swapped: bool = False
    integer: bool = False  # it works in int32, and not in float32
    condition: int | None = None  # "select" gives a where this register is not 0, and else b


@dataclass(frozen=True, eq=False)
class CombineConstant:
    """With a scalar, or one value a channel."""

    operator: Operator
    constant: np.ndarray | float


@dataclass(frozen=True)
class CombineTensor:
    """With (tensor - zero_point) * scale."""

    operator: Operator
    tensor: Tensor
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True)
class CombineSaved:
    """With (saved - zero_point) * scale."""

    operator: Operator
    register: int = 0
    scale: float = 1.0
    zero_point: int = 0

    @property
    def restores(self) -> bool:
        return (self.operator.name, self.scale, self.zero_point) == ("replace", 1, 0)


@dataclass(frozen=True, eq=False)
class IntegerAffine:
    """v * scale + bias in int32, which wraps. Each is a scalar or one value a channel."""

    scale: np.ndarray | int = 1
    bias: np.ndarray | int = 0


@dataclass(frozen=True)
class IntegerAddTensor:
    """v + (tensor - zero_point) * scale in int32."""

    tensor: Tensor
    scale: int
    zero_point: int


@dataclass(frozen=True)
class IntegerShift:
    """To the right, keeping the sign."""

    bits: int


@dataclass(frozen=True)
class IntegerClamp:
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class IntegerLookup:
    """The entry of an int8 or uint8 table for v, from low to high. Only the last pass makes it."""

    low: int
    high: int
    table: np.ndarray


@dataclass(frozen=True)
class Wrap:
    """Into the 256 integers from `low` on, as a cast to a byte does. It is saved as other steps."""

    low: int

    def spelled_out(self) -> list[Step]:
        middle = self.low + 128
        steps: list[Step] = [IntegerAffine(2**24, wrapped(-middle * 2**24)), IntegerShift(24)]
        return [*steps, IntegerAffine(bias=middle)] if middle else steps


NARROWING = IntegerClamp(-BEYOND_INT32, BEYOND_INT32)

TensorStep = AddTensor | MultiplyTensor | IntegerAddTensor | CombineTensor
CombineStep = CombineConstant | CombineTensor | CombineSaved
IntegerStep = IntegerAffine | IntegerAddTensor | IntegerShift | IntegerClamp | IntegerLookup | Wrap
Step = (
    TensorStep
    | Affine
    | Clamp
    | Round
    | LeakyRelu
    | Sigmoid
    | Tanh
    | RoundAway
    | Truncate
    | RoundFloat16
    | Save
    | MultiplySaved
    | Function
    | CombineConstant
    | CombineSaved
    | IntegerAffine
    | IntegerShift
    | IntegerClamp
    | IntegerLookup
    | Wrap
)


def require_kinds(name: str, listed: Iterable[type], wanted: Iterable[type]) -> None:
    """Stops the import if a table or a union leaves a kind of step or layer out."""
    if missing := set(wanted) - set(listed):
        raise TypeError(f"{name} lacks {', '.join(sorted(kind.__name__ for kind in missing))}")


# A tensor that no pass knows to be read would be dropped, or overwritten too early.
require_kinds(
    "TensorStep",
    get_args(TensorStep),
    (
        kind
        for kind in get_args(Step)
        if any("Tensor" in str(f.type) for f in dataclasses.fields(kind))
    ),
)


def wrapped(integers: np.ndarray | float) -> np.ndarray | int:
    """Into int32's range, and still wide enough to be multiplied."""
    narrow = np.asarray(integers).astype(np.int64).astype(np.int32)
    return narrow.astype(np.int64) if narrow.ndim else int(narrow)


def map_channels(step: Step, change: Callable[[np.ndarray], Any]) -> Step:
    """The step for other channels: each of its arrays by channel goes through `change`."""
    arrays = {name: v for name, v in vars(step).items() if isinstance(v, np.ndarray) and v.ndim}
    return dataclasses.replace(step, **{name: change(v) for name, v in arrays.items()})


def spelled_out(steps: Iterable[Step]) -> list[Step]:
    """Only steps that the format has."""
    return [part for s in steps for part in (s.spelled_out() if isinstance(s, Wrap) else [s])]


def fits_one_layer(steps: Iterable[Step]) -> bool:
    steps = spelled_out(steps)
    registers = (step.register for step in steps if isinstance(step, Save))
    return len(steps) <= MAX_STEPS and max(registers, default=0) < REGISTERS


def fingerprint(step: Step) -> Hashable:
    """Equal for steps that do the same."""
    fields = (v.tobytes() if isinstance(v, np.ndarray) else v for v in vars(step).values())
    return type(step).__name__, *fields
