"""Kernels that read a tensor between its pixels."""

from __future__ import annotations

import itertools
import math
from typing import Any

from tvm import relax, te, tirx

from .operands import (
    Attributes,
    Converter,
    Inputs,
    by_tvm,
    cast,
    compute,
    dtype_of,
    in_float32,
    is_float,
    sizes_of,
    typed,
)
from .roi_align import roi_align
from .windows import Window, is_inside

op = relax.op
LEGACY = b"legacy"  # the rounding of opsets before 11


def _quotient(above: Any, below: Any) -> Any:
    """Rounded rightly. On CUDA, TVM only approximates a float32 one, which moves a tie."""
    return (above.astype("float64") / below.astype("float64")).astype("float32")


def _position(index: Any, size: Any, count: Any, scale: Any, attrs: Attributes) -> Any:
    """Where an output index lies on the input. All are float32."""
    centred = _quotient(index + 0.5, scale) - 0.5
    positions = {
        b"asymmetric": _quotient(index, scale),
        b"half_pixel": centred,
        b"half_pixel_symmetric": centred + size / 2 * (1 - _quotient(count, scale * size)),
        b"pytorch_half_pixel": tirx.Select(count > 1, centred, 0.0),
        b"tf_half_pixel_for_nn": _quotient(index + 0.5, scale),
        b"align_corners": _quotient(index * (size - 1), tirx.max(count - 1, 1.0)),
    }
    return positions[attrs.get("coordinate_transformation_mode", b"half_pixel")]


def _nearest(position: Any, scale: Any, attrs: Attributes) -> Any:
    roundings = {
        b"round_prefer_floor": tirx.ceil(position - 0.5),
        b"round_prefer_ceil": tirx.floor(position + 0.5),
        b"floor": tirx.floor(position),
        b"ceil": tirx.ceil(position),
        LEGACY: tirx.Select(scale < 1, tirx.ceil(position), tirx.floor(position)),
    }
    return roundings[attrs.get("nearest_mode", b"round_prefer_floor")]


def _taps(position: Any, size: Any, attrs: Attributes) -> list[tuple[Any, Any]]:
    """The pixels around a position, each with its weight."""
    left = tirx.floor(position)
    part = position - left
    if attrs["mode"] == b"linear":
        return [(left, 1 - part), (left + 1, part)]
    a = attrs.get("cubic_coeff_a", -0.75)
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (part, 1 - part)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (1 + part, 2 - part)]
    taps = list(zip((left + k for k in range(-1, 3)), (far[0], *near, far[1]), strict=True))
    if not attrs.get("exclude_outside"):
        return taps
    taps = [(at, tirx.Select(tirx.all(at >= 0, at < size), weight, 0.0)) for at, weight in taps]
    return [(at, weight / sum(weight for _, weight in taps)) for at, weight in taps]


def resample(
    data: relax.Expr, axis: int, count: Any, scales: relax.Expr, which: int, attrs: Attributes
) -> relax.Expr:
    """Resizes one axis to `count`, by the scale `scales[which]`."""
    is_nearest = attrs.get("mode", b"nearest") == b"nearest"

    def element(x: te.Tensor, scales: te.Tensor, count: Any, *index: Any) -> Any:
        def read(at: Any) -> Any:
            clamped = tirx.max(tirx.min(at.astype("int64"), x.shape[axis] - 1), 0)
            return x[(*index[:axis], clamped, *index[axis + 1 :])]

        size, scale = x.shape[axis].astype("float32"), scales[which]
        floats = index[axis].astype("float32"), size, tirx.Cast("float32", count)
        position = _position(*floats, scale, attrs)
        if is_nearest:
            return read(_nearest(position, scale, attrs))
        return sum(read(at) * weight for at, weight in _taps(position, size, attrs))

    shape = sizes_of(data)
    shape[axis] = count
    data = typed(data)
    result = compute("resample", shape, element, data, scales, count)
    return cast(result if is_nearest or is_float(data) else op.round(result), dtype_of(data))


def _bilinear(image: te.Tensor, leading: tuple[Any, ...], position: list[Any]) -> Any:
    """Zeros lie around the image."""
    total = tirx.const(0, image.dtype)
    for corner in itertools.product(*(_taps(p, None, {"mode": b"linear"}) for p in position)):
        at = [index.astype("int64") for index, _ in corner]
        value = image[(*leading, *at)] * math.prod(weight for _, weight in corner)
        total += tirx.if_then_else(is_inside(at, image), value, tirx.const(0, image.dtype))
    return total


def _deformable_convolution(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """Each window is read into channels, and a pointwise convolution does the rest."""
    data, weights, offsets, bias, mask = inputs[:5]
    (batch, channels, *_), (filters, _, *kernel) = sizes_of(data), sizes_of(weights)
    window, area, rank = Window({**attrs, "kernel_shape": kernel}), math.prod(kernel), len(kernel)
    per_group = channels // attrs.get("offset_group", 1)

    def element(x: Any, offsets: Any, mask: Any, image: Any, column: Any, *pixel: Any) -> Any:
        channel, tap = column // area, column % area
        entry, position = channel // per_group * area + tap, []
        for axis in range(rank):
            step = tap // math.prod(kernel[axis + 1 :]) % kernel[axis] * window.dilations[axis]
            start = pixel[axis] * window.strides[axis] - window.before[axis]
            moved = offsets[(image, entry * rank + axis, *pixel)]
            position.append((start + step).astype(x.dtype) + moved)
        value = _bilinear(x, (image, channel), position)
        return value if mask is None else value * mask[(image, entry, *pixel)]

    shape, ones = [batch, channels * area, *sizes_of(offsets)[2:]], [1] * rank
    columns = compute("deformed_windows", shape, element, data, offsets, mask)
    convolve = getattr(op.nn, f"conv{rank}d")
    sums = convolve(
        columns, op.reshape(weights, [filters, -1, *ones]), groups=attrs.get("group", 1)
    )
    return sums if bias is None else op.add(sums, op.reshape(bias, [1, -1, *ones]))


def _sample_grid(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    if not is_float(inputs[0]):
        raise ValueError(f"it samples {dtype_of(inputs[0])}, and only floats are supported")
    return by_tvm("GridSample")([inputs[0], cast(inputs[1], dtype_of(inputs[0]))], attrs)


CONVERTERS: dict[str, Converter] = {
    "DeformConv": in_float32(_deformable_convolution),
    "GridSample": in_float32(_sample_grid),
    "RoiAlign": in_float32(roi_align),
}
