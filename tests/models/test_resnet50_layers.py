"""Every distinct layer of ResNet50, by each tactic, against numpy."""

import numpy as np
import pytest

from support.net import Net
from support.running import (
    assert_meets_contract,
    backends,
    check,
    every_conv_tactic,
    layers_of,
    reference_and_gpu,
    run,
    stages_of,
)

# Input size, input channels, output channels, window, stride, and what follows.
CONVOLUTIONS = [
    (56, 64, 64, 1, 1, "relu"),
    (56, 64, 64, 3, 1, "relu"),
    (56, 64, 256, 1, 1, "skip"),
    (56, 64, 256, 1, 1, "plain"),
    (56, 256, 64, 1, 1, "relu"),
    *(
        layer
        for size, width in ((28, 128), (14, 256), (7, 512))
        for layer in (
            (2 * size, 2 * width, width, 1, 1, "relu"),
            (2 * size, width, width, 3, 2, "relu"),
            (2 * size, 2 * width, 4 * width, 1, 2, "plain"),
            (size, width, 4 * width, 1, 1, "skip"),
            (size, 4 * width, width, 1, 1, "relu"),
            (size, width, width, 3, 1, "relu"),
        )
    ),
]


@every_conv_tactic
@pytest.mark.parametrize(("size", "channels", "filters", "window", "stride", "tail"), CONVOLUTIONS)
def test_convolution(backend, size, channels, filters, window, stride, tail):
    net = Net()
    batch = 1 if backend == "split_k" else 3  # split_k has no candidates for large layers
    x = net.quantized_input(batch, channels, size, size)
    y = net.conv_layer(x, filters, (window,) * 2, stride=(stride,) * 2, padding=(window // 2,) * 4)
    if tail == "skip":
        # Through a pool of one pixel, so that the skip lies in the arena as it does in the network.
        skip = net.in_arena(net.quantized_input(batch, filters, size, size))
        y = net.add(y, skip)
    if tail != "plain":
        y = net.relu(y)
    stored = net.in_arena(net.quantize(y, net.fitting_scale(y)))
    model = check(backend, net, stored)
    (conv,) = (layer for layer in layers_of(model) if layer["cudnn"])
    assert conv["cudnn"]["steps_left"] == 0
    assert conv["operand_dtypes"] == ["int8"] * (tail == "skip")


@backends("stem", "stem@75", "cudnn", "wgmma", "mma", "direct")
def test_stem(backend):
    net = Net()
    # On the grid of the input's steps, so that the convolution's rounding is the only one in doubt.
    image = net.input((net.bytes((2, 3, 224, 224)) * np.float32(0.021)).astype(np.float32))
    y = net.relu(
        net.conv_layer(net.round_trip(image, 0.021), 64, (7, 7), stride=(2, 2), padding=(3,) * 4)
    )
    pooled = net.pool("max", net.quantize(y, net.fitting_scale(y)), (3, 3), (2, 2), (1,) * 4)
    model = check(backend, net, pooled)
    if backend.startswith("stem"):
        assert len(stages_of(model)) == 1


@reference_and_gpu
def test_mean(backend):
    net = Net()
    x = net.quantized_input(3, 2048, 7, 7)
    mean = net.mean(x)
    integers = net.quantize(mean, net.fitting_scale(mean))
    logits = net.dense_layer(net.dequantize(integers, 1.0), 4)  # so that the mean is offloaded
    _, (actual, _) = run(backend, net, integers, logits)
    assert_meets_contract(actual, integers.value)


@every_conv_tactic
def test_dense(backend):
    net = Net()
    x = net.dequantize(net.input(net.bytes((3, 2048))), 0.013)
    check(backend, net, net.dense_layer(x, 1000), roundings=0)
