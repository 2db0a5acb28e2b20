"""Decides, node by node, what the engine can run."""

from __future__ import annotations

from ..._reasons import Cause
from ..ir.layers import FLOATS, INTEGER_RANGES
from ..ir.op_graph import Node, Value
from ..ops.base import Opaque, require, require_size


def _check_tensor(value: Value) -> None:
    require(
        value.dtype in (*INTEGER_RANGES, *FLOATS), f"it has a tensor of {value.dtype}", Cause.DTYPE
    )
    require(value.rank >= 2, "it has a tensor with no known axes besides the batch")
    assert value.shape
    require(
        all(isinstance(size, int) for size in value.shape[1:]),
        "a size other than the batch is not known at compile time",
        Cause.SHAPE,
    )
    require(0 not in value.shape, "it has an empty tensor")
    require_size(*value.hwc())


def check_node(node: Node) -> None:
    """Raises Decline, with the reason, unless the node can be lowered."""
    if not isinstance(node.op, Opaque):
        require(node.activations(), "all its inputs are constants")
        require(node.op.is_elementwise or not node.inputs[0].constant, "its input is a constant")
        for value in (*node.op.reads(node), node.output):
            _check_tensor(value)
        for value in node.op.reads(node):
            require(value.batch == node.output.batch, "it changes the batch axis", Cause.BATCH_AXIS)
    node.op.check(node)
