"""Comparisons, the logic of their results, and selection by them. A bool is 0 or 1."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import steps
from ..ir.functions import OPERATORS
from ..ir.layers import FLOATS
from ..ir.op_graph import Node
from ..ir.steps import CombineConstant, CombineSaved, Operator, Save, Step
from .arithmetic import Binary
from .base import require, require_float
from .elementwise import Elementwise, wrap_to
from .operands import check_operands, combine, flow, main_operand

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}


@dataclass
class Compare(Binary):
    """`name` is numpy's, such as "less_equal"."""

    name: str

    def jumps(self, node: Node) -> bool:
        return True

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return getattr(np, self.name)(*operands)

    def operator(self, node: Node, is_first: bool) -> Operator:
        swapped = is_first != (self.name in _MIRRORED)
        name = _MIRRORED.get(self.name, self.name)
        return Operator(name, swapped, node.inputs[0].dtype not in FLOATS)


@dataclass
class Bitwise(Binary):
    """`name` is "bitwise_and", "bitwise_or" or "bitwise_xor". A logical op takes only bools."""

    name: str
    is_logical: bool = False

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return OPERATORS[self.name](*(x != 0 if self.is_logical else x for x in operands))

    def check(self, node: Node) -> None:
        dtype = node.inputs[0].dtype
        allowed = ("bool",) if self.is_logical else ("bool", "int8", "uint8", "int32")
        require(dtype in allowed, f"it works on {dtype}", Cause.DTYPE)
        check_operands(node)


@dataclass
class Not(Elementwise):
    """Of each bit, unless it is logical."""

    is_logical: bool = True

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] == 0 if self.is_logical else ~operands[0]

    def check(self, node: Node) -> None:
        dtype = node.inputs[0].dtype
        allowed = ("bool",) if self.is_logical else ("bool", "int8", "uint8", "int32")
        require(dtype in allowed, f"it works on {dtype}", Cause.DTYPE)

    def lower(self, node: Node, builder: Builder) -> Stored:
        dtype = node.output.dtype
        flip = steps.IntegerAffine(-1, 1 if dtype == "bool" else -1)
        return builder.pointwise(node, node.inputs[0], [flip, *wrap_to(dtype)])


_CLASSES: dict[str, list[Step]] = {
    "isnan": [Save(), CombineSaved(Operator("not_equal"))],
    "isinf": [steps.Function("abs"), CombineConstant(Operator("equal"), np.inf)],
    "isfinite": [steps.Function("abs"), CombineConstant(Operator("less"), np.inf)],
}


@dataclass
class Classify(Elementwise):
    """`name` is "isnan", "isinf" or "isfinite"."""

    name: str

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return getattr(np, self.name)(operands[0])

    def check(self, node: Node) -> None:
        require_float(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        return builder.pointwise(node, node.inputs[0], _CLASSES[self.name])


class Where(Elementwise):
    """Takes a condition, the value where it holds, and the value elsewhere."""

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.where(*operands)

    def check(self, node: Node) -> None:
        require(node.inputs[0].dtype == "bool", "its condition is not bool", Cause.DTYPE)
        check_operands(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        condition, *branches = node.inputs
        place = main_operand(node, builder)
        replace = Operator("replace", integer=node.output.dtype not in FLOATS)
        if place == 0:
            work = [Save(1), combine(replace, branches[0], node, builder)]
        else:
            load = combine(Operator("replace"), condition, node, builder)
            work = [Save(0), load, Save(1), CombineSaved(replace, 0)]
        select = dataclasses.replace(replace, name="select", swapped=place == 2, condition=1)
        work.append(combine(select, branches[place != 2], node, builder))
        return flow(node, builder, node.inputs[place], work)
