"""Normalizations. Those of float16 compute in float32, since their squares would overflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from .operands import (
    Attributes,
    Converter,
    Inputs,
    cast,
    compute,
    dtype_of,
    in_float32,
    like,
    output_count,
    sizes_of,
    typed,
)

op = relax.op


def _moments(data: relax.Expr, axes: Sequence[int]) -> tuple[relax.Expr, relax.Expr, relax.Expr]:
    """The mean, the data less that, and the variance."""
    mean = typed(op.mean(data, axes, True))
    centred = typed(op.subtract(data, mean))
    return mean, centred, typed(op.mean(op.multiply(centred, centred), axes, True))


def _inverse_root(squares: relax.Expr, attrs: Attributes, epsilon: float = 1e-5) -> relax.Expr:
    padded = op.add(squares, like(squares, attrs.get("epsilon", epsilon)))
    return typed(op.divide(like(squares, 1), op.sqrt(padded)))


def _trailing_axes(data: relax.Expr, attrs: Attributes) -> list[int]:
    return list(range(attrs.get("axis", -1) % data.ty.ndim, data.ty.ndim))


def _layer_norm(inputs: Inputs, attrs: Attributes, epsilon: float = 1e-5) -> list[relax.Expr]:
    """TVM's has no statistics, and takes the axes from the shape of the scale."""
    data, scale, bias = inputs[:3]
    axes = _trailing_axes(data, attrs)
    shape = sizes_of(data)[axes[0] :]
    is_plain = all(x is not None and sizes_of(x) == shape for x in (scale, bias))
    if is_plain and output_count(attrs) == 1 and dtype_of(data) == "float32" and axes[0] > 0:
        return [op.nn.layer_norm(data, scale, bias, axes, attrs.get("epsilon", epsilon))]
    mean, centred, variance = _moments(data, axes)
    inverse = _inverse_root(variance, attrs, epsilon)
    result = op.multiply(op.multiply(centred, inverse), scale)
    statistics = [cast(x, "float32") for x in (mean, inverse)]
    return [result if bias is None else op.add(result, bias), *statistics]


def _skip_layer_norm(inputs: Inputs, attrs: Attributes) -> list[relax.Expr]:
    data, skip, scale, shift, bias = inputs[:5]
    total = op.add(data, skip)
    total = typed(total if bias is None else op.add(total, bias))
    norm = in_float32(lambda inputs, attrs: _layer_norm(inputs, attrs, 1e-12))
    return [*norm([total, scale, shift], attrs), total]


def _rms_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    def normalize(inputs: Inputs, attrs: Attributes) -> relax.Expr:
        data, scale = inputs[0], cast(inputs[1], dtype_of(inputs[0]))
        squares = typed(op.mean(op.multiply(data, data), _trailing_axes(data, attrs), True))
        return op.multiply(op.multiply(data, _inverse_root(squares, attrs)), scale)

    return cast(in_float32(normalize)(inputs, attrs), dtype_of(inputs[1]))


def _instance_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, rank = inputs[0], inputs[0].ty.ndim
    scale, bias = (op.reshape(x, [-1, *[1] * (rank - 2)]) for x in inputs[1:3])
    _, centred, variance = _moments(data, list(range(2, rank)))
    return op.add(op.multiply(op.multiply(centred, _inverse_root(variance, attrs)), scale), bias)


def _mean_variance_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    _, centred, variance = _moments(inputs[0], list(attrs.get("axes", (0, 2, 3))))
    return op.divide(centred, op.add(op.sqrt(variance), like(variance, attrs.get("epsilon", 1e-9))))


def _lp_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, axis = inputs[0], attrs.get("axis", -1)
    if attrs.get("p", 2) == 1:
        norm = typed(op.sum(op.abs(data), axis, True))
    else:
        norm = typed(op.sqrt(op.sum(op.multiply(data, data), axis, True)))
    return op.divide(data, op.where(op.equal(norm, like(data, 0)), like(data, 1), norm))


def _local_response_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, size = inputs[0], attrs["size"]

    def sum_of_squares(x: te.Tensor, image: Any, channel: Any, *pixel: Any) -> Any:
        step = te.reduce_axis((0, size))
        other = channel + step - (size - 1) // 2
        value = x[(image, other, *pixel)]
        is_inside = tirx.all(other >= 0, other < x.shape[1])
        return te.sum(tirx.if_then_else(is_inside, value * value, tirx.const(0, x.dtype)), step)

    squares = compute("lrn_squares", sizes_of(data), sum_of_squares, data)
    scaled = op.multiply(squares, like(data, attrs.get("alpha", 1e-4) / size))
    base = op.add(scaled, like(data, attrs.get("bias", 1.0)))
    return op.divide(data, op.power(base, like(data, attrs.get("beta", 0.75))))


def _require_inference(_: Inputs, attrs: Attributes) -> None:
    if attrs.get("training_mode") or output_count(attrs) > 1:
        raise ValueError("it is in training mode: export the model for inference")


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _require_inference,
    "InstanceNormalization": in_float32(_instance_norm),
    "LRN": in_float32(_local_response_norm),
    "LayerNormalization": in_float32(_layer_norm),
    "LpNormalization": in_float32(_lp_norm),
    "MeanVarianceNormalization": in_float32(_mean_variance_norm),
    "RMSNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_layer_norm,
}
