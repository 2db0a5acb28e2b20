"""Translates Relax's products and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import relax

from ..graph import ops
from ..graph.ops import product
from ..graph.ops.base import require

Translation = tuple[ops.Op, Sequence[relax.Expr]]


def _matmul(call: relax.Call) -> Translation:
    left, right = (argument.ty.ndim for argument in call.args)
    return ops.Dense() if right == 2 else product.matmul(left, right), call.args


def _einsum(call: relax.Call) -> Translation:
    ranks = [field.ndim for field in call.args[0].ty.fields]
    return product.einsum(str(call.attrs.subscripts), ranks), call.args


def _attention(call: relax.Call) -> Translation:
    scale, causal = call.attrs.scale, call.attrs.causal_mask
    require(call.attrs.window_size is None, "it has a sliding window")
    op = ops.Attention(None if scale is None else float(scale), causal and str(causal))
    return op, call.args


TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    "matmul": _matmul,
    "einsum": _einsum,
    "attention": _attention,
    "attention_bias": _attention,
}
