"""Turns a region's nodes into layers, about one each. Passes fuse them afterwards."""

from __future__ import annotations

import contextlib
import math

from .builder import Builder, Stored
from .ir.layers import Pointwise, Port
from .ir.op_graph import NCHW, Decline, Node, Value
from .ir.steps import NARROWING
from .ir.tensors import Tensor
from .ops.stacked import lower_stacked
from .partition.regions import Region
from .patterns import PATTERNS


def _port(value: Value) -> Port:
    height, width, channels = value.hwc()
    storage = "nchw" if value.layout == NCHW and height * width > 1 else "nhwc"
    return Port(Tensor(value.dtype, height, width, channels, storage), value.image_shape)


def _weights_port(value: Value) -> Port:
    shape = int(value.batch), *value.image_shape
    tensor = Tensor(value.dtype, 1, shape[0], math.prod(shape[1:]), "nhwc", batched=False)
    return Port(tensor, shape)


def _lowered(node: Node, builder: Builder) -> Stored:
    is_stacked = node.op.needs_batch_first and not node.output.has_batch_first
    if is_stacked and not node.op.keeps_rows_apart(node):
        return lower_stacked(node, builder)
    return node.op.lower(node, builder)


def _lower_node(node: Node, builder: Builder) -> Stored:
    """Only open sizes make it fail. A stand-in then lets the region's other failures show too."""
    for pattern in PATTERNS:
        with contextlib.suppress(Decline):
            if recognized := pattern(node, builder):
                return recognized
    try:
        return _lowered(node, builder)
    except Decline as why:
        builder.failures[node] = why.reason
        return Stored(Tensor(node.output.dtype, *node.output.hwc()), node.output.layout)


def lower_region(region: Region) -> Builder:
    builder = Builder(region.inputs[0].batch, region.nodes)
    first_weights = len(region.inputs) - region.given_weights
    for value in region.inputs[:first_weights]:
        builder.graph.inputs.append(_port(value))
        tensor = builder.graph.inputs[-1].tensor
        if tensor.dtype == "int64":
            tensor = builder.add("input", Pointwise(), tensor, tensor.like(), [NARROWING])
        builder.store(value, Stored(tensor, value.layout))
    for value in region.inputs[first_weights:]:
        builder.graph.inputs.append(_weights_port(value))
        builder.given_weights[value] = builder.graph.inputs[-1].tensor
    for node in region.nodes:
        builder.store(node.output, _lower_node(node, builder))
    for value in region.outputs:
        assert value.producer
        stored, port = builder.read(value, value.layout), _port(value)
        steps = stored.steps_to_value()
        builder.add(value.producer.name, Pointwise(), stored.tensor, port.tensor, steps)
        builder.graph.outputs.append(port)
    return builder
