"""Where the interpreter reads a tensor with another scale than the file gives it, or with none."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from .builder import Builder
from .schema import Operator, Tensor

# These work on the stored integers. By the operands that are data, as a slice of the inputs.
_UNSCALED = {
    **dict.fromkeys(
        (
            *("AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE"),
            *("EXPAND_DIMS", "GATHER", "GATHER_ND", "MAX_POOL_2D", "MIRROR_PAD", "PAD", "RESHAPE"),
            *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SLICE"),
            *("SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE"),
            *("TOPK_V2", "TRANSPOSE", "UNPACK"),
        ),
        slice(1),
    ),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "PACK"), slice(None)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), slice(1, 3)),
    "ONE_HOT": slice(2, 4),
    "PADV2": slice(0, 3, 2),
    "SPLIT": slice(1, 2),
}
# The index of the data and of the bias, and the weights' axis of output channels.
_WEIGHTED = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}


def _viewed(tensor: Tensor, graph: Builder, scales: Any, zero_points: Any) -> Tensor:
    if np.array_equal(tensor.scales, scales) and np.array_equal(tensor.zero_points, zero_points):
        return tensor
    view = dataclasses.replace(tensor, scales=scales, zero_points=zero_points)
    graph.alias(view, tensor)
    return view


def _settle_weights(op: Operator, inputs: list[Any], graph: Builder) -> None:
    data_index, bias_index, channels = _WEIGHTED[op.kind]
    data, weights = inputs[data_index], inputs[1]
    if not weights.scales.size:
        return
    weights.axis = channels
    if not data.scales.size and weights.dtype == "uint8" and weights.data is not None:
        # Early dynamic-range files call their signed weights uint8.
        weights.dtype, weights.data = "int8", weights.data.view(np.int8)
        weights.zero_points = np.zeros_like(weights.zero_points)
    for bias in filter(None, inputs[bias_index:]):
        if data.scales.size and "int" in bias.dtype:  # it is added to the sum of products as it is
            scales = data.scales * weights.scales
            inputs[bias_index] = _viewed(bias, graph, scales, np.zeros(scales.shape, int))


def as_interpreted(op: Operator, graph: Builder) -> Operator:
    inputs, result = op.inputs.copy(), op.outputs[0]
    if op.kind in _WEIGHTED:
        _settle_weights(op, inputs, graph)
    elif op.kind == "CAST":
        inputs = [_viewed(inputs[0], graph, np.zeros(0), np.zeros(0))]
    elif op.kind in _UNSCALED and result.scales.size <= 1 and "int" in result.dtype:
        data = _UNSCALED[op.kind]
        inputs[data] = [_viewed(t, graph, result.scales, result.zero_points) for t in inputs[data]]
    return dataclasses.replace(op, inputs=inputs)
