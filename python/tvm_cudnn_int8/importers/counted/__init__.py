"""Keeps on the device the tensors whose sizes depend on the data, as after NonZero or suppression.

Such a size is a count. Beside each tensor that has one there is a padded twin, as large as the
count can be, and ops are converted for the twins. The real tensor is a slice of its twin, so the
host reads a count only if the model returns that tensor, or hands it to an op that has no rule.

    i = NonZero(mask)    kept = Gather(x, i)    y = Pad(kept, 300 - len(kept))
    i, n = find(mask)    kept = pick(x, i)      y = where(arange(300) < n, kept[:300], 0)

A twin has a first axis for the images. So where an exporter has unrolled a loop over the batch, the
first turn computes for all, and the others find its results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import onnx
import tvm
from tvm import relax

from ..._data.onnx_file import node_attributes, standard_opset
from ..._data.onnx_parts import all_nodes
from ..onnx_ops.open_shapes import Reader, equate_axes
from ..onnx_ops.operands import (
    Inputs,
    are_known,
    as_tensor,
    constant,
    emit,
    has_shape,
    literal,
    sizes_of,
)
from ..size_algebra import Size, are_same, is_open
from .counts import Counts, Lane, Unpaddable, define_counts, need, settled
from .rules import MOVERS, RULES
from .searches import Listed, Readers, non_zero, suppression
from .site import Convert, Padded, Site, counting, have_same_sizes

_SEARCHES = ("NonMaxSuppression", "NonZero")
# From which input on an op takes only sizes. Its rule gives the same for each image's.
_SHAPES_FROM = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Slice", "TopK"), 1
)
op = relax.op


def _is_empty(tensor: Any) -> bool:
    return tensor is not None and any(are_same(size, 0) for size in sizes_of(tensor))


class CountedSizes:
    """Stands before the usual converters, which `convert` is."""

    def __init__(
        self, model: onnx.ModelProto, counts: Counts, convert: Convert, read: Reader
    ) -> None:
        self._counts, self._convert, self._read = counts, convert, read
        self._opset, self._readers = standard_opset(model), Readers(model)
        kinds = {node.op_type for node in all_nodes(model)}
        self._is_needed = not kinds.isdisjoint({*_SEARCHES, "Compress"})
        self._twins: dict[relax.Expr, Padded | None] = {}
        # Tensors of fixed sizes get their twins only when one is asked for.
        self._pending: dict[relax.Expr, tuple[onnx.NodeProto, Inputs, list[Any]]] = {}
        self._done: dict[Hashable, Any] = {}
        self._assembled: dict[relax.Expr, tuple[relax.Expr, relax.Expr, int]] = {}
        self._batch: Size = 1

    def find_batch(self, inputs: Inputs) -> None:
        self._batch = [*self._sizes(*filter(has_shape, inputs)), 1][0]

    def finish(self, mod: tvm.IRModule) -> tvm.IRModule:
        return define_counts(mod, shapes) if (shapes := self._counts.shapes()) else mod

    def convert(self, node: onnx.NodeProto, inputs: Inputs) -> list[Any]:
        kind = node.op_type
        if not self._is_needed:
            return self._convert(node, inputs)
        if kind in (*_SEARCHES, "Compress"):
            inputs = list(map(as_tensor, inputs))
        if not all(x is None or has_shape(x) for x in inputs):
            need(kind not in _SEARCHES)  # TVM's own converters give wrong results
            return self._convert(node, inputs)
        if kind in _SEARCHES and not (kind == "NonZero" and are_known(*inputs)):
            return [self._search(node, inputs)]
        if kind == "Compress" and not are_known(inputs[1]):
            return self._compress(node, inputs)
        results = self._convert(node, list(inputs))
        if kind not in RULES or not all(map(has_shape, results)) or all(map(_is_empty, results)):
            return results
        if self._counts.within(*self._sizes(*inputs, *results)):
            with contextlib.suppress(ValueError):
                twins = self._apply(node, inputs, results)
                shapes = ([*map(settled, sizes_of(result))] for result in results)
                return list(map(self._real, twins, shapes))
        elif lane := self._image_picked(node, inputs):
            self._twins[results[0]] = Padded(inputs[0], lane)
        elif any(x in self._twins or x in self._pending for x in inputs):
            if (whole := self._reassembled(node, inputs)) is not None:
                return [whole]
            self._pending.update(dict.fromkeys(results, (node, inputs, results)))
        return results

    @staticmethod
    def _sizes(*tensors: Any) -> list[Size]:
        return [size for x in tensors if x is not None for size in sizes_of(x)]

    def _real(self, twin: Padded, shape: list[Size]) -> relax.Expr:
        real = twin.lane.cut(twin.rows, shape)
        self._twins[real] = twin
        return real

    def _twin(self, tensor: Any) -> Padded | None:
        if tensor in self._pending and tensor not in self._twins:
            node, inputs, results = self._pending[tensor]
            self._twins.update(dict.fromkeys(results))
            with contextlib.suppress(ValueError, RecursionError):
                self._twins.update(zip(results, self._apply(node, inputs, results), strict=True))
        return self._twins.get(tensor)

    def _site(self, node: onnx.NodeProto, inputs: Inputs, results: list[Any]) -> Site:
        twins = list(map(self._twin, inputs))
        counted = self._counts.lanes(*self._sizes(*inputs, *results))
        lane = [*counted, *(twin.lane for twin in twins if twin), Lane()][0]
        need(all(map(lane.is_like, counted)))
        twins = [twin if twin and twin.lane.is_like(lane) else None for twin in twins]
        for tensor, twin in zip(inputs, twins, strict=True):
            need(twin or _is_empty(tensor) or not self._counts.within(*self._sizes(tensor)))
        tools = self._counts, self._read, self._convert
        return Site(node, self._opset, inputs, results, twins, lane, *tools)

    def _operand_key(self, site: Site, place: int) -> Hashable:
        tensor, twin = site.inputs[place], site.padded[place]
        if _is_empty(tensor):
            return "empty"
        if twin:
            return twin.rows, *map(self._counts.key, sizes_of(tensor))
        if (array := constant(tensor)) is not None:
            return array.dtype.name, array.shape, array.tobytes()
        is_shape = place >= _SHAPES_FROM.get(site.node.op_type, len(site.inputs))
        sizes = self._read(tensor) if is_shape and tensor is not None else None
        return tensor if sizes is None else tuple(map(self._counts.key, sizes))

    def _once(self, site: Site, work: Callable[[Site], Any], *settings: Hashable) -> Any:
        """Another image's copy of the node gets the same result."""
        operands = (self._operand_key(site, place) for place in range(len(site.inputs)))
        attributes = (one.SerializeToString() for one in site.node.attribute)
        key = site.node.op_type, str(site.lane.images), *attributes, *operands, *settings
        if key not in self._done:
            self._done[key] = work(site)
        return self._done[key]

    def _apply(self, node: onnx.NodeProto, inputs: Inputs, results: list[Any]) -> list[Padded]:
        site, kind = self._site(node, inputs, results), node.op_type

        def padded(site: Site) -> list[relax.Expr]:
            made = RULES[kind](site)
            made = list(map(emit, made if isinstance(made, list) else [made]))
            for rows, real in zip(made, results, strict=True):
                need(has_shape(rows) and have_same_sizes(sizes_of(rows), site.room(sizes_of(real))))
            return made

        moves_indices = kind in MOVERS and site.is_index(0)
        return [
            Padded(rows, site.lane, moves_indices or "Arg" in kind or (kind, at) == ("TopK", 1))
            for at, rows in enumerate(self._once(site, padded, len(results)))
        ]

    def _search(self, node: onnx.NodeProto, inputs: Inputs) -> relax.Expr:
        is_non_zero = node.op_type == "NonZero"
        rows_read = 0 if is_non_zero else self._readers.rows_read(node.output[0])

        def listed(site: Site) -> Listed:
            if not is_non_zero:
                return suppression(site, rows_read)
            rows, count = non_zero(site, self._batch)
            return Listed(emit(op.permute_dims(rows, [0, 2, 1])), count)

        if not is_non_zero:
            pair = inputs[:2]
            equate_axes(pair, [[(0, 0), (1, 0)], [(0, 1), (1, 2)]])
            inputs = [*pair, *inputs[2:]]
        try:
            site = self._site(node, inputs, [])
            rows, count = self._once(site, listed, rows_read)
        except Unpaddable:
            none: list[Padded | None] = [None] * len(inputs)
            tools = self._counts, self._read, self._convert
            rows, count = listed(site := Site(node, self._opset, inputs, [], none, Lane(), *tools))
        shape = sizes_of(rows)[1:]
        shape[is_non_zero] = self._counts.variable(count, shape[is_non_zero], site.lane)
        return self._real(Padded(rows, site.lane, is_index=True), shape)

    def _compress(self, node: onnx.NodeProto, inputs: Inputs) -> list[Any]:
        def apply(kind: str, *operands: Any, **attributes: Any) -> Any:
            names = [f"input{place}" for place in range(len(operands))]
            step = onnx.helper.make_node(kind, names, node.output, node.name, **attributes)
            return self.convert(step, list(operands))[0]

        axis, flat = node_attributes(node).get("axis"), literal([-1], "int64")
        data = apply("Reshape", inputs[0], flat) if axis is None else inputs[0]
        indices = apply("Reshape", apply("NonZero", inputs[1]), flat)
        return [apply("Gather", data, indices, axis=axis or 0)]

    def _image_picked(self, node: onnx.NodeProto, inputs: Inputs) -> Lane | None:
        """If the node is x[image]."""
        if node.op_type != "Gather" or node_attributes(node).get("axis") or are_known(inputs[0]):
            return None
        index, images = constant(inputs[1]), sizes_of(inputs[0])[0]
        is_batch = are_same(images, self._batch) or (is_open(images) and is_open(self._batch))
        is_root = self._read(inputs[0]) is None and inputs[0] not in self._twins
        if index is None or index.ndim or index < 0 or not is_batch or not is_root:
            return None
        return Lane(images, index.item())

    def _reassembled(self, node: onnx.NodeProto, inputs: Inputs) -> relax.Expr | None:
        """If the node puts the images' results back together, in their order."""
        if not self._counts.shapes():
            return None
        if node.op_type == "Concat" and node_attributes(node).get("axis") == 0:
            twins = [twin for twin in map(self._twin, inputs) if twin]
            is_whole = len(twins) == len(inputs) and all(
                twin.rows.same_as(twins[0].rows) and twin.lane.is_like(Lane(len(twins), image))
                for image, twin in enumerate(twins)
            )
            first, *rest = sizes_of(inputs[0])
            return (
                emit(op.reshape(twins[0].rows, [first * len(twins), *rest])) if is_whole else None
            )
        if (
            node.op_type != "ScatterND"
            or node_attributes(node).get("reduction", b"none") != b"none"
        ):
            return None
        index, twin, shape = constant(inputs[1]), self._twin(inputs[2]), sizes_of(inputs[0])
        if index is None or index.size != 1 or not twin:
            return None
        blank, rows, done = self._assembled.get(inputs[0], (inputs[0], twin.rows, 0))
        if not (rows.same_as(twin.rows) and twin.lane.is_like(Lane(shape[0], done))):
            return None
        if index.item() != done:
            return None
        whole = emit(op.reshape(rows, shape))
        if not are_same(shape[0], done + 1):
            images = op.reshape(counting(shape[0]), [shape[0], *[1] * (len(shape) - 1)])
            whole = emit(op.where(op.less_equal(images, literal(done, "int64")), whole, blank))
        self._assembled[whole] = blank, rows, done + 1
        return whole
