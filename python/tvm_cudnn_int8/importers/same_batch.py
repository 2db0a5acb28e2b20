"""Finds the inputs that name one batch differently, as PyTorch's exporter does with `Dim.AUTO`.

A region has one batch, so it could not hold both the tokens and their mask.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from .size_algebra import are_same, as_expr

_UNEQUAL = ((1, 2), (2, 1), (2, 3), (3, 2))


def _sizes(expr: relax.Expr) -> list[Any]:
    shape = getattr(expr.ty, "shape", None)
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else []


def _checks(main: relax.Function) -> Iterator[Any]:
    """What each call requires to be 0."""
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if isinstance(binding, relax.MatchCast):
            pairs = zip(_sizes(binding.value), _sizes(binding.var), strict=False)
            yield from (given - wanted for given, wanted in pairs)


def _holds(check: Any, values: dict[Any, Any]) -> bool:
    analyzer = tvm.sym.Analyzer()
    for var, value in values.items():
        analyzer.bind(var, as_expr(value))
    return are_same(analyzer.simplify(check), 0)


def _same_batches(main: relax.Function) -> Iterator[tuple[str, str]]:
    batches = {size for param in main.params for size in _sizes(param)[:1]}
    for check in _checks(main):
        pair = list(tirx.analysis.undefined_vars(check))
        if len(pair) == 2 and batches.issuperset(pair):
            trials = [_holds(check, dict(zip(pair, n, strict=True))) for n in ((3, 3), *_UNEQUAL)]
            if trials[0] and not any(trials[1:]):
                yield pair[0].name, pair[1].name


def merge_batches(graph: onnx.GraphProto, mod: tvm.IRModule) -> bool:
    """Renames the graph's inputs' sizes. If it did, the module must be imported again."""
    dims = [dim for value in graph.input for dim in value.type.tensor_type.shape.dim]
    named = [(dim, dim.dim_param) for dim in dims if dim.dim_param]
    for pair in _same_batches(mod["main"]):
        names = [dim.dim_param for dim, stated in named if stated in pair]
        for dim, _ in named:
            if dim.dim_param in names:
                dim.dim_param = names[0]
    return any(dim.dim_param != stated for dim, stated in named)
