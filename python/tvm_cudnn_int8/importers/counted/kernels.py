"""The kernels that make and use lists of indices. The engine knows the first three by name.

Where it declines one that searches, these loops run on the host. This file has no `annotations`
import, since TVMScript evaluates them.
"""

# mypy: disable-error-code="valid-type"

from typing import Any

from tvm import relax, te, tirx
from tvm.script import tirx as T

from ...relax.host_calls import ON_HOST
from ...relax.selection import KERNEL_PREFIX
from ..onnx_ops.operands import NEVER_FUSED, call_kernel, cast, compute, literal, sizes_of, typed
from ..size_algebra import Size, as_expr, simplified


@T.prim_func(private=True, s_tir=True)
def _find_true(flags_in: T.handle, found_out: T.handle) -> None:
    images, length, room = T.int64(), T.int64(), T.int64()
    flags = T.match_buffer(flags_in, (images, length), "int8")
    found = T.match_buffer(found_out, (images, room), "int64")
    with T.sblock("root"):
        for image in range(images):
            for at in range(room):
                found[image, at] = 0
            for at in range(length):
                if flags[image, at] != 0:
                    found[image, found[image, length]] = at
                    found[image, length] += 1


def find(flags: relax.Expr) -> relax.Expr:
    """From bools [images, length] to the places of the true ones, zeros, and last their count."""
    images, length = sizes_of(flags)
    shape, kernel = [images, simplified(length + 1)], _find_true.with_attr(ON_HOST)
    return call_kernel(KERNEL_PREFIX + "nonzero", kernel, [cast(flags, "int8")], shape, "int64")


def _overlap(boxes: Any, image: Any, pair: tuple[Any, Any], is_centered: Any) -> Any:
    """Intersection over union."""

    def span(box: Any, axis: int) -> tuple[Any, Any]:
        a, b = boxes[image, box, axis], boxes[image, box, axis + 2]
        low = tirx.Select(is_centered, a - b / 2, tirx.min(a, b))
        return low, tirx.Select(is_centered, a + b / 2, tirx.max(a, b))

    a, b = ([span(box, axis) for axis in (0, 1)] for box in pair)
    height, width = (tirx.min(a[i][1], b[i][1]) - tirx.max(a[i][0], b[i][0]) for i in (0, 1))
    union = sum((y[1] - y[0]) * (x[1] - x[0]) for y, x in (a, b)) - height * width
    return tirx.Select(tirx.all(height > 0, width > 0), height * width / union, T.float32(0))


@T.prim_func(private=True, s_tir=True)
def _suppress(
    scores_in: T.handle,
    boxes_in: T.handle,
    real_in: T.handle,
    most: T.Buffer((1,), "int64"),
    most_overlap: T.Buffer((1,), "float32"),
    least_score: T.Buffer((1,), "float32"),
    centered: T.Buffer((1,), "int64"),
    kept_out: T.handle,
) -> None:
    images, classes, length, room, counts = T.int64(), T.int64(), T.int64(), T.int64(), T.int64()
    scores = T.match_buffer(scores_in, (images, classes, length), "float32")
    boxes = T.match_buffer(boxes_in, (images, length, 4), "float32")
    real = T.match_buffer(real_in, (counts, 1), "int64")
    kept = T.match_buffer(kept_out, (images, classes, room), "int64")
    live = T.alloc_buffer((length + 1,), "int64")
    count = T.alloc_buffer((), "int64")
    survivors = T.alloc_buffer((), "int64")
    best = T.alloc_buffer((), "int64")
    for image, kind in T.grid(images, classes):
        count[()] = 0
        for at in range(room):
            kept[image, kind, at] = 0
        for box in range(T.min(length, real[image % counts, 0])):
            if scores[image, kind, box] > least_score[0]:
                live[count[()]] = box
                count[()] += 1
        for place in range(T.min(most[0], room - 1)):
            if count[()] > 0:
                best[()] = live[0]
                for at in range(count[()]):
                    if scores[image, kind, live[at]] > scores[image, kind, best[()]]:
                        best[()] = live[at]
                kept[image, kind, place] = best[()]
                kept[image, kind, room - 1] += 1
                survivors[()] = 0
                for at in range(count[()]):
                    overlap = _overlap(boxes, image, (best[()], live[at]), centered[0] != 0)
                    if live[at] != best[()] and not overlap > most_overlap[0]:
                        live[survivors[()]] = live[at]
                        survivors[()] += 1
                count[()] = survivors[()]


def suppress(
    scores: relax.Expr,
    boxes: relax.Expr,
    real: relax.Expr | None,
    settings: list[relax.Expr],
    room: Size,
) -> relax.Expr:
    """Gives [images, classes, room + 1]: the boxes that stay, zeros, and last their count.

    `real` is how many boxes each image has. The settings are as `_suppress` takes them.
    """
    real = literal([[2**62]], "int64") if real is None else real
    operands = [cast(scores, "float32"), cast(boxes, "float32"), real, *settings]
    shape, kernel = [*sizes_of(scores)[:2], simplified(room + 1)], _suppress.with_attr(ON_HOST)
    return call_kernel(KERNEL_PREFIX + "non_max_suppression", kernel, operands, shape, "int64")


def pick_rows(data: relax.Expr, indices: relax.Expr) -> relax.Expr:
    """From [images, rows, width] and [images, count]. No index reads outside the data."""

    def element(data: te.Tensor, indices: te.Tensor, image: Any, at: Any, column: Any) -> Any:
        rows = data.shape[1]
        row = indices[image, at].astype("int64") % tirx.max(rows, as_expr(1))
        return tirx.if_then_else(rows > 0, data[image, row, column], tirx.const(0, data.dtype))

    shape = [*sizes_of(indices), sizes_of(data)[2]]
    return compute(KERNEL_PREFIX + "pick_rows", shape, element, typed(data), typed(indices))


@T.prim_func(private=True, s_tir=True)
def _add_up(counts_in: T.handle, starts_out: T.handle) -> None:
    images, places = T.int64(), T.int64()
    counts = T.match_buffer(counts_in, (images, 1), "int64")
    starts = T.match_buffer(starts_out, (1, places), "int64")
    for index in range(places):
        with T.sblock("start"):
            place = T.axis.spatial(places, index)
            T.reads(counts[:, :])
            T.writes(starts[0, place])
            starts[0, place] = 0
            for image in range(place):
                starts[0, place] += counts[image, 0]


@T.prim_func(private=True, s_tir=True)
def _join(lists_in: T.handle, starts_in: T.handle, joined_out: T.handle) -> None:
    images, room, width = T.int64(), T.int64(), T.int64()
    places, total, columns = T.int64(), T.int64(), T.int64()
    lists = T.match_buffer(lists_in, (images, room, width), "int64")
    starts = T.match_buffer(starts_in, (1, places), "int64")
    joined = T.match_buffer(joined_out, (1, total, columns), "int64")
    for index in range(total):
        with T.sblock("row"):
            row = T.axis.spatial(total, index)
            T.reads(lists[:, :, :], starts[:, :])
            T.writes(joined[0, row, :])
            joined[0, row, 0] = 0
            for bit in range(31):  # a binary search for the row's image
                later = T.meta_var(joined[0, row, 0] + T.Cast("int64", T.shift_left(1, 30 - bit)))
                if later < images and starts[0, T.min(later, images)] <= row:
                    joined[0, row, 0] = later
            for column in range(width):
                image = T.meta_var(joined[0, row, 0])
                own = T.meta_var(T.min(row - starts[0, image], room - 1))
                joined[0, row, column + 1] = lists[image, own, column]


def join_images(lists: relax.Expr, counts: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """One list of the rows of [images, room, width], each led by its image, and its count."""
    images, room, width = sizes_of(lists)
    shape = [1, simplified(images + 1)]
    starts = call_kernel("add_up", _add_up.with_attr(NEVER_FUSED), [counts], shape, "int64")
    shape = [1, simplified(images * room), width + 1]
    joined = call_kernel("join", _join.with_attr(NEVER_FUSED), [lists, starts], shape, "int64")
    return joined, compute("total", [1, 1], lambda x, *_: x[0, x.shape[1] - 1], starts)
