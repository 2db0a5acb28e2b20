"""Moves a pointwise layer into the epilogue of the layer that feeds it alone.

    conv [scale] -> t -> pointwise [add skip, round] -> y
    conv [scale, add skip, round] -> y

Where t holds bytes, the first epilogue already ends in the rounding that made them. A layer that
computes t * f(t) reads t twice, and first keeps it in a register instead.

    conv [scale] -> t -> pointwise [sigmoid, multiply by t] -> y
    conv [scale, save, sigmoid, multiply by saved] -> y
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from ..ir.layers import Layer, LayerGraph, Pointwise
from ..ir.steps import Affine, MultiplySaved, MultiplyTensor, Save, Step, fits_one_layer
from ..ir.tensors import Tensor
from .simplify import simplified


def count_uses(graph: LayerGraph) -> Counter[Tensor]:
    return Counter(tensor for layer in graph.layers for tensor in layer.reads())


def extended(layer: Layer, steps: Sequence[Step], output: Tensor) -> Layer | None:
    """The layer with more steps, if they fit."""
    longer = dataclasses.replace(layer, output=output, epilogue=[*layer.epilogue, *steps])
    longer.epilogue = simplified(longer)
    return longer if fits_one_layer(longer.epilogue) else None


def _saving_its_input(layer: Layer) -> Layer | None:
    for index, step in enumerate(layer.epilogue):
        if isinstance(step, Save):
            break
        if isinstance(step, MultiplyTensor) and step.tensor is layer.input:
            # Saved less its zero point, so that both shifts cancel those around them.
            steps: list[Step] = [
                Affine(bias=-step.zero_point),
                Save(),
                Affine(bias=step.zero_point),
            ]
            rest = [*layer.epilogue[:index], MultiplySaved(0), *layer.epilogue[index + 1 :]]
            return extended(dataclasses.replace(layer, epilogue=steps), rest, layer.output)
    return None


def fuse_pointwise(graph: LayerGraph) -> None:
    uses = count_uses(graph)
    # A fused layer takes the later place, where every tensor that it reads exists.
    kept: dict[Tensor, Layer] = {}
    for layer in graph.layers:
        while isinstance(layer.op, Pointwise):
            if saving := _saving_its_input(layer):
                layer = saving
                uses[layer.input] -= 1
            producer = kept.get(layer.input) if uses[layer.input] == 1 else None
            if not producer or not (fused := extended(producer, layer.epilogue, layer.output)):
                break
            del kept[layer.input]
            layer = fused
        kept[layer.output] = layer
    graph.layers = list(kept.values())
