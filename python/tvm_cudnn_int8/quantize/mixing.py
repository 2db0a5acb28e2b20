"""Chooses layers for float16: those whose rounding does the most harm for the time it saves."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from .network import Layer, Network

# Reading or writing a byte takes about as long as this many multiplications on tensor cores.
_MULTIPLICATIONS_PER_BYTE = 300
_DEPTHWISE_SLOWDOWN = 30  # it has no use for tensor cores
# Unless a target asks for more, float16 takes at most this share of the multiplications, and only
# layers that make at least this share of the outputs' squared error.
_MOST_MULTIPLICATIONS = 0.1
_LEAST_HARM = 0.01


def _cost(network: Network, layer: Layer) -> float:
    """What float16 adds to the time: about as much again as the layer takes in int8."""
    elements = sum(math.prod(network.shapes[value]) for value in (layer.input, layer.result))
    slowdown = _DEPTHWISE_SLOWDOWN if layer.is_depthwise else 1
    return 1 + slowdown * network.multiplications(layer) + _MULTIPLICATIONS_PER_BYTE * elements


def by_merit(network: Network, effects: Mapping[str, float]) -> list[str]:
    """`effects` are the errors that each int8 layer causes in the outputs. Their squares add up."""
    return sorted(effects, key=lambda n: -(effects[n] ** 2) / _cost(network, network.layers[n]))


def affordable(
    network: Network, effects: Mapping[str, float], float16: Collection[str], slowdown: float
) -> list[str]:
    """The harmful layers that can join those in `float16` and leave the model fast.

    `slowdown` is the share that they may add to the estimated time.
    """
    costs = {name: _cost(network, layer) for name, layer in network.layers.items()}
    time_left = slowdown * sum(costs.values())
    work = {name: network.multiplications(layer) for name, layer in network.layers.items()}
    left = _MOST_MULTIPLICATIONS * sum(work.values()) - sum(work[name] for name in float16)
    harm = sum(effect**2 for effect in effects.values())
    chosen = []
    for name in by_merit(network, effects):
        fits = work[name] <= left and costs[name] <= time_left
        if fits and effects[name] ** 2 > _LEAST_HARM * harm:
            chosen.append(name)
            time_left -= costs[name]
            left -= work[name]
    return chosen


def fewest_that_suffice(
    order: Sequence[str], suffices: Callable[[Sequence[str]], bool]
) -> list[str] | None:
    """The shortest start of `order` that suffices, given that the empty one does not."""
    count = bisect.bisect_left(range(len(order) + 1), True, 1, key=lambda n: suffices(order[:n]))
    return list(order[:count]) if count <= len(order) else None
