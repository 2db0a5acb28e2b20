"""Concatenations and splits are right, and move nothing where they can avoid it."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check_all_exact, ops_of, reference_and_mma, stages_of

every_tactic = backends("cudnn", "wgmma", "mma", "split_k", "direct")


def unit(net, x, filters, scale=2**-5, zero_point=0, size=1):
    return net.round_trip(net.exact_conv(x, filters, size), scale, zero_point)


def copies(model):
    """The pointwise layers, less the one that brings the input into the arena."""
    return ops_of(model).count("pointwise") - 1


@every_tactic
@pytest.mark.parametrize("widths", [(32, 16, 21), (5, 18, 7)])
def test_branches_with_their_own_scales_write_their_slices(backend, widths):
    net = Net()
    x = net.features(widths[2])
    parts = [
        unit(net, x, widths[0], 2**-4, -128),
        unit(net, x, widths[1], 2**-6, 9, size=3),
        net.pool("max", x, (3, 3), (1, 1), (1,) * 4),
    ]
    joined = net.round_trip(net.concat(parts), 2**-5, -3)
    assert copies(check_all_exact(backend, net, net.exact_conv(joined, 10))) == 0


@reference_and_mma
def test_concatenations_within_one(backend):
    net = Net(layout="NHWC")
    x = net.features()
    inner = net.round_trip(net.concat([unit(net, x, 16, 2**-4), unit(net, x, 16, 2**-6)]), 2**-5, 7)
    joined = net.round_trip(net.concat([unit(net, x, 16), inner]), 2**-4, -128)
    assert copies(check_all_exact(backend, net, net.exact_conv(joined, 10))) == 0


@reference_and_mma
@pytest.mark.parametrize(("channels", "extra"), [(1, 0), (32, 1)])
def test_a_constant_for_each_pixel_goes_to_the_parts(backend, channels, extra):
    net = Net()
    x = net.features(16, 6, 6)
    joined = net.concat([net.exact_conv(x, 16), net.exact_conv(x, 16, 3)])
    scaled = net.multiply(joined, 2.0 ** net.random.integers(-2, 2, (1, channels, 6, 6)))
    y = net.exact_conv(net.round_trip(scaled, 2**-4), 10)
    assert copies(check_all_exact(backend, net, y)) == extra


@backends("wgmma", "mma")
@pytest.mark.parametrize("growth", [32, 12])
@pytest.mark.parametrize("nested", [False, True])
def test_dense_block_takes_one_pointwise_layer_for_each_convolution(backend, growth, nested):
    net = Net()
    joined = net.features(growth, 6, 6, scale=2**-4)
    features = [joined]
    for index in range(4):
        normalized = net.multiply(
            joined, net.random.integers(-8, 8, (joined.value.shape[1], 1, 1)) / 4
        )
        x = net.round_trip(net.relu(normalized), 2**-5, -128)
        features.append(unit(net, x, growth, 2.0 ** -(3 + index % 3), index))
        parts = [joined, features[-1]] if nested else features
        joined = net.round_trip(net.concat(parts), 2**-4, 0 if nested else index)
    assert copies(check_all_exact(backend, net, joined)) == 5


@reference_and_mma
@pytest.mark.parametrize(("scale", "expected"), [(2**-5, 0), (2**-4, 1)])
def test_skip_of_a_u_net_is_copied_only_to_change_its_scale(backend, scale, expected):
    net = Net()
    skip = net.features(16, 8, 8)
    low = unit(net, net.pool("max", skip, (2, 2), (2, 2)), 16, 2**-6)
    joined = net.round_trip(net.concat([skip, net.resize(low, (8, 8))]), scale)
    assert copies(check_all_exact(backend, net, net.exact_conv(joined, 4, 3))) == expected


@every_tactic
@pytest.mark.parametrize(("half", "expected"), [(16, 0), (12, 1)])
def test_halves_as_input_and_skip_and_joined_again(backend, half, expected):
    """As in YOLOv8. A convolution needs its own copy of a half that is not aligned."""
    net = Net()
    first, second = net.split(net.features(2 * half), 2)
    residual = net.round_trip(net.add(net.exact_conv(second, half, 3), second), 2**-5)
    joined = net.concat([first, second, residual])
    assert copies(check_all_exact(backend, net, net.exact_conv(joined, 8))) == expected


@backends("depthwise", "direct")
@pytest.mark.parametrize("width", [16, 10])
def test_depthwise_between_slices(backend, width):
    net = Net()
    x = net.dequantize(net.input(net.bytes((2, 2 * width, 11, 14))), 2**-5, -4)
    kept, taken = net.split(x, 2)
    mixed = net.round_trip(net.exact_conv(taken, width, 3, groups=width), 2**-5, -4)
    check_all_exact(backend, net, net.concat([mixed, kept]))


@reference_and_mma
def test_parts_that_cannot_lie_where_they_are_wanted(backend):
    net = Net()
    a, b, c = (net.features(count, 4, 5) for count in (16, 7, 9))
    given = net.dequantize(net.input(net.bytes((2, 3, 4, 5), "uint8")), 2**-3, 100)
    floats = net.exact_conv(a, 5)
    orders = [a, b, c], [c, a], [a, a], [b, given, floats], [*net.split(given, [1])[::-1], b]
    check_all_exact(backend, net, *map(net.concat, orders))


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_along_any_axis(backend, layout, axis):
    net = Net(layout=layout)
    joined = net.concat([net.features(6, 4, 5), net.features(6, 4, 5, 3, 2**-4)], axis)
    check_all_exact(backend, net, joined, *net.split(joined, [1, 5], axis))


@reference_and_mma
def test_detection_head_stays_in_the_region(backend):
    net = Net(any_batch=True)
    levels = [net.reshape(net.features(10, size, size), 10, size**2) for size in (4, 2)]
    boxes, scores = net.split(net.concat(levels, 2), [8], 1)
    bins = net.transpose(net.reshape(boxes, 2, 4, 20), [0, 2, 1, 3])
    distances = net.reshape(net.exact_conv(bins, 1), 2, 20)
    corners = net.binary("subtract", net.random.integers(0, 4, (1, 2, 20)), distances)
    scaled = net.multiply(corners, 2.0 ** net.random.integers(3, 5, 20))
    check_all_exact(backend, net, net.concat([scaled, scores], 1))


@reference_and_mma
def test_long_branches_side_by_side(backend):
    """Their slices are unaligned, so they write to the same words."""
    net = Net()
    x = net.features()
    for _ in range(2):
        parts = []
        for length, width in (9, 21), (8, 7), (1, 16), (8, 18):
            parts.append(x)
            for index in range(length):
                parts[-1] = unit(net, parts[-1], width, size=1 + index % 2 * 2)
        x = unit(net, net.round_trip(net.concat(parts), 2**-5), 20)
    model = check_all_exact(backend, net, x)
    if backend != "reference":
        assert any(len(stage["after"]) > 1 for stage in stages_of(model))
        for _ in range(200):
            np.testing.assert_array_equal(model(*net.arrays), x.value)
