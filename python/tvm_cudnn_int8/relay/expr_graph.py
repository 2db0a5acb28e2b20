"""Reads a Relay expression as an op graph."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import relay

from .._reasons import Cause, Reason
from ..graph import ops
from ..graph.ir.op_graph import Constant, Decline, Node, OpGraph, Value
from ..graph.ops.base import require
from .expressions import operands_of, producers_first
from .recipe import Recipe, shape_of
from .translate import op_name, translate

_NUMPY_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def is_convolution(expr: relay.Expr) -> bool:
    return op_name(expr).startswith(("nn.conv", "qnn.conv"))


def kind_of(expr: relay.Expr) -> str:
    return op_name(expr).removeprefix("nn.")


def name_of(expr: relay.Expr, index: int) -> str:
    """The model's own name, where the importer kept it."""
    source = getattr(expr.span, "source_name", None)
    return str(source.name) if source else f"{kind_of(expr)}_{index}"


def _describe(expr: relay.Expr) -> Value:
    if not isinstance(expr.checked_type, relay.TensorType):
        return Value(None, "something other than a tensor", expr)
    value = Value(shape_of(expr), str(expr.checked_type.dtype), expr)
    if isinstance(expr, relay.Constant) and _NUMPY_TYPE.fullmatch(value.dtype):
        value.constant = Constant(expr.data.numpy())
    return value


class GraphReader:
    """Each node's source is the expression that it is, or is a part of.

    A value between the parts of one expression has no source.
    """

    def __init__(self) -> None:
        self.graph = OpGraph()
        self._values: dict[Any, Value] = {}

    def value_of(self, expr: relay.Expr) -> Value:
        if expr not in self._values:
            self._values[expr] = _describe(expr)
        return self._values[expr]

    def add(self, expr: relay.Expr, name: str, recipe: Recipe) -> Value:
        def add_node(step: Recipe, output: Value | None) -> Value:
            inputs = [read(item) for item in step.inputs]
            shape = inputs[0].shape if step.shape is None and inputs else tuple(step.shape or ())
            output = output or Value(shape, step.dtype)
            self.graph.add(Node(name, kind_of(expr), step.op, inputs, output, expr))
            return output

        def read(item: Any) -> Value:
            if isinstance(item, np.ndarray | np.generic):
                return Value(item.shape, str(item.dtype), constant=Constant(np.asarray(item)))
            if isinstance(item, Recipe) and item not in self._values:
                self._values[item] = add_node(item, None)
            return self.value_of(item)

        return add_node(recipe, self.value_of(expr))


def _recipe_of(expr: relay.Expr, refusal: Reason | None) -> Recipe:
    try:
        if not op_name(expr):
            return Recipe(ops.Opaque(None), operands_of(expr))
        if refusal:
            raise Decline(*refusal)
        types = [one.checked_type for one in (expr, *operands_of(expr))]
        require(
            not any(map(relay.ty.is_dynamic, types)),
            "a size is not known at compile time",
            Cause.SHAPE,
        )
        return translate(expr)
    except Decline as why:
        return Recipe(ops.Opaque(why.reason, is_convolution(expr)), operands_of(expr))


def read_body(body: relay.Expr, refusals: Mapping[relay.Expr, Reason]) -> OpGraph:
    """`refusals` gives the reason for each expression that must be left to TVM."""
    recipes: dict[relay.Expr, Recipe] = {}

    def inputs_of(expr: relay.Expr) -> list[relay.Expr]:
        if isinstance(expr, relay.Var | relay.Constant):
            return []
        recipes[expr] = _recipe_of(expr, refusals.get(expr))
        return recipes[expr].expressions()

    reader = GraphReader()
    for index, expr in enumerate(producers_first(body, inputs_of)):
        if expr in recipes:
            reader.add(expr, name_of(expr, index), recipes[expr])
    reader.value_of(body).is_output = True
    return reader.graph
