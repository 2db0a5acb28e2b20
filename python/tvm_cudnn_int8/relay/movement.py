"""Translates the Relay calls that repeat, flip or pick elements."""

from __future__ import annotations

import numpy as np
from tvm import relay

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require
from .qnn import Translator
from .recipe import Recipe, axis_of, constant_of, shape_of


def _take(call: relay.Call) -> Recipe:
    attrs, data = call.attrs, call.args[0]
    require(attrs.axis is not None or len(shape_of(data)) == 1, "it has no axis")
    require(not int(attrs.batch_dims), "its data and indices share axes")
    axis = 0 if attrs.axis is None else axis_of(attrs.axis, data)
    return Recipe(ops.Take(axis, str(attrs.mode)), call.args)


def _reverse(call: relay.Call) -> Recipe:
    return Recipe(ops.Slice({axis_of(call.attrs.axis, call): slice(None, None, -1)}), call.args)


def _stack(call: relay.Call) -> Recipe:
    require(isinstance(call.args[0], relay.Tuple), "its inputs are not listed")
    axis, shape = axis_of(call.attrs.axis, call), list(shape_of(call))
    shape[axis] = 1
    dtype = call.checked_type.dtype
    parts = [Recipe(ops.Reshape(), [part], dtype, tuple(shape)) for part in call.args[0].fields]
    return Recipe(ops.Concat(axis), parts)


def _permuted(call: relay.Call, names: str, order: str, sizes: dict[str, int | str]) -> Recipe:
    """Splits the input's axes into those named, and lists them in another order."""
    dtype = call.checked_type.dtype
    split = Recipe(ops.Reshape(), call.args, dtype, [sizes[name] for name in names])
    transpose = ops.Transpose(tuple(map(names.index, order)))
    return Recipe(ops.Reshape(), [Recipe(transpose, [split], dtype, [sizes[n] for n in order])])


def _blocks(call: relay.Call, to_space: bool) -> Recipe:
    """Y and X run over a block."""
    layout, block = str(call.attrs.layout), int(call.attrs.block_size)
    require(layout in ("NCHW", "NHWC"), f"its layout is {layout}, not NCHW or NHWC")
    wide, deep = (call, call.args[0]) if to_space else (call.args[0], call)
    sizes = dict(zip(layout, shape_of(deep), strict=True))
    sizes |= {"C": shape_of(wide)[layout.index("C")], "Y": block, "X": block}
    in_depth = layout.replace("C", "CYX" if to_space and call.attrs.mode == "CRD" else "YXC")
    in_space = layout.replace("HW", "HYWX")
    return _permuted(call, *((in_depth, in_space) if to_space else (in_space, in_depth)), sizes)


def _cumsum(call: relay.Call) -> Recipe:
    require(not call.attrs.exclusive, "the engine has no such op", Cause.OP)
    require(call.attrs.axis is not None, "it has no axis")
    return Recipe(ops.RunningSum(axis_of(call.attrs.axis, call)), call.args)


def _scatter(call: relay.Call) -> Recipe:
    """Relay lists the parts of an index along the first axis."""
    data, indices, updates = call.args
    require(call.attrs.mode == "update", f"it combines by {call.attrs.mode}")
    return Recipe(ops.Scatter(), [data, np.moveaxis(constant_of(indices, "index"), 0, -1), updates])


def _grid_sample(call: relay.Call) -> Recipe:
    attrs = call.attrs
    require(attrs.layout == "NCHW", f"its layout is {attrs.layout}, not NCHW", Cause.LAYOUT)
    op = ops.GridSample(str(attrs.method), str(attrs.padding_mode), bool(attrs.align_corners))
    return Recipe(op, call.args)


def _triangle(call: relay.Call) -> Recipe:
    offset = int(constant_of(call.args[1], "diagonal").item())
    return Recipe(ops.Triangle(bool(call.attrs.upper), offset), call.args[:1])


TRANSLATORS: dict[str, Translator] = {
    "broadcast_to": lambda call: Recipe(ops.Broadcast(), call.args),
    "cumsum": _cumsum,
    "gather": lambda call: Recipe(ops.TakeAlong(axis_of(call.attrs.axis, call)), call.args),
    "image.grid_sample": _grid_sample,
    "nn.depth_to_space": lambda call: _blocks(call, to_space=True),
    "nn.space_to_depth": lambda call: _blocks(call, to_space=False),
    "repeat": lambda call: Recipe(ops.Repeat(each_element=True), call.args),
    "reverse": _reverse,
    "scatter_nd": _scatter,
    "stack": _stack,
    "take": _take,
    "tile": lambda call: Recipe(ops.Repeat(each_element=False), call.args),
    "trilu": _triangle,
}
