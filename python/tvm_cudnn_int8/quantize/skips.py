"""Lets a float skip read the integers that the layer beside it reads.

    x ─► * f ─► Q/DQ ─► layers ─► Add          x ─► * f ─► Q/DQ ─► layers ─► * f ─► Add ─► / f
    └──────── float16 ─────────────┘                        └────────────────────────┘

The engine then stores x once and not twice, and needs no kernel to round it. It happens after each
of BERT's norms and each of ConvNeXt's blocks. The rounding errors pile up along the skips, so the
search keeps this only if it is measured to be harmless.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import Editor, array_of, name_of
from .halving import float_sums
from .network import Network
from .placement import Placement


@dataclass(frozen=True)
class Skip:
    sum: ir.Node
    value: ir.Value  # what the sum reads
    stored: ir.Value  # what the layers read: the same, perhaps transposed and times the factors
    factors: np.ndarray | None  # shaped for `value`
    order: list[int] | None  # the transposition that takes `stored` back


def _as_skip(network: Network, placement: Placement, node: ir.Node, value: ir.Value) -> Skip | None:
    def readers(of: ir.Value) -> list[ir.Node]:
        return [one for one in of.consumers() if one is not node and one.op_type != "Shape"]

    def only_reader(of: ir.Value, op: str) -> ir.Node | None:
        found = [] if placement.is_stored(of) else readers(of)
        return found[0] if [one.op_type for one in found] == [op] else None

    stored, factors, order, rank = value, None, None, len(network.shapes[value])
    if (transpose := only_reader(stored, "Transpose")) is not None:
        stored = transpose.outputs[0]
        order = np.argsort(transpose.attributes.get_ints("perm", range(rank)[::-1])).tolist()
    if (product := only_reader(stored, "Mul")) is not None:
        stored, factors = product.outputs[0], array_of(product.inputs[1])
        if factors is None or not (factors > 0).all():
            return None
        factors = np.array(factors, ndmin=rank)
        factors = factors if order is None else factors.transpose(order).copy()
    if not placement.is_stored(stored) or any(map(placement.reads_unrounded, readers(stored))):
        return None
    return Skip(node, value, stored, factors, order)


def find_skips(network: Network, placement: Placement) -> Iterator[Skip]:
    """Those that are the only reason to keep their tensor in float. One for each sum, at most."""
    for node in float_sums(network, placement):
        found = (_as_skip(network, placement, node, x) for x in placement.operands(node))
        yield from itertools.islice(filter(None, found), 1)


def write_skip(editor: Editor, skip: Skip, node: ir.Node, rounded: ir.Value) -> None:
    """`node` is the copy of its sum, and `rounded` the result of its Q/DQ pair."""
    place, name = skip.sum.inputs.index(skip.value), name_of(skip.sum.outputs[0])
    if skip.order is not None:
        rounded = editor.node("Transpose", [rounded], f"{name}_skip", perm=skip.order)
    node.replace_input_with(place, rounded)
    if skip.factors is not None:
        branch, factors = node.inputs[1 - place], editor.constant(f"{name}_factors", skip.factors)
        node.replace_input_with(1 - place, editor.node("Mul", [branch, factors], f"{name}_branch"))
        editor.follow(node.outputs[0], "Mul", [editor.constant(f"{name}_undo", 1 / skip.factors)])
