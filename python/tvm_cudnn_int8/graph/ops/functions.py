"""The functions of mathematics, and the activations that are one of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import steps
from ..ir.functions import FUNCTIONS, JUMPING
from ..ir.layers import FLOATS
from ..ir.op_graph import Node
from ..ir.steps import CombineSaved, IntegerAffine, IntegerClamp, Operator, Save, Step
from .base import require, require_float
from .elementwise import Elementwise, wrap_to

_OF_INTEGERS: dict[str, list[Step]] = {
    "abs": [Save(), IntegerAffine(-1), CombineSaved(Operator("maximum", integer=True))],
    "sign": [IntegerClamp(-1, 1)],
    **{name: [] for name in ("floor", "ceil", "round_even")},
}


@dataclass
class Function(Elementwise):
    """`name` is one of FUNCTIONS."""

    name: str

    def jumps(self, node: Node) -> bool:
        return self.name in JUMPING

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.name](operands[0].astype(np.float64))

    def check(self, node: Node) -> None:
        if self.name not in _OF_INTEGERS or node.output.dtype == "bool":
            require_float(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        dtype = node.output.dtype
        work = [steps.Function(self.name)] if dtype in FLOATS else _OF_INTEGERS[self.name]
        return builder.pointwise(node, node.inputs[0], [*work, *wrap_to(dtype)])


class Negative(Elementwise):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return -operands[0]

    def check(self, node: Node) -> None:
        require(node.output.dtype != "bool", "it works on bool", Cause.DTYPE)

    def lower(self, node: Node, builder: Builder) -> Stored:
        dtype = node.output.dtype
        # Adding -0 keeps the sign of a zero.
        negation = steps.Affine(-1.0, -0.0) if dtype in FLOATS else IntegerAffine(-1)
        return builder.pointwise(node, node.inputs[0], [negation, *wrap_to(dtype)])


class Square(Elementwise):
    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.square(operands[0])

    def check(self, node: Node) -> None:
        require_float(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.pointwise(node, node.inputs[0], [Save(), steps.MultiplySaved(0)])


@dataclass
class Softplus(Elementwise):
    """log(1 + exp(beta * x)) / beta."""

    beta: float = 1.0

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return FUNCTIONS["softplus"](operands[0].astype(np.float64) * self.beta) / self.beta

    def check(self, node: Node) -> None:
        require_float(node.output)
        require(1e-30 < abs(self.beta) < 1e30, "its beta is out of range")

    def lower(self, node: Node, builder: Builder) -> Stored:
        work = steps.Affine(self.beta), steps.Function("softplus"), steps.Affine(1 / self.beta)
        return builder.pointwise(node, node.inputs[0], work)
