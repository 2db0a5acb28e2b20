"""Moves the epilogue of a gather that unfolds phases into the convolution that makes them.

conv [scale] -> floats -> gather [bias, round] -> bytes
conv [scale, bias, round] -> bytes -> gather -> bytes
"""

from __future__ import annotations

from ..ir.layers import CHANNEL_ALIGNMENT, FLOATS, Gather, LayerGraph
from ..ir.steps import TensorStep
from ..ops.phases import for_each_phase
from .fuse import extended
from .ranges import may_overflow


def hoist_over_gathers(graph: LayerGraph) -> None:
    producers = {layer.output: layer for layer in graph.layers}
    for layer in graph.layers:
        if not isinstance(layer.op, Gather) or layer.op.phases == (1, 1):
            continue
        if any(isinstance(step, TensorStep) for step in layer.epilogue):
            continue
        # The convolution would take each phase's padding for channels, which must stay finite.
        is_padded = layer.output.dtype in FLOATS and layer.output.channels % CHANNEL_ALIGNMENT
        if is_padded and any(map(may_overflow, layer.epilogue)):
            continue
        conv, steps = producers[layer.input], for_each_phase(layer.epilogue, layer.op.phases)
        if longer := extended(conv, steps, layer.input.like(layer.output.dtype)):
            conv.epilogue, conv.output = longer.epilogue, longer.output
            layer.epilogue, layer.input = [], longer.output
