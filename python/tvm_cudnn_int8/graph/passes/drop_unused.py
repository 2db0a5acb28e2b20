"""Removes the layers whose results nothing reads, as when a later one took over their work."""

from __future__ import annotations

from ..ir.layers import LayerGraph


def drop_unused(graph: LayerGraph) -> None:
    needed = {port.tensor for port in graph.outputs}
    for layer in reversed(graph.layers):
        if layer.output in needed:
            needed.update(layer.reads())
    graph.layers = [layer for layer in graph.layers if layer.output in needed]
