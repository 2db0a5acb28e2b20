"""Hands the epilogue of a join to the layers that make its parts, so that it needs no kernel.

    conv -> a, conv -> b, join [requantize] -> y
    conv [requantize] -> a, conv [requantize] -> b, join -> y

A part that has other readers takes a layer of its own. That pays for one such part, and with more
of them one layer over the whole is faster.
"""

from __future__ import annotations

import numpy as np

from ..ir.layers import Join, Layer, LayerGraph, Pointwise, Split
from ..ir.steps import Step, TensorStep, map_channels
from ..ir.tensors import Tensor
from .fuse import count_uses, extended
from .simplify import simplified


def _for_channels(step: Step, channels: slice) -> Step:
    def select(values: np.ndarray) -> np.ndarray | float:
        values = values[channels]
        return values[0].item() if (values == values[0]).all() else values

    return map_channels(step, select)


def _suits_any_part(step: Step) -> bool:
    """A constant for each pixel does, such as a detector's strides."""
    if not isinstance(step, TensorStep):
        return True
    return step.tensor.storage == "constant" and step.tensor.channels == 1


def _layers_by_part(join: Layer) -> list[Layer]:
    """Pointwise layers that do the join's epilogue."""
    layers, first = [], 0
    for part in join.sources():
        steps = [_for_channels(s, slice(first, first + part.channels)) for s in join.epilogue]
        layers.append(Layer(join.name, Pointwise(), part, part.like(join.output.dtype), steps))
        layers[-1].epilogue = simplified(layers[-1])
        first += part.channels
    return layers


def distribute_over_joins(graph: LayerGraph) -> None:
    uses = count_uses(graph)
    producers = {layer.output: layer for layer in graph.layers}
    added: dict[Layer, list[Layer]] = {}

    def absorbing(tail: Layer) -> Layer | None:
        producer = producers.get(tail.input)
        if not producer or uses[tail.input] > 1:
            return None
        if isinstance(producer.op, Split) and not producer.epilogue:
            return None  # it has no kernel so far
        return extended(producer, tail.epilogue, tail.output)

    # From the end, so that an inner join passes on what an outer one hands it.
    for join in reversed(graph.layers):
        if not isinstance(join.op, Join) or not join.epilogue or join.output.storage != "arena":
            continue
        if not all(map(_suits_any_part, join.epilogue)):
            continue
        tails = _layers_by_part(join)
        busy = [t for t in tails if t.epilogue or t.input.dtype != t.output.dtype]
        absorbed = {tail: longer for tail in busy if (longer := absorbing(tail))}
        if len(busy) - len(absorbed) > 1:
            continue
        for tail, longer in absorbed.items():
            producer = producers[tail.input]
            producer.epilogue, producer.output = longer.epilogue, longer.output
        added[join] = [tail for tail in busy if tail not in absorbed]
        parts: list[Tensor] = [tail.output if tail in busy else tail.input for tail in tails]
        join.input, join.op, join.epilogue = parts[0], Join(tuple(parts[1:])), []
    graph.layers = [layer for last in graph.layers for layer in (*added.get(last, ()), last)]
