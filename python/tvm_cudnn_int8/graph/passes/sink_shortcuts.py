"""Runs a convolution that only makes another's skip right before that one, as PyTorch does.

    shortcut, first, middle, last [add shortcut]
    first, middle, shortcut, last [add shortcut]

A kernel can take only consecutive layers. This joins the shortcut to its reader, and the block's
first layer to the last one of the block before.
"""

from __future__ import annotations

from ..ir.layers import Conv, Layer, LayerGraph
from ..ir.steps import TensorStep
from .fuse import count_uses


def _is_one_by_one(layer: Layer) -> bool:
    return isinstance(layer.op, Conv) and layer.op.window.y.size == layer.op.window.x.size == 1


def sink_shortcuts(graph: LayerGraph) -> None:
    uses = count_uses(graph)
    movable = {
        layer.output: layer
        for layer in graph.layers
        if _is_one_by_one(layer) and uses[layer.output] == 1 and layer.reads() == [layer.input]
    }
    shortcuts = {
        layer: movable[step.tensor]
        for layer in filter(_is_one_by_one, graph.layers)
        for step in layer.epilogue
        if isinstance(step, TensorStep) and step.tensor in movable
    }
    moved, ordered = set(shortcuts.values()), []
    for layer in graph.layers:
        if layer in shortcuts:
            ordered.append(shortcuts[layer])
        if layer not in moved:
            ordered.append(layer)
    graph.layers = ordered
