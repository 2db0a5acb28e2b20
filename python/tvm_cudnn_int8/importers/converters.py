"""The ONNX ops that TVM lacks, misreads, or imports as calls into TIR, which we cannot claim.

A converter returns None to leave the node to TVM, with any change that it made to its inputs and
attributes. A list stands for several outputs, and a ValueError refuses the node.
"""

from __future__ import annotations

import math

import numpy as np
from tvm import relax

from .onnx_ops import (
    arithmetic,
    indexing,
    movement,
    normalization,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    windows,
)
from .onnx_ops.operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    by_tvm,
    constant,
    dtype_of,
    has_shape,
    literal,
    new_size,
    opset_of,
    sizes_of,
)


def _number(expr: relax.Expr | None, default: float) -> float:
    return default if expr is None else float(expr.value.numpy().item())


def _clip(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, low, high = inputs[:3]
    dtype = str(data.ty.dtype)
    if not are_known(low, high) or dtype not in ("float16", "float32", "int8", "uint8"):
        if low is None and high is None:
            return None
        data = data if low is None else relax.op.maximum(data, low)
        return data if high is None else relax.op.minimum(data, high)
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


_PAD_MODES = {
    b"constant": "constant",
    b"reflect": "reflect",
    b"edge": "replicate",
    b"wrap": "circular",
}


def _pad(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    data, amounts, value, axes = inputs[:4]
    mode = _PAD_MODES.get(attrs.get("mode", b"constant"))
    if not are_known(amounts, value, axes) or mode is None or data.ty.ndim < 1:
        return None
    widths = np.zeros((data.ty.ndim, 2), int)
    given = (attrs.get("paddings") or attrs["pads"]) if amounts is None else amounts.value.numpy()
    widths[slice(None) if axes is None else constant(axes)] = np.reshape(given, (2, -1)).T
    fill = _number(value, attrs.get("value", 0.0))

    def grow(data: relax.Expr) -> relax.Expr:
        return relax.op.nn.pad(data, np.maximum(widths, 0).ravel().tolist(), mode, fill)

    def crop(data: relax.Expr) -> relax.Expr:
        for axis in np.flatnonzero(widths.min(1) < 0).tolist():
            before, after = np.minimum(widths[axis], 0).tolist()
            data = relax.op.strided_slice(data, [axis], [-before], [after or 2**62])
        return data

    # A crop may reach past the data into a constant fill. The other modes repeat what it leaves.
    return crop(grow(data)) if mode == "constant" else grow(crop(data))


def _slice_by_inputs(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """TVM's result has no shape, and an op that broadcasts against it could not be compiled."""
    result, builder = by_tvm("Slice")(inputs, attrs), relax.BlockBuilder.current()
    if has_shape(result) or not has_shape(inputs[0]):
        return result
    sizes = sizes_of(inputs[0])
    axes = constant(inputs[3])
    if axes is None:
        count = sizes_of(inputs[1])[0] if inputs[3] is None else None
        axes = np.arange(count if isinstance(count, int) else len(sizes))
    for axis in axes.tolist():
        sizes[axis] = new_size()
    return builder.match_cast(result, relax.TensorType(sizes, dtype_of(result)))


def _slice(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """Leaves out the axes that are kept whole, or TVM would lose track of a symbolic batch."""
    if opset_of(attrs) < 10:
        bounds = (attrs.get(name) for name in ("starts", "ends", "axes"))
        inputs[1:4] = (None if x is None else literal(x, "int64") for x in bounds)
    if not are_known(*inputs[1:]):
        return _slice_by_inputs(inputs, attrs)
    if not isinstance(inputs[0], relax.Var) or inputs[1] is None:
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


CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **indexing.CONVERTERS,
    **movement.CONVERTERS,
    **normalization.CONVERTERS,
    **quantization.CONVERTERS,
    **reductions.CONVERTERS,
    **recurrent.CONVERTERS,
    **resize.CONVERTERS,
    **sampling.CONVERTERS,
    **windows.CONVERTERS,
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Pad": _pad,
    "Slice": _slice,
}
