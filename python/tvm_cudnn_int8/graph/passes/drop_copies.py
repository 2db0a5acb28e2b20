"""Removes copies within the arena, such as a requantization to the same scale.

t -> pointwise [] -> u -> conv
t -> conv
"""

from __future__ import annotations

from ..ir.layers import LayerGraph, Pointwise
from ..ir.tensors import Tensor


def drop_copies(graph: LayerGraph) -> None:
    original: dict[Tensor, Tensor] = {}
    kept = []
    for layer in graph.layers:
        layer.redirect(original)
        if (
            isinstance(layer.op, Pointwise)
            and not layer.epilogue
            and layer.input.dtype == layer.output.dtype
            and layer.input.storage == layer.output.storage == "arena"
        ):
            original[layer.output] = layer.input
        else:
            kept.append(layer)
    graph.layers = kept
