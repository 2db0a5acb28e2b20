"""Attention as one layer. `patterns/attention.py` finds it where it is spelled out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.factoring import as_view, places_of
from ..ir.op_graph import NHWC, Constant, Node, Op
from ..ir.places import Places, compact
from ..ir.steps import Step
from ..ir.tensors import Tensor
from ..ir.views import View
from .base import require, require_float, require_rearrangeable, require_size
from .product import constant_value, place_result

MAX_BIASES = 3


def _placed(
    dtype: str, pixel: np.ndarray, head: np.ndarray, width: int, height: int
) -> View | None:
    """`pixel` and `head` are [groups, queries]."""
    tensor = Tensor(dtype, height, (int(pixel.max()) + 1) // height, (int(head.max()) + 1) * width)
    channel = compact(head)[..., None] * width + np.arange(width)
    return as_view(tensor, Places((*pixel.shape, width), compact(pixel)[..., None], channel))


def _beside_queries(query: View, width: int, dtype: str) -> View | None:
    """Each result in its query's pixel, so that heads and windows are back where they came from."""
    source, pixel = query.tensor, places_of(query).pixel
    if pixel.shape[2] > 1 or not source.batched:
        return None
    pixel = np.broadcast_to(pixel[..., 0], query.shape[:2])
    used, ranks, counts = np.unique(pixel, return_inverse=True, return_counts=True)
    if (counts != counts[0]).any():
        return None
    head = np.empty(pixel.size, np.int64)
    head[np.argsort(pixel, None, kind="stable")] = np.arange(pixel.size) % counts[0]
    height = source.height if len(used) == source.pixels else 1
    return _placed(dtype, ranks.reshape(pixel.shape), head.reshape(pixel.shape), width, height)


def _by_token(query: View, width: int, heads: int, dtype: str) -> View:
    groups, queries, _ = query.shape
    tensor = Tensor(dtype, 1, groups // heads * queries, heads * width)
    places = Places.of(tensor).reshape((groups // heads, queries, heads, width))
    view = as_view(tensor, places.transpose((0, 2, 1, 3)).reshape((groups, queries, width)))
    assert view
    return view


def _result_view(query: View, width: int, heads: int, dtype: str) -> View:
    """`heads` is the fastest part of the groups, which the next layer wants in the channels."""
    view = None if query.is_open else _beside_queries(query, width, dtype)
    if not view or (view.tensor.channels == width and heads > 1):
        return _by_token(query, width, heads, dtype)
    return view


def attend(
    builder: Builder,
    node: Node,
    views: Sequence[View],
    scale: float,
    axes: Sequence[Sequence[int]],
    steps: Sequence[Step] = (),
) -> Stored:
    """`axes` are those of the node's output that make up its groups, queries and width."""
    heads = node.output.one_image[axes[0][-1]] if axes[0] else 1
    result = _result_view(views[0], views[2].shape[2], heads, node.output.dtype)
    op, data = layers.Attention(tuple(views), result, scale), Stored(views[0].tensor, NHWC)
    tensor = builder.compute(node.name, op, data, result.tensor, steps).tensor
    return place_result(builder, node, tensor, places_of(result), [a for own in axes for a in own])


@dataclass
class Attention(Op):
    """Of a query, a key and a value [batch, tokens, heads, depth], and perhaps a bias.

    `causal` is None, or where the mask's diagonal is fixed: "TopLeft" or "BottomRight".
    """

    scale: float | None
    causal: str | None
    is_anchor = True

    def natural_layout(self, node: Node) -> str:
        return NHWC

    def batch_axis(self, node: Node) -> int:
        axes = {value.batch_axis + 4 - value.rank for value in self.reads(node)}
        require(axes == {0}, "its batch is not on the first axis", Cause.BATCH_AXIS)
        return 0

    def check(self, node: Node) -> None:
        for value in node.inputs:
            require_float(value)
        query, key, value = node.inputs[:3]
        require(not (query.constant or key.constant or value.constant), "its input is a constant")
        require(query.one_image[2] == key.one_image[2], "its heads share their keys")
        require(self.causal in (None, "TopLeft", "BottomRight"), f"its mask is {self.causal}")
        groups, queries, heads, width = node.output.one_image
        require_size(1, groups * queries, heads * width)
        require_rearrangeable(node.output)
        for bias in node.inputs[3:]:
            if bias.constant:
                node.output.one_image_of(bias.constant.values)

    def lower(self, node: Node, builder: Builder) -> Stored:
        axes = (0, 2), (1,), (3,)
        views = [builder.view(value, axes) for value in node.inputs[:3]]
        (groups, queries, heads, depth), keys = node.inputs[0].one_image, views[1].shape[1]
        biases = [
            constant_value(bias.constant.rearranged(node.output.one_image_of))
            if bias.constant
            else bias
            for bias in node.inputs[3:]
        ]
        if self.causal:
            offset = 0 if self.causal == "TopLeft" else abs(queries - keys)
            seen = np.tri(queries, keys, offset, bool)
            biases.append(constant_value(Constant(np.where(seen, 0, -np.inf))))
        shape = groups, heads, queries, keys
        views += [builder.view(bias, ((0, 1), (2,), (3,)), shape) for bias in biases]
        return attend(builder, node, views, depth**-0.5 if self.scale is None else self.scale, axes)
