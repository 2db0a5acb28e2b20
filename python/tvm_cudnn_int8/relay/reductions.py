"""Translates Relay's reductions and norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import relay

from ..graph import ops
from ..graph.ir.layers import Axis, Window
from ..graph.ops.base import require
from ..graph.ops.reduction import collapsed
from .qnn import Translator
from .recipe import Recipe, axis_of, shape_of


def _sizes(call: relay.Call) -> tuple[int, ...]:
    return tuple(map(int, shape_of(call.args[0])))


def _axes(call: relay.Call) -> tuple[int, ...]:
    every, attrs = range(len(_sizes(call))), call.attrs
    named = {axis_of(axis, call.args[0]) for axis in attrs.axis or ()}
    excludes = bool(getattr(attrs, "exclude", False))
    axes = tuple(axis for axis in every if attrs.axis is None or (axis in named) != excludes)
    require(axes, "it is over no axis")
    return axes


def _reduction(make: Callable[[tuple[int, ...]], ops.Op], call: relay.Call) -> Recipe:
    require(not getattr(call.attrs, "select_last_index", False), "it takes the last of equals")
    return Recipe(make(_axes(call)), call.args)


def _variance(call: relay.Call) -> Recipe:
    """The second argument is any value to measure from, though mostly the mean."""
    (data, mean), axes = call.args, _axes(call)
    count = math.prod(_sizes(call)[axis] for axis in axes) - bool(call.attrs.unbiased)
    require(count, "it is over one element")
    squares = Recipe(ops.Square(), [Recipe(ops.Subtract(), [data, mean])])
    total = Recipe(ops.Sum(axes), [squares], shape=shape_of(call))
    return Recipe(ops.Multiply(), [total, np.array(1 / count)])


def _norm(call: relay.Call, axes: tuple[int, ...], groups: int = 0) -> Recipe:
    attrs, (data, gain, bias) = call.attrs, call.args
    gain = gain if attrs.scale else np.ones(shape_of(gain), np.float32)
    norm = ops.Norm(axes, (axis_of(attrs.axis, data),), float(attrs.epsilon), groups=groups)
    return Recipe(norm, [data, gain, bias] if attrs.center else [data, gain])


def _spatial_axes(call: relay.Call) -> tuple[int, ...]:
    channels = axis_of(call.attrs.axis, call)
    return tuple(axis for axis in range(1, len(_sizes(call))) if axis != channels)


def _l2_normalize(call: relay.Call) -> Recipe:
    data, axes = call.args[0], _axes(call)
    squares = Recipe(ops.Square(), [data])
    total = Recipe(ops.Sum(axes), [squares], shape=collapsed(_sizes(call), axes))
    bounded = Recipe(ops.Clip(float(call.attrs.eps), math.inf), [total])
    return Recipe(ops.Multiply(), [data, Recipe(ops.Function("rsqrt"), [bounded])])


def _local_response_norm(call: relay.Call) -> Recipe:
    """The squares are pooled along the axis, as if that were a width."""
    attrs, data, sizes = call.attrs, call.args[0], _sizes(call)
    axis, size = axis_of(attrs.axis, call), int(attrs.size)
    require(axis and size % 2, "it is over the batch axis, or its size is even")
    shape = sizes[0], math.prod(sizes[1:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
    lines = Recipe(ops.Reshape(), [Recipe(ops.Square(), [data])], shape=shape)
    window = Window(Axis(), Axis(size, 1, 1, size // 2, size // 2))
    means = Recipe(ops.AveragePool2d(window, "NHWC", True), [lines])
    base = Recipe(ops.Reshape(), [means], shape=sizes)
    for op, number in (ops.Multiply, attrs.alpha), (ops.Add, attrs.bias), (ops.Power, -attrs.beta):
        base = Recipe(op(), [base, np.array(float(number))])
    return Recipe(ops.Multiply(), [data, base])


TRANSLATORS: dict[str, Translator] = {
    **{name: functools.partial(_reduction, make) for name, make in ops.REDUCTIONS.items()},
    "variance": _variance,
    "nn.layer_norm": lambda call: _norm(call, (axis_of(call.attrs.axis, call),)),
    "nn.instance_norm": lambda call: _norm(call, _spatial_axes(call)),
    "nn.group_norm": lambda call: _norm(call, _spatial_axes(call), int(call.attrs.num_groups)),
    "nn.l2_normalize": _l2_normalize,
    "nn.lrn": _local_response_norm,
    "nn.log_softmax": lambda call: Recipe(
        ops.LogSoftmax(axis_of(call.attrs.axis, call)), call.args
    ),
}
