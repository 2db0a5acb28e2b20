"""Chooses layers for float16: those whose rounding does the most harm for the time it saves."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from .network import Layer, Network

# Reading or writing a byte takes about as long as this many multiplications on tensor cores.
_MULTIPLICATIONS_PER_BYTE = 300
_DEPTHWISE_SLOWDOWN = 30  # it has no use for tensor cores
# Unless a target asks for more, float16 takes at most this share of the multiplications, and only
# layers that make at least this share of the outputs' squared error.
_MOST_MULTIPLICATIONS = 0.1
_LEAST_HARM = 0.01
_LEAST_RETURN = 0.2  # the share of that error to remove for all of the time that may be added


def _time(network: Network, layer: Layer, tensors: Sequence[ir.Value]) -> float:
    """For its multiplications in int8, and to move a byte for each element of the tensors."""
    elements = sum(math.prod(network.shapes[value]) for value in tensors)
    slowdown = _DEPTHWISE_SLOWDOWN if layer.is_depthwise else 1
    return 1 + slowdown * network.multiplications(layer) + _MULTIPLICATIONS_PER_BYTE * elements


def _cost(network: Network, layer: Layer) -> float:
    """What float16 adds to the time. The input is written and read wider, and the result is not."""
    return _time(network, layer, [layer.input] * 2)


def by_merit(network: Network, effects: Mapping[str, float]) -> list[str]:
    """`effects` are the errors that each int8 layer causes in the outputs. Their squares add up."""
    return sorted(effects, key=lambda n: -(effects[n] ** 2) / _cost(network, network.layers[n]))


def affordable(
    network: Network, effects: Mapping[str, float], float16: Collection[str], slowdown: float
) -> list[str]:
    """The harmful layers that can join those in `float16` and leave the model fast.

    `slowdown` is the share that they may add to the estimated time.
    """
    layers, harms = network.layers, {name: effect**2 for name, effect in effects.items()}
    work = {name: network.multiplications(layer) for name, layer in layers.items()}
    most_work = _MOST_MULTIPLICATIONS * sum(work.values()) - sum(work[name] for name in float16)
    most_time = slowdown * sum(_time(network, x, [x.input, x.result]) for x in layers.values())
    all_harm = sum(harms.values())

    def fill(order: Sequence[str]) -> list[str]:
        chosen, work_left, time_left = [], most_work, most_time
        for name in order:
            cost = _cost(network, layers[name])
            pays = harms[name] > all_harm * max(_LEAST_HARM, _LEAST_RETURN * cost / most_time)
            if pays and work[name] <= work_left and cost <= time_left:
                chosen.append(name)
                work_left, time_left = work_left - work[name], time_left - cost
        return chosen

    # Many layers of good merit may crowd out the one that does the most harm.
    orders = by_merit(network, effects), sorted(harms, key=lambda name: -harms[name])
    return max(map(fill, orders), key=lambda chosen: sum(harms[name] for name in chosen))


def fewest_that_suffice(
    order: Sequence[str], suffices: Callable[[Sequence[str]], bool]
) -> list[str] | None:
    """The shortest start of `order` that suffices, given that the empty one does not."""
    count = bisect.bisect_left(range(len(order) + 1), True, 1, key=lambda n: suffices(order[:n]))
    return list(order[:count]) if count <= len(order) else None
