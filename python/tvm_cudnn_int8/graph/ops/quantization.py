from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES
from ..ir.op_graph import Constant, Decline, Node, Op
from ..ir.steps import Affine, Round, Step
from .base import per_channel, require, require_float


@dataclass
class _Scaled(Op):
    """Takes data, a scale and a zero point."""

    axis: int
    is_elementwise = True

    def parameters(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, shaped to broadcast against the data."""
        data, scale, zero_point = node.inputs
        if scale.constant is None or zero_point.constant is None:
            raise Decline("its scale or zero point is not a constant", Cause.QUANTIZATION)
        shaped = []
        for array in (scale.constant.real(), zero_point.constant.real()):
            require(
                array.ndim <= 1 or array.size == 1, "it is quantized in blocks", Cause.QUANTIZATION
            )
            shape = [1] * data.rank
            if array.size != 1:
                shape[self.axis] = array.size
            shaped.append(array.reshape(shape))
        require(
            (np.isfinite(shaped[0]) & (shaped[0] > 0)).all(),
            "its scale is not a positive number",
            Cause.QUANTIZATION,
        )
        require(
            (shaped[1] == np.rint(shaped[1])).all(),
            "its zero point is not an integer",
            Cause.QUANTIZATION,
        )
        return shaped[0], shaped[1]

    def channel_parameters(self, node: Node) -> tuple[np.ndarray | float, np.ndarray | float]:
        scale, zero_point = self.parameters(node)
        return per_channel(scale, node.output), per_channel(zero_point, node.output)

    def check_types(self, node: Node) -> None:
        raise NotImplementedError

    def apply(
        self, data: Constant, scale: np.ndarray, zero_point: np.ndarray, dtype: str
    ) -> Constant:
        raise NotImplementedError

    def fold(self, node: Node) -> Constant | None:
        try:
            self.check_types(node)
            scale, zero_point = self.parameters(node)
        except Decline:
            return None
        assert node.inputs[0].constant
        return self.apply(node.inputs[0].constant, scale, zero_point, node.output.dtype)


class Quantize(_Scaled):
    def apply(
        self, data: Constant, scale: np.ndarray, zero_point: np.ndarray, dtype: str
    ) -> Constant:
        steps = np.rint(data.real().astype(np.float32) / scale.astype(np.float32))
        return Constant(np.clip(steps + zero_point, *BYTE_RANGES[dtype]).astype(dtype))

    def check_types(self, node: Node) -> None:
        require_float(node.inputs[0])
        require(
            node.output.dtype in BYTE_RANGES,
            f"it quantizes to {node.output.dtype}",
            Cause.QUANTIZATION,
        )

    def check(self, node: Node) -> None:
        self.check_types(node)
        _, zero_point = self.channel_parameters(node)
        require(
            np.ndim(zero_point) == 0, "its zero point differs between channels", Cause.QUANTIZATION
        )
        low, high = BYTE_RANGES[node.output.dtype]
        require(low <= zero_point <= high, "its zero point is outside its type", Cause.QUANTIZATION)

    def lower(self, node: Node, builder: Builder) -> Stored:
        builder.graph.has_float16_scales |= node.inputs[0].dtype == "float16"
        scale, stated = self.channel_parameters(node)
        zero_point = int(stated)
        low, high = BYTE_RANGES[node.output.dtype]
        # int8 and uint8 differ by a shift of 128. Where one of them makes the zero point 0, padding
        # is free. Otherwise int8 is the one that cuDNN reads.
        dtype = "uint8" if zero_point == low else "int8"
        shift = BYTE_RANGES[dtype][0] - low
        steps: list[Step] = [
            Affine(1 / scale),
            Round(low - zero_point, high - zero_point),
            Affine(bias=zero_point + shift),
        ]
        stored = builder.pointwise(node, node.inputs[0], steps, dtype)
        return dataclasses.replace(stored, zero_point=shift)


class Dequantize(_Scaled):
    def apply(
        self, data: Constant, scale: np.ndarray, zero_point: np.ndarray, dtype: str
    ) -> Constant:
        values = data.values
        if zero_point.any():
            values = values.astype(np.int64) - zero_point.astype(np.int64)
        return Constant(values, scale)

    def check_types(self, node: Node) -> None:
        dtype = node.inputs[0].dtype
        require(dtype in (*BYTE_RANGES, "int32"), f"it dequantizes {dtype}", Cause.QUANTIZATION)
        require_float(node.output)

    def check(self, node: Node) -> None:
        self.check_types(node)
        self.channel_parameters(node)

    def is_view(self, node: Node) -> bool:
        scale, zero_point = self.channel_parameters(node)
        low, high = BYTE_RANGES.get(node.inputs[0].dtype, (1, 0))
        return np.ndim(scale) == np.ndim(zero_point) == 0 and bool(low <= zero_point <= high)

    def lower(self, node: Node, builder: Builder) -> Stored:
        builder.graph.has_float16_scales |= node.output.dtype == "float16"
        scale, zero_point = self.channel_parameters(node)
        if not self.is_view(node):
            return builder.pointwise(
                node, node.inputs[0], [Affine(bias=-zero_point), Affine(scale)]
            )
        stored = builder.read(node.inputs[0], node.output.layout)
        return dataclasses.replace(
            stored, scale=float(scale), zero_point=stored.zero_point + int(zero_point)
        )
