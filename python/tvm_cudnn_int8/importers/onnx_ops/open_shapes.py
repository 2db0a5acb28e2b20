"""Ops whose result's shape TVM loses when an axis is open, or an operand is computed from one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx
from tvm import relax, te, tirx

from ..._data.onnx_file import node_attributes
from ..size_algebra import (
    Size,
    are_same,
    as_expr,
    cancelled,
    factors,
    is_open,
    seem_same,
    simplified,
    upper_bound,
)
from .operands import (
    Attributes,
    Inputs,
    are_known,
    cast,
    compute,
    dtype_of,
    is_float,
    like,
    open_slice,
    run_time_sizes,
    setting,
    sizes_of,
    typed,
)

# The elements of a small tensor, unless they depend on the values of the model's inputs.
Reader = Callable[[relax.Expr], list[Size] | None]

_WIDEST_OPEN_PADDING = 256
_PAST_ANY_END = 10**9
_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"),
}


def _in_terms_of(data: relax.Expr, target: list[Size]) -> relax.Expr:
    """With the target's formulas for its own sizes, so that they cancel. Each call checks them."""
    wanted = [one for size in target for one in factors(size) if is_open(one)]

    def twin(factor: Size) -> Size:
        if not is_open(factor) or any(are_same(factor, one) for one in wanted):
            return factor
        return next((one for one in wanted if seem_same(factor, one)), factor)

    sizes = sizes_of(data)
    twins = [simplified(math.prod(map(twin, factors(size)))) for size in sizes]
    return data if all(map(are_same, sizes, twins)) else checked_shape(data, twins)


def _reshape(inputs: Inputs, attrs: Attributes, read: Reader) -> relax.Expr | None:
    before, target = sizes_of(inputs[0]), None if inputs[1] is None else read(inputs[1])
    if target and attrs.get("allowzero") and any(are_same(size, 0) for size in target):
        return relax.op.zeros(target, dtype_of(inputs[0]))  # TVM's reshape would divide by 0
    if target is None or not any(map(is_open, before + target)):
        return None
    if not attrs.get("allowzero"):
        target = [before[i] if are_same(size, 0) else size for i, size in enumerate(target)]
    data, stated = inputs[0], [size for size in target if not are_same(size, -1)]
    if is_open(cancelled(before, stated)[1]):
        data = _in_terms_of(data, stated)
    for axis, size in enumerate(target):
        if are_same(size, -1):
            above, below = cancelled(sizes_of(data), target[:axis] + target[axis + 1 :])
            target[axis] = above // (tirx.max(below, 1) if is_open(below) else below)
    return relax.op.reshape(data, relax.ShapeExpr([*map(simplified, target)]))


def _flatten(inputs: Inputs, attrs: Attributes, _: Reader) -> relax.Expr | None:
    sizes, axis = sizes_of(inputs[0]), attrs.get("axis", 1)
    if not any(map(is_open, sizes)):
        return None
    halves = (simplified(cancelled(half, [])[0]) for half in (sizes[:axis], sizes[axis:]))
    return relax.op.reshape(inputs[0], relax.ShapeExpr(list(halves)))


def _count(start: Size, end: Size, step: int) -> Size:
    span = as_expr(end - start if step > 0 else start - end)
    return simplified(tirx.max((span + (abs(step) - 1)) // abs(step), 0))


def _bound(index: Size, size: Size, low: int, high: Size) -> Size:
    """Counts a negative index from the end, and keeps it from `low` to `high`."""
    # Left in a formula, "to the end" would be a bound that TVM allocates memory for.
    if not is_open(index) and abs(index) >= _PAST_ANY_END:
        return high if index > 0 else low
    index = as_expr(index)
    index = as_expr(simplified(tirx.Select(index < 0, index + size, index)))
    return simplified(tirx.min(tirx.max(index, low), high))


def _known_slice(
    data: relax.Expr, firsts: list[Size], strides: list[int], counts: list[Size]
) -> relax.Expr | None:
    """As Relax's own op, which the engine can take. It leaves out axes that are taken whole."""
    cuts, is_fixed = [], True
    along = zip(sizes_of(data), map(simplified, firsts), strides, counts, strict=True)
    for axis, (size, first, step, count) in enumerate(along):
        if step == 1 and are_same(first, 0) and are_same(count, size):
            continue
        if step < 0 or are_same(count, 0):
            return None
        is_fixed = is_fixed and not any(map(is_open, (size, first, count)))
        cuts.append((axis, first, count, step))
    if not cuts or not is_fixed:
        return open_slice(data, cuts) if cuts else data
    bounds = [(axis, first, first + (n - 1) * step + 1, step) for axis, first, n, step in cuts]
    return relax.op.strided_slice(data, *map(list, zip(*bounds, strict=True)))


def _slice(inputs: Inputs, _: Attributes, read: Reader) -> relax.Expr | None:
    if inputs[1] is None or any(x is not None and read(x) is None for x in inputs[1:]):
        return None
    starts, ends, axes, steps = ([] if x is None else read(x) or [] for x in inputs[1:5])
    if any(map(is_open, axes + steps)) or 0 in steps:
        return None
    shape, is_static = sizes_of(inputs[0]), not any(map(is_open, starts + ends))
    firsts, strides = [as_expr(0)] * len(shape), [1] * len(shape)
    cuts = axes or range(len(starts)), starts, ends, steps or [1] * len(starts)
    for axis, start, end, step in zip(*cuts, strict=True):
        size, backwards = shape[axis], int(step < 0)
        if is_static and (start, step) == (0, 1) and end >= _PAST_ANY_END:
            continue
        is_static = is_static and not is_open(size)
        first = _bound(start, size, 0, size - backwards)
        shape[axis] = _count(first, _bound(end, size, -backwards, size - backwards), step)
        firsts[axis], strides[axis] = as_expr(first), step

    def element(x: te.Tensor, firsts: list[Any], *index: Any) -> Any:
        return x[tuple(a + i * step for a, i, step in zip(firsts, index, strides, strict=True))]

    if is_static:
        return None
    known = _known_slice(inputs[0], firsts, strides, shape)
    return compute("slice", shape, element, inputs[0], firsts) if known is None else known


def _range(inputs: Inputs, _: Attributes, read: Reader) -> relax.Expr | None:
    given, dtype = [read(x) or [] for x in inputs[:3]], dtype_of(inputs[0])
    if not all(given) or are_known(*inputs):
        return None
    start, end, step = (as_expr(items[0]) for items in given)
    if isinstance(start, tirx.FloatImm) and are_same(step, 1):  # as for the centres of cells
        whole, fraction = divmod(start.value, 1)
        counted = _counted(as_expr(whole), end, step, dtype)
        return None if counted is None else relax.op.add(counted, like(counted, fraction))
    return _counted(start, end, step, dtype)


def _counted(start: Size, end: Size, step: Size, dtype: str) -> relax.Expr | None:
    if not isinstance(step, tirx.IntImm) or "float" in f"{start.ty}{end.ty}" or not step.value:
        return None
    count = _count(start, end, step.value)
    if is_open(count) or is_open(simplified(start)):
        end = simplified(start + count * step)
        counted = relax.op.arange(start, end, step, "int64" if "float" in dtype else dtype)
        return cast(counted, dtype)
    return typed(compute("range", [count], lambda a, i: (a + i * step).astype(dtype), start))


def _tile(inputs: Inputs, _: Attributes, read: Reader) -> relax.Expr | None:
    repeats = read(inputs[1])
    if repeats is None or len(repeats) != inputs[0].ty.ndim:
        return None
    if are_known(inputs[1]):
        return relax.op.tile(inputs[0], repeats) if min(repeats, default=0) > 0 else None
    pairs = list(zip(repeats, sizes_of(inputs[0]), strict=True))
    once = relax.op.reshape(inputs[0], [size for _, own in pairs for size in (1, own)])
    repeated = relax.op.broadcast_to(once, [size for pair in pairs for size in pair])
    return relax.op.reshape(repeated, [simplified(times * own) for times, own in pairs])


def _gather_elements(inputs: Inputs, attrs: Attributes, _: Reader) -> relax.Expr | None:
    """From one line, as of token types by position, it is a plain lookup."""
    data, indices = inputs[:2]
    sizes = sizes_of(data)
    count = sizes.pop(attrs.get("axis", 0))
    if not any(map(is_open, sizes_of(indices))) or not all(are_same(size, 1) for size in sizes):
        return None
    return relax.op.take(relax.op.reshape(data, [count]), indices, 0, "wrap")


def _source_of_padding(index: Any, size: Any, mode: bytes) -> Any:
    if mode == b"wrap":
        return index % size
    if mode == b"reflect":
        turn = index % tirx.max(2 * size - 2, 1)
        return tirx.min(turn, 2 * size - 2 - turn)
    return tirx.max(tirx.min(index, size - 1), 0)


def pad_by_formulas(
    data: relax.Expr, widths: dict[int, tuple[Size, Size]], fill: float, mode: str = "constant"
) -> relax.Expr | None:
    """In Relax's own ops: it pads by the most that the widths can be, and slices that.

    None if they have no modest bound. The engine makes one index map of the two.
    """
    shape, most, cuts = sizes_of(data), [0] * 2 * data.ty.ndim, []
    for axis, (before, after) in widths.items():
        axis %= len(shape)
        most[2 * axis : 2 * axis + 2] = (max(upper_bound(width), 0) for width in (before, after))
        if is_open(before) or is_open(after) or min(before, after) < 0:
            count = simplified(as_expr(shape[axis]) + before + after)
            cuts.append((axis, simplified(most[2 * axis] - as_expr(before)), count, 1))
    if max(most) > _WIDEST_OPEN_PADDING or (not is_float(data) and abs(fill) > 2**24):
        return None
    data = typed(relax.op.nn.pad(data, most, mode, fill)) if any(most) else data
    return open_slice(data, cuts) if cuts else data


def _pad(inputs: Inputs, attrs: Attributes, read: Reader) -> relax.Expr | None:
    data, amounts, fill, given_axes = inputs[:4]
    if are_known(amounts, fill):
        return None
    shape, mode = sizes_of(data), attrs.get("mode", b"constant")
    axes = range(len(shape)) if given_axes is None else setting(given_axes, "axes").tolist()
    widths, half = read(amounts), len(axes)

    if widths and mode == b"constant" and are_known(fill):
        pairs = dict(zip(axes, zip(widths[:half], widths[half:], strict=True), strict=True))
        value = 0.0 if fill is None else float(setting(fill, "fill").item())
        if (result := pad_by_formulas(data, pairs, value)) is not None:
            return result

    def padded(amounts: te.Tensor, sizes: list[Any], index: Any) -> Any:
        size = functools.reduce(
            lambda rest, i: tirx.Select(index == i, sizes[i], rest), range(half), as_expr(0)
        )
        return size + amounts[index] + amounts[half + index]

    sizes = [as_expr(shape[axis]) for axis in axes]
    if widths is None:
        sizes = run_time_sizes(compute("padded_sizes", [half], padded, amounts, sizes))
    else:
        sizes = [simplified(size + widths[i] + widths[half + i]) for i, size in enumerate(sizes)]
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size

    def element(x: te.Tensor, amounts: te.Tensor, fill: te.Tensor, *index: Any) -> Any:
        source, inside = list(index), []
        for i, axis in enumerate(axes):
            # A negative amount crops, and the padding repeats what is left.
            first = tirx.max(-amounts[i], 0)
            left = x.shape[axis] - first - tirx.max(-amounts[half + i], 0)
            at = index[axis] - tirx.max(amounts[i], 0)
            inside += [at >= 0, at < left]
            source[axis] = first + _source_of_padding(at, tirx.max(left, 1), mode)
        if mode != b"constant":
            return x[tuple(source)]
        return tirx.if_then_else(tirx.all(*inside), x[tuple(source)], fill())

    fill = like(data, 0) if fill is None else relax.op.reshape(cast(fill, dtype_of(data)), [])
    return compute("pad", shape, element, data, amounts, typed(fill))


def checked_shape(tensor: relax.Expr, shape: list[Size]) -> relax.Expr:
    """The same tensor, known to have that shape. A call in which it has another one fails."""
    builder = relax.BlockBuilder.current()
    # A cast to a bare variable would be taken to define it, and be dropped.
    disguised = [tirx.Max(size, as_expr(0)) if is_open(size) else size for size in shape]
    checked = builder.match_cast(tensor, relax.TensorType(disguised, dtype_of(tensor)))
    return builder.emit(relax.op.reshape(checked, relax.ShapeExpr(shape)))


def equate_axes(tensors: Inputs, groups: list[list[tuple[int, int]]]) -> None:
    """Gives one size to each group of (tensor, axis), in place.

    TVM cannot tell that two inputs have one batch, or that min(n, 512) is n.
    """
    shapes = [sizes_of(tensor) for tensor in tensors]
    changed = set()
    for group in groups:
        sizes = [shapes[index][axis] for index, axis in group]
        best = min(sizes, key=lambda size: (is_open(size), not isinstance(size, tirx.Var)))
        for (index, axis), size in zip(group, sizes, strict=True):
            if is_open(size) and not are_same(size, best):
                shapes[index][axis] = best
                changed.add(index)
    for index in changed:
        tensors[index] = checked_shape(tensors[index], shapes[index])


def _with_plain_ones(tensor: relax.Expr, operands: Inputs) -> relax.Expr:
    """A formula that is never above 1 must be known for 1, to broadcast against a larger size."""
    sizes = sizes_of(tensor)
    plain = list(sizes)
    for axis in range(-len(sizes), 0):
        if is_open(sizes[axis]) and upper_bound(sizes[axis]) == 1:
            others = (sizes_of(x)[axis] for x in operands if x.ty.ndim >= -axis)
            plain[axis] = 1 if max(map(upper_bound, others)) > 1 else sizes[axis]
    return tensor if all(map(are_same, sizes, plain)) else checked_shape(tensor, plain)


def _equate_operands(op: str, inputs: Inputs, attrs: Attributes) -> None:
    if not any(is_open(size) for tensor in inputs for size in sizes_of(tensor)):
        return
    if op in _BROADCASTING:
        inputs[:] = [_with_plain_ones(tensor, inputs) for tensor in inputs]
    shapes = [sizes_of(tensor) for tensor in inputs]
    rank, groups = max(map(len, shapes)), []
    for axis in range(-rank, -2 if op == "MatMul" else 0):
        group = [(index, axis) for index, shape in enumerate(shapes) if len(shape) >= -axis]
        if op != "Concat":
            groups.append([(i, axis) for i, _ in group if not are_same(shapes[i][axis], 1)])
        elif (axis - attrs.get("axis", 1)) % rank:
            groups.append(group)
    if op == "MatMul":
        groups.append([(0, -1), (1, -min(2, len(shapes[1])))])
    equate_axes(inputs, [group for group in groups if len(group) > 1])


def _forget_empty_operands(op: str, inputs: Inputs) -> None:
    """TVM takes a kernel that gives no elements for a reshape, and then fails."""
    empty = [x is not None and any(not is_open(s) and s == 0 for s in sizes_of(x)) for x in inputs]
    if op == "Concat" and not all(empty):
        inputs[:] = [x for x, is_empty in zip(inputs, empty, strict=True) if not is_empty]
        return
    for index, x in enumerate(inputs):
        if empty[index] and not are_known(x):
            inputs[index] = relax.BlockBuilder.current().emit(
                relax.op.zeros(x.ty.shape, x.ty.dtype)
            )


_CONVERTERS = {
    "Flatten": _flatten,
    "GatherElements": _gather_elements,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}


def convert(node: onnx.NodeProto, inputs: Inputs, read: Reader) -> list[relax.Expr] | None:
    """None leaves the node to its usual converter, with any change that was made to its inputs."""
    op = node.op_type
    _forget_empty_operands(op, inputs)
    if op in _BROADCASTING or op in ("Concat", "MatMul"):
        _equate_operands(op, inputs, node_attributes(node))
    if op not in _CONVERTERS:
        return None
    result = _CONVERTERS[op]([*inputs, *[None] * 4], node_attributes(node), read)
    return None if result is None else [result]
