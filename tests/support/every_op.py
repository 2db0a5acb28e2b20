"""One small net that uses every op of the program format, and every step that Relax can state."""

import numpy as np

from .net import Net


def every_op_net():
    """The net and its outputs. Only the last three depend on rounding errors."""
    net = Net(any_batch=True)
    image = net.round_trip(net.input(net.floats((2, 3, 6, 6))), 2**-5)
    x = net.round_trip(net.relu(net.exact_conv(image, 6, 3)), 2**-5, -128)
    depthwise = net.round_trip(net.exact_conv(x, 6, 3, groups=6), 2**-5, 3)
    grouped = net.round_trip(net.add(net.exact_conv(depthwise, 6, 3, groups=2), x), 2**-4)
    joined = net.round_trip(
        net.concat([grouped, net.pool("max", x, (3, 3), (1, 1), (1,) * 4)]), 2**-4
    )
    gate = net.round_trip(
        net.sigmoid(net.round_trip(net.mean(joined, keepdims=True), 2**-5)), 2**-8, -128
    )
    gated = net.multiply(net.multiply(joined, gate), net.random.integers(-4, 4, (1, 6, 6)) / 2)
    head = net.split(net.round_trip(net.leaky_relu(gated, 0.125), 2**-4), [5])[1]

    weights = net.dequantize(net.constant(net.bytes((7, 2, 2, 2))), 2**-7)
    larger = net.round_trip(net.conv(head, weights, stride=2, output_padding=0), 2**-4)
    blended = net.resize(net.pad(head, H=(2, 0)), (16, 12), "linear", "half_pixel")

    sums = net.conv(net.input(net.bytes((2, 2, 3, 3))), net.input(net.bytes((3, 2, 1, 1)), False))
    shifted = net.clip(net.binary("right_shift", net.add(sums, 64), 7), -127, 127)
    integers = net.add(shifted, net.input(net.bytes((2, 3, 3, 3)).astype(np.int32)))

    halves = net.conv(
        net.cast(head, "float16"), net.constant(np.eye(2, 7, dtype="float16")[..., None, None])
    )
    floats = net.cast(net.multiply(halves, 3), "float32")
    smooth = net.silu(floats), net.tanh(floats), net.softmax(net.reshape(larger, 288), 1)
    return net, [larger, blended, integers, net.cast(floats, "int32"), *smooth]
