"""Normalizations. Those of float16 compute in float32, since their squares would overflow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ..refusals import TrainingMode
from .arithmetic import power
from .operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    cast,
    constant,
    dtype_of,
    in_float32,
    like,
    literal,
    opset_of,
    output_count,
    setting,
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
    _, centred, variance = _moments(data, list(range(2, rank)))
    result = op.multiply(centred, _inverse_root(variance, attrs))
    # PyTorch's group norm is one of these between two reshapes, with a scale and a bias that do
    # nothing but keep the reshapes apart.
    for apply, operand, idle in (op.multiply, inputs[1], 1), (op.add, inputs[2], 0):
        if (values := constant(operand)) is None or (values != idle).any():
            result = apply(result, op.reshape(operand, [-1, *[1] * (rank - 2)]))
    return result


def _group_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """From opset 21 on, TVM's gives its op ones and zeros that are made at run time."""
    data, groups = inputs[0], attrs["num_groups"]
    if opset_of(attrs) < 21:
        return None
    axes, epsilon = list(range(2, data.ty.ndim)), attrs.get("epsilon", 1e-5)
    norm = in_float32(lambda wide, _: op.nn.group_norm(*wide[:3], groups, 1, axes, epsilon))
    return norm(inputs, attrs)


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
    """The squares are pooled along the channels, as if those were a width."""
    data, size, sizes = inputs[0], attrs["size"], sizes_of(inputs[0])
    lines = op.reshape(op.multiply(data, data), [*sizes[:2], math.prod(sizes[2:])])
    padding = (size - 1) // 2, size // 2
    means = op.nn.avg_pool1d(lines, size, 1, padding, count_include_pad=True, layout="NWC")
    scaled = op.multiply(op.reshape(means, sizes), like(data, attrs.get("alpha", 1e-4)))
    base = op.add(scaled, like(data, attrs.get("bias", 1.0)))
    return op.divide(data, power(base, like(data, attrs.get("beta", 0.75))))


def _batch_norm(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """timm standardizes weights by a batch norm in training mode, also for inference."""
    if not attrs.get("training_mode") and output_count(attrs) == 1:
        return None
    if not are_known(*inputs[:3]):
        raise TrainingMode
    x, gain, bias = (setting(one, "operand").astype(np.float64) for one in inputs[:3])
    x = np.moveaxis(x, 1, -1)
    others = tuple(range(x.ndim - 1))
    y = (x - x.mean(others)) / np.sqrt(x.var(others) + attrs.get("epsilon", 1e-5)) * gain + bias
    return literal(np.moveaxis(y, -1, 1), dtype_of(inputs[0]))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": in_float32(_instance_norm),
    "LRN": in_float32(_local_response_norm),
    "LayerNormalization": in_float32(_layer_norm),
    "LpNormalization": in_float32(_lp_norm),
    "MeanVarianceNormalization": in_float32(_mean_variance_norm),
    "RMSNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_layer_norm,
}
