"""Elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax

from ...relax.small_values import c_call
from ..refusals import TrainingMode
from .by_image import with_batch_axis, without_batch_axis
from .operands import (
    Attributes,
    Converter,
    Inputs,
    are_known,
    by_tvm,
    cast,
    constant,
    dtype_of,
    elementwise,
    in_float32,
    is_float,
    like,
    opset_of,
    output_count,
    setting,
    sizes_of,
    typed,
)

op = relax.op


def c_function(name: str, *operands: relax.Expr) -> relax.Expr:
    """From the C library, which CUDA has too. TVM's own forms lose small values."""
    return elementwise(name, functools.partial(c_call, name), *operands)


def _broadcast(*operands: relax.Expr) -> list[relax.Expr]:
    shape = sizes_of(functools.reduce(op.add, operands))
    return [op.broadcast_to(operand, shape) for operand in operands]


def _align_legacy_broadcast(inputs: Inputs, attrs: Attributes) -> None:
    """Before opset 7, `axis` says where the second operand's axes begin."""
    if "axis" in attrs:
        rank, shape = inputs[0].ty.ndim, sizes_of(inputs[1])
        ones = [1] * (rank - attrs["axis"] % rank - len(shape))
        inputs[1] = typed(op.reshape(inputs[1], [*shape, *ones]))


def _multiply(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """Keeps the batch axis of DynamicQuantizeLinear's scale, without which it is not claimed."""
    _align_legacy_broadcast(inputs, attrs)
    if not all(isinstance(getattr(x, "ty", None), relax.TensorType) for x in inputs[:2]):
        return None
    pairs = zip(inputs[:2], inputs[1::-1], strict=True)
    kept = [with_batch_axis(x, None if other.ty.ndim in (0, 1) else other) for x, other in pairs]
    if sum(not x.same_as(given) for x, given in zip(kept, inputs, strict=False)) != 1:
        return None
    product, stated = typed(op.multiply(*kept)), typed(op.multiply(*inputs[:2]))
    rank = stated.ty.ndim
    return product if product.ty.ndim == rank else without_batch_axis(product, rank)


def _prelu(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """Before opset 7, a vector of slopes is by channel."""
    data, slope = inputs[:2]
    if opset_of(attrs) < 7 and slope.ty.ndim == 1 and sizes_of(slope) == sizes_of(data)[1:2]:
        return op.nn.prelu(data, slope, 1)
    return None


def power(base: relax.Expr, exponent: relax.Expr) -> relax.Expr:
    """TVM prints advice for its own developers when it sees a scalar exponent of 3 or more."""
    base, known = typed(base), constant(exponent)
    if known is None or known.ndim or not known >= 3:
        return op.power(base, exponent)
    result = op.power(base, relax.const(known[None], dtype_of(base)))
    return result if base.ty.ndim else op.reshape(result, [])


def _power(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """The operands may differ in type, and TVM takes only floats."""
    _align_legacy_broadcast(inputs, attrs)
    base, exponent = inputs[:2]
    if is_float(base):
        return power(base, cast(exponent, dtype_of(base)))
    if is_float(exponent):
        return cast(power(cast(base, "float64"), cast(exponent, "float64")), dtype_of(base))
    # By squaring, which is exact. A larger exponent overflows, unless the base is -1, 0 or 1.
    exponent = cast(exponent, dtype_of(base))
    one = result = like(base, 1)
    square, is_unit = base, op.equal(op.abs(base), one)
    for bit in range(6):
        is_set = op.not_equal(op.bitwise_and(exponent, like(base, 1 << bit)), like(base, 0))
        result = typed(op.where(is_set, op.multiply(result, square), result))
        square = typed(op.multiply(square, square))
    fits = op.equal(op.right_shift(exponent, like(base, 6)), like(base, 0))
    return op.where(op.logical_or(fits, is_unit), result, like(base, 0))


def _modulo(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    if not is_float(inputs[0]):
        return None

    @in_float32
    def remainder(inputs: Inputs, attrs: Attributes) -> relax.Expr:
        rest, divisor = c_function("fmod", *_broadcast(*inputs[:2])), inputs[1]
        if attrs.get("fmod"):
            return rest
        zero = like(divisor, 0)
        signs_differ = op.logical_xor(op.less(rest, zero), op.less(divisor, zero))
        wraps = op.logical_and(signs_differ, op.not_equal(rest, zero))
        return op.where(wraps, op.add(rest, divisor), rest)

    return remainder(inputs, attrs)


def _bit_shift(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """A shift by the type's width or more, or by less than 0, leaves only the sign."""
    data, count = inputs[:2]
    bits, known = np.iinfo(dtype_of(data)).bits, constant(count)
    if known is not None and ((known >= 0) & (known < bits)).all():
        return None
    last = like(count, bits - 1)
    fits = op.logical_and(op.greater_equal(count, like(count, 0)), op.less_equal(count, last))
    is_right = attrs["direction"] == b"RIGHT"
    shifted = (op.right_shift if is_right else op.left_shift)(data, op.where(fits, count, last))
    if is_right and not dtype_of(data).startswith("u"):
        return shifted
    return op.where(fits, shifted, like(data, 0))


def _is_infinite(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data = inputs[0] if dtype_of(inputs[0]) == "float64" else cast(inputs[0], "float32")
    above, below = (
        op.logical_and(op.equal(data, like(data, value)), relax.const(bool(attrs.get(name, 1))))
        for name, value in (("detect_positive", math.inf), ("detect_negative", -math.inf))
    )
    return op.logical_or(above, below)


def _expm1(x: relax.Expr) -> relax.Expr:
    """exp(x) - 1 without the subtraction, which loses small values, and in ops that we claim."""
    x = typed(x)
    return op.multiply(op.tanh(op.multiply(x, like(x, 0.5))), op.add(op.exp(x), like(x, 1)))


def _elu(data: relax.Expr, alpha: float, argument: relax.Expr) -> relax.Expr:
    below = op.multiply(_expm1(argument), like(data, alpha))
    return op.where(op.less(data, like(data, 0)), below, data)


def _selu(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    is_first = opset_of(attrs) < 6
    alpha = attrs.get("alpha", 1.6732 if is_first else 1.6732632423543772)
    gamma = attrs.get("gamma", 1.0507 if is_first else 1.0507009873554805)
    return op.multiply(_elu(inputs[0], alpha, inputs[0]), like(inputs[0], gamma))


def _celu(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, alpha = inputs[0], attrs.get("alpha", 1.0)
    return _elu(data, alpha, op.divide(data, like(data, alpha)))


def _mish(inputs: Inputs, _: Attributes) -> relax.Expr:
    """With n = (1 + e^x)^2 - 1, tanh(softplus(x)) is n / (n + 2). From x = 20 on, that is 1."""
    data = inputs[0]
    two, power = like(data, 2), typed(op.exp(op.minimum(data, like(data, 20))))
    n = typed(op.multiply(power, op.add(power, two)))
    return op.multiply(data, op.divide(n, op.add(n, two)))


def _thresholded_relu(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data = inputs[0]
    return op.where(op.greater(data, like(data, attrs.get("alpha", 1.0))), data, like(data, 0))


def _sign(inputs: Inputs, _: Attributes) -> relax.Expr | None:
    is_unsigned = dtype_of(inputs[0]).startswith("u")
    return op.minimum(inputs[0], like(inputs[0], 1)) if is_unsigned else None


def _shrink(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data = inputs[0] if is_float(inputs[0]) else cast(inputs[0], "float64")
    bound, bias = attrs.get("lambd", 0.5), like(data, attrs.get("bias", 0.0))
    above = op.where(op.greater(data, like(data, bound)), op.subtract(data, bias), like(data, 0))
    result = op.where(op.less(data, like(data, -bound)), op.add(data, bias), above)
    return cast(result, dtype_of(inputs[0]))


def _in_pairs(pairwise: Callable[..., relax.Expr], inputs: Inputs, _: Attributes) -> Any:
    """TVM stacks the operands, and reduces the stack."""
    if are_known(*inputs):
        return None
    return functools.reduce(pairwise, sorted((x for x in inputs if x is not None), key=are_known))


def _mean(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    total, count = _in_pairs(op.add, inputs, attrs), sum(x is not None for x in inputs)
    return None if total is None else op.divide(total, like(inputs[0], count))


def _cast(inputs: Inputs, attrs: Attributes) -> relax.Expr | None:
    """TVM takes floats to small integers through int64, in ops that we cannot claim."""
    if isinstance(attrs["to"], bytes):  # opset 1 spells the type out
        attrs["to"] = onnx.TensorProto.DataType.Value(attrs["to"].decode())
    data, dtype = inputs[0], onnx.helper.tensor_dtype_to_np_dtype(attrs["to"]).name
    is_tensor = isinstance(data, relax.Var) and isinstance(data.ty, relax.TensorType)
    if not (is_tensor and is_float(data) and dtype in ("int8", "uint8", "int32")):
        return None
    return cast(cast(op.where(op.isfinite(data), data, like(data, 0)), "int32"), dtype)


def _dropout(inputs: Inputs, attrs: Attributes) -> list[relax.Expr]:
    data, ratio, training = inputs[:3]
    if not are_known(training):
        raise TrainingMode("its training mode is given at run time")
    is_training = training is not None and setting(training, "training mode").any()
    if is_training and (ratio is None or not are_known(ratio) or setting(ratio, "ratio").any()):
        raise TrainingMode
    if output_count(attrs) == 1:
        return [data]
    return [data, op.ones(sizes_of(data), "bool" if opset_of(attrs) >= 10 else dtype_of(data))]


_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Or", "Sub", "Xor")
_ONLY_WIDE = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan")

CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_BROADCASTING, _align_legacy_broadcast),
    **{name: in_float32(by_tvm(name)) for name in _ONLY_WIDE},
    "BitShift": _bit_shift,
    "Cast": _cast,
    "Celu": in_float32(_celu),
    "Dropout": _dropout,
    "Elu": in_float32(lambda inputs, attrs: _elu(inputs[0], attrs.get("alpha", 1.0), inputs[0])),
    "Expm1": in_float32(lambda inputs, _: c_function("expm1", inputs[0])),
    "IsInf": _is_infinite,
    "Log1p": in_float32(lambda inputs, _: c_function("log1p", inputs[0])),
    "Max": functools.partial(_in_pairs, op.maximum),
    "Mean": _mean,
    "Min": functools.partial(_in_pairs, op.minimum),
    "Mish": in_float32(_mish),
    "Mod": _modulo,
    "Mul": _multiply,
    "PRelu": _prelu,
    "Pow": _power,
    "Selu": in_float32(_selu),
    "Shrink": _shrink,
    "Sign": _sign,
    "Softplus": in_float32(lambda inputs, _: op.nn.softplus(inputs[0], threshold=40.0)),
    "Sum": functools.partial(_in_pairs, op.add),
    "ThresholdedRelu": _thresholded_relu,
}
