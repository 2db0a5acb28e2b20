"""Builds a Relax module while numpy evaluates the same ops in float64.

The evaluation follows the ONNX definitions, and shares no code with the package.
"""

from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax


@dataclass(eq=False)
class Term:
    expr: relax.Expr
    value: np.ndarray

    @property
    def dtype(self):
        return str(self.expr.ty.dtype)


def _along(parameter, axis, rank):
    parameter = np.asarray(parameter, np.float64)
    shape = [1] * rank
    shape[axis] = parameter.size
    return parameter.reshape(shape)


def _taps(x, size, stride, dilation, padding, fill, counts=None):
    """For each tap of a window over NHWC data: its place, and what it sees at every output."""
    top, left, bottom, right = padding
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    padded = x.shape[1] + top + bottom, x.shape[2] + left + right
    counts = counts or [(padded[i] - spans[i]) // stride[i] + 1 for i in (0, 1)]
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    x = np.pad(x, [(0, 0), (0, stride[0]), (0, stride[1]), (0, 0)], constant_values=np.nan)
    for r, s in np.ndindex(*size):
        seen = x[:, r * dilation[0] :: stride[0], s * dilation[1] :: stride[1]]
        yield (r, s), seen[:, : counts[0], : counts[1]]


def _tap_places(tap, counts, strides, dilation):
    """Of one tap, as its window takes `counts` positions."""
    axes = zip(tap, counts, strides, dilation, strict=True)
    return (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))


def _sum_products(data, filters, strides, padding, dilation, groups):
    """Channels come last, and filters end with I and O."""
    size, rank = np.array(filters.shape[:-2]), data.ndim - 2
    data = np.pad(data, [(0, 0), *zip(padding[:rank], padding[rank:], strict=True), (0, 0)])
    counts = (data.shape[1:-1] - (size - 1) * dilation - 1) // strides + 1
    total = 0
    for tap in np.ndindex(*size):
        seen = data[_tap_places(tap, counts, strides, dilation)]
        pairs = zip(np.split(seen, groups, -1), np.split(filters[tap], groups, 1), strict=True)
        total = total + np.concatenate([np.tensordot(a, b, 1) for a, b in pairs], -1)
    return total


def _scatter_products(data, filters, strides, padding, dilation, groups, output_padding):
    size, counts, rank = np.array(filters.shape[:-2]), np.array(data.shape[1:-1]), data.ndim - 2
    full = (counts - 1) * strides + (size - 1) * dilation + 1 + output_padding
    total = np.zeros((len(data), *full, filters.shape[-1] * groups))
    for tap in np.ndindex(*size):
        pairs = zip(np.split(data, groups, -1), np.split(filters[tap], groups, 0), strict=True)
        products = np.concatenate([np.tensordot(a, b, 1) for a, b in pairs], -1)
        total[_tap_places(tap, counts, strides, dilation)] += products
    return total[(slice(None), *map(slice, padding[:rank], full - padding[rank:]))]


def _resized_axis(x, axis, count, method, coordinates, rounding):
    size, places = x.shape[axis], np.arange(count)
    places = {
        "asymmetric": places * size / count,
        "half_pixel": (places + 0.5) * size / count - 0.5,
        "align_corners": places * (size - 1) / (count - 1),
    }[coordinates].clip(0, size - 1)
    if method == "linear":
        return np.apply_along_axis(lambda line: np.interp(places, np.arange(size), line), axis, x)
    nearest = {"floor": np.floor(places), "round_prefer_floor": np.ceil(places - 0.5)}[rounding]
    return x.take(nearest.astype(int), axis)


class Net:
    def __init__(self, seed=0, layout="NCHW", any_batch=False):
        self.random = np.random.default_rng(seed)
        self.layout = layout
        self.channel_axis = layout.index("C")
        self.parameters, self.arrays = [], []
        self.batch = tvm.ir.Var("batch", "int64") if any_batch else None
        self._normalize = relax.BlockBuilder().normalize
        self._bindings = []

    def term(self, expr, value):
        expr = self._normalize(expr)
        variable = relax.DataflowVar(f"t{len(self._bindings)}", expr.ty)
        self._bindings.append(relax.VarBinding(variable, expr))
        dtype = str(getattr(expr.ty, "dtype", ""))
        if dtype == "float16":
            value = value.astype(dtype).astype(np.float64)
        elif "int" in dtype and not np.isnan(value).any():  # integers wrap
            value = value.astype(np.int64).astype(dtype).astype(np.float64)
        return Term(variable, value)

    def module(self, *outputs):
        exprs = [output.expr for output in outputs]
        result = self._normalize(exprs[0] if len(exprs) == 1 else relax.Tuple(exprs))
        variable = relax.Var("result", result.ty)
        block = relax.DataflowBlock([*self._bindings, relax.VarBinding(variable, result)])
        body = relax.SeqExpr([block], variable)
        main = relax.Function(self.parameters, body, result.ty).with_attr("global_symbol", "main")
        return relax.transform.Normalize()(tvm.IRModule({"main": main}))

    def input(self, array, batched=True):
        any_batch = batched and self.batch is not None
        shape = (self.batch, *array.shape[1:]) if any_batch else array.shape
        variable = relax.Var(f"x{len(self.arrays)}", relax.TensorType(shape, str(array.dtype)))
        self.parameters.append(variable)
        self.arrays.append(array)
        return Term(variable, array.astype(np.float64))

    def constant(self, array):
        return Term(relax.const(array), np.asarray(array, np.float64))

    def shape(self, batch, channels, height, width):
        sizes = {"N": batch, "C": channels, "H": height, "W": width}
        return tuple(sizes[axis] for axis in self.layout)

    def bytes(self, shape, dtype="int8"):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def floats(self, shape, dtype="float32", deviation=1.0):
        return self.random.normal(0, deviation, shape).astype(dtype)

    def eighths(self, shape, dtype, most=8):
        """Sums of their products are exact in float32, so only the stated roundings remain."""
        return (self.random.integers(-most, most + 1, shape) / 8).astype(dtype)

    def quantized_input(self, batch, channels, height, width, zero_point=0, dtype="int8"):
        """Random integers, dequantized."""
        integers = self.input(self.bytes(self.shape(batch, channels, height, width), dtype))
        return self.dequantize(integers, self.random.uniform(0.01, 0.02), zero_point)

    def _scaled(self, x, scale, zero_point, dtype, axis):
        scale, zero_point = np.float32(scale), np.asarray(zero_point, dtype)
        zero_point = np.broadcast_to(zero_point, np.shape(scale)).copy()
        shaped = [_along(parameter, axis, x.value.ndim) for parameter in (scale, zero_point)]
        return [relax.const(np.asarray(scale)), relax.const(zero_point)], *shaped

    def quantize(self, x, scale, zero_point=0, dtype="int8", axis=-1):
        arguments, scale, zero_point = self._scaled(x, scale, zero_point, dtype, axis)
        limits = np.iinfo(dtype)
        value = np.clip(np.rint(x.value / scale) + zero_point, limits.min, limits.max)
        return self.term(relax.op.quantize(x.expr, *arguments, axis, dtype), value)

    def dequantize(self, x, scale, zero_point=0, axis=-1):
        dtype = str(x.expr.ty.dtype)
        arguments, scale, zero_point = self._scaled(x, scale, zero_point, dtype, axis)
        return self.term(
            relax.op.dequantize(x.expr, *arguments, axis), (x.value - zero_point) * scale
        )

    def fitting_scale(self, x, steps=127):
        """One that makes a few values saturate, and exact ties rare."""
        return np.quantile(np.abs(x.value), 0.995) / steps * self.random.uniform(0.95, 1.05) or 1.0

    def round_trip(self, x, scale=None, zero_point=0, dtype="int8"):
        scale = scale or self.fitting_scale(x)
        return self.dequantize(self.quantize(x, scale, zero_point, dtype), scale, zero_point)

    def features(self, channels=20, height=11, width=14, zero_point=0, scale=2**-5, batch=2):
        """A quantized convolution that no rounding error can touch."""
        x = self.dequantize(self.input(self.bytes(self.shape(batch, 8, height, width))), 2**-6)
        return self.round_trip(self.exact_conv(x, channels), scale, zero_point)

    def exact_conv(self, x, filters, size=1, **attributes):
        """With a power of two for the weights' scale, and padding that keeps the size."""
        depth = x.value.shape[self.channel_axis] // attributes.get("groups", 1)
        nchw = self.layout == "NCHW"
        integers = self.bytes(
            (filters, depth, size, size) if nchw else (size, size, depth, filters)
        )
        scale = 2.0 ** -(6 + round(np.log2(depth * size**2) / 2))
        weights = self.dequantize(self.constant(integers), scale)
        return self.conv(
            x, weights, padding=size // 2 * attributes.get("dilation", 1), **attributes
        )

    def to_nhwc(self, value):
        return value.transpose([self.layout.index(axis) for axis in "NHWC"])

    def from_nhwc(self, value):
        return value.transpose(["NHWC".index(axis) for axis in self.layout])

    def conv(
        self, x, w, stride=1, padding=0, dilation=1, groups=1,
        output_padding=None, kernel_layout=None, out_dtype=None,
    ):  # fmt: skip
        """Over one to three axes, and transposed if there is an `output_padding`.

        Weights are OIHW (IOHW if transposed) for an NCHW net, and HWIO for an NHWC one.
        """
        rank, transposed = x.value.ndim - 2, output_padding is not None
        spatial, nchw = "DHW"[-rank:], self.layout == "NCHW"
        layout = f"NC{spatial}" if nchw else f"N{spatial}C"
        usual = ("IO" if transposed else "OI") + spatial if nchw else spatial + "IO"
        kernel_layout = kernel_layout or usual
        stride, dilation = (np.broadcast_to(v, rank).tolist() for v in (stride, dilation))
        padding = np.broadcast_to(padding, 2 * rank).tolist()
        data = x.value.transpose([layout.index(axis) for axis in f"N{spatial}C"])
        filters = w.value.transpose([kernel_layout.index(axis) for axis in spatial + "IO"])
        settings = {"strides": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if transposed:
            settings["output_padding"] = np.broadcast_to(output_padding, rank).tolist()
        total = (_scatter_products if transposed else _sum_products)(data, filters, **settings)
        op = getattr(relax.op.nn, f"conv{rank}d{'_transpose' * transposed}")
        expr = op(
            x.expr, w.expr, **settings, data_layout=layout, kernel_layout=kernel_layout,
            out_dtype=out_dtype or ("int32" if "int" in x.dtype else None),
        )  # fmt: skip
        return self.term(expr, np.moveaxis(total, -1, 1) if nchw else total)

    def conv_layer(self, x, filters, size=(1, 1), per_channel=True, bias=True, **attributes):
        """With random int8 weights and a random bias."""
        depth = x.value.shape[self.channel_axis] // attributes.get("groups", 1)
        nchw = self.layout == "NCHW"
        integers = self.bytes((filters, depth, *size) if nchw else (*size, depth, filters))
        scales = self.random.uniform(0.5, 1.5, filters if per_channel else ())
        scales /= 74 * np.sqrt(depth * size[0] * size[1])
        weights = self.dequantize(self.constant(integers), scales, axis=0 if nchw else 3)
        y = self.conv(x, weights, **attributes)
        if not bias:
            return y
        biases = self.random.normal(0, 0.3, self.shape(1, filters, 1, 1)).astype(np.float32)
        return self.add(y, self.constant(biases))

    def dense_layer(self, x, outputs):
        integers = self.constant(self.bytes((outputs, x.value.shape[1])))
        weights = self.dequantize(integers, self.random.uniform(1e-3, 2e-3, outputs), axis=0)
        weights = self.transpose(weights, [1, 0])
        y = self.term(relax.op.matmul(x.expr, weights.expr), x.value @ weights.value)
        return self.add(y, self.constant(self.random.normal(0, 0.3, outputs).astype(np.float32)))

    def pool(self, kind, x, size, stride, padding=(0, 0, 0, 0), ceil=False, count_padding=False):
        op = relax.op.nn.max_pool2d if kind == "max" else relax.op.nn.avg_pool2d
        expr = self._normalize(
            op(x.expr, size, stride, padding, (1, 1), ceil, count_padding, self.layout)
        )
        counts = [int(expr.ty.shape[self.layout.index(axis)]) for axis in "HW"]
        fill = 0 if count_padding else np.nan
        taps = _taps(self.to_nhwc(x.value), size, stride, (1, 1), padding, fill, counts)
        reduce = np.nanmax if kind == "max" else np.nanmean
        return self.term(expr, self.from_nhwc(reduce([seen for _, seen in taps], axis=0)))

    def in_arena(self, x):
        """A pool that changes nothing, and keeps the caller's tensors from the layer beside it."""
        return self.pool("max", x, (1, 1), (1, 1))

    def _spatial_axes(self, x):
        first = 2 if self.layout == "NCHW" else 1
        return tuple(range(first, first + x.value.ndim - 2))

    def mean(self, x, keepdims=False):
        axes = self._spatial_axes(x)
        return self.term(
            relax.op.mean(x.expr, axes, keepdims), x.value.mean(axes, keepdims=keepdims)
        )

    def binary(self, name, a, b):
        """An op that Relax and numpy name alike. A number or an array becomes a constant."""
        dtype = (a if isinstance(a, Term) else b).dtype
        a, b = (x if isinstance(x, Term) else self.constant(np.asarray(x, dtype)) for x in (a, b))
        values = (x.value.astype(np.int64) if "int" in dtype else x.value for x in (a, b))
        return self.term(getattr(relax.op, name)(a.expr, b.expr), getattr(np, name)(*values))

    def add(self, a, b):
        return self.binary("add", a, b)

    def multiply(self, a, b):
        return self.binary("multiply", a, b)

    def matmul(self, x, w):
        out_dtype = "int32" if "int" in x.dtype else None
        return self.term(relax.op.matmul(x.expr, w.expr, out_dtype), x.value @ w.value)

    def cast(self, x, dtype):
        return self.term(relax.op.astype(x.expr, dtype), x.value)

    def sigmoid(self, x):
        return self.term(relax.op.sigmoid(x.expr), (1 + np.tanh(x.value / 2)) / 2)

    def tanh(self, x):
        return self.term(relax.op.tanh(x.expr), np.tanh(x.value))

    def silu(self, x):
        return self.term(relax.op.nn.silu(x.expr), x.value * (1 + np.tanh(x.value / 2)) / 2)

    def leaky_relu(self, x, slope):
        value = np.where(x.value < 0, x.value * np.float32(slope), x.value)
        return self.term(relax.op.nn.leakyrelu(x.expr, slope), value)

    def softmax(self, x, axis):
        powers = np.exp(x.value - x.value.max(axis, keepdims=True))
        return self.term(
            relax.op.nn.softmax(x.expr, axis), powers / powers.sum(axis, keepdims=True)
        )

    def batch_norm(self, x):
        """With random statistics."""
        axis, count = self.channel_axis, x.value.shape[self.channel_axis]
        arrays = self.random.uniform([0.5, -1, -1, 0.5], [1.5, 1, 1, 1.5], (count, 4)).T
        terms = [self.constant(array.astype(x.dtype)) for array in arrays]
        gamma, beta, mean, variance = (_along(t.value, axis, x.value.ndim) for t in terms)
        call = relax.op.nn.batch_norm(x.expr, *(t.expr for t in terms), axis, training=False)
        value = (x.value - mean) / np.sqrt(variance + 1e-5) * gamma + beta
        return self.term(relax.TupleGetItem(self.term(call, None).expr, 0), value)

    def concat(self, parts, axis=None):
        axis = self.channel_axis if axis is None else axis
        value = np.concatenate([part.value for part in parts], axis)
        return self.term(relax.op.concat([part.expr for part in parts], axis), value)

    def split(self, x, cuts, axis=None):
        axis = self.channel_axis if axis is None else axis
        parts = self.term(relax.op.split(x.expr, cuts, axis), None).expr
        values = np.split(x.value, cuts, axis)
        return [self.term(relax.TupleGetItem(parts, i), value) for i, value in enumerate(values)]

    def slice(self, x, **ranges):
        """By axis, as in H=(start, stop, step)."""
        axes = [self.layout.index(axis) for axis in ranges]
        index = tuple(slice(*ranges.get(axis, [None])) for axis in self.layout)
        bounds = [list(column) for column in zip(*ranges.values(), strict=True)]
        return self.term(relax.op.strided_slice(x.expr, axes, *bounds), x.value[index])

    def pad(self, x, mode="constant", value=0.0, **widths):
        """By axis, as in H=(before, after)."""
        pairs = [widths.get(axis, (0, 0)) for axis in self.layout]
        spelling = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        expr = relax.op.nn.pad(x.expr, np.ravel(pairs).tolist(), spelling, value)
        fill = {"constant_values": value} if mode == "constant" else {}
        return self.term(expr, np.pad(x.value, pairs, mode, **fill))

    def resize(
        self, x, size, method="nearest_neighbor", coordinates="asymmetric", rounding="floor"
    ):
        expr = relax.op.image.resize2d(
            x.expr, size, None, self.layout, method, coordinates, rounding
        )
        value = x.value
        for axis, count in zip(self._spatial_axes(x), size, strict=True):
            value = _resized_axis(value, axis, count, method, coordinates, rounding)
        return self.term(expr, value)

    def relu(self, x):
        return self.term(relax.op.nn.relu(x.expr), np.maximum(x.value, 0))

    def clip(self, x, low, high):
        return self.term(relax.op.clip(x.expr, low, high), np.clip(x.value, low, high))

    def reshape(self, x, *image_shape):
        shape = [x.expr.ty.shape[0], *image_shape]
        return self.term(relax.op.reshape(x.expr, shape), x.value.reshape(-1, *image_shape))

    def transpose(self, x, axes):
        return self.term(relax.op.permute_dims(x.expr, axes), x.value.transpose(axes))

    def asinh(self, x):
        """An op that the engine does not have."""
        return self.term(relax.op.asinh(x.expr), np.arcsinh(x.value))
