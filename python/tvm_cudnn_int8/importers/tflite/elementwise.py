"""Arithmetic, activations, comparisons and changes of type."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .builder import Builder, real_type
from .operands import Converters, clip, finish, in_one_layout
from .schema import Operator


class _Formula:
    """Emits nodes whose operands may be numbers."""

    def __init__(self, graph: Builder, op: Operator) -> None:
        self.graph, self.options, self.dtype = graph, op.options, real_type(op.inputs[0])

    def __call__(self, kind: str, *operands: str | float, **attributes: Any) -> str:
        names = (x if isinstance(x, str) else self.graph.constant(x, self.dtype) for x in operands)
        return self.graph.emit(kind, *names, **attributes)


def _gelu(f: _Formula, x: str) -> str:
    if f.options.Approximate():
        cubic = f("Add", x, f("Mul", f("Mul", f("Mul", x, x), x), 0.044715))
        gate = f("Tanh", f("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = f("Erf", f("Mul", x, math.sqrt(0.5)))
    return f("Mul", x, f("Mul", f("Add", gate, 1), 0.5))


def _floor_div(f: _Formula, x: str, y: str) -> str:
    if "float" in f.dtype:
        return f("Floor", f("Div", x, y))
    return f("Div", f("Sub", x, f("Mod", x, y)), y)


def _floor_mod(f: _Formula, x: str, y: str) -> str:
    if "float" not in f.dtype:
        return f("Mod", x, y)
    rest = f("Mod", x, y, fmod=1)
    return f("Where", f("Less", f("Mul", rest, f("Sign", y)), 0), f("Add", rest, y), rest)


def _square(f: _Formula, x: str) -> str:
    return f("Mul", x, x)


def _by_formula(formula: Callable[..., str], graph: Builder, op: Operator) -> None:
    operands, planar = in_one_layout(graph, op)
    finish(graph, op, formula(_Formula(graph, op), *operands), planar)


def _one_node(kind: str, f: _Formula, *operands: str) -> str:
    return f(kind, *operands)


def _cast(graph: Builder, op: Operator) -> None:
    """It takes no notice of scales."""
    (value,), planar = in_one_layout(graph, op)
    plain = dataclasses.replace(op.outputs[0], scales=np.zeros(0))
    if plain.dtype == "bool":
        f = _Formula(graph, op)
        value = value if f.dtype == "bool" else f("Not", f("Equal", value, 0))
    graph.write(plain, graph.cast(value, plain.dtype), planar)
    graph.alias(op.outputs[0], plain)


def _requantize(graph: Builder, op: Operator) -> None:
    (value,), planar = in_one_layout(graph, op)
    if any("int" in real_type(tensor) for tensor in (*op.inputs, *op.outputs)):
        raise ValueError("its integers have no scale")
    graph.write(op.outputs[0], graph.cast(value, real_type(op.outputs[0])), planar)


def _select(graph: Builder, op: Operator) -> None:
    """Unlike SELECT_V2, it lines up a vector of conditions with the first axis."""
    condition, first, second = map(graph.read, op.inputs)
    if op.inputs[0].rank == 1 < op.inputs[1].rank:
        condition = graph.emit("Unsqueeze", condition, graph.constant(range(1, op.inputs[1].rank)))
    graph.write(op.outputs[0], graph.emit("Where", condition, first, second))


_SAME_NAME = (
    *("Abs", "Add", "Ceil", "Cos", "Div", "Elu", "Equal", "Exp", "Floor", "Greater", "Less", "Log"),
    *("Mul", "Neg", "Pow", "PRelu", "Relu", "Round", "Sign", "Sin", "Sqrt", "Sub", "Tanh"),
)
_ONE_NODE = {
    **{name.upper(): name for name in _SAME_NAME},
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "SELECT_V2": "Where",
}
_FORMULAS: dict[str, Callable[..., str]] = {
    **{kind: partial(_one_node, name) for kind, name in _ONE_NODE.items()},
    "ADD_N": lambda f, *terms: functools.reduce(partial(f, "Add"), terms),
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "GELU": _gelu,
    "LEAKY_RELU": lambda f, x: f("LeakyRelu", x, alpha=float(f.options.Alpha())),
    "NOT_EQUAL": lambda f, x, y: f("Not", f("Equal", x, y)),
    "RELU6": lambda f, x: clip(f.graph, x, 0, 6),
    "RELU_0_TO_1": lambda f, x: clip(f.graph, x, 0, 1),
    "RELU_N1_TO_1": lambda f, x: clip(f.graph, x, -1, 1),
    "RSQRT": lambda f, x: f("Div", 1, f("Sqrt", x)),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda f, x, y: _square(f, f("Sub", x, y)),
}
CONVERTERS: Converters = {
    **{kind: partial(_by_formula, formula) for kind, formula in _FORMULAS.items()},
    "CAST": _cast,
    "DEQUANTIZE": _requantize,
    "QUANTIZE": _requantize,
    "SELECT": _select,
}
