"""Translates Relay's products of two tensors."""

from __future__ import annotations

from collections.abc import Callable

from tvm import relay

from ..graph import ops
from ..graph.ops import product
from ..graph.ops.base import require
from .recipe import Recipe, one_number, shape_of


def _batch_matmul(call: relay.Call) -> Recipe:
    left = "bki" if call.attrs.transpose_a else "bik"
    right = "bjk" if call.attrs.transpose_b else "bkj"
    arguments = list(call.args)
    first, second = [int(one_number(point, "zero point")) for point in arguments[2:4]] or (0, 0)
    return Recipe(ops.Einsum((left, right, "bij"), (first, second)), arguments[:2])


def _einsum(call: relay.Call) -> Recipe:
    require(isinstance(call.args[0], relay.Tuple), "its inputs are not listed")
    operands = list(call.args[0].fields)
    ranks = [len(shape_of(operand)) for operand in operands]
    return Recipe(product.einsum(str(call.attrs.equation), ranks), operands)


TRANSLATORS: dict[str, Callable[[relay.Call], Recipe]] = {
    "nn.batch_matmul": _batch_matmul,
    "qnn.batch_matmul": _batch_matmul,
    "einsum": _einsum,
}
