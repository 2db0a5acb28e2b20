"""Picks slices along an axis: by constant indices from a tensor, or by a tensor from a table."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored, constant_tensor
from ..ir.factoring import as_view
from ..ir.layers import BYTE_RANGES, FLOATS, Embedding, Pointwise
from ..ir.op_graph import NHWC, Constant, Decline, Node, Value, as_hwc, for_each_image, trial_shape
from ..ir.places import Places, compact
from ..ir.steps import Affine, IntegerClamp, MultiplyTensor
from ..ir.symbolic.arrays import broadcast_to, scalar, take
from ..ir.tensors import Tensor
from .base import layout_with_channels, require, require_size
from .shape import Rearranging

_ALONG_BATCH = "it picks along the batch axis"


@dataclass
class Take(Rearranging):
    """Takes data and indices. `mode` says what an index outside the axis means, as in TVM."""

    axis: int  # not negative
    mode: str

    def _inside(self, indices: Value, size: int) -> np.ndarray:
        assert indices.constant
        known = indices.constant.values.astype(np.int64)
        end = scalar(size)
        is_inside = ((known >= 0) & (known < end)).all()
        # Along an open batch, the size that an index wraps at is not known.
        may_wrap = self.mode in ("clip", "wrap") and indices.constant.uncounted is None
        require(size and (is_inside or may_wrap), "an index is outside its axis")
        return np.clip(known, 0, end - 1) if self.mode == "clip" else known % end

    def _within_images(self, node: Node) -> tuple[int, np.ndarray]:
        """For indices along the batch axis: the axis of theirs that is the batch, and one image's.

        Each image must pick its own elements, and all the same ones.
        """
        data, indices = node.inputs
        run, counts = data.batch_run, trial_shape([data.batch])
        require(counts and data.one_image[self.axis] == run, _ALONG_BATCH, Cause.BATCH_AXIS)
        assert counts and indices.shape is not None and indices.constant
        is_counted = isinstance(data.batch, int) or indices.constant.uncounted is not None
        known = self._inside(indices, counts[0] * run)
        for axis, size in enumerate(indices.shape):
            if is_counted and for_each_image(size, data.batch):
                images = np.split(known, counts[0], axis)
                step = scalar(run)
                if all(
                    (own - at * step == images[0] % step).all() for at, own in enumerate(images)
                ):
                    return axis, images[0]
        raise Decline(_ALONG_BATCH, Cause.BATCH_AXIS)

    def _is_along_batch(self, node: Node) -> bool:
        data = node.inputs[0]
        return data.batch != 1 and self.axis == data.batch_axis

    def _indices(self, node: Node) -> np.ndarray:
        """Those for one image."""
        if self._is_along_batch(node):
            return self._within_images(node)[1]
        return self._inside(node.inputs[1], node.inputs[0].one_image[self.axis])

    def is_linear(self, node: Node) -> bool:
        indices = node.inputs[1].constant
        return bool(indices and indices.uncounted is None) or self._picks_among_equals(node)

    def _picks_among_equals(self, node: Node) -> bool:
        """As from the mask of ones that a network makes if it is given none."""
        data = node.inputs[0].constant
        return bool(data and data.uncounted is None and compact(data.real()).shape[self.axis] == 1)

    def fold(self, node: Node) -> Constant | None:
        (data, indices), shape = node.inputs, trial_shape(node.output.shape)
        assert data.constant
        is_along_batch = isinstance((data.shape or ())[self.axis], str)
        if shape is None or (is_along_batch and not self._picks_among_equals(node)):
            return None
        try:
            few = compact(self._inside(indices, data.one_image[self.axis]))
        except Decline:
            return None
        return data.constant.rearranged(
            lambda array: broadcast_to(take(array, few, self.axis), shape)
        )

    def layouts(self, node: Node) -> tuple[str, str] | None:
        return (NHWC, NHWC) if node.inputs[0].constant and node.output.rank > 2 else None

    def natural_layout(self, node: Node) -> str | None:
        data = node.inputs[0]
        if data.rank > 2 and data.layout == NHWC and self.axis < data.rank - 1 and node.output.rank:
            return layout_with_channels(-1, node.output)
        return None

    def batch_axis(self, node: Node) -> int:
        data, indices = node.inputs
        if data.constant:
            return self.axis + indices.batch_axis
        require(indices.constant, "its data and indices both vary", Cause.NOT_CONSTANT)
        if self._is_along_batch(node):
            return self.axis + self._within_images(node)[0]
        return data.batch_axis + (indices.rank - 1) * (data.batch_axis > self.axis)

    def batch_run(self, node: Node) -> int:
        if node.inputs[0].constant or not self._is_along_batch(node):
            return super().batch_run(node)
        axis, indices = self._within_images(node)
        return indices.shape[axis]

    def check(self, node: Node) -> None:
        data, indices = node.inputs
        if indices.constant:
            self._indices(node)
            return
        require(data.constant, "its data and indices both vary", Cause.NOT_CONSTANT)
        require(data.shape == data.one_image, "its table has a batch axis", Cause.BATCH_AXIS)
        require(self.axis == 0, "it looks up another axis than the table's first")
        require(self.mode != "nan", f"its mode is {self.mode}")
        require(data.dtype != "int64", "its table is of int64", Cause.DTYPE)
        require(data.one_image[0], "its table is empty")
        require_size(1, data.one_image[0], math.prod(data.image_shape))
        require_size(*self._result(node, data.dtype).hwc)

    def rearranged(self, node: Node, places: Places) -> Places:
        return places.take(self._indices(node).ravel(), self.axis).reshape(node.output.one_image)

    def _result(self, node: Node, dtype: str) -> Tensor:
        table, indices = node.inputs
        return Tensor(dtype, *as_hwc((*indices.one_image, math.prod(table.image_shape))))

    def _look_up(self, node: Node, builder: Builder, table: np.ndarray) -> Tensor:
        indices = node.inputs[1]
        data = builder.read(indices)
        if self.mode == "clip":
            steps = [*data.steps_to_value(), IntegerClamp(0, len(table) - 1)]
            data = builder.compute(node.name, Pointwise(), data, data.tensor.like("int32"), steps)
        elif data.zero_point:
            data = builder.widened(node.name, data, "int32")
        views = (
            builder.view(indices, [range(indices.rank)], data=data),
            as_view(*constant_tensor(table)),
        )
        assert views[1]
        result = self._result(node, str(table.dtype)).like(channels=table.shape[1])
        return builder.add(node.name, Embedding((views[0], views[1])), views[0].tensor, result)

    def lower(self, node: Node, builder: Builder) -> Stored:
        constant, dtype = node.inputs[0].constant, node.output.dtype
        if not constant:
            return super().lower(node, builder)
        count = len(constant.values)
        table = constant.values.reshape(count, -1)
        if constant.scale is None or str(table.dtype) not in BYTE_RANGES:
            table = table if constant.scale is None else constant.real().reshape(count, -1)
            return builder.placed(self._look_up(node, builder, table.astype(dtype)), None, node)
        assert dtype in FLOATS
        scale = compact(np.broadcast_to(constant.scale, constant.values.shape).reshape(count, -1))
        rows = self._look_up(node, builder, table)
        if scale.size == 1:
            return dataclasses.replace(builder.placed(rows, None, node), scale=scale.item())
        step = (
            Affine(scale[0].astype(np.float64))
            if len(scale) == 1
            else MultiplyTensor(self._look_up(node, builder, scale.astype(np.float32)), 0)
        )
        scaled = builder.compute(
            node.name, Pointwise(), Stored(rows, NHWC), rows.like(dtype), [step]
        )
        return builder.placed(scaled.tensor, None, node)
