"""Decides, node by node, what the engine can run."""

from __future__ import annotations

from ..._reasons import Cause
from ..ir.layers import FLOATS, INTEGER_RANGES
from ..ir.op_graph import Node, Value
from ..ops.base import Opaque, require, require_size
from .batches import locate_images


def _check_type(value: Value) -> None:
    require(
        value.dtype in (*INTEGER_RANGES, *FLOATS, "bool", "int64"),
        f"it has a tensor of {value.dtype}",
        Cause.DTYPE,
    )
    require(value.shape, "it has a tensor with no known axes")


def _check_sizes(value: Value) -> None:
    assert value.shape
    require(
        all(axis == value.batch_axis for axis, n in enumerate(value.shape) if isinstance(n, str)),
        "a size other than the batch is not known at compile time",
        Cause.SHAPE,
    )
    require(0 not in value.shape, "it has an empty tensor")
    require_size(*value.hwc())


def check_node(node: Node) -> None:
    """Raises Decline, with the reason, unless the node can be lowered. Sets its output's images."""
    if not isinstance(node.op, Opaque):
        reads = node.op.reads(node)
        require(node.activations(), "all its inputs are constants")
        require(not any(value.constant for value in reads), "its input is a constant")
        for value in (*reads, node.output):
            _check_type(value)
        for value in reads:
            _check_sizes(value)
        node.output.images = locate_images(node)
        _check_sizes(node.output)
    node.op.check(node)
