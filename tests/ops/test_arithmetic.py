"""Small cases whose right results follow from the arithmetic contract by hand."""

import numpy as np
import pytest

from support.net import Net
from support.running import (
    backends,
    check,
    check_exact,
    every_conv_tactic,
    layers_of,
    reference_and_gpu,
    run,
)


def sums_of(net, values, scale=1.0):
    """A 1x1 convolution whose sums, along the width, are `values`."""
    halves = np.array([np.array(values) // 2, np.array(values) - np.array(values) // 2], np.int8)
    x = net.dequantize(net.input(halves.reshape(1, 2, 1, -1)), scale)
    return net.conv(x, net.dequantize(net.constant(np.ones((1, 2, 1, 1), np.int8)), 1.0))


@every_conv_tactic
def test_int32_output_is_not_typed_like_the_input(backend):
    net = Net()
    x = net.input(np.full((1, 64, 56, 56), 127, np.int8))
    y = net.conv(x, net.constant(np.full((64, 64, 3, 3), 127, np.int8)), padding=(1,) * 4)
    _, actual = check_exact(backend, net, y)
    assert (actual[0, 0, 5, 5], actual[0, 63, 0, 0]) == (9_290_304, 4_129_024)


@every_conv_tactic
def test_sum_beyond_2_to_the_24(backend):
    net = Net()
    weights = np.full((1, 2048, 1, 1), 127, np.int8)
    weights[0, 7] = 126
    y = net.conv(net.input(np.full((1, 2048, 1, 1), 127, np.int8)), net.constant(weights))
    assert check_exact(backend, net, y)[1].item() == 33_032_065


@every_conv_tactic
def test_bias_near_2_to_the_31(backend):
    net = Net()
    x = net.dequantize(net.input(np.full((1, 100, 1, 1), 100, np.int8)), 2**-10)
    w = net.dequantize(net.constant(np.full((1, 100, 1, 1), 100, np.int8)), 2**-15)
    bias = net.dequantize(net.constant(np.array([2_147_269_081], np.int32)), 2**-25)
    y = net.quantize(net.add(net.conv(x, w), bias), 1.0)
    assert check_exact(backend, net, y)[1].item() == 64


@every_conv_tactic
def test_padding_holds_the_zero_point(backend):
    net = Net()
    x = net.dequantize(net.input(np.full((1, 16, 5, 5), 37, np.uint8)), 1.0, 37)
    w = net.dequantize(net.constant(np.ones((16, 16, 3, 3), np.int8)), 1.0)
    assert not check_exact(backend, net, net.conv(x, w, padding=(1,) * 4))[1].any()


@every_conv_tactic
@pytest.mark.parametrize(
    ("zero_point", "expected"), [(0, [0, 2, 2, 0, -2, -2]), (1, [1, 3, 3, 1, -1, -1])]
)
def test_ties_go_to_even_before_the_zero_point(backend, zero_point, expected):
    net = Net()
    y = net.quantize(sums_of(net, [1, 3, 5, -1, -3, -5]), 2.0, zero_point)
    stored = net.in_arena(y)  # so that cuDNN does the rounding
    assert check_exact(backend, net, stored)[1].ravel().tolist() == expected


@every_conv_tactic
@pytest.mark.parametrize(("rounds_first", "expected"), [(False, [127, 100]), (True, [124, 27])])
def test_saturation_before_the_skip_is_kept_and_not_added(backend, rounds_first, expected):
    net = Net()
    y = sums_of(net, [132, 200])
    y = net.round_trip(y, 1.0) if rounds_first else y
    skip = net.dequantize(net.input(np.array([-3, -100], np.int8).reshape(1, 1, 1, 2)), 1.0)
    skip = net.in_arena(skip)
    y = net.in_arena(net.quantize(net.add(y, skip), 1.0))
    assert check_exact(backend, net, y)[1].ravel().tolist() == expected


@reference_and_gpu
def test_dead_channels_give_their_bias(backend):
    net = Net()
    weights = net.bytes((2, 16, 1, 1))
    weights[0] = 0
    w = net.dequantize(net.constant(weights), [1.0, 1e-22], axis=0)
    y = net.add(net.conv(net.quantized_input(1, 16, 4, 4), w), net.constant(np.float32(-1.2)))
    assert (check_exact(backend, net, net.quantize(y, 0.1))[1] == -12).all()


@reference_and_gpu
def test_float_weights_behind_quantize_and_dequantize(backend):
    net = Net()
    floats = net.constant(net.random.normal(size=(8, 16, 3, 3)).astype(np.float32))
    scales = net.random.uniform(0.02, 0.03, 8)
    w = net.dequantize(net.quantize(floats, scales, 128, "uint8", axis=0), scales, 128, axis=0)
    check(backend, net, net.conv(net.quantized_input(1, 16, 6, 6), w), roundings=0)


@reference_and_gpu
def test_int32_sums_dequantized_by_channel(backend):
    net = Net()
    sums = net.conv(net.input(net.bytes((2, 16, 6, 6))), net.constant(net.bytes((8, 16, 3, 3))))
    y = net.dequantize(sums, net.random.uniform(1e-4, 2e-4, 8), axis=1)
    assert len(layers_of(check(backend, net, y, roundings=0))) == 2


@reference_and_gpu
def test_dequantizing_the_zero_point_gives_exactly_zero(backend):
    net = Net()
    y = net.round_trip(net.relu(net.conv_layer(net.quantized_input(1, 16, 8, 8), 16)), 0.0173, -77)
    _, (actual,) = run(backend, net, y)
    assert (y.value == 0).any() and not actual[y.value == 0].any()


@backends("mma", "stem")
def test_nan_quantizes_to_the_lowest_step_and_infinity_saturates(backend):
    net = Net()
    x = net.input(np.array([np.nan, np.inf, -np.inf, 3], np.float32).reshape(1, 1, 1, 4))
    w = net.dequantize(net.constant(np.ones((1, 1, 1, 1), np.int8)), 1.0)
    _, (actual,) = run(backend, net, net.conv(net.round_trip(x, 1.0), w))
    assert actual.ravel().tolist() == [-128, 127, -128, 3]
