"""Translates the Relax calls that repeat, flip or pick elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax, tirx

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require

Translation = tuple[ops.Op, Sequence[relax.Expr]]


def _axis(call: relax.Call) -> int:
    rank, axis = call.args[0].ty.ndim, call.attrs.axis
    require(rank == 1 or (rank > 0 and axis is not None), "it has no axis")
    return int(axis or 0) % rank


def _repeat(call: relax.Call) -> Translation:
    _axis(call)
    return ops.Repeat(each_element=True), call.args


def _arange(call: relax.Call) -> Translation:
    start, _, step = call.args
    numbers = [x.value if isinstance(x, tirx.IntImm) else None for x in (start, step)]
    require(numbers == [0, 1], "it does not count from 0 in steps of 1")
    return ops.Count(), []


def _cumsum(call: relax.Call) -> Translation:
    require(not call.attrs.exclusive, "the engine has no such op", Cause.OP)
    return ops.RunningSum(_axis(call)), call.args


def _scatter(call: relax.Call) -> Translation:
    require(call.attrs.reduction == "update", f"it combines by {call.attrs.reduction}")
    return ops.Scatter(), call.args


def _grid_sample(call: relax.Call) -> Translation:
    attrs = call.attrs
    require(attrs.layout == "NCHW", f"its layout is {attrs.layout}, not NCHW", Cause.LAYOUT)
    op = ops.GridSample(str(attrs.method), str(attrs.padding_mode), bool(attrs.align_corners))
    return op, call.args


def _triangle(call: relax.Call, upper: bool) -> Translation:
    offset = call.args[1]
    require(isinstance(offset, tirx.IntImm), "its diagonal is not constant", Cause.NOT_CONSTANT)
    return ops.Triangle(upper, int(offset)), call.args[:1]


def _filled(call: relax.Call, fill: relax.Expr) -> Translation:
    require(fill.ty.dtype == call.ty.dtype, "it converts its fill")
    return ops.Broadcast(), [fill]


TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    "arange": _arange,
    "broadcast_to": lambda call: (ops.Broadcast(), call.args[:1]),
    "cumsum": _cumsum,
    "flatten": lambda call: (ops.Reshape(), call.args),
    "flip": lambda call: (ops.Slice({_axis(call): slice(None, None, -1)}), call.args),
    "full": lambda call: _filled(call, call.args[1]),
    "gather_elements": lambda call: (ops.TakeAlong(_axis(call)), call.args),
    "image.grid_sample": _grid_sample,
    "repeat": _repeat,
    "scatter_nd": _scatter,
    "take": lambda call: (ops.Take(_axis(call), str(call.attrs.mode)), call.args),
    "tile": lambda call: (ops.Repeat(each_element=False), call.args),
    "tril": lambda call: _triangle(call, upper=False),
    "triu": lambda call: _triangle(call, upper=True),
}
