"""Turns an image's large patches into pixels, so that embedding them is a dense layer.

    image -> pointwise [quantize] -> conv 16x16, stride 16, 3 channels
    image -> rearrange [quantize] -> conv 1x1, 768 channels

The arena pads three channels to 16, so the first form moves and multiplies five times as much.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..ir.factoring import as_flat_view
from ..ir.layers import Axis, Conv, Layer, LayerGraph, Pointwise, Rearrange, Window
from ..ir.places import Places
from ..ir.steps import map_channels
from ..ir.symbolic.arrays import arange
from ..ir.tensors import Tensor
from ..ir.views import view_of
from .fuse import count_uses

_FEW_CHANNELS = 4
_SMALL_PATCH = 4  # up to this size, the runtime reads the image and multiplies in one kernel


def _embeds_patches(layer: Layer) -> bool:
    conv = layer.op
    return (
        isinstance(conv, Conv)
        and isinstance(conv.weights, np.ndarray)
        and conv.groups == 1
        and layer.input.channels <= _FEW_CHANNELS
        and all(
            axis == Axis(axis.size, axis.size) and axis.size > _SMALL_PATCH
            for axis in (conv.window.y, conv.window.x)
        )
    )


def _packed(copy: Layer, layer: Layer) -> list[Layer]:
    """A patch's elements go in CHW order, which reads a planar image in runs."""
    conv, image, (rows, columns, _) = layer.op, copy.input, layer.output.hwc
    assert isinstance(conv, Conv) and isinstance(conv.weights, np.ndarray)
    filters, height, width, channels = conv.weights.shape
    places = Places.of(image).reshape(image.hwc)
    places = places.take(arange(rows * height), 0).take(arange(columns * width), 1)
    places = places.reshape((rows, height, columns, width, channels)).transpose((0, 2, 4, 1, 3))
    patches = Tensor(layer.input.dtype, rows, columns, channels * height * width)
    view = (
        as_flat_view(image, places, patches)
        if image.is_open
        else view_of(image, places.flat(image).ravel())
    )
    assert view
    steps = [map_channels(step, lambda v: np.repeat(v, height * width)) for step in copy.epilogue]
    weights = conv.weights.transpose(0, 3, 1, 2).reshape(filters, 1, 1, -1)
    return [
        Layer(copy.name, Rearrange((view,)), image, patches, steps),
        dataclasses.replace(layer, op=Conv(weights, Window(), 1, conv.zero_point), input=patches),
    ]


def pack_patches(graph: LayerGraph) -> None:
    for layer in list(filter(_embeds_patches, graph.layers)):
        copy = Layer(layer.name, Pointwise(), layer.input, layer.input)
        before = next((other for other in graph.layers if other.output is layer.input), None)
        alone = count_uses(graph)[layer.input] == 1
        if before and alone and isinstance(before.op, Pointwise) and len(before.reads()) == 1:
            copy = before
            graph.layers.remove(before)
        index = graph.layers.index(layer)
        graph.layers[index : index + 1] = _packed(copy, layer)
