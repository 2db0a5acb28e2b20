"""Quantization ops, and products of integers.

Types of fewer than 8 bits travel as int8 or uint8, and floats of 8 bits or fewer as float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import tvm
from tvm import relax, te, tirx

from ...relax.block_graph import describe
from ..tensor_types import CARRIERS
from .by_image import largest_of_batch, with_batch_axis, without_batch_axis
from .operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    cast,
    compute,
    constant,
    dtype_of,
    elementwise,
    is_float,
    like,
    literal,
    sizes_of,
    typed,
)
from .windows import spell_out_same_padding

op = relax.op


def _stated_type(attrs: Attributes, name: str) -> str | None:
    return onnx.helper.tensor_dtype_to_np_dtype(attrs[name]).name if attrs.get(name) else None


def _spread(parameter: relax.Expr, data: relax.Expr, attrs: Attributes) -> relax.Expr:
    """A scale or a zero point, in a shape that broadcasts against the data."""
    block, rank = attrs.get("block_size"), data.ty.ndim
    if all(isinstance(size, int) and size == 1 for size in sizes_of(parameter)):
        return typed(op.reshape(parameter, []))
    axis = attrs.get("axis", 1) % rank
    if not block:
        return typed(op.reshape(parameter, [-1, *[1] * (rank - 1 - axis)]))

    def element(blocks: te.Tensor, *index: Any) -> Any:
        return blocks[(*index[:axis], index[axis] // block, *index[axis + 1 :])]

    return compute("blocks", sizes_of(data), element, parameter)


def _to_narrow_float(values: relax.Expr, dtype: str, saturates: bool) -> relax.Expr:
    """Rounds float32 to the numbers that `dtype` has."""
    facts = ml_dtypes.finfo(dtype)
    largest, has_infinity = float(facts.max), dtype == "float8_e5m2"

    def element(x: Any) -> Any:
        exponent_bits = tirx.reinterpret("int32", x) & 0x7F800000
        binade = tirx.max(tirx.reinterpret("float32", exponent_bits), 2.0**facts.minexp)
        step = tirx.min(binade, largest * 2) * 2.0**-facts.nmant
        rounded = tirx.round(x / step) * step
        beyond = largest if saturates else math.inf if has_infinity else math.nan
        signed = tirx.Select(x < 0, tirx.const(-beyond, "float32"), tirx.const(beyond, "float32"))
        return tirx.Select(tirx.abs(rounded) > largest, signed, rounded)

    return elementwise(f"to_{dtype}", element, values)


def _quantize(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, scale, zero_point = inputs[:3]
    dtype = _stated_type(attrs, "output_dtype") or (
        "uint8" if zero_point is None else dtype_of(zero_point)
    )
    precision = _stated_type(attrs, "precision") or dtype_of(scale)
    is_plain = dtype_of(data) == dtype_of(scale) == precision and precision != "bfloat16"
    if is_plain and dtype not in CARRIERS and not attrs.get("block_size"):
        zero_point = relax.const(0, dtype) if zero_point is None else zero_point
        return op.quantize(data, scale, zero_point, _axis(data, attrs), dtype)
    precision = precision if "float" in precision else "float32"
    steps = op.divide(cast(data, precision), cast(_spread(scale, data, attrs), precision))
    steps = cast(steps, "float32") if "float" in dtype else op.round(cast(steps, "float32"))
    if zero_point is not None:
        steps = op.add(steps, cast(_spread(zero_point, data, attrs), "float32"))
    if "float" in dtype:
        return _to_narrow_float(steps, dtype, attrs.get("saturate", 1) or "float4" in dtype)
    limits = ml_dtypes.iinfo(dtype)
    return cast(op.clip(steps, float(limits.min), float(limits.max)), CARRIERS.get(dtype, dtype))


def _dequantize(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, scale, zero_point = inputs[:3]
    dtype = _stated_type(attrs, "output_dtype") or dtype_of(scale)
    is_plain = dtype == dtype_of(scale) != "bfloat16" and not is_float(data)
    if is_plain and not attrs.get("block_size"):
        zero_point = like(data, 0) if zero_point is None else zero_point
        return op.dequantize(data, scale, zero_point, _axis(data, attrs), dtype)
    if are_known(data, scale, zero_point) and attrs.get("block_size"):
        arrays = constant(data), constant(scale), constant(zero_point)
        return literal(_dequantized(*arrays, attrs["block_size"], attrs.get("axis", 1), dtype))
    values = cast(data, "float32")
    if zero_point is not None:
        values = op.subtract(values, cast(_spread(zero_point, data, attrs), "float32"))
    return cast(op.multiply(values, cast(_spread(scale, data, attrs), "float32")), dtype)


def _axis(data: relax.Expr, attrs: Attributes) -> int:
    return attrs.get("axis", 1) if data.ty.ndim > 1 else 0


def _dequantized(
    values: Any, scale: Any, zero_point: Any, block: int, axis: int, dtype: str
) -> np.ndarray:
    """Constant weights with a scale for each block."""
    blocks = np.arange(values.shape[axis]) // block
    offset = 0 if zero_point is None else np.take(zero_point, blocks, axis).astype(np.float32)
    return ((values.astype(np.float32) - offset) * np.take(scale, blocks, axis)).astype(dtype)


def _matmul_n_bits(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """onnxruntime's product with packed weights. They are unpacked once, to floats."""
    data, packed, scale, zero_point, groups, bias = [*inputs, None][:6]
    depth, count, block, bits = attrs["K"], attrs["N"], attrs["block_size"], attrs.get("bits", 4)
    if not are_known(packed, scale, zero_point) or groups is not None or 8 % bits:
        raise ValueError("its weights must be constant, in order, and of 2, 4 or 8 bits")

    def unpacked(expr: relax.Expr) -> np.ndarray:
        rows = expr.value.numpy().reshape(count, -1)
        if is_float(expr):
            return rows
        return ((rows[..., None] >> np.arange(0, 8, bits)) % 2**bits).reshape(count, -1)

    scales = unpacked(scale)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if zero_point is None else unpacked(zero_point)
    weights = _dequantized(unpacked(packed)[:, :depth], scales, zeros, block, 1, dtype_of(data))
    product = op.matmul(data, relax.const(np.ascontiguousarray(weights.T)))
    return product if bias is None else op.add(product, bias)


def _dynamic_quantize(inputs: Inputs, _: Attributes) -> list[relax.Expr]:
    """Its range is of the whole batch."""
    data, zero = inputs[0], like(inputs[0], 0)
    has_images = len(describe(data).shape or ()) > 1

    def largest(values: relax.Expr) -> relax.Expr:
        return typed(op.maximum(largest_of_batch(values) if has_images else values, zero))

    over = (list(range(1, data.ty.ndim)), True) if has_images else ()
    below = largest(op.negative(op.min(data, *over)))
    span = typed(op.add(largest(op.max(data, *over)), below))
    scale = typed(op.where(op.equal(span, zero), like(data, 1), op.divide(span, like(data, 255))))
    offset = typed(op.round(op.clip(op.divide(below, scale), 0, 255)))
    zero_point = cast(offset, "uint8")
    if not has_images:
        return [op.quantize(data, scale, zero_point, 0, "uint8"), scale, zero_point]
    steps = op.clip(op.add(op.round(op.divide(data, scale)), offset), 0, 255)
    return [cast(steps, "uint8"), without_batch_axis(scale, 0), without_batch_axis(zero_point, 0)]


def _widened(data: relax.Expr, zero_point: relax.Expr | None, shape: Sequence[int]) -> relax.Expr:
    """int32, less a constant zero point that is given `shape` if it has several elements."""
    array = constant(zero_point)
    offset = np.zeros((), np.int32) if array is None else array.astype(np.int32)
    offset = offset.reshape(shape if offset.size > 1 else ())
    if isinstance(data, tvm.ir.GenericConst):
        return relax.const(data.value.numpy() - offset)
    wide = op.astype(data, "int32")
    return op.subtract(wide, relax.const(offset)) if offset.any() else wide


def _less_zero_point(sums: relax.Expr, zero_point: relax.Expr, totals: np.ndarray) -> relax.Expr:
    """For a zero point that is computed at run time: (x - z) · w is x · w - z · sum(w)."""
    zero_point = with_batch_axis(zero_point, typed(sums))
    correction = op.multiply(op.astype(zero_point, "int32"), relax.const(totals))
    return op.subtract(sums, correction)


def _conv_integer(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, weights, zero_point, weight_zero_point = inputs[:4]
    axes = data.ty.ndim - 2
    spell_out_same_padding(inputs, attrs)
    if b"SAME" in attrs.get("auto_pad", b""):
        raise ValueError("its auto_pad needs an input of known height and width")
    by_filter = [-1, *[1] * (axes + 1)]
    weights = _widened(weights, weight_zero_point, by_filter)
    if not are_known(weight_zero_point):
        weights = op.subtract(weights, op.reshape(cast(weight_zero_point, "int32"), by_filter))
    pads = attrs.get("pads", [0] * 2 * axes)

    def convolve(data: relax.Expr, pads: Sequence[int]) -> relax.Expr:
        window = attrs.get("strides", 1), pads, attrs.get("dilations", 1)
        return getattr(op.nn, f"conv{axes}d")(data, weights, *window, attrs.get("group", 1))

    if are_known(zero_point):
        return convolve(_widened(data, zero_point, ()), pads)
    if not are_known(weights):
        return convolve(op.subtract(cast(data, "int32"), cast(zero_point, "int32")), pads)
    if any(pads):
        # Bytes wrap, so this leaves the image as it was, in a border of the zero point.
        widths = [0, 0, 0, 0, *np.reshape(pads, (2, -1)).T.ravel().tolist()]
        border = with_batch_axis(zero_point, data)
        data = op.add(op.nn.pad(op.subtract(data, border), widths), border)
    totals = weights.value.numpy().sum(tuple(range(1, axes + 2)), np.int32, keepdims=True)
    sums = convolve(_widened(data, None, ()), [0] * 2 * axes)
    return _less_zero_point(sums, zero_point, totals.swapaxes(0, 1))


def _matmul_integer(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, weights, zero_point, weight_zero_point = inputs[:4]
    by_row = zero_point is not None and describe(zero_point).shape not in ((), (1,))
    if by_row or weights.ty.ndim != 2 or not are_known(weights, weight_zero_point):
        return None
    weights = _widened(weights, weight_zero_point, [1, -1])
    sums = op.matmul(_widened(data, zero_point, ()), weights)
    if are_known(zero_point):
        return sums
    return _less_zero_point(sums, zero_point, weights.value.numpy().sum(0, np.int32))


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "MatMulNBits": _matmul_n_bits,
    "QuantizeLinear": _quantize,
}
