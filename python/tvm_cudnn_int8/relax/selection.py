"""Translates sorts, and the kernels that the ONNX importer emits for lists of indices."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require
from .reductions import axes_of

Translation = tuple[ops.Op, Sequence[relax.Expr]]

KERNEL_PREFIX = "ci8_"
_KERNEL = re.compile(KERNEL_PREFIX + r"(nonzero|non_max_suppression|pick_rows)_?\d*")


def own_kernel(call: relax.Call) -> str:
    """Its name among the translators, if the call is of one of the importer's kernels."""
    is_kernel = isinstance(call.op, tvm.ir.Op) and call.op.name == "relax.call_tir"
    found = _KERNEL.fullmatch(call.args[0].name_hint) if is_kernel else None
    return found[0].rstrip("_0123456789") if found else ""


def _top_k(call: relax.Call) -> Translation:
    require(call.attrs.ret_type == "indices", "it gives values, and only indices are supported")
    return ops.TopK(axes_of([call.attrs.axis], call)[0], bool(call.attrs.largest)), call.args


def _argsort(call: relax.Call) -> Translation:
    return ops.TopK(axes_of([call.attrs.axis], call)[0], bool(call.attrs.descending)), call.args


def _suppression(call: relax.Call) -> Translation:
    scores, boxes, count, *given = call.args[1].fields
    is_known = all(isinstance(setting, tvm.ir.GenericConst) for setting in given)
    require(is_known, "one of its settings is computed at run time", Cause.NOT_CONSTANT)
    most, overlap, least, centered = (setting.value.numpy().item() for setting in given)
    require(most > 0 and math.isfinite(overlap) and least < math.inf, "it keeps no box")
    op = ops.Suppress(bool(centered), overlap, least if math.isfinite(least) else None)
    return op, [scores, boxes, *[count] * isinstance(count, relax.Var)]


TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    "argsort": _argsort,
    "topk": _top_k,
    KERNEL_PREFIX + "non_max_suppression": _suppression,
    KERNEL_PREFIX + "nonzero": lambda call: (ops.Find(), call.args[1].fields),
    KERNEL_PREFIX + "pick_rows": lambda call: (ops.PickRows(), call.args[1].fields[:2]),
}
