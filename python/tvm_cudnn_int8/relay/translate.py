"""Translates Relay calls into the ops of the graph package."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relay

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require
from ..graph.ops.by_name import ELEMENTWISE
from . import convolutions, movement, products, qnn, reductions
from .qnn import Translator
from .recipe import Recipe, axis_of, layout_of, one_number, shape_of, window_of


def _plain(op: Callable[[], ops.Op]) -> Translator:
    return lambda call: Recipe(op(), call.args)


def _unary(op: Callable[[Any, relay.Call], ops.Op]) -> Translator:
    """For a call whose other arguments, if it has any, are settings."""
    return lambda call: Recipe(op(call.attrs, call), call.args[:1])


def _bias_add(call: relay.Call) -> Recipe:
    data, bias = call.args
    trailing = len(shape_of(data)) - 1 - axis_of(call.attrs.axis, data)
    shape = (*shape_of(bias), *[1] * trailing)
    return Recipe(ops.Add(), [data, Recipe(ops.Reshape(), [bias], bias.checked_type.dtype, shape)])


def _bound(name: str) -> Translator:
    def translate(call: relay.Call) -> Recipe:
        data, bound = sorted(call.args, key=lambda arg: isinstance(arg, relay.Constant))
        number = math.nan
        if isinstance(bound, relay.Constant) and np.unique(bound.data.numpy()).size == 1:
            number = one_number(bound, "bound")
        if math.isnan(number) or shape_of(data) != shape_of(call):
            return Recipe(ops.Extreme(name), call.args)
        bounds = (number, math.inf) if name == "maximum" else (-math.inf, number)
        return Recipe(ops.Clip(*bounds), [data])

    return translate


def _max_pool(attrs: Any, _call: relay.Call) -> ops.Op:
    return ops.MaxPool2d(window_of(attrs, list(attrs.pool_size)), layout_of(attrs, attrs.layout))


def _average_pool(attrs: Any, _call: relay.Call) -> ops.Op:
    window, layout = window_of(attrs, list(attrs.pool_size)), layout_of(attrs, attrs.layout)
    return ops.AveragePool2d(window, layout, bool(attrs.count_include_pad))


def _adaptive_average_pool(attrs: Any, _call: relay.Call) -> ops.Op:
    return ops.AdaptiveAveragePool(layout_of(attrs, attrs.layout))


def _global_max_pool(attrs: Any, _call: relay.Call) -> ops.Op:
    return ops.Max(tuple(map(layout_of(attrs, attrs.layout).index, "HW")))


def _quantized_average_pool(call: relay.Call) -> Recipe:
    return qnn.through_floats(call, lambda real: Recipe(_average_pool(call.attrs, call), [real]))


def _transpose(attrs: Any, call: relay.Call) -> ops.Op:
    axes = attrs.axes or range(len(shape_of(call)) - 1, -1, -1)
    return ops.Transpose(tuple(axis_of(axis, call) for axis in axes))


def _layout_transform(attrs: Any, _call: relay.Call) -> ops.Op:
    source, result = str(attrs.src_layout), str(attrs.dst_layout)
    require(sorted(source) == sorted(result) and source.isalpha(), "it splits or joins axes")
    return ops.Transpose(tuple(source.index(axis) for axis in result))


def _pad(attrs: Any, call: relay.Call) -> ops.Op:
    widths = tuple((int(before), int(after)) for before, after in attrs.pad_width)
    return ops.Pad(widths, str(attrs.pad_mode), one_number(call.args[1], "padding value"))


def _concatenate(call: relay.Call) -> Recipe:
    require(isinstance(call.args[0], relay.Tuple), "its inputs are not listed")
    return Recipe(ops.Concat(axis_of(call.attrs.axis, call)), list(call.args[0].fields))


def _strided_slice(attrs: Any, call: relay.Call) -> ops.Op:
    """The output's shape says where each axis ends, however the call says it."""
    sizes, counts = shape_of(call.args[0]), shape_of(call)
    slices = {}
    for index, begin in enumerate(attrs.begin):
        axis = axis_of(attrs.axes[index], call) if attrs.axes else index
        has_step = attrs.slice_mode == "end" and index < len(attrs.strides or ())
        step = int(attrs.strides[index]) if has_step else 1
        require(step > 0, "it reverses an axis")
        start = slice(int(begin), None).indices(int(sizes[axis]))[0]
        slices[axis] = slice(start, start + (int(counts[axis]) - 1) * step + 1, step)
    require(
        all(axis in slices or sizes[axis] == count for axis, count in enumerate(counts)),
        "it has an end with no beginning",
    )
    return ops.Slice({axis: part for axis, part in slices.items() if sizes[axis] != counts[axis]})


def _resize(attrs: Any, _call: relay.Call) -> ops.Op:
    settings = attrs.layout, attrs.method, attrs.coordinate_transformation_mode
    layout, method, coordinates = map(str, settings)
    cubic = float(attrs.cubic_alpha), bool(attrs.cubic_exclude)
    return ops.Resize(layout, method, coordinates, str(attrs.rounding_method), *cubic)


def _upsampling(attrs: Any, _call: relay.Call) -> ops.Op:
    aligned = bool(attrs.align_corners)
    coordinates, rounding = ("align_corners", "round") if aligned else ("asymmetric", "floor")
    method = str(attrs.method).removeprefix("bi")
    return ops.Resize(str(attrs.layout), method, coordinates, rounding, cubic_alpha=-0.5)


def _mirror_pad(attrs: Any, _call: relay.Call) -> ops.Op:
    require(attrs.mode == "REFLECT", f"its mode is {attrs.mode}")
    return ops.Pad([(int(before), int(after)) for before, after in attrs.pad_width], "reflect")


_TRANSLATORS: dict[str, Translator] = {
    "nn.conv2d": convolutions.conv2d,
    "nn.conv2d_transpose": convolutions.conv2d_transpose,
    **{f"nn.conv{rank}d": partial(convolutions.other_rank, ops.Conv2d) for rank in (1, 3)},
    **{
        f"nn.conv{rank}d_transpose": partial(convolutions.other_rank, ops.Conv2dTranspose)
        for rank in (1, 3)
    },
    "nn.dense": convolutions.dense,
    "nn.matmul": convolutions.matmul,
    "add": _plain(ops.Add),
    "subtract": _plain(ops.Subtract),
    "multiply": _plain(ops.Multiply),
    "divide": _plain(ops.Divide),
    "left_shift": _plain(ops.LeftShift),
    "right_shift": _plain(ops.RightShift),
    "nn.bias_add": _bias_add,
    "cast": _plain(ops.Cast),
    "round": _plain(ops.RoundAway),
    "clip": _unary(lambda attrs, call: ops.Clip(float(attrs.a_min), float(attrs.a_max))),
    "maximum": _bound("maximum"),
    "minimum": _bound("minimum"),
    **{name: _plain(op) for name, op in ELEMENTWISE.items()},
    "nn.prelu": lambda call: Recipe(ops.Prelu(axis_of(call.attrs.axis, call)), call.args),
    "nn.relu": _plain(lambda: ops.Clip(0, np.inf)),
    "nn.leaky_relu": _unary(lambda attrs, call: ops.LeakyRelu(float(attrs.alpha))),
    "sigmoid": _plain(ops.Sigmoid),
    "tanh": _plain(ops.Tanh),
    "nn.softmax": _unary(lambda attrs, call: ops.Softmax(axis_of(attrs.axis, call))),
    **{f"nn.max_pool{rank}d": _unary(_max_pool) for rank in (1, 2)},
    **{f"nn.avg_pool{rank}d": _unary(_average_pool) for rank in (1, 2)},
    "nn.global_max_pool2d": _unary(_global_max_pool),
    "nn.global_avg_pool2d": _unary(_adaptive_average_pool),
    **{f"nn.adaptive_avg_pool{rank}d": _unary(_adaptive_average_pool) for rank in (1, 2, 3)},
    "qnn.avg_pool2d": _quantized_average_pool,
    "reshape": _plain(ops.Reshape),
    "squeeze": _plain(ops.Reshape),
    "expand_dims": _plain(ops.Reshape),
    "nn.batch_flatten": _plain(ops.Reshape),
    "transpose": _unary(_transpose),
    "layout_transform": _unary(_layout_transform),
    "nn.pad": _unary(_pad),
    "concatenate": _concatenate,
    "strided_slice": _unary(_strided_slice),
    "nn.mirror_pad": _unary(_mirror_pad),
    **{f"image.resize{rank}d": _unary(_resize) for rank in (1, 2, 3)},
    "nn.upsampling": _unary(_upsampling),
    "copy": _plain(ops.Identity),
    "annotation.stop_fusion": _plain(ops.Identity),
    "annotation.cast_hint": _plain(ops.Identity),
    **products.TRANSLATORS,
    **movement.TRANSLATORS,
    **qnn.TRANSLATORS,
    **reductions.TRANSLATORS,
}


def op_name(expr: relay.Expr) -> str:
    """Empty unless the expression calls an op, or takes one part of a split."""
    if isinstance(expr, relay.TupleGetItem):
        return "split" if op_name(expr.tuple_value) == "split" else ""
    return (
        str(expr.op.name) if isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op) else ""
    )


def _part_of_split(part: relay.TupleGetItem) -> Recipe:
    split = part.tuple_value
    axis = axis_of(split.attrs.axis, part)
    sizes = [int(field.shape[axis]) for field in split.checked_type.fields]
    start = sum(sizes[: part.index])
    return Recipe(ops.Slice({axis: slice(start, start + sizes[part.index], 1)}), split.args)


def translate(expr: relay.Expr) -> Recipe:
    """Raises Decline, with the reason, if there is no translation."""
    if isinstance(expr, relay.TupleGetItem):
        return _part_of_split(expr)
    require(op_name(expr) in _TRANSLATORS, "the engine has no such op", Cause.OP)
    return _TRANSLATORS[op_name(expr)](expr)
