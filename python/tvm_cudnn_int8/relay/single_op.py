"""One op as a region of its own, with its weights as an argument."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relay

from .._reasons import Cause
from ..graph import ops
from ..graph.ir.op_graph import Decline
from ..graph.ops.base import require
from ..graph.partition.regions import Region
from ..graph.program import ProgramBuilder
from .convolutions import with_multiplier_merged
from .expr_graph import GraphReader, kind_of
from .recipe import ANY_SIZE, sizes_of
from .translate import translate

OPS = ("nn.conv2d", "nn.conv2d_transpose", "nn.dense", "nn.softmax")
# TVM legalizes each of these to one of those, and corrections for the zero points.
QNN_OPS = ("qnn.conv2d", "qnn.conv2d_transpose", "qnn.dense")


@dataclass(frozen=True)
class SingleOp:
    region: Region
    # For each of the region's inputs: which of the op's it is, and the shape to pass it as.
    arguments: list[tuple[int, Sequence[int | str]]]


def _shapes(name: str, attrs: Any, inputs: Sequence[Any], result: Any) -> list[Sequence[Any]]:
    shapes: list[Sequence[Any]] = [sizes_of(one.shape) for one in inputs]
    known = [*shapes[0][1:], *(size for shape in shapes[1:] for size in shape)]
    require(
        ANY_SIZE not in known,
        "a size other than the batch is not known at compile time",
        Cause.SHAPE,
    )
    if name == "nn.conv2d" and len(shapes[1]) == 4 and "OI" in attrs.kernel_layout:
        channels = sizes_of(result.shape)[(attrs.out_layout or attrs.data_layout).index("C")]
        if shapes[1][attrs.kernel_layout.index("O")] != channels:
            shapes[1] = with_multiplier_merged(shapes[1], str(attrs.kernel_layout))
    return shapes


def single_op(name: str, attrs: Any, inputs: Sequence[Any], result: Any) -> SingleOp:
    """Takes anything that has a shape and a dtype. Raises Decline, with the reason."""
    shapes = _shapes(name, attrs, inputs, result)
    params = [
        relay.var(
            "input", shape=[relay.Any() if s == ANY_SIZE else s for s in shape], dtype=one.dtype
        )
        for shape, one in zip(shapes, inputs, strict=True)
    ]
    function = relay.Function(params, relay.Call(relay.op.get(name), params, attrs))
    function = relay.transform.InferType()(tvm.IRModule.from_expr(function))["main"]
    call, recipe = function.body, translate(function.body)
    if isinstance(recipe.op, ops.Softmax):
        recipe.op = ops.Softmax(recipe.op.axis, is_anchor=True)
    reader = GraphReader()
    reader.add(call, kind_of(call), recipe).is_output = True
    require(len(reader.graph.nodes) == 1, "its weights would have to be rearranged first")
    partition = ProgramBuilder(fusion=True).partition(reader.graph)
    for reason in partition.declined.values():
        raise Decline(*reason)
    (region,) = partition.schedule
    assert isinstance(region, Region)
    indices = [list(function.params).index(value.source) for value in region.inputs]
    return SingleOp(region, [(index, shapes[index]) for index in indices])
