"""Integer arithmetic keeps every bit, and wraps."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check_all_exact, layers_of, ops_of, reference_and_mma

every_tactic = backends("cudnn", "wgmma", "mma", "split_k", "direct")


def sums(net, x, filters=24, size=1):
    weights = net.bytes((size, size, x.value.shape[-1], filters))
    return net.conv(x, net.constant(weights), padding=size // 2)


def narrowed(net, y, bits):
    y = net.binary("right_shift", net.add(y, 1 << (bits - 1)), bits)
    return net.cast(net.clip(y, -127, 127), "int8")


def normalized_conv(net, x, size):
    y = narrowed(net, net.add(sums(net, x, 24, size), net.random.integers(-9999, 9999, 24)), 9)
    y = net.multiply(net.cast(y, "int32"), net.random.integers(-99, 99, 24))
    return narrowed(net, net.relu(net.add(y, net.random.integers(-999, 999, 24))), 6)


@every_tactic
def test_each_convolution_takes_its_whole_shift_chain(backend):
    def tail(total):
        return net.cast(net.clip(net.relu(total), -127, 127), "int8")

    net = Net(layout="NHWC")
    total = net.cast(normalized_conv(net, net.input(net.bytes((2, 7, 9, 24))), 1), "int32")
    for size in (3, 1):  # each consumer of a block has its own copy of the tail
        branch = net.cast(normalized_conv(net, tail(total), size), "int32")
        total = net.add(branch, net.cast(tail(total), "int32"))
    model = check_all_exact(backend, net, tail(total))
    assert ops_of(model) == ["pointwise", "conv", "conv", "conv"]
    assert max(len(layer["fused"]) for layer in layers_of(model)) == 8


@every_tactic
def test_int8_sums_wrap(backend):
    net = Net()
    x, w = net.input(net.bytes((2, 20, 6, 6))), net.constant(net.bytes((10, 20, 3, 3)))
    check_all_exact(backend, net, net.conv(x, w, out_dtype="int8"))


@reference_and_mma
def test_operators_wrap(backend):
    net = Net(layout="NHWC")
    x = net.input(net.bytes((2, 5, 7, 24)))
    y, z = sums(net, x), sums(net, x)
    large = net.multiply(y, net.random.integers(-(2**31), 2**31, 24))
    bytes_ = net.cast(z, "uint8")
    outputs = [
        net.binary("subtract", 2**31 - 5, large),
        net.binary("subtract", z, large),
        net.binary("right_shift", net.add(net.clip(large, -(2**30), 2**31 - 9), 99), 3),
        net.binary("left_shift", y, net.random.integers(0, 32, 24)),
        net.add(large, net.random.integers(-(2**31), 2**31, (5, 7, 1))),
        net.add(net.multiply(bytes_, 3), bytes_),
        net.binary("subtract", net.cast(bytes_, "int8"), x),
        net.cast(net.cast(net.binary("right_shift", large, 4), "float32"), "int32"),
    ]
    outputs[-1].value = outputs[-1].value.astype(np.float32)
    check_all_exact(backend, net, *outputs)


@reference_and_mma
def test_floats_lose_their_fraction(backend):
    net = Net(layout="NHWC")
    x = net.cast(net.clip(net.input(net.floats((2, 5, 7, 9), deviation=70)), -127, 127), "int8")
    y = net.multiply(net.cast(sums(net, x), "float32"), 2**-3)
    check_all_exact(backend, net, net.cast(y, "int32"))


@backends("mma", "direct")
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 131), ("int8", -7)])
def test_integers_less_their_zero_points(backend, dtype, zero_point):
    """As ONNX's ConvInteger is imported."""
    net = Net()
    x = net.binary(
        "subtract", net.cast(net.input(net.bytes((2, 9, 6, 6), dtype)), "int32"), zero_point
    )
    w = net.constant(net.bytes((5, 9, 3, 3), "uint8").astype(np.int32) - 100)
    check_all_exact(backend, net, net.conv(x, w, padding=1))


@reference_and_mma
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 37), ("int8", -128)])
def test_quantized_integers_as_integers(backend, dtype, zero_point):
    """These are stored in the other byte type."""
    net = Net()
    q = net.clip(net.quantize(net.exact_conv(net.features(), 9), 2**-6, zero_point, dtype), 3, 100)
    given = net.input(net.bytes((4, 9, 3, 3)))
    outputs = net.add(q, 77), net.conv(q, given, padding=1), net.pad(q, value=5, W=(1, 1))
    check_all_exact(backend, net, *outputs)
