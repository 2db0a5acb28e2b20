"""The ops whose results have a size that depends on the data: NonZero and NonMaxSuppression."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from tvm import relax, tirx

from ..._data.onnx_file import node_attributes
from ..._data.onnx_parts import all_graphs, names_read
from ..onnx_ops.operands import cast, constant, emit, literal, size_tensor, sizes_of, typed
from ..size_algebra import Size, are_same, as_expr, is_open, simplified
from . import kernels
from .counts import need
from .site import Site, counting, part

op = relax.op
_EXACT_IN_FLOATS = 2**20  # up to here, (index + 0.5) / size stays clear of whole numbers
_MODEST_ROOM = 4096


class Listed(NamedTuple):
    rows: relax.Expr  # [images, room, width]
    count: relax.Expr  # [images, 1]


def _split(found: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """A kernel's indices, and their count."""
    room = simplified(sizes_of(found)[-1] - 1)
    return emit(part(found, 0, room)), emit(part(found, room, 1))


def _coordinates(flat: relax.Expr, shape: list[Size]) -> relax.Expr:
    """The engine divides only floats."""
    total, rest = math.prod(shape), typed(op.expand_dims(flat, [2]))
    columns: list[relax.Expr] = []
    for size in shape[:0:-1]:
        if not is_open(total) and 0 < total <= _EXACT_IN_FLOATS:
            middle = op.add(cast(rest, "float32"), literal(0.5, "float32"))
            outer = cast(op.multiply(middle, literal(1 / size, "float32")), "int64")
        else:
            outer = op.floor_divide(rest, size_tensor(simplified(tirx.max(as_expr(size), 1))))
        outer = emit(outer)
        columns.insert(0, op.subtract(rest, op.multiply(outer, size_tensor(size))))
        rest = outer
    return typed(op.concat([rest, *columns], 2)) if columns else rest


def _of_all_images(site: Site, found: Listed, is_batch: bool) -> Listed:
    """Adds the column of images' numbers."""
    if is_batch:
        return Listed(*kernels.join_images(*found))
    zeros = site.for_each_image(literal(0, "int64"), [sizes_of(found.rows)[1], 1])
    return Listed(emit(op.concat([zeros, found.rows], 2)), found.count)


def non_zero(site: Site, batch: Size) -> Listed:
    """Its rows are the columns of ONNX's result."""
    given, padded = site.shape(), site.padded[0]
    is_batch = len(given) > 1 and are_same(given[0], batch) and not are_same(batch, 1)
    is_batch = is_batch and not padded
    rows = site.inputs[0] if is_batch else site.filled(0) if padded else site.rows()
    images, *shape = sizes_of(rows)
    flags = op.reshape(cast(rows, "bool"), [images, simplified(math.prod(shape))])
    flat, count = _split(kernels.find(typed(flags)))
    found = Listed(emit(_coordinates(flat, shape)), count)
    return _of_all_images(site, found, True) if is_batch else found


def _settings(site: Site) -> list[relax.Expr]:
    defaults = np.zeros(1, "int64"), np.zeros(1, "float32"), np.full(1, -np.inf, "float32")
    settings = []
    for place, default in enumerate(defaults, 2):
        known = default if site.given(place) is None else constant(site.given(place))
        if known is None:
            settings.append(emit(op.reshape(cast(site.inputs[place], default.dtype.name), [1])))
        else:
            settings.append(literal(known.reshape(1), default.dtype.name))
    return [*settings, literal([site.attribute("center_point_box", 0)], "int64")]


def _room(length: Size, most: relax.Expr, rows_read: float) -> Size:
    known = constant(most)
    limit = max(1, min(rows_read, math.inf if known is None else known.item()))
    if not is_open(length):
        return max(1, min(limit, length))
    if limit <= _MODEST_ROOM:  # a fixed room suits more of the ops that follow
        return limit
    return length if limit >= 2**31 else simplified(tirx.min(length, as_expr(limit)))


def suppression(site: Site, rows_read: float) -> Listed:
    """`rows_read` is how many of its first rows the model uses, so it can stop there."""
    images, classes, length = site.shape(1)
    is_batch, real = not are_same(images, 1), None
    if is_batch:
        need(not any(site.padded[:2]))
        boxes, scores = site.inputs[:2]
    else:
        boxes, scores = (typed(op.squeeze(site.rows(place), [1])) for place in (0, 1))
        if site.is_counted(length) and site.padded[1]:
            need(site.padded[0] and are_same(length, site.shape(0)[1]))
            real = site.counts.values(length)
            need(real.ty.ndim)
        else:
            need(not (site.padded[0] and site.is_counted(*site.shape(0))))
    settings = _settings(site)
    room = _room(sizes_of(scores)[2], settings[0], rows_read)
    kept, counts = _split(kernels.suppress(scores, boxes, real, settings, room))
    images, total = sizes_of(scores)[0], simplified(as_expr(classes) * room)
    kinds = op.broadcast_to(
        op.reshape(counting(classes), [classes, 1, 1]), [images, classes, room, 1]
    )
    pairs = op.reshape(op.concat([kinds, op.expand_dims(kept, [3])], 3), [images, total, 2])
    if are_same(classes, 1):
        found = Listed(emit(pairs), emit(op.reshape(counts, [images, 1])))
    else:
        is_kept = typed(op.reshape(op.less(counting(room), counts), [images, total]))
        places, count = _split(kernels.find(is_kept))
        found = Listed(kernels.pick_rows(pairs, places), count)
    return _of_all_images(site, found, is_batch)


class Readers:
    """Looks ahead, to where a model keeps only the first rows of a tensor."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        graphs = list(all_graphs(model))
        for node in (node for graph in graphs for node in graph.node):
            for name in names_read(node):
                self._readers[name].append(node)
        self._outputs = {output.name for graph in graphs for output in graph.output}
        self._constants = {one.name: one for graph in graphs for one in graph.initializer}

    def rows_read(self, name: str) -> float:
        if name in self._outputs:
            return math.inf
        return max((self._through(node, name) for node in self._readers[name]), default=0)

    def _setting(self, node: onnx.NodeProto, place: int, default: list[int]) -> list[int]:
        """A setting that is computed counts as negative."""
        name = node.input[place] if place < len(node.input) else ""
        if name not in self._constants:
            return [-1] if name else default
        return list(numpy_helper.to_array(self._constants[name]).ravel().tolist())

    def _through(self, node: onnx.NodeProto, name: str) -> float:
        kind, attributes = node.op_type, node_attributes(node)
        places = [place for place, given in enumerate(node.input) if given == name]
        keeps_rows = kind in ("Cast", "Identity")
        if kind == "Gather":
            axis = attributes.get("axis", 0)
            keeps_rows = (places == [0] and axis > 0) or (places == [1] and axis == 0)
        elif kind == "Squeeze" and places == [0]:
            keeps_rows = min(self._setting(node, 1, attributes.get("axes", [0]))) > 0
        elif kind == "Slice" and places == [0]:
            starts, ends = (self._setting(node, place, [-1]) for place in (1, 2))
            axes = self._setting(node, 3, list(range(len(starts))))
            keeps_rows = len(node.input) > 3 and min(axes) > 0
            if axes[0] == 0 and min(starts[0], ends[0], self._setting(node, 4, [1])[0]) >= 0:
                return ends[0]
        return self.rows_read(node.output[0]) if keeps_rows and not node.domain else math.inf
