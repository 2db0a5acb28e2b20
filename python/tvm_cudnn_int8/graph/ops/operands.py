"""What ops of several operands share: one flows through the steps, which read the others."""

from __future__ import annotations

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import FLOATS, Pointwise
from ..ir.op_graph import Node, Value, as_hwc
from ..ir.steps import BEYOND_INT32, CombineConstant, CombineTensor, Operator, Step
from ..ir.symbolic.arrays import broadcast_to
from ..ir.tensors import Tensor
from .base import by_channel, require, with_rank_of


def constant_tensor(array: np.ndarray, value: Value, dtype: str | None = None) -> Tensor:
    """For a constant that varies across the image. It has the value's type unless one is given."""
    array = with_rank_of(array, value)
    array = array.transpose(value.order())
    if any(size > 1 for size in array.shape[:-2]):  # the axes of the height broadcast only together
        array = broadcast_to(array, (value.one_image[0], *value.sizes())[:-2] + array.shape[-2:])
    dtype = dtype or value.dtype
    stored = "float32" if dtype in FLOATS else "uint8" if dtype == "bool" else "int32"
    return Tensor(stored, *as_hwc(array.shape), "constant", data=array)


def combine_constant(operator: Operator, array: np.ndarray, output: Value, dtype: str) -> Step:
    if (values := by_channel(array, output)) is not None:
        return CombineConstant(operator, values)
    return CombineTensor(operator, constant_tensor(array, output, dtype))


def combine(operator: Operator, operand: Value, node: Node, builder: Builder) -> Step:
    if operand.constant:
        return combine_constant(operator, operand.constant.real(), node.output, operand.dtype)
    stored = builder.operand(operand, node.output)
    return CombineTensor(operator, stored.tensor, stored.scale, stored.zero_point)


def check_operands(node: Node) -> None:
    for value in node.inputs:
        if value.constant:
            array = value.constant.real()
            fits = value.dtype != "int64" or (np.abs(array) < BEYOND_INT32).all()
            require(fits, "its constant does not fit int32", Cause.LIMIT)
            combine_constant(Operator("replace"), array, node.output, value.dtype)


def main_operand(node: Node, builder: Builder) -> int:
    """The place of the input that is best to flow through the steps. Of equals, it is the last."""
    return max(
        (value.shape == node.output.shape, builder.gain_from_fusing(value), place)
        for place, value in enumerate(node.inputs)
        if not value.constant
    )[-1]


def flow(node: Node, builder: Builder, main: Value, steps: list[Step]) -> Stored:
    """Adds the node's layer. If every operand broadcasts, a copy first spreads the main one."""
    data = builder.operand(main, node.output, whole=True)
    return builder.layer(node, Pointwise(), data, [*data.steps_to_value(), *steps])
