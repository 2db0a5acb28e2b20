"""Ops that slide a window: the padding of convolutions, and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ..size_algebra import as_expr, simplified
from .arithmetic import power
from .open_shapes import pad_by_formulas
from .operands import (
    Attributes,
    Converter,
    Inputs,
    compute,
    dtype_of,
    in_float32,
    is_float,
    like,
    literal,
    output_count,
    run_time_sizes,
    setting,
    sizes_of,
    spatial_sizes,
    typed,
)

op = relax.op


def _spans(window: Sequence[int] | np.ndarray, attrs: Attributes) -> np.ndarray:
    return (np.array(window) - 1) * attrs.get("dilations", 1) + 1


def _share_out_padding(totals: np.ndarray, attrs: Attributes) -> None:
    before = (totals + (attrs.pop("auto_pad", None) != b"SAME_UPPER")) // 2
    attrs["pads"] = (*before.tolist(), *(totals - before).tolist())


def spell_out_same_padding(inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("auto_pad") not in (b"SAME_UPPER", b"SAME_LOWER"):
        return
    sizes, strides = spatial_sizes(inputs[0]), np.array(attrs.get("strides", 1))
    window = attrs.get("kernel_shape") or spatial_sizes(inputs[1])
    if window is not None and (sizes is not None or (strides == 1).all()):
        unreached = 0 if sizes is None else (sizes - 1) % strides
        _share_out_padding(np.maximum(0, _spans(window, attrs) - 1 - unreached), attrs)


def _is_padding_open(attrs: Attributes) -> bool:
    """After `spell_out_same_padding`: it depends on a height or width that only a call tells."""
    return b"SAME" in attrs.get("auto_pad", b"")


def _pad_open_image(data: relax.Expr, attrs: Attributes, fill: float) -> relax.Expr:
    """So that windows with no padding of their own give what `auto_pad` asks."""
    window, (batch, channels, *sizes) = Window(attrs), sizes_of(data)
    axes = list(zip(window.strides, _spans(window.sizes, attrs).tolist(), strict=True))
    is_lower = int(attrs["auto_pad"] == b"SAME_LOWER")

    padded = [(n - 1) // step * step + span for n, (step, span) in zip(sizes, axes, strict=True)]
    totals = [as_expr(after - n) for after, n in zip(padded, sizes, strict=True)]
    befores = [(tirx.max(total, 0) + is_lower) // 2 for total in totals]
    widths = {
        2 + axis: (simplified(b), simplified(total - b))
        for axis, (b, total) in enumerate(zip(befores, totals, strict=True))
    }
    # For a maximum, the edge does as well as minus infinity, and bytes can hold it.
    how = (0, "replicate") if math.isinf(fill) and max(window.dilations) == 1 else (fill,)
    if (result := pad_by_formulas(data, widths, *how)) is not None:
        return result

    def element(x: te.Tensor, image: Any, channel: Any, *pixel: Any) -> Any:
        at = [
            i - (tirx.max(span - 1 - (size - 1) % stride, 0) + is_lower) // 2
            for i, size, (stride, span) in zip(pixel, list(x.shape)[2:], axes, strict=True)
        ]
        return tirx.if_then_else(
            is_inside(at, x), x[(image, channel, *at)], tirx.const(fill, x.dtype)
        )

    return compute("same_padding", [batch, channels, *padded], element, typed(data))


def _convolution(inputs: Inputs, attrs: Attributes) -> None:
    spell_out_same_padding(inputs, attrs)
    if _is_padding_open(attrs):
        inputs[0] = _pad_open_image(
            inputs[0], {"kernel_shape": sizes_of(inputs[1])[2:], **attrs}, 0
        )
        attrs["auto_pad"] = b"VALID"


def _spell_out_output_shape(inputs: Inputs, attrs: Attributes) -> None:
    if "output_shape" not in attrs:
        return
    sizes, window = spatial_sizes(inputs[0]), spatial_sizes(inputs[1])
    if sizes is None or window is None:
        raise ValueError("output_shape needs an input of known height and width")
    extra = np.array(attrs.get("output_padding", 0))
    full = (sizes - 1) * attrs.get("strides", 1) + _spans(window, attrs) + extra
    totals = full - attrs.pop("output_shape")[-len(sizes) :]
    attrs["output_padding"] = (extra + np.maximum(0, -totals)).tolist()
    _share_out_padding(np.maximum(0, totals), attrs)


class Window:
    def __init__(self, attrs: Attributes) -> None:
        self.sizes = list(attrs["kernel_shape"])
        rank = len(self.sizes)
        self.strides = list(attrs.get("strides", [1] * rank))
        self.dilations = list(attrs.get("dilations", [1] * rank))
        self.pads = list(attrs.get("pads", [0] * 2 * rank))
        self.before, self.after = self.pads[:rank], self.pads[rank:]
        self.rounds_up = bool(attrs.get("ceil_mode"))

    @classmethod
    def of_pool(cls, inputs: Inputs, attrs: Attributes) -> Window:
        spell_out_same_padding(inputs, attrs)
        return cls(attrs)

    def pool(self, kind: str, data: relax.Expr, counts_padding: bool = False) -> relax.Expr:
        if len(self.sizes) > 3:
            raise ValueError("it pools more than three axes")
        settings = self.sizes, self.strides, self.pads, self.dilations, self.rounds_up
        return typed(
            getattr(op.nn, f"{kind}_pool{len(self.sizes)}d")(data, *settings, counts_padding)
        )

    def reduce(self, reducer: Any, term: Callable[[list[Any]], Any], pixel: Sequence[Any]) -> Any:
        """Over the window of an output pixel. `term` gets positions, which may be outside."""
        steps = [te.reduce_axis((0, size)) for size in self.sizes]
        axes = zip(pixel, self.strides, steps, self.dilations, self.before, strict=True)
        return reducer(term([i * stride + k * gap - pad for i, stride, k, gap, pad in axes]), steps)

    def sum(self, data: relax.Expr) -> relax.Expr:
        def element(x: te.Tensor, image: Any, channel: Any, *pixel: Any) -> Any:
            def term(at: list[Any]) -> Any:
                value = x[(image, channel, *at)]
                return tirx.if_then_else(is_inside(at, x), value, tirx.const(0, x.dtype))

            return self.reduce(te.sum, term, pixel)

        return compute("window_sum", sizes_of(self.pool("avg", data)), element, typed(data))


def is_inside(at: Sequence[Any], image: te.Tensor) -> Any:
    sizes = list(image.shape)[2:]
    return tirx.all(*(tirx.all(i >= 0, i < size) for i, size in zip(at, sizes, strict=True)))


def _flat_index(index: Sequence[Any], sizes: Sequence[Any]) -> Any:
    flat = tirx.const(0, "int64")
    for i, size in zip(index, sizes, strict=True):
        flat = flat * size + i
    return flat


def _max_pool(inputs: Inputs, attrs: Attributes) -> list[relax.Expr]:
    data, window = inputs[0], Window.of_pool(inputs, attrs)
    if _is_padding_open(attrs):
        if output_count(attrs) > 1:
            raise ValueError("with indices, its auto_pad needs an input of known height and width")
        lowest = -math.inf if is_float(data) else np.iinfo(dtype_of(data)).min
        data = _pad_open_image(data, attrs, lowest)
    maxima = window.pool("max", data)
    if output_count(attrs) == 1:
        return [maxima]
    maxima = relax.BlockBuilder.current().emit(maxima)

    def first_match(x: te.Tensor, peaks: te.Tensor, image: Any, channel: Any, *pixel: Any) -> Any:
        def term(at: list[Any]) -> Any:
            last = math.prod(x.shape) - 1  # so that a window of NaNs still points into the tensor
            is_lower = x[(image, channel, *at)] < peaks[(image, channel, *pixel)]
            flat = tirx.Select(is_lower, last, _flat_index((image, channel, *at), x.shape))
            return tirx.if_then_else(is_inside(at, x), flat, last)

        return window.reduce(te.min, term, pixel)

    def by_columns(indices: te.Tensor, sizes: list[Any], *index: Any) -> Any:
        rest, backwards = indices[index], []
        for size in reversed(sizes):
            backwards.append(rest % size)
            rest //= size
        return _flat_index([rest, *backwards], [1, *reversed(sizes)])

    shape = sizes_of(maxima)
    indices = compute("max_pool_indices", shape, first_match, data, maxima)
    if attrs.get("storage_order"):
        indices = compute("by_columns", shape, by_columns, indices, sizes_of(data)[2:])
    return [maxima, indices]


def _max_unpool(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, indices, given = inputs[:3]
    if given is None:
        window, (batch, channels, *sizes) = Window(attrs), sizes_of(data)
        axes = zip(sizes, window.strides, window.sizes, window.before, window.after, strict=True)
        shape = [batch, channels, *((n - 1) * step + k - a - b for n, step, k, a, b in axes)]
    else:
        shape = run_time_sizes(given)
    zeros = op.zeros([math.prod(shape)], dtype_of(data))
    flat = op.scatter_elements(zeros, op.reshape(indices, [-1]), op.reshape(data, [-1]))
    return op.reshape(flat, shape)


def _average_pool(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, window = inputs[0], Window.of_pool(inputs, attrs)
    counts_padding = bool(attrs.get("count_include_pad"))
    if _is_padding_open(attrs):
        weights = (data, 0), (op.ones_like(data), counts_padding)
        return op.divide(
            *(window.sum(_pad_open_image(x, attrs, float(fill))) for x, fill in weights)
        )
    if max(window.dilations) == 1:
        return window.pool("avg", data, counts_padding)

    # TVM miscounts the pixels under a dilated window. ONNX's tests count as padding what
    # `ceil_mode` adds to such a window, though onnxruntime does not.
    whole = like(data, math.prod(window.sizes))
    return op.divide(window.sum(data), whole if counts_padding else window.sum(op.ones_like(data)))


def _lp_pool(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, order = inputs[0], attrs.get("p", 2)
    window, powers = Window.of_pool(inputs, attrs), power(op.abs(data), like(data, order))
    sums = window.sum(_pad_open_image(powers, attrs, 0) if _is_padding_open(attrs) else powers)
    return power(sums, like(data, 1 / order))


def _global_lp_pool(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, order = inputs[0], attrs.get("p", 2)
    sums = op.sum(power(op.abs(data), like(data, order)), list(range(2, data.ty.ndim)), True)
    return power(sums, like(data, 1 / order))


def _covering_windows(
    window: Window, sizes: Sequence[int], counts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel, as [terms, pixels]: its place in a window, or -1, and that window's."""
    taps = places = np.zeros((1, 1), np.int64)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        steps = np.arange(window.sizes[axis])[:, None] * window.dilations[axis]
        place, rest = np.divmod(np.arange(size) + window.before[axis] - steps, window.strides[axis])
        misses = (rest != 0) | (place < 0) | (place >= count)
        order = np.argsort(misses, 0, "stable")[: max((~misses).sum(0).max(), 1)]
        tap = np.where(np.take_along_axis(misses, order, 0), -1, order)[:, None]
        place = np.take_along_axis(place, order, 0)[:, None]
        taps, places = taps[:, None, :, None], places[:, None, :, None]
        taps = np.where((taps < 0) | (tap < 0), -1, taps * window.sizes[axis] + tap)
        shape = len(taps) * len(order), -1
        taps, places = taps.reshape(shape), (places * count + place).reshape(shape)
    return taps, places


def _columns_to_image(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """Each pixel sums the windows that cover it."""
    data, sizes = inputs[0], setting(inputs[1], "image shape").tolist()
    window = Window({**attrs, "kernel_shape": setting(inputs[2], "block shape").tolist()})
    padded = np.array(sizes) + window.before + window.after
    counts = ((padded - _spans(window.sizes, attrs)) // window.strides + 1).tolist()

    taps, places = _covering_windows(window, sizes, counts)
    (batch, rows, _), area, count = sizes_of(data), math.prod(window.sizes), math.prod(counts)
    lines = op.reshape(data, [batch, rows // area, area * count])
    indices = literal(np.where(taps < 0, area * count, taps * count + places), "int64")
    terms = op.take(op.nn.pad(lines, [0, 0, 0, 0, 0, 1]), indices, 2, "clip")
    return op.reshape(op.sum(terms, 2), [batch, rows // area, *sizes])


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Col2Im": _columns_to_image,
    "Conv": _convolution,
    "ConvTranspose": _spell_out_output_shape,
    "GlobalLpPool": in_float32(_global_lp_pool),
    "LpPool": in_float32(_lp_pool),
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
