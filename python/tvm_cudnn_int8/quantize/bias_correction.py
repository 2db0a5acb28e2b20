"""Takes the mean error that quantizing causes in a layer out of its bias."""

from __future__ import annotations

import numpy as np
import onnx

from .network import Network
from .samples import Samples
from .twins import Twins, read_layers


def correct_biases(
    network: Network, float_model: onnx.ModelProto, quantized: onnx.ModelProto, samples: Samples
) -> None:
    exact = {layer.node.name: layer for layer in read_layers(float_model)}
    pairs = [
        (exact[layer.node.name], layer)
        for layer in read_layers(quantized)
        if layer.precision == "int8" and layer.bias is not None
    ]
    if not pairs:
        return
    twins = Twins(float_model, pairs)
    sums = [np.zeros(()) for _ in pairs]
    batches = 0
    for feeds in samples.batches("Correcting biases"):
        batches += 1
        for index, (expected, actual) in enumerate(twins.results(twins.probe(feeds))):
            sums[index] = sums[index] + (actual - expected).mean((0, *range(2, expected.ndim)))
    for (stated, _), total in zip(pairs, sums, strict=True):
        layer = network.layers[stated.node.name]
        assert layer.bias is not None
        layer.bias = (layer.bias - total / batches).astype(np.float32)
