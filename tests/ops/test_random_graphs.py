"""Seeded random graphs. All their factors are powers of two, so the results must be exact."""

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import check_all_exact


def pick(net, *choices):
    return choices[net.random.integers(len(choices))]


def sizes_of(net, x):
    """Channels, height and width."""
    return [x.value.shape[net.layout.index(axis)] for axis in "CHW"]


def requantize(net, x):
    scale = 2.0 ** np.ceil(np.log2(max(np.abs(x.value).max(), 2**-4) / 160))
    dtype = pick(net, "int8", "uint8")
    return net.round_trip(x, scale, np.iinfo(dtype).min + pick(net, 0, 128, 128, 101), dtype)


def eighths(net, shape):
    return net.random.integers(-8, 8, shape).astype(np.float32) / 8


def weights(net, shape, axis):
    """In one of the forms that models have, with `axis` for the output channels if there is one."""
    scales = 2.0 ** net.random.integers(-6, -4, () if axis is None else shape[axis])
    axis, form = axis or 0, pick(net, "int8", "int8", "uint8", "wide", "behind_quantize", "float")
    if form == "float":
        return net.constant(eighths(net, shape) / 4)
    if form == "behind_quantize":
        integers = net.quantize(net.constant(eighths(net, shape) / 4), scales, axis=axis)
        return net.dequantize(integers, scales, axis=axis)
    if form == "int8":
        return net.dequantize(net.constant(net.bytes(shape) // 16), scales, axis=axis)
    integers = net.bytes(shape, "uint8") // 16 + 90
    if form == "wide":
        integers.flat[0] = 255
    return net.dequantize(net.constant(integers), scales, 98, axis)


def convolve(net, x, same_shape=False):
    channels, height, width = sizes_of(net, x)
    size = pick(net, 1, 3)
    groups = pick(net, *(g for g in (1, 1, 1, 2, channels) if channels % g == 0))
    filters = channels if same_shape else groups * int(net.random.integers(1, 40 // groups + 2))
    stride, dilation = 1 if same_shape else pick(net, 1, 2), pick(net, 1, 1, 2)
    settings = {"stride": stride, "padding": size // 2 * dilation, "dilation": dilation}
    if height * width < 100 and pick(net, True, False, False):
        w = weights(net, (channels, filters // groups, size, size), 1 if groups == 1 else None)
        settings.update(kernel_layout="IOHW", output_padding=stride - 1)
    else:
        w = weights(net, (filters, channels // groups, size, size), 0)
        settings.update(kernel_layout="OIHW")
    y = net.conv(x, w, groups=groups, **settings)
    return net.add(y, eighths(net, net.shape(1, filters, 1, 1)))


def activate(net, x):
    def hard_swish():
        y = requantize(net, x)
        return net.multiply(y, requantize(net, net.clip(net.add(y, 1), 0, 2)))

    return pick(
        net,
        lambda: x,
        lambda: net.relu(x),
        lambda: net.clip(x, 0.0, 6.0),
        lambda: net.clip(x, -1.375, 0.8125),
        lambda: net.leaky_relu(x, 0.125),
        hard_swish,
    )()


def residual(net, x, _):
    y = convolve(net, x, same_shape=True)
    y = pick(net, y, y, requantize(net, y))
    return net.binary(pick(net, "add", "subtract"), *pick(net, (x, y), (y, x)))


def concatenate(net, x, earlier):
    fitting = [y for y in earlier if sizes_of(net, y)[1:] == sizes_of(net, x)[1:]]
    fitting = [y for y in fitting if sizes_of(net, y)[0] < 100] or [x]
    fresh = requantize(net, convolve(net, x, same_shape=True))
    return net.concat([pick(net, fresh, *fitting) for _ in range(pick(net, 2, 3))])


def split(net, x, _):
    channels = sizes_of(net, x)[0]
    if channels == 1:
        return x
    parts = net.split(x, [pick(net, channels // 2, min(16, channels - 1))])
    return pick(net, *parts, net.concat(parts), net.concat(parts[::-1]))


def excite(net, x, _):
    corner = net.slice(x, H=(0, 1, 1), W=(0, 1, 1))
    return net.multiply(x, requantize(net, convolve(net, corner, same_shape=True)))


def resize(net, x, _):
    size = [2 * count if count < 10 else count for count in sizes_of(net, x)[1:]]
    return net.resize(x, size, *pick(net, (), ("linear", "half_pixel")))


def shift_in_integers(net, x, _):
    integers = net.cast(net.quantize(x, 2**-4, pick(net, 0, -128)), "int32")
    factors = net.random.integers(-9, 9, net.shape(1, sizes_of(net, x)[0], 1, 1))
    shifted = net.binary("right_shift", net.add(net.multiply(integers, factors), 4), 3)
    narrow = net.cast(pick(net, shifted, net.clip(shifted, -127, 127)), "int8")
    return net.dequantize(narrow, 2**-5)


def in_float16(net, x, _):
    channels = sizes_of(net, x)[0]
    w = net.constant(eighths(net, (9, channels, 1, 1)).astype(np.float16) / 4)
    return net.cast(net.conv(net.cast(x, "float16"), w, kernel_layout="OIHW"), "float32")


BLOCKS = [
    lambda net, x, _: convolve(net, x),
    lambda net, x, _: convolve(net, net.pad(x, pick(net, "constant", "edge"), H=(0, 1), W=(2, 1))),
    lambda net, x, _: net.pool("max", x, (3, 3), (1, 1), (1,) * 4),
    lambda net, x, _: net.pool("average", x, (2, 2), (1, 1), (1, 1, 0, 0), False, pick(net, 0, 1)),
    lambda net, x, _: net.slice(x, H=(0, 99, 2), W=(-1, -99, -1)),
    lambda net, x, _: convolve(
        net, net.transpose(x, [0, *net.random.permutation([1, 2, 3]).tolist()])
    ),
    lambda net, x, _: net.multiply(x, eighths(net, x.value.shape[1:])),
    *[residual, concatenate] * 2,
    *[split, excite, resize, shift_in_integers, in_float16],
]


def random_graph(seed, blocks=BLOCKS):
    net = Net(seed, layout=["NCHW", "NHWC"][seed % 2], any_batch=seed % 3 == 0)
    shape = net.shape(*(int(net.random.integers(1, most)) for most in (4, 36, 14, 14)))
    image = net.input((net.random.integers(-900, 900, shape) / 256).astype(np.float32))
    values = [requantize(net, convolve(net, requantize(net, image)))]
    for _ in range(5):
        y = pick(net, *blocks)(net, values[-1], values)
        values.append(requantize(net, activate(net, y)))
    return net, values[-1], pick(net, *values[:-1])


SEEDS = [("reference", seed) for seed in range(80)]
SEEDS += [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(100, 124)]


@pytest.mark.parametrize(("backend", "seed"), SEEDS)
def test_random_graph(backend, seed):
    net, *outputs = random_graph(seed)
    check_all_exact(backend, net, *outputs)


def keep_remainder(net, x, _):
    """An exact op that the engine does not have, with a path around it."""
    rest = net.term(relax.op.mod(x.expr, relax.const(2, x.dtype)), np.fmod(x.value, 2))
    return net.add(convolve(net, requantize(net, rest), True), x)


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_with_foreign_ops(seed):
    net, *outputs = random_graph(seed, BLOCKS + [keep_remainder] * 8)
    model = ci8.compile(net.module(*outputs), device="cpu")
    assert model.report.convs_offloaded == model.report.convs_total
    assert model.report.regions == 1 + [node.op for node in model.report.declined].count("mod")
    np.testing.assert_equal(model(*net.arrays), tuple(output.value for output in outputs))


@pytest.mark.parametrize("seed", range(40))
def test_random_concatenations_and_splits(seed):
    net = Net(seed)
    values = [net.features(pick(net, 16, 32, 5), 2, 3, pick(net, 0, 0, -128)) for _ in range(3)]
    for _ in range(10):
        x = pick(net, *values[-4:])
        channels = sizes_of(net, x)[0]
        if channels > 1 and pick(net, True, False, False):
            values += net.split(x, [pick(net, channels // 2, min(16, channels - 1))])
        elif channels > 99 or pick(net, True, False, False):
            values.append(requantize(net, net.exact_conv(requantize(net, x), pick(net, 16, 7))))
        else:
            joined = net.concat(pick(net, values[-2:], values[-3:], [x, pick(net, *values)]))
            values.append(pick(net, joined, requantize(net, joined)))
    check_all_exact("reference", net, *dict.fromkeys([*values[-2:], pick(net, *values)]))


@pytest.mark.parametrize("seed", range(40))
def test_random_integer_chain(seed):
    def number():
        most = pick(net, 4, 300, 2**20, 2**31)
        return net.random.integers(-most, most, pick(net, (), (), 8))

    net = Net(seed, layout="NHWC")
    x = net.input(net.bytes((2, 4, 4, 8)))
    y = net.conv(x, net.constant(net.bytes((1, 1, 8, 8))))
    for _ in range(12):
        y = pick(
            net,
            lambda y: net.add(y, number()),
            lambda y: net.multiply(y, number()),
            lambda y: net.binary("right_shift", y, net.random.integers(8)),
            lambda y: net.clip(y, *np.quantile(y.value, [0.1, 0.9]).astype(int).tolist()),
            lambda y: net.cast(net.cast(y, pick(net, "int8", "uint8")), "int32"),
            lambda y: net.binary("subtract", net.cast(x, "int32"), y),
        )(y)
    check_all_exact("reference", net, y)
