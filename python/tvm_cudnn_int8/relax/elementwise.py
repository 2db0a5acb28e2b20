"""Translates Relax's elementwise calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require
from ..graph.ops.by_name import ELEMENTWISE

Translation = tuple[ops.Op, Sequence[relax.Expr]]


def _is_number(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and expr.value.shape in ((), (1,))


def _number(expr: relax.Expr) -> float:
    if isinstance(expr, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return float(expr.value)
    require(_is_number(expr), "its bound is not one constant number", Cause.NOT_CONSTANT)
    return float(expr.value.numpy().item())


def _bound(name: str, call: relax.Call) -> Translation:
    data, bound = call.args
    if not _is_number(bound) or math.isnan(number := _number(bound)):
        return ops.Extreme(name), call.args
    return ops.Clip(number, math.inf) if name == "maximum" else ops.Clip(-math.inf, number), [data]


def _softplus(call: relax.Call) -> Translation:
    # From there on it is the identity to float32's precision anyway.
    require(call.attrs.threshold >= 17, "its threshold is low")
    return ops.Softplus(float(call.attrs.beta)), call.args


def _plain(make: Callable[[], ops.Op], call: relax.Call) -> Translation:
    return make(), call.args


TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    **{name: functools.partial(_plain, make) for name, make in ELEMENTWISE.items()},
    **{name: functools.partial(_bound, name) for name in ("maximum", "minimum")},
    "clip": lambda call: (ops.Clip(*map(_number, call.args[1:])), call.args[:1]),
    "round": lambda call: (ops.Function("round_even"), call.args),
    "softplus": _softplus,
    "prelu": lambda call: (ops.Prelu(int(call.attrs.axis)), call.args),
}
