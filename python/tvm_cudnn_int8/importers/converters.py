"""The ONNX ops that TVM lacks, misreads, or imports as calls into TIR, which we cannot claim.

A converter returns None to leave the node to TVM, with any change that it made to the attributes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..relax.block_graph import describe
from .resize_matrices import resize_by_matrices

# Those that a node leaves out are None.
Inputs = Sequence[Any]
Attributes = dict[str, Any]


def _constant(expr: relax.Expr | None) -> np.ndarray | None:
    return expr.value.numpy() if isinstance(expr, tvm.ir.GenericConst) else None


def _are_known(*exprs: relax.Expr | None) -> bool:
    return all(expr is None or isinstance(expr, tvm.ir.GenericConst) for expr in exprs)


def _number(expr: relax.Expr | None, default: float) -> float:
    return default if expr is None else float(expr.value.numpy().item())


def _spatial_sizes(expr: relax.Expr) -> np.ndarray | None:
    sizes = (describe(expr).shape or ())[2:]
    return np.array(sizes) if sizes and all(isinstance(size, int) for size in sizes) else None


def _spans(window: Sequence[int] | np.ndarray, attrs: Attributes) -> np.ndarray:
    return (np.array(window) - 1) * attrs.get("dilations", 1) + 1


def _share_out_padding(totals: np.ndarray, attrs: Attributes) -> None:
    before = (totals + (attrs.pop("auto_pad", None) != b"SAME_UPPER")) // 2
    attrs["pads"] = (*before.tolist(), *(totals - before).tolist())


def _spell_out_same_padding(inputs: Inputs, attrs: Attributes) -> None:
    if attrs.get("auto_pad") not in (b"SAME_UPPER", b"SAME_LOWER"):
        return
    sizes, strides = _spatial_sizes(inputs[0]), np.array(attrs.get("strides", 1))
    window = attrs.get("kernel_shape") or _spatial_sizes(inputs[1])
    if window is not None and (sizes is not None or (strides == 1).all()):
        unreached = 0 if sizes is None else (sizes - 1) % strides
        _share_out_padding(np.maximum(0, _spans(window, attrs) - 1 - unreached), attrs)


def _spell_out_output_shape(inputs: Inputs, attrs: Attributes) -> None:
    if "output_shape" not in attrs:
        return
    sizes, window = _spatial_sizes(inputs[0]), _spatial_sizes(inputs[1])
    if sizes is None or window is None:
        raise ValueError("output_shape needs an input of known height and width")
    extra = np.array(attrs.get("output_padding", 0))
    full = (sizes - 1) * attrs.get("strides", 1) + _spans(window, attrs) + extra
    totals = full - attrs.pop("output_shape")[-len(sizes) :]
    attrs["output_padding"] = (extra + np.maximum(0, -totals)).tolist()
    _share_out_padding(np.maximum(0, totals), attrs)


def _clip(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, low, high = inputs[:3]
    dtype = str(data.ty.dtype)
    if not _are_known(low, high) or dtype not in ("float16", "float32", "int8", "uint8"):
        return None
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-math.inf, math.inf)
    bounds = _number(low, attrs.get("min", limits[0])), _number(high, attrs.get("max", limits[1]))
    if bounds[0] > bounds[1]:
        return None
    return relax.op.clip(data, *(map(int, bounds) if "int" in dtype else bounds))


def _hard_sigmoid(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, dtype = inputs[0], inputs[0].ty.dtype
    scaled = relax.op.multiply(data, relax.const(attrs.get("alpha", 0.2), dtype))
    return relax.op.clip(relax.op.add(scaled, relax.const(attrs.get("beta", 0.5), dtype)), 0, 1)


def _hard_swish(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    return relax.op.multiply(inputs[0], _hard_sigmoid(inputs, {"alpha": 1 / 6}))


def _extreme(
    pairwise: Callable[..., relax.Expr], inputs: Inputs, _: Attributes
) -> relax.Expr | None:
    """TVM stacks the operands, and reduces the stack."""
    if inputs[1] is None or inputs[2] is not None or _are_known(*inputs):
        return None
    return pairwise(*sorted(inputs[:2], key=_are_known))


_PAD_MODES = {
    b"constant": "constant",
    b"reflect": "reflect",
    b"edge": "replicate",
    b"wrap": "circular",
}


def _pad(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, amounts, value, axes = inputs[:4]
    mode = _PAD_MODES.get(attrs.get("mode", b"constant"))
    if not _are_known(amounts, value, axes) or mode is None or data.ty.ndim < 1:
        return None
    widths = np.zeros((data.ty.ndim, 2), int)
    given = attrs["pads"] if amounts is None else amounts.value.numpy()
    widths[slice(None) if axes is None else _constant(axes)] = np.reshape(given, (2, -1)).T
    for axis in np.flatnonzero(widths.min(1) < 0).tolist():
        before, after = np.minimum(widths[axis], 0).tolist()
        data = relax.op.strided_slice(data, [axis], [-before], [after or 2**62])
    fill = _number(value, attrs.get("value", 0.0))
    return relax.op.nn.pad(data, np.maximum(widths, 0).ravel().tolist(), mode, fill)


def _slice(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """Leaves out the axes that are kept whole, or TVM would lose track of a symbolic batch."""
    if not isinstance(inputs[0], relax.Var) or inputs[1] is None or not _are_known(*inputs[1:]):
        return None
    starts, ends, axes, steps = (
        None if x is None else x.value.numpy().tolist() for x in inputs[1:]
    )
    count = len(starts or ())
    cuts = zip(axes or range(count), starts or (), ends or (), steps or [1] * count, strict=True)
    real = [cut for cut in cuts if cut[1] != 0 or cut[2] < 10**9 or cut[3] != 1]
    if len(real) == count:
        return None
    return (
        relax.op.strided_slice(inputs[0], *map(list, zip(*real, strict=True)))
        if real
        else inputs[0]
    )


def _resized_shape(before: Sequence[Any], given: np.ndarray, attrs: Attributes) -> list[Any] | None:
    """A float is a size that is no whole number."""
    shape = list(before)
    for axis, amount in zip(attrs.get("axes", range(4)), given.tolist(), strict=True):
        if given.dtype.kind != "f":
            shape[axis] = amount
        elif amount != 1:
            if isinstance(shape[axis], str):
                return None
            exact = float(np.float32(shape[axis]) * np.float32(amount))
            shape[axis] = exact if abs(exact - int(exact)) > 1e-3 else int(exact)
    return shape


def _resize(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    coordinates = attrs.get("coordinate_transformation_mode", b"half_pixel").decode()
    is_plain = (
        not attrs.get("antialias")
        and attrs.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )
    before, scales, sizes = describe(inputs[0]).shape, _constant(inputs[2]), _constant(inputs[3])
    given = scales if sizes is None or not sizes.size else sizes
    after = None
    if given is not None and before is not None and len(before) == 4:
        after = _resized_shape(before, given, attrs)
        if not is_plain or any(isinstance(size, float) for size in after or ()):
            return resize_by_matrices(inputs[0], before, given, attrs)
    if not is_plain:
        raise ValueError("in this form it needs an image, and constant sizes or scales")
    if before is None or after is None or coordinates == "tf_crop_and_resize":
        if "axes" in attrs:
            raise ValueError("axes need an image and constant sizes or scales")
        return None
    layout = "NCHW" if before[1] == after[1] else "NHWC"
    channel, size = layout.index("C"), [after[layout.index(axis)] for axis in "HW"]
    if before[channel] != after[channel] or any(isinstance(pixels, str) for pixels in size):
        return None
    method = attrs.get("mode", b"nearest").decode()
    return relax.op.image.resize2d(
        inputs[0],
        size,
        layout=layout,
        method="nearest_neighbor" if method == "nearest" else method,
        coordinate_transformation_mode=coordinates.removesuffix("_symmetric"),
        rounding_method=attrs.get("nearest_mode", b"round_prefer_floor").decode(),
        cubic_alpha=attrs.get("cubic_coeff_a", -0.75),
        cubic_exclude=attrs.get("exclude_outside", 0),
    )


def _widened(data: relax.Expr, zero_point: relax.Expr | None, shape: Sequence[int]) -> relax.Expr:
    """int32, less a constant zero point that is given `shape` if it has several elements."""
    array = _constant(zero_point)
    offset = np.zeros((), np.int32) if array is None else array.astype(np.int32)
    offset = offset.reshape(shape if offset.size > 1 else ())
    if isinstance(data, tvm.ir.GenericConst):
        return relax.const(data.value.numpy() - offset)
    wide = relax.op.astype(data, "int32")
    return relax.op.subtract(wide, relax.const(offset)) if offset.any() else wide


def _less_zero_point(sums: relax.Expr, zero_point: relax.Expr, totals: np.ndarray) -> relax.Expr:
    """For a zero point that is computed at run time: (x - z) · w is x · w - z · sum(w)."""
    correction = relax.op.multiply(relax.op.astype(zero_point, "int32"), relax.const(totals))
    return relax.op.subtract(sums, correction)


def _conv_integer(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, weights, zero_point, weight_zero_point = inputs[:4]
    axes = data.ty.ndim - 2
    _spell_out_same_padding(inputs, attrs)
    if not _are_known(weights, weight_zero_point) or b"SAME" in attrs.get("auto_pad", b""):
        raise ValueError("its weights, their zero point and its padding must be constant")
    weights = _widened(weights, weight_zero_point, [-1, *[1] * (axes + 1)])
    pads = attrs.get("pads", [0] * 2 * axes)

    def convolve(data: relax.Expr, pads: Sequence[int]) -> relax.Expr:
        window = attrs.get("strides", 1), pads, attrs.get("dilations", 1)
        return getattr(relax.op.nn, f"conv{axes}d")(data, weights, *window, attrs.get("group", 1))

    if _are_known(zero_point):
        return convolve(_widened(data, zero_point, ()), pads)
    if any(pads):
        # Bytes wrap, so this leaves the image as it was, in a border of the zero point.
        widths = [0, 0, 0, 0, *np.reshape(pads, (2, -1)).T.ravel().tolist()]
        data = relax.op.nn.pad(relax.op.subtract(data, zero_point), widths)
        data = relax.op.add(data, zero_point)
    totals = weights.value.numpy().sum(tuple(range(1, axes + 2)), np.int32, keepdims=True)
    sums = convolve(_widened(data, None, ()), [0] * 2 * axes)
    return _less_zero_point(sums, zero_point, totals.swapaxes(0, 1))


def _matmul_integer(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, weights, zero_point, weight_zero_point = inputs[:4]
    by_row = zero_point is not None and describe(zero_point).shape not in ((), (1,))
    if by_row or weights.ty.ndim != 2 or not _are_known(weights, weight_zero_point):
        return None
    weights = _widened(weights, weight_zero_point, [1, -1])
    sums = relax.op.matmul(_widened(data, zero_point, ()), weights)
    if _are_known(zero_point):
        return sums
    return _less_zero_point(sums, zero_point, weights.value.numpy().sum(0, np.int32))


CONVERTERS: dict[str, Callable[[Inputs, Attributes], relax.Expr | None]] = {
    "AveragePool": _spell_out_same_padding,
    "Clip": _clip,
    "Conv": _spell_out_same_padding,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _spell_out_output_shape,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "MatMulInteger": _matmul_integer,
    "Max": partial(_extreme, relax.op.maximum),
    "MaxPool": _spell_out_same_padding,
    "Min": partial(_extreme, relax.op.minimum),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
}
