"""Lets an op lower itself as a formula of other ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Stored, constant_tensor
from ..ir.layers import Move
from ..ir.op_graph import NHWC, Constant, Images, Node, Op, Value
from ..ir.steps import Step
from .elementwise import Cast


def _constant(array: np.ndarray) -> Value:
    dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
    return Value(array.shape, dtype, constant=Constant(array))


class Formula:
    """Its terms have the shape of one image, and belong to no graph. Most are float32."""

    def __init__(self, node: Node, builder: Builder) -> None:
        self._node, self._builder = node, builder

    def term(self, shape: Sequence[int], layout: str | None = None) -> Node:
        """The node of a term that the caller will store."""
        value = Value(tuple(shape), "float32", layout=layout or self._node.output.layout)
        value.images = Images(1, 0, shape[0], shape[0])
        return Node(self._node.name, self._node.kind, self._node.op, [], value)

    def _for_each_image(self, constant: Constant, dtype: str) -> Value:
        array = self._node.output.one_image_of(constant.real()).astype(dtype)
        node, part = self.term(array.shape), constant_tensor(array)
        node.output.dtype = dtype
        stored = self._builder.arrange(node, Stored(part.tensor, NHWC), Move((part,)))
        self._builder.store(node.output, stored)
        return node.output

    def given(self, value: Value, dtype: str = "float32") -> Value:
        """A constant has the rank of the node's output, and its images where that has them."""
        if value.constant:
            return self._for_each_image(value.constant, dtype)
        stored = self._builder.read(value)
        term = self.term(value.one_image, stored.layout).output
        term.dtype = dtype
        self._builder.store(term, stored)
        return term

    def stepped(self, operand: Value, steps: Sequence[Step], dtype: str) -> Value:
        node = self.term(operand.one_image, operand.layout)
        node.output.dtype = dtype
        self._builder.store(node.output, self._builder.pointwise(node, operand, steps))
        return node.output

    def apply(
        self,
        op: Op,
        *operands: Value | np.ndarray,
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
        layout: str | None = None,
    ) -> Value:
        """The result has the first operand's shape, type and layout, unless others are given."""
        inputs = [x if isinstance(x, Value) else _constant(x) for x in operands]
        node = self.term(shape or inputs[0].one_image, layout or inputs[0].layout)
        node.op, node.inputs, node.output.dtype = op, inputs, dtype or inputs[0].dtype
        self._builder.store(node.output, op.lower(node, self._builder))
        return node.output

    def result(self, term: Value) -> Stored:
        """The node's output, which has the term's elements in their order."""
        data, move = self._builder.elements(self.apply(Cast(), term, dtype=self._node.output.dtype))
        shape = self._node.output.one_image
        return self._builder.arrange(self._node, data, move.map(lambda at: at.reshape(shape)))
