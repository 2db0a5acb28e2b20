"""RoiAlign, as a kernel with a thread for each result. TVM's own has no form that CUDA can run.

This file has no `annotations` import, since TVMScript evaluates them.
"""

# mypy: disable-error-code="valid-type"

from typing import Any

from tvm import relax, tirx
from tvm.script import tirx as T

from .operands import NEVER_FUSED, Attributes, Inputs, call_kernel, cast, opset_of, sizes_of


class _Axis:
    """Where a bin's samples lie along y or x."""

    def __init__(self, low: Any, high: Any, bins: int, size: Any, attrs: Attributes) -> None:
        scale, ratio = attrs["spatial_scale"], attrs["sampling_ratio"]
        shift = 0.5 if attrs["is_half_pixel"] else 0.0
        self.start, self.size = low * scale - shift, size
        length = high * scale - shift - self.start
        length = length if attrs["is_half_pixel"] else tirx.max(length, T.float32(1))
        # In float64, since on CUDA TVM only approximates a float32 quotient.
        self.step = (length.astype("float64") / bins).astype("float32")
        self.count = T.int32(ratio) if ratio > 0 else tirx.ceil(self.step).astype("int32")

    def taps(self, own_bin: Any, sample: Any) -> list[tuple[Any, Any]]:
        """Two pixels and their weights, which are 0 if the sample is far outside."""
        within = (sample.astype("float32") + 0.5) * self.step / self.count.astype("float32")
        at = self.start + own_bin.astype("float32") * self.step + within
        size = self.size.astype("float32")
        weight = tirx.all(at >= -1, at <= size).astype("float32")
        at = tirx.min(tirx.max(at, T.float32(0)), size - 1)
        first = tirx.max(tirx.min(at.astype("int64"), self.size - 1), T.int64(0))
        part = at - first.astype("float32")
        return [(first, weight * (1 - part)), (tirx.min(first + 1, self.size - 1), weight * part)]


def _kernel(height: int, width: int, attrs: Attributes) -> tirx.PrimFunc:
    averages = attrs["mode"] == b"avg"

    def axis(regions: Any, region: Any, along: int, size: Any) -> _Axis:
        ends = regions[region, along], regions[region, along + 2]
        return _Axis(*ends, (width, height)[along], size, attrs)

    def merged(total: Any, x: Any, plane: Any, rows: Any, columns: Any, is_first: Any) -> Any:
        terms = [x[(*plane, row, column)] * (a * b) for row, a in rows for column, b in columns]
        if averages:
            return total + sum(terms[1:], terms[0])
        largest = tirx.max(tirx.max(*terms[:2]), tirx.max(*terms[2:]))
        return tirx.Select(is_first, largest, tirx.max(total, largest))

    def divisor(count: Any) -> Any:
        return tirx.max(count, 1).astype("float32") if averages else T.float32(1)

    @T.prim_func(private=True, s_tir=True)
    def align(x_in: T.handle, regions_in: T.handle, images_in: T.handle, out: T.handle) -> None:
        batch, channels, rows, columns = T.int64(), T.int64(), T.int64(), T.int64()
        count = T.int64()
        x = T.match_buffer(x_in, (batch, channels, rows, columns), "float32")
        regions = T.match_buffer(regions_in, (count, 4), "float32")
        images = T.match_buffer(images_in, (count,), "int64")
        y = T.match_buffer(out, (count, channels, T.int64(height), T.int64(width)), "float32")
        for a, b, c, d in T.grid(count, channels, T.int64(height), T.int64(width)):
            with T.sblock("bin"):
                region, channel, row, column = T.axis.remap("SSSS", [a, b, c, d])
                T.reads(x[:, :, :, :], regions[region, :], images[region])
                T.writes(y[region, channel, row, column])
                image = T.meta_var(T.max(T.min(images[region], batch - 1), T.int64(0)))
                down = T.meta_var(axis(regions, region, 1, rows))
                across = T.meta_var(axis(regions, region, 0, columns))
                y[region, channel, row, column] = T.float32(0)
                for i in range(down.count):
                    for j in range(across.count):
                        y[region, channel, row, column] = merged(
                            y[region, channel, row, column],
                            x,
                            (image, channel),
                            down.taps(row, i),
                            across.taps(column, j),
                            i + j == 0,
                        )
                y[region, channel, row, column] /= divisor(down.count * across.count)

    return align.with_attr(NEVER_FUSED)


def roi_align(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    height, width = attrs.get("output_height", 1), attrs.get("output_width", 1)
    default = b"half_pixel" if opset_of(attrs) >= 16 else b"output_half_pixel"
    settings = {
        "is_half_pixel": attrs.get("coordinate_transformation_mode", default) == b"half_pixel",
        "mode": attrs.get("mode", b"avg"),
        "sampling_ratio": attrs.get("sampling_ratio", 0),
        "spatial_scale": attrs.get("spatial_scale", 1.0),
    }
    if str(inputs[0].ty.dtype) != "float32":
        raise ValueError(f"it samples {inputs[0].ty.dtype}, and only float32 is supported")
    shape = [sizes_of(inputs[1])[0], sizes_of(inputs[0])[1], height, width]
    operands = [inputs[0], inputs[1], cast(inputs[2], "int64")]
    return call_kernel("roi_align", _kernel(height, width, settings), operands, shape, "float32")
