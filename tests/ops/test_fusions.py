"""Layers that run as one kernel give the bits that they give one by one."""

import pytest

from support.net import Net
from support.running import backends, check_fused


def forcing(*tactics):
    """On the reference each case compiles its kernels, which takes seconds."""
    on_gpu = [pytest.param(tactic, marks=pytest.mark.gpu) for tactic in tactics]
    slow = pytest.param("reference", marks=pytest.mark.slow)
    return pytest.mark.parametrize("backend", [slow, *on_gpu])


def features(net, channels, sizes, zero_point):
    batch, height, width = sizes
    return net.in_arena(net.features(channels, height, width, zero_point, batch=batch))


def layer(net, x, filters, zero_point, size=1, **attributes):
    return net.round_trip(net.exact_conv(x, filters, size, **attributes), 2**-5, zero_point)


@forcing("stack")
@pytest.mark.parametrize(
    ("sizes", "channels", "window", "skip", "zero_point"),
    [
        ((1, 13, 15), (250, 1000, 200), {"size": 3}, "added", 0),
        ((3, 9, 7), (100, 300, 70), {"size": 3, "stride": 2}, "projected", -128),
        ((5, 123, 117), (20, 72, 5), {"size": 3, "dilation": 2}, "projected", 9),
        ((2, 1, 3), (40, 24, 136), {"size": 5}, None, -5),
        ((3, 5, 6), (72, 200, 48), {"size": 1}, "added", 7),
    ],
)
def test_a_stack_from_a_block_to_the_next(backend, sizes, channels, window, skip, zero_point):
    net, (narrow, wide, last), stride = Net(), channels, window.get("stride", 1)
    if skip == "projected":
        shortcut = layer(net, features(net, 24, sizes, 3), wide, zero_point, stride=stride)
    else:
        shortcut = skip and features(net, wide, sizes, 3)
    x = layer(net, features(net, narrow, sizes, zero_point), narrow, zero_point, **window)
    y = net.exact_conv(x, wide)
    y = net.round_trip(net.add(y, shortcut) if skip else y, 2**-4, zero_point)
    z = net.quantize(net.relu(net.exact_conv(y, last)), 2**-5, -128)
    lengths = check_fused("stack", backend, net, net.in_arena(z), net.in_arena(y))
    assert lengths == [4 if skip == "projected" else 3]


@forcing("stack")
@pytest.mark.parametrize(
    ("sizes", "wide", "window", "zero_point"),
    [
        ((3, 7, 5), 900, {"size": 3}, -128),
        ((9, 91, 85), 40, {"size": 3, "stride": 2}, 5),
        ((2, 11, 14), 136, {"size": 5}, 0),
    ],
)
def test_a_stack_that_starts_depthwise(backend, sizes, wide, window, zero_point):
    net = Net()
    x = layer(net, features(net, wide, sizes, zero_point), wide, 4, groups=wide, **window)
    y = layer(net, layer(net, x, 24, -7), 100, zero_point)
    assert check_fused("stack", backend, net, net.in_arena(y)) == [3]


@backends("stack")
def test_a_stack_between_slices_with_expressions(backend):
    net = Net()
    x = net.slice(features(net, 64, (2, 11, 14), 0), C=(16, 48, 1))
    for channels, size in ((80, 3), (32, 1)):
        floors = net.random.integers(-8, 8, (1, channels, 1, 1)) / 8
        x = net.round_trip(net.binary("maximum", net.exact_conv(x, channels, size), floors), 2**-5)
    joined = net.in_arena(net.concat([net.features(16), x]))
    assert check_fused("stack", backend, net, joined) == [2]


@backends("stack")
def test_a_layer_that_also_adds_its_input_is_in_no_stack(backend):
    net = Net()
    y = layer(net, features(net, 32, (2, 5, 5), 0), 32, 0, 3)
    z = net.quantize(net.add(net.exact_conv(y, 32), y), 2**-4)
    assert check_fused("stack", backend, net, net.in_arena(z)) == []


@forcing("shortcut")
@pytest.mark.parametrize(
    ("sizes", "channels", "stride", "zero_points", "to_port"),
    [
        ((5, 123, 117), (250, 128, 200), 2, (-128, 0), False),
        ((3, 61, 47), (24, 72, 136), 1, (3, -128), False),
        ((1, 5, 2), (500, 100, 20), 3, (0, 9), True),
    ],
)
def test_a_projected_skip_as_a_second_sum(backend, sizes, channels, stride, zero_points, to_port):
    net, (skipped, narrow, wide) = Net(), channels
    shortcut = layer(net, features(net, skipped, sizes, zero_points[0]), wide, 5, stride=stride)
    x = features(net, narrow, (sizes[0], *shortcut.value.shape[2:]), zero_points[1])
    y = net.round_trip(net.add(net.exact_conv(x, wide), shortcut), 2**-4, -3)
    assert check_fused("shortcut", backend, net, y if to_port else net.in_arena(y)) == [2]


@forcing("expand", "expand@86")
@pytest.mark.parametrize(
    ("sizes", "channels", "window", "zero_points"),
    [
        ((9, 91, 85), (12, 100), {"size": 3, "stride": 2}, (5, -128)),
        ((3, 7, 5), (200, 500), {"size": 5}, (0, 9)),
        ((2, 31, 45), (40, 24), {"size": 5, "stride": 2}, (-128, 0)),
        ((5, 1, 33), (24, 136), {"size": 3}, (-3, 4)),
    ],
)
def test_an_expansion_with_its_depthwise_layer(backend, sizes, channels, window, zero_points):
    net, (narrow, wide) = Net(), channels
    x = layer(net, features(net, narrow, sizes, zero_points[0]), wide, zero_points[1])
    y = layer(net, x, wide, -7, groups=wide, **window)
    assert check_fused("expand", backend, net, net.in_arena(y)) == [2]


def squeezed(net, x):
    """An odd count of pixels keeps the means clear of ties."""
    return net.round_trip(net.mean(x, keepdims=True), 2**-5, 3)


@forcing("excite", "excite@75")
@pytest.mark.parametrize(
    ("sizes", "channels", "hidden", "zero_point", "adds"),
    [
        ((3, 111, 109), 24, 8, -7, False),
        ((33, 7, 5), 500, 20, -128, False),
        ((1, 3, 1), 200, 70, 0, True),
        ((2, 27, 29), 136, 6, 9, False),
    ],
)
def test_squeeze_and_excite(backend, sizes, channels, hidden, zero_point, adds):
    net = Net()
    skip = adds and features(net, channels, sizes, 0)
    x = features(net, channels, sizes, zero_point)
    gate = net.exact_conv(layer(net, squeezed(net, x), hidden, -9), channels)
    y = net.multiply(x, net.round_trip(net.clip(gate, 0, 1), 2**-7, -128))
    y = net.round_trip(net.add(y, skip) if adds else y, 2**-6, 5)
    assert check_fused("excite", backend, net, net.in_arena(y)) == [4]


@backends("excite")
@pytest.mark.parametrize(("batch", "channels", "classes"), [(1, 1000, 1001), (3, 20, 10)])
def test_a_mean_with_its_dense_layer(backend, batch, channels, classes):
    net = Net()
    y = net.exact_conv(squeezed(net, features(net, channels, (batch, 7, 5), -5)), classes)
    assert check_fused("excite", backend, net, y) == [2]
