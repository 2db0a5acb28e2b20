"""Rescales channels between layers, which leaves the float model's function as it was.

    conv ─► relu ─► conv      becomes      conv * f ─► relu ─► conv / f

A tensor has one scale, so its largest channel sets the steps of all the others. Each channel's
factor splits its excess evenly between the tensor and the weights that read it, as in Nagel et al.,
"Data-Free Quantization", and Xiao et al., "SmoothQuant". It costs nothing at run time.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from .calibration import Extremes
from .network import Layer, Network

# In a quantized model's metadata: the factors, by `Channels.name`. `compare` needs them.
FACTORS_KEY = "tvm_cudnn_int8.channel_factors"
# These commute with a positive factor for each channel.
_PASSING = {"Relu", "LeakyRelu", "Add", "Sub", "MaxPool", "AveragePool", "GlobalAveragePool"}
_DROPPING_AXES = {"Flatten", "Reshape", "Squeeze", "ReduceMean"}
_LEAST_SHARE = 1 / 32
# A channel is steady if its peak on a typical sample is this much of its peak on any.
_STEADY = 0.5


@dataclass
class Channels:
    """Tensors that must take the same factors, and the layers on either side of them."""

    tensors: list[str] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)

    @property
    def name(self) -> str:
        return min(layer.name for layer in self.writers)

    def rescale(self, factors: np.ndarray) -> None:
        for layer in self.writers:
            layer.grouped()[...] *= factors.reshape(layer.groups, -1, 1, 1)
            assert layer.bias is not None
            layer.bias *= factors
        for layer in self.readers:
            layer.grouped()[...] /= factors.reshape(layer.groups, 1, -1, 1)


def _passes(network: Network, node: onnx.NodeProto) -> list[str]:
    """The tensors that a node ties together, if channels keep their place and their factors."""
    operands = node.input if node.op_type in ("Add", "Sub") else node.input[:1]
    tensors = [*operands, node.output[0]]
    shapes = [network.shape(name) for name in tensors]
    if not all(map(network.is_activation, tensors)) or min(map(len, shapes)) < 2:
        return []
    if len({shape[1] for shape in shapes}) > 1 or shapes[0][1] == 0:
        return []
    if node.op_type in _DROPPING_AXES:
        pooled = shapes[-1 if node.op_type == "ReduceMean" else 0]
        unambiguous = shapes[0][1] not in shapes[0][2:] and 0 not in shapes[0][2:]
        return tensors if unambiguous and set(pooled[2:]) <= {1} else []
    return tensors if node.op_type in _PASSING and len(set(map(len, shapes))) == 1 else []


def _explore(network: Network, start: str, float16: Collection[str]) -> tuple[Channels, bool]:
    """The channels around a tensor, and whether int8 layers close them off on every side."""
    channels, closed = Channels([start]), True
    for tensor in channels.tensors:  # grows meanwhile
        producer = network.producers.get(tensor)
        closed &= producer is not None and tensor not in network.outputs
        sides = [(node, channels.readers) for node in network.consumers[tensor]]
        for node, side in (*sides, *([(producer, channels.writers)] if producer else ())):
            layer = network.layers.get(node.name)
            if layer and layer.bias is not None and layer.name not in float16:
                side.append(layer)
            elif node.op_type != "Shape":
                tied = _passes(network, node)
                closed &= tensor in tied
                channels.tensors += [x for x in dict.fromkeys(tied) if x not in channels.tensors]
    return channels, closed and bool(channels.readers)


def find_channels(network: Network, float16: Collection[str]) -> list[Channels]:
    found, seen = [], set()
    for layer in network.layers.values():
        if layer.node.output[0] not in seen:
            channels, closed = _explore(network, layer.node.output[0], float16)
            seen.update(channels.tensors)
            found += [channels] if closed else []
    return found


def _shares(magnitudes: np.ndarray) -> np.ndarray:
    """Of the largest along the last axis."""
    largest = magnitudes.max(-1, keepdims=True)
    return np.divide(magnitudes, largest, np.zeros_like(magnitudes), where=largest > 0)


def _weight_shares(layer: Layer) -> np.ndarray:
    """For each input channel, the most of a filter's range that its weights use."""
    return _shares(np.abs(layer.grouped()).max(3)).max(1).ravel()


def _value_shares(extremes: Extremes) -> np.ndarray:
    """A channel that few samples wake may be far larger on other data, so it counts as large."""
    magnitude = np.maximum(extremes.magnitude, np.finfo(np.float32).tiny)
    trust = np.minimum(1, extremes.typical / magnitude / _STEADY)
    return np.maximum(_shares(magnitude), _LEAST_SHARE) ** trust


def equalize(channels: Channels, extremes: Mapping[str, Extremes]) -> np.ndarray:
    """Rescales the layers, and the extremes of those tensors that have any. Returns the factors."""
    measured = [extremes[name] for name in channels.tensors if name in extremes]
    values = np.max([_value_shares(one) for one in measured], 0)
    weights = np.max([_weight_shares(layer) for layer in channels.readers], 0)
    factors = np.sqrt(np.maximum(weights, _LEAST_SHARE) / values)
    channels.rescale(factors)
    for one in measured:
        one.low, one.high = one.low * factors, one.high * factors
    return factors
