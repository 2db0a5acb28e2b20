"""A convolution's zero points join its bias, except where that could change a result."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check, check_all_exact, layers_of, run

some_tactics = backends("wgmma", "split_k", "persistent@75")


def convolution_of(model):
    (layer,) = (layer for layer in layers_of(model) if layer["op"] == "conv")
    return layer["zero_point"], layer["fused"]


@some_tactics
@pytest.mark.parametrize(("padding", "left"), [(0, 0), (1, 21)])
def test_zero_points_join_the_bias(backend, padding, left):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, 40, 9, 11, 21), 72, (3, 3), padding=padding)
    model = check(backend, net, net.quantize(y, net.fitting_scale(y), -37))
    assert convolution_of(model) == (left, ["channel_affine", "round"])


@some_tactics
@pytest.mark.parametrize("zero_point", [-128, -37, 0, 90])
def test_a_table_saturates_at_both_ends(backend, zero_point):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, 40, 9, 11, 21), 72)
    y = net.silu(net.round_trip(y, net.fitting_scale(y, 400), zero_point))
    model = check(backend, net, net.quantize(y, net.fitting_scale(y, 100), -99), reach=4)
    assert convolution_of(model) == (0, ["channel_affine", "integer_lookup"])


@some_tactics
@pytest.mark.parametrize("scale", [1 / 2, 3 / 64])
def test_ties_go_to_even_before_an_odd_zero_point(backend, scale):
    net = Net()
    x = net.dequantize(net.input(net.bytes((2, 1, 16, 16))), scale, 3)
    y = net.conv(x, net.dequantize(net.constant(np.ones((16, 1, 1, 1), np.int8)), 1))
    assert (y.value % 1 == 0.5).any()
    check_all_exact(backend, net, net.quantize(y, 1, 7))


def test_a_zero_point_stays_if_float32_could_not_cancel_it():
    net = Net()
    near_it = net.random.integers(99, 102, (2, 512, 9, 11), np.int8)
    weights = net.constant(net.random.integers(100, 128, (16, 512, 1, 1), np.int8))
    y = net.conv(net.dequantize(net.input(near_it), 0.0137, 100), net.dequantize(weights, 0.0071))
    model = check("reference", net, net.quantize(y, net.fitting_scale(y)))
    assert convolution_of(model)[0] == 100


@pytest.mark.parametrize("after", ["silu", "skip"])
def test_storing_a_tensor_changes_no_bit_after_it(after):
    net = Net()
    x = net.quantized_input(8, 64, 48, 48, 21)
    y = net.conv_layer(x, 64)
    scale = net.fitting_scale(y)
    integers = net.quantize(y, scale, -37)
    y = net.dequantize(integers, scale, -37)
    y = net.silu(y) if after == "silu" else net.add(y, x)
    z = net.quantize(y, net.fitting_scale(y), -9)
    alone, (fused,) = run("reference", net, z)
    both, (apart, _) = run("reference", net, z, integers)
    assert convolution_of(both)[1] == ["channel_affine", "round"] != convolution_of(alone)[1]
    np.testing.assert_array_equal(fused, apart)
