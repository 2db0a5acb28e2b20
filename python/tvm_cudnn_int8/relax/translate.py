"""Translates Relax calls, one for one, into the ops of the graph package."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from .._reasons import Cause
from ..graph import ops
from ..graph.ir.layers import Axis, Window
from ..graph.ir.op_graph import Decline
from ..graph.ops.base import require, require_layout
from . import elementwise, movement, products, reductions, selection
from .host_calls import op_in_onnxruntime
from .reductions import axes_of

# The op, and the expressions that are its tensors.
Translation = tuple[ops.Op, Sequence[relax.Expr]]
Translator = Callable[[relax.Call], Translation]

_PAD_MODES = {"replicate": "edge", "circular": "wrap"}


def _integers(exprs: Sequence[Any], what: str) -> list[int]:
    known = all(isinstance(expr, int | tvm.tirx.IntImm) for expr in exprs)
    require(known, f"its {what} is not known at compile time", Cause.SHAPE)
    return [int(expr) for expr in exprs]


def _sizes(expr: relax.Expr) -> Sequence[Any]:
    require(
        isinstance(expr.ty.shape, relax.ShapeExpr),
        "a shape is not known at compile time",
        Cause.SHAPE,
    )
    return list(expr.ty.shape.values)


def _window(attrs: Any, sizes: Sequence[Any]) -> tuple[Window, Axis | None]:
    """And the depth, if there are three spatial axes."""
    before, after = attrs.padding[: len(sizes)], attrs.padding[len(sizes) :]
    settings = zip(sizes, attrs.strides, attrs.dilation, before, after, strict=True)
    *_, depth, y, x = None, Axis(), *(Axis(*_integers(axis, "window")) for axis in settings)
    return Window(y, x), depth if len(sizes) == 3 else None


def _layout(attrs: Any, layout: str) -> str:
    require(attrs.out_layout == layout, "it changes the layout", Cause.LAYOUT)
    return str(layout)


def _convolution(op: type[ops.Conv2d]) -> Translator:
    def translate_call(call: relax.Call) -> Translation:
        attrs, kernel_layout = call.attrs, str(call.attrs.kernel_layout)
        shape = dict(zip(kernel_layout, _sizes(call.args[1]), strict=False))
        layout = _layout(attrs, attrs.data_layout)
        require_layout(layout)
        require(set(kernel_layout) <= set("OIDHW"), f"its weights are {kernel_layout}")
        window, depth = _window(attrs, [shape[axis] for axis in "DHW" if axis in shape])
        return op(window, int(attrs.groups), layout, kernel_layout, depth=depth), call.args

    return translate_call


def _max_pool(call: relax.Call) -> Translation:
    attrs = call.attrs
    window, _ = _window(attrs, attrs.pool_size)
    return ops.MaxPool2d(window, _layout(attrs, attrs.layout)), call.args


def _avg_pool(call: relax.Call) -> Translation:
    attrs = call.attrs
    (window, _), layout = _window(attrs, attrs.pool_size), _layout(attrs, attrs.layout)
    return ops.AveragePool2d(window, layout, bool(attrs.count_include_pad)), call.args


def _adaptive_avg_pool(call: relax.Call) -> Translation:
    return ops.AdaptiveAveragePool(_layout(call.attrs, call.attrs.layout)), call.args


def _permute_dims(call: relax.Call) -> Translation:
    axes = call.attrs.axes or range(call.args[0].ty.ndim - 1, -1, -1)
    return ops.Transpose(axes_of(axes, call)), call.args


def _pad(call: relax.Call) -> Translation:
    widths, mode = _integers(call.attrs.pad_width, "padding"), str(call.attrs.pad_mode)
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return ops.Pad(pairs, _PAD_MODES.get(mode, mode), float(call.attrs.pad_value)), call.args[:1]


def _strided_slice(call: relax.Call) -> Translation:
    data, *settings = call.args
    require(
        all(isinstance(s, relax.Tuple) for s in settings),
        "its range is computed at run time",
        Cause.NOT_CONSTANT,
    )
    axes, *bounds = (_integers(setting.fields, "range") for setting in settings)
    return ops.Slice(dict(zip(axes_of(axes, call), map(slice, *bounds), strict=True))), [data]


def _resize(call: relax.Call) -> Translation:
    attrs = call.attrs
    rounding = "round_to_even" if attrs.rounding_method == "round" else attrs.rounding_method
    settings = attrs.layout, attrs.method, attrs.coordinate_transformation_mode, rounding
    layout, method, coordinates, rounding = map(str, settings)
    cubic = float(attrs.cubic_alpha), bool(attrs.cubic_exclude)
    return ops.Resize(layout, method, coordinates, rounding, *cubic), call.args[:1]


def _split_part(call: relax.Call, index: int) -> Translation:
    (axis,), cuts = axes_of([call.attrs.axis], call), call.attrs.indices_or_sections
    if isinstance(cuts, int | tvm.tirx.IntImm):
        size, count = _integers([_sizes(call.args[0])[axis], cuts], "size")
        cuts = [part * math.ceil(size / count) for part in range(1, count)]
    bounds = [0, *_integers(cuts, "range"), None]
    return ops.Slice({axis: slice(bounds[index], bounds[index + 1])}), call.args


def _batch_norm_part(call: relax.Call, index: int) -> Translation:
    attrs = call.attrs
    require(index == 0 and not attrs.training, "it is for training", Cause.TRAINING)
    require(attrs.center and attrs.scale, "it lacks gamma or beta")
    return ops.BatchNorm(int(attrs.axis), float(attrs.epsilon)), call.args


def _unary(make: Callable[[relax.Call], ops.Op]) -> Translator:
    return lambda call: (make(call), call.args[:1])


def _plain(op: type[ops.Op]) -> Translator:
    """For an op that has no settings."""
    return lambda call: (op(), call.args)


_TRANSLATORS: dict[str, Translator] = {
    **{f"conv{rank}d": _convolution(ops.Conv2d) for rank in (1, 2, 3)},
    **{f"conv{rank}d_transpose": _convolution(ops.Conv2dTranspose) for rank in (1, 2, 3)},
    **products.TRANSLATORS,
    "quantize": lambda call: (ops.Quantize(int(call.attrs.axis)), call.args),
    "dequantize": lambda call: (ops.Dequantize(int(call.attrs.axis)), call.args),
    "add": _plain(ops.Add),
    "subtract": _plain(ops.Subtract),
    "multiply": _plain(ops.Multiply),
    "divide": _plain(ops.Divide),
    "left_shift": _plain(ops.LeftShift),
    "right_shift": _plain(ops.RightShift),
    "astype": _plain(ops.Cast),
    "relu": _unary(lambda call: ops.Clip(0, math.inf)),
    **elementwise.TRANSLATORS,
    "leakyrelu": _unary(lambda call: ops.LeakyRelu(float(call.attrs.alpha))),
    "sigmoid": _plain(ops.Sigmoid),
    "tanh": _plain(ops.Tanh),
    "silu": _plain(ops.Silu),
    "softmax": _unary(lambda call: ops.Softmax(int(call.attrs.axis))),
    **{f"max_pool{rank}d": _max_pool for rank in (1, 2)},
    **{f"avg_pool{rank}d": _avg_pool for rank in (1, 2)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_avg_pool for rank in (1, 2, 3)},
    "permute_dims": _permute_dims,
    **dict.fromkeys(
        ("reshape", "squeeze", "expand_dims", "batch_flatten"), _unary(lambda call: ops.Reshape())
    ),
    "concat": lambda call: (ops.Concat(int(call.attrs.axis or 0)), call.args),
    "strided_slice": _strided_slice,
    "pad": _pad,
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    **movement.TRANSLATORS,
    **reductions.TRANSLATORS,
    **selection.TRANSLATORS,
}
# Ops that give a tuple, of which each part becomes a node.
_PART_TRANSLATORS = {"split": _split_part, "batch_norm": _batch_norm_part}


def _kind(expr: relax.Expr) -> str:
    if not isinstance(expr, relax.Call):
        return ""
    name = expr.op.name if isinstance(expr.op, tvm.ir.Op) else "call"
    return (
        op_in_onnxruntime(expr)
        or selection.own_kernel(expr)
        or name.removeprefix("relax.").removeprefix("nn.")
    )


def _tensors(
    arguments: Sequence[relax.Expr], definitions: Mapping[relax.Var, relax.Expr]
) -> list[relax.Expr]:
    """With a tuple's fields in its place."""
    tensors: list[relax.Expr] = []
    for argument in arguments:
        fields = definitions.get(argument, argument)
        tensors += fields.fields if isinstance(fields, relax.Tuple) else [argument]
    return tensors


def translate(
    binding: relax.Binding, definitions: Mapping[relax.Var, relax.Expr]
) -> tuple[str, ops.Op, Sequence[relax.Expr]]:
    """The op's name, its translation, and the expressions that it reads.

    It reads through a tuple that is in `definitions`, to what that is made from.
    """
    expr = binding.value
    is_part = isinstance(expr, relax.TupleGetItem)
    call = definitions.get(expr.tuple_value, expr) if is_part else expr
    kind = _kind(call)
    if isinstance(binding, relax.MatchCast) or not kind or is_part != (kind in _PART_TRANSLATORS):
        plumbing = ops.Opaque(None, is_barrier=isinstance(binding, relax.MatchCast))
        return "", plumbing, relax.analysis.free_vars(expr)
    if kind == "broadcast_to" and (sources := reductions.batch_max_sources(call, definitions)):
        return "max", ops.BatchMax(), sources
    try:
        require(is_part or kind in _TRANSLATORS, "the engine has no such op", Cause.OP)
        op, used = (
            _PART_TRANSLATORS[kind](call, expr.index) if is_part else _TRANSLATORS[kind](call)
        )
        settings = (arg for arg in call.args[len(used) :] if not tvm.ir.is_prim_expr(arg))
        computed = any(isinstance(setting, relax.Var) for setting in settings)
        require(not computed, "one of its settings is computed at run time", Cause.NOT_CONSTANT)
    except Decline as why:
        opaque = ops.Opaque(why.reason, is_convolution=kind.startswith("conv"))
        return kind, opaque, relax.analysis.free_vars(expr)
    return kind, op, _tensors(used, definitions)
