"""Translates Relax's reductions and norms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require

Translation = tuple[ops.Op, Sequence[relax.Expr]]


def axes_of(axes: Sequence[Any], call: relax.Call) -> tuple[int, ...]:
    rank = call.args[0].ty.ndim
    require(rank > 0, "its input's rank is not known", Cause.SHAPE)
    return tuple(int(axis) % rank for axis in axes)


def _reduction(make: Callable[[tuple[int, ...]], ops.Op], call: relax.Call) -> Translation:
    axes = call.attrs.axis
    if axes is None:
        axes = range(call.args[0].ty.ndim)
    axes = axes_of(axes if hasattr(axes, "__len__") else [axes], call)
    require(axes, "it is over no axis")
    return make(axes), call.args


def is_max_over_batch(expr: relax.Expr) -> bool:
    is_max = isinstance(expr, relax.Call) and expr.op == tvm.ir.Op.get("relax.max")
    return is_max and expr.attrs.keepdims and [*map(int, expr.attrs.axis or ())] == [0]


def batch_max_sources(
    call: relax.Call, definitions: Mapping[relax.Var, relax.Expr]
) -> list[relax.Expr]:
    """The tensor, if the call broadcasts its maximum over the batch back to its shape."""
    made: Any = definitions.get(call.args[0])
    is_so = is_max_over_batch(made) and tvm_ffi.structural_equal(made.args[0].ty, call.ty)
    return [made.args[0]] if is_so else []


def _layer_norm(call: relax.Call, centered: bool = True) -> Translation:
    """TVM applies the gain and the bias whatever `scale` and `center` say."""
    axes = axes_of(call.attrs.axes, call)
    return ops.Norm(axes, axes, float(call.attrs.epsilon), centered), call.args


def _channel_norm(call: relax.Call) -> Translation:
    attrs, groups = call.attrs, int(getattr(call.attrs, "num_groups", 0))
    axes, channels = axes_of(attrs.axes, call), axes_of([attrs.channel_axis], call)
    return ops.Norm(axes, channels, float(attrs.epsilon), groups=groups), call.args


_REDUCTIONS: dict[str, Callable[[tuple[int, ...]], ops.Op]] = {
    **ops.REDUCTIONS,
    "variance": ops.Variance,
    "std": functools.partial(ops.Variance, is_root=True),
}
TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    **{name: functools.partial(_reduction, make) for name, make in _REDUCTIONS.items()},
    "layer_norm": _layer_norm,
    "rms_norm": functools.partial(_layer_norm, centered=False),
    "group_norm": _channel_norm,
    "instance_norm": _channel_norm,
    "log_softmax": lambda call: (ops.LogSoftmax(int(call.attrs.axis)), call.args),
}
