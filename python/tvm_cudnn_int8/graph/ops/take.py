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
from ..ir.op_graph import NHWC, Constant, Decline, Node, as_hwc, trial_shape
from ..ir.places import Places, compact
from ..ir.steps import Affine, IntegerClamp, MultiplyTensor
from ..ir.tensors import Tensor
from .base import layout_with_channels, require, require_size
from .shape import Rearranging


@dataclass
class Take(Rearranging):
    """Takes data and indices. `mode` says what an index outside the axis means, as in TVM."""

    axis: int  # not negative
    mode: str

    def _indices(self, node: Node) -> np.ndarray:
        data, indices = node.inputs
        assert indices.constant
        known, size = indices.constant.values.astype(np.int64), data.one_image[self.axis]
        is_inside = ((known >= 0) & (known < size)).all()
        require(
            size and (is_inside or self.mode in ("clip", "wrap")), "an index is outside its axis"
        )
        return known.clip(0, size - 1) if self.mode == "clip" else known % size

    def fold(self, node: Node) -> Constant | None:
        constant = node.inputs[0].constant
        assert constant
        if trial_shape(node.output.shape) is None or isinstance(
            (node.inputs[0].shape or ())[self.axis], str
        ):
            return None
        try:
            indices = self._indices(node)
        except Decline:
            return None
        # Indices that are expanded along the batch pick the same for every image.
        shape, few = trial_shape(node.output.shape) or (), compact(indices)
        return constant.rearranged(
            lambda array: np.broadcast_to(np.take(array, few, self.axis), shape)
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
        require(self.axis != data.batch_axis, "it picks along the batch axis", Cause.BATCH_AXIS)
        return data.batch_axis + (indices.rank - 1) * (data.batch_axis > self.axis)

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
