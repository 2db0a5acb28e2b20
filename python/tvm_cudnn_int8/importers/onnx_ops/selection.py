"""NonMaxSuppression and NonZero, as loops on the host.

TVM's suppression drops negative scores and ignores thresholds that are computed, and its NonZero
needs Python at run time. This file has no `annotations` import, since TVMScript evaluates them.
"""

# mypy: disable-error-code="valid-type"

import math
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.script import tirx as T

from ...relax.host_calls import ON_HOST
from ..size_algebra import as_expr
from .open_shapes import equate_axes
from .operands import (
    Attributes,
    Converter,
    Inputs,
    cast,
    compute,
    constant,
    run_time_sizes,
    sizes_of,
)


def _search(
    name: str, loop: tirx.PrimFunc, arguments: Inputs, room: list[Any]
) -> tuple[relax.Expr, Any]:
    """The rows that the loop has room for, and how many of them it filled."""
    builder = relax.BlockBuilder.current()
    function = builder.add_func(loop.with_attr(ON_HOST), name)
    types = [relax.TensorType(shape, "int64") for shape in (room, [1])]
    both = builder.emit(relax.call_tir(function, arguments, types))
    rows, total = (builder.emit(relax.TupleGetItem(both, index)) for index in (0, 1))
    return rows, run_time_sizes(total)[0]


def _overlap(corners: Any, image: Any, first: Any, second: Any) -> Any:
    """Intersection over union. A box is its lowest corner, and then its highest."""
    a, b = ([corners[image, box, index] for index in range(4)] for box in (first, second))
    height, width = (tirx.min(a[i + 2], b[i + 2]) - tirx.max(a[i], b[i]) for i in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - height * width
    return tirx.Select(tirx.all(height > 0, width > 0), height * width / union, T.float32(0))


@T.prim_func(private=True, s_tir=True)
def _suppress(
    corners_in: T.handle,
    scores_in: T.handle,
    most: T.Buffer((1,), "int64"),
    most_overlap: T.Buffer((1,), "float32"),
    least_score: T.Buffer((1,), "float32"),
    kept_out: T.handle,
    total: T.Buffer((1,), "int64"),
) -> None:
    images, classes, boxes, room = T.int64(), T.int64(), T.int64(), T.int64()
    corners = T.match_buffer(corners_in, (images, boxes, 4), "float32")
    scores = T.match_buffer(scores_in, (images, classes, boxes), "float32")
    kept = T.match_buffer(kept_out, (room, 3), "int64")
    live = T.alloc_buffer((boxes + 1,), "int64")
    count = T.alloc_buffer((), "int64")
    survivors = T.alloc_buffer((), "int64")
    best = T.alloc_buffer((), "int64")
    total[0] = 0
    for image, kind in T.grid(images, classes):
        count[()] = 0
        for box in range(boxes):
            if scores[image, kind, box] > least_score[0]:
                live[count[()]] = box
                count[()] += 1
        for _ in range(T.min(most[0], boxes)):
            if count[()] > 0:
                best[()] = live[0]
                for at in range(count[()]):
                    if scores[image, kind, live[at]] > scores[image, kind, best[()]]:
                        best[()] = live[at]
                kept[total[0], 0] = image
                kept[total[0], 1] = kind
                kept[total[0], 2] = best[()]
                total[0] += 1
                survivors[()] = 0
                for at in range(count[()]):
                    overlap = _overlap(corners, image, best[()], live[at])
                    if live[at] != best[()] and not overlap > most_overlap[0]:
                        live[survivors[()]] = live[at]
                        survivors[()] += 1
                count[()] = survivors[()]


def _non_max_suppression(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    tensors = [cast(tensor, "float32") for tensor in inputs[:2]]
    equate_axes(tensors, [[(0, 0), (1, 0)], [(0, 1), (1, 2)]])
    boxes, scores = tensors
    images, classes, count = sizes_of(scores)
    is_centered = attrs.get("center_point_box")

    def corner(boxes: Any, image: Any, box: Any, index: Any) -> Any:
        a, b = boxes[image, box, index % 2], boxes[image, box, index % 2 + 2]
        low, high = (a - b / 2, a + b / 2) if is_centered else (tirx.min(a, b), tirx.max(a, b))
        return tirx.Select(index < 2, low, high)

    defaults = np.zeros(1, "int64"), np.zeros(1, "float32"), np.full(1, -np.inf, "float32")
    limits = [
        relax.const(default, default.dtype.name)
        if given is None
        else relax.op.reshape(cast(given, default.dtype.name), [1])
        for given, default in zip(inputs[2:5], defaults, strict=True)
    ]
    if isinstance(count, int) and (most := constant(inputs[2])) is not None:
        count = min(count, max(0, most.item()))
    arguments = [compute("corners", sizes_of(boxes), corner, boxes), scores, *limits]
    room = [images * classes * count, 3]
    kept, total = _search("non_max_suppression", _suppress, arguments, room)
    return compute("kept", [total, 3], lambda rows, *at: rows[at], kept)


@T.prim_func(private=True, s_tir=True)
def _find_true(flags_in: T.handle, found_out: T.handle, total: T.Buffer((1,), "int64")) -> None:
    count = T.int64()
    flags = T.match_buffer(flags_in, (count,), "int8")
    found = T.match_buffer(found_out, (count,), "int64")
    with T.sblock("root"):
        total[0] = 0
        for at in range(count):
            if flags[at] != 0:
                found[total[0]] = at
                total[0] += 1


def _non_zero(inputs: Inputs, _: Attributes) -> relax.Expr:
    shape = [*map(as_expr, sizes_of(inputs[0]) or [1])]
    flags = relax.op.reshape(cast(cast(inputs[0], "bool"), "int8"), [math.prod(shape)])
    found, total = _search("nonzero", _find_true, [flags], [math.prod(shape)])

    def coordinate(found: Any, shape: list[Any], axis: Any, column: Any) -> Any:
        rest, value = found[column], as_expr(0)
        for index, size in reversed(list(enumerate(shape))):
            value, rest = tirx.Select(axis == index, rest % size, value), rest // size
        return value

    return compute("coordinates", [len(shape), total], coordinate, found, shape)


CONVERTERS: dict[str, Converter] = {"NonMaxSuppression": _non_max_suppression, "NonZero": _non_zero}
