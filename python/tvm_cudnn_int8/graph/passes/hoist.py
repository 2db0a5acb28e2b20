"""Moves the epilogue of a gather that unfolds phases into the convolution that makes them.

conv [scale] -> floats -> gather [bias, round] -> bytes
conv [scale, bias, round] -> bytes -> gather -> bytes
"""

from __future__ import annotations

from ..ir.layers import Gather, LayerGraph
from ..ir.steps import TensorStep
from ..ops.phases import for_each_phase
from .fuse import extended


def hoist_over_gathers(graph: LayerGraph) -> None:
    producers = {layer.output: layer for layer in graph.layers}
    for layer in graph.layers:
        if not isinstance(layer.op, Gather) or layer.op.phases == (1, 1):
            continue
        if any(isinstance(step, TensorStep) for step in layer.epilogue):
            continue
        conv, steps = producers[layer.input], for_each_phase(layer.epilogue, layer.op.phases)
        if longer := extended(conv, steps, layer.input.like(layer.output.dtype)):
            conv.epilogue, conv.output = longer.epilogue, longer.output
            layer.epilogue, layer.input = [], longer.output
