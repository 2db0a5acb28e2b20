"""Each op on padded tensors. A rule raises Unpaddable for a form that it does not cover."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ..onnx_ops.operands import are_known, constant, dtype_of, is_float, literal, sizes_of, typed
from ..size_algebra import Size, are_same, simplified
from .counts import need
from .kernels import pick_rows
from .site import Site, are_numbers, counting, part

op = relax.op
Rule = Callable[[Site], Any]  # gives a padded tensor, or a list of them

_ELEMENTWISE = {
    *("Abs", "Add", "And", "Atan", "Cast", "Ceil", "Clip", "Cos", "DequantizeLinear", "Div"),
    *("Equal", "Erf", "Exp", "Floor", "Greater", "GreaterOrEqual", "Identity", "IsInf", "IsNaN"),
    *("LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or"),
    *("Pow", "QuantizeLinear", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin"),
    *("Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor"),
}
# Their results hold only elements of their first input.
MOVERS = {
    *("Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def _aligned(site: Site, place: int, rank: int) -> relax.Expr:
    """An input that broadcasts against the result, which has that rank."""
    if not site.padded[place]:
        return site.inputs[place]
    shape, target = site.shape(place), sizes_of(site.results[0])
    for size, wanted in zip(shape[::-1], target[::-1], strict=False):
        need(not site.is_counted(size, wanted) or are_same(size, 1) or are_same(size, wanted))
    if len(shape) == rank:
        return site.rows(place)
    return typed(op.reshape(site.rows(place), site.room([*[1] * (rank - len(shape)), *shape])))


def _elementwise(site: Site) -> Any:
    kind, rank = site.node.op_type, site.results[0].ty.ndim
    need(site.opset >= 7)
    if kind == "Clip" or kind.endswith("Linear"):  # the other inputs are settings
        need(all(x is None or are_same(math.prod(sizes_of(x)), 1) for x in site.inputs[1:]))
        return site.again([site.rows(), *site.inputs[1:]])
    divides_integers = kind in ("Div", "Mod") and not is_float(site.inputs[1])
    need(not (divides_integers and site.padded[1]))  # the padding may hold a 0
    return site.again([_aligned(site, place, rank) for place in range(len(site.inputs))])


def _reshape(site: Site) -> relax.Expr:
    """The padding stays at the end of a counted axis if as many elements lie before that."""
    outers = []
    for shape in site.shape(), sizes_of(site.results[0]):
        counted = [axis for axis, size in enumerate(shape) if site.is_counted(size)]
        need(len(counted) <= 1)
        outers += [math.prod(shape[:axis]) for axis in counted]
    need(not outers or (len(outers) == 2 and are_same(*outers)))
    need(are_same(math.prod(site.room()), math.prod(sizes_of(site.rows()))))
    return op.reshape(site.rows(), site.room())


def _transpose(site: Site) -> relax.Expr:
    axes = site.attribute("perm") or range(len(site.shape()))[::-1]
    return op.permute_dims(site.rows(), [0, *(axis + 1 for axis in axes)])


def _expand(site: Site) -> relax.Expr:
    return op.broadcast_to(_aligned(site, 0, site.results[0].ty.ndim), site.room())


def _constant_of_shape(site: Site) -> relax.Expr:
    (one,) = site.again([literal([1], "int64")])
    return op.broadcast_to(one, site.room())


def _range(site: Site) -> relax.Expr:
    need(are_known(site.inputs[0], site.inputs[2]))
    room = site.room()
    steps = op.multiply(op.astype(counting(room[1]), dtype_of(site.inputs[0])), site.inputs[2])
    return op.broadcast_to(op.add(steps, site.inputs[0]), room)


def _slice(site: Site) -> Any:
    need(site.opset >= 10)
    starts, ends, axes, steps = map(site.integers, range(1, 5))
    shape, room = site.shape(), site.room()
    need(are_numbers(*starts, *axes, *steps))
    axes = [axis % len(shape) for axis in axes or range(len(starts))]
    steps = steps or [1] * len(starts)
    for at, axis in enumerate(axes):
        if site.is_counted(shape[axis], ends[at]):  # so nothing may count from the end
            need(starts[at] >= 0 and steps[at] > 0)
            need(are_same(simplified(ends[at] >= 0), True))
            ends[at] = (
                ends[at] if are_numbers(ends[at]) else starts[at] + room[axis + 1] * steps[at]
            )
    need(are_numbers(*ends))
    settings = starts, ends, [axis + 1 for axis in axes], steps
    return site.again([site.rows(), *(literal(one, "int64") for one in settings)])


def _picked(site: Site, data: relax.Expr, axes: int, indices: relax.Expr) -> relax.Expr:
    """The indices count through the first axes of one image's data. They take those axes' place."""
    (images, *shape), (_, *listed) = sizes_of(data), sizes_of(indices)
    rows, width, count = (simplified(math.prod(x)) for x in (shape[:axes], shape[axes:], listed))
    picked = pick_rows(
        op.reshape(data, [images, rows, width]), op.reshape(indices, [images, count])
    )
    return typed(op.reshape(picked, [images, *listed, *shape[axes:]]))


def _indices(site: Site, indices: relax.Expr, size: Size, may_wrap: bool = True) -> relax.Expr:
    """Of the second input. On a padded axis, a negative one would count from the wrong end."""
    if site.is_index(1) or (may_wrap and not site.is_counted(size)):
        return indices
    return site.from_start(indices, size)


def _gather(site: Site) -> Any:
    axis, shape = site.axis(), site.shape()
    if not site.padded[1] and (site.is_index(1) or not site.is_counted(shape[axis])):
        return site.again([site.rows(), site.inputs[1]], axis=axis + 1)
    if are_known(site.inputs[0]) and axis == 0:
        return op.take(site.inputs[0], site.rows(1), 0, "wrap")
    others = [at + 1 for at in range(len(shape)) if at != axis]
    data = typed(op.permute_dims(site.rows(), [0, axis + 1, *others])) if axis else site.rows()
    picked = _picked(site, data, 1, _indices(site, site.rows(1), shape[axis]))
    listed, rank = len(site.shape(1)), picked.ty.ndim
    order = [*range(listed + 1, listed + 1 + axis), *range(1, listed + 1)]
    return op.permute_dims(picked, [0, *order, *range(listed + 1 + axis, rank)]) if axis else picked


def _gather_nd(site: Site) -> relax.Expr:
    *listed, depth = site.shape(1)
    need(are_numbers(depth) and depth and not site.attribute("batch_dims"))
    flat, room = None, site.room(site.shape())[1:]
    for axis, size in enumerate(site.shape()[:depth]):
        column = _indices(site, part(site.rows(1), axis, 1), size, may_wrap=depth == 1)
        stride = site.count(room[axis], 0)
        flat = column if flat is None else op.add(op.multiply(flat, stride), column)
    return _picked(site, site.rows(), depth, typed(op.reshape(flat, site.room(listed))))


def _gather_elements(site: Site) -> relax.Expr:
    axis = site.axis()
    pairs = enumerate(zip(site.room(site.shape())[1:], site.room()[1:], strict=True))
    need(all(are_same(*pair) for at, pair in pairs if at != axis))
    indices = _indices(site, site.rows(1), site.shape()[axis], may_wrap=False)
    last = site.count(simplified(sizes_of(site.rows())[axis + 1] - 1), 0)
    inside = op.minimum(op.maximum(op.astype(indices, "int64"), literal(0, "int64")), last)
    return op.gather_elements(site.rows(), inside, axis + 1)


def _scatter_nd(site: Site) -> relax.Expr:
    """The padding goes to a spare row."""
    shape, (*listed, depth) = site.shape(), site.shape(1)
    need(are_same(site.lane.images, 1) and are_numbers(*shape, depth))
    sizes = literal(shape[:depth], "int64")
    spare = [shape[0], *[0] * (depth - 1)]
    indices = site.filled(spare, range(len(listed)), place=1)
    indices = op.where(op.less(indices, literal(0, "int64")), op.add(indices, sizes), indices)
    data = op.concat([site.inputs[0], op.zeros([1, *shape[1:]], dtype_of(site.inputs[0]))])
    (result,) = site.again([data, *(op.squeeze(x, [0]) for x in (indices, site.rows(2)))])
    return op.expand_dims(op.strided_slice(result, [0], [0], [shape[0]]), [0])


def _concat(site: Site) -> Any:
    axis = site.axis()
    places = [at for at in range(len(site.inputs)) if not are_same(site.shape(at)[axis], 0)]
    for place in places:
        pairs = enumerate(zip(site.shape(place), sizes_of(site.results[0]), strict=True))
        need(all(are_same(*pair) for at, pair in pairs if at != axis))
    joined = typed(op.concat(list(map(site.rows, places)), axis + 1))
    sizes = [site.shape(place)[axis] for place in places]
    if not site.is_counted(*sizes[:-1]):
        return joined
    # Each place steps over the padding of the parts that end before it.
    total = sizes_of(joined)[axis + 1]
    sources = targets = site.for_each_image(counting(total), [total])
    for end, size in enumerate(sizes[:-1], 1):
        gap = op.subtract(site.count(site.counts.capacity(size), 2), site.count(size, 2))
        is_before = op.less(targets, site.count(simplified(sum(sizes[:end])), 2))
        sources = op.where(is_before, sources, op.add(sources, gap))
    order = [0, axis + 1, *(at for at in range(1, joined.ty.ndim) if at != axis + 1)]
    sources = typed(op.minimum(sources, site.count(simplified(total - 1), 0)))
    picked = _picked(site, typed(op.permute_dims(joined, order)), 1, sources)
    return op.permute_dims(picked, np.argsort(order).tolist())


def _pad(site: Site) -> Any:
    need(site.opset >= 11 and site.attribute("mode", b"constant") == b"constant")
    need(are_known(site.given(2)))
    shape, widths = site.shape(), site.integers(1)
    before = [0] * len(shape)
    for axis, width in zip(site.integers(3) or range(len(shape)), widths, strict=False):
        before[axis] = width
    need(are_numbers(*before) and min(before) >= 0)
    pairs = zip(site.room(shape), site.room(), [0, *before], strict=True)
    after = [simplified(room - own - first) for own, room, first in pairs]
    need(are_numbers(*after))
    fill = constant(site.given(2))
    rows = site.filled(0 if fill is None else fill.item())
    if not any(before + after):
        return rows
    return site.again([rows, literal([0, *before, *after], "int64"), site.given(2)])


def _extreme(tensor: relax.Expr, largest: bool) -> Any:
    if is_float(tensor):
        return math.inf if largest else -math.inf
    need(dtype_of(tensor) != "bool")
    limits = np.iinfo(dtype_of(tensor))
    return limits.max if largest else limits.min


def _neutral(site: Site) -> Any:
    """What changes nothing in the node's reduction."""
    kind = site.node.op_type
    need(kind != "ReduceMean" and not site.attribute("select_last_index"))
    if kind.endswith(("Max", "Min")):
        return _extreme(site.inputs[0], largest=kind.endswith("Min"))
    return int(kind == "ReduceProd")


def _reduce(site: Site) -> Any:
    shape, given = site.shape(), site.integers(1) or site.attribute("axes")
    need(shape and (given or not site.attribute("noop_with_empty_axes")))
    axes = [axis % len(shape) for axis in given or range(len(shape))]
    is_counted = site.is_counted(*(shape[axis] for axis in axes))
    rows = site.filled(_neutral(site), axes) if is_counted else site.rows()
    return site.again([rows, literal([axis + 1 for axis in axes], "int64")], axes=None)


def _arg_extreme(site: Site) -> Any:
    axis = site.axis()
    is_counted = site.is_counted(site.shape()[axis])
    rows = site.filled(_neutral(site), [axis]) if is_counted else site.rows()
    return site.again([rows], axis=axis + 1)


def _top_k(site: Site) -> Any:
    """The padding comes last, so it loses ties."""
    axis = site.axis(-1)
    wanted = site.room()[axis + 1]
    need(are_numbers(wanted) and site.opset >= 10)
    rows = site.filled(_extreme(site.inputs[0], not site.attribute("largest", 1)), [axis])
    return site.again([rows, literal([wanted], "int64")], axis=axis + 1)


def _along_a_whole_axis(site: Site, default: int) -> Any:
    axis = site.axis(default)
    need(not site.is_counted(site.shape()[axis]) and (site.opset >= 13 or default == 0))
    return site.again([site.rows(), *site.inputs[1:]], axis=axis + 1)


def _roi_align(site: Site) -> relax.Expr:
    need(are_same(site.lane.images, 1) and not site.is_counted(*site.shape()))
    regions = (op.squeeze(site.filled(0, place=place), [0]) for place in (1, 2))
    return op.expand_dims(site.again([site.inputs[0], *regions])[0], [0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **{f"Reduce{kind}": _reduce for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _range,
    "RoiAlign": _roi_align,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Softmax": functools.partial(_along_a_whole_axis, default=-1),
    "Split": functools.partial(_along_a_whole_axis, default=0),
    "TopK": _top_k,
    "Transpose": _transpose,
}
