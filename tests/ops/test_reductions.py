"""Reductions, norms and adaptive pools as Relax spells them, against numpy."""

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.norms import assert_normalized
from support.running import (
    assert_meets_contract,
    check,
    ops_of,
    reference_and_gpu,
    reference_and_mma,
    run,
)

nn = relax.op.nn
AXES = [(1,), (2,), (3,), (1, 2), (1, 3), (2, 3), (1, 2, 3)]


def reduced(net, name, x, axis, keepdims=True):
    value = getattr(np, {"variance": "var"}.get(name, name))(x.value, axis, keepdims=keepdims)
    return net.term(getattr(relax.op, name)(x.expr, axis, keepdims), value)


def function(net, name, x):
    value = x.value**-0.5 if name == "rsqrt" else getattr(np, name)(x.value)
    return net.term(getattr(relax.op, name)(x.expr), value)


def standardized(x, axes, epsilon, centered=True):
    deviations = x - centered * x.mean(axes, keepdims=True)
    return deviations / np.sqrt((deviations**2).mean(axes, keepdims=True) + epsilon)


def check_all(backend, net, outputs):
    model, results = run(backend, net, *outputs)
    for result, output in zip(results, outputs, strict=True):
        assert result.dtype == output.dtype
        assert_meets_contract(result, output.value, roundings=0)
    return model


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "variance", "std"])
def test_any_axes(backend, layout, name):
    net = Net(layout=layout, any_batch=True)
    x = net.features(height=5, width=6, zero_point=11)
    keeps = [(index + (layout == "NCHW")) % 2 == 0 for index in range(len(AXES))]
    check_all(backend, net, [reduced(net, name, x, *how) for how in zip(AXES, keeps, strict=True)])


@reference_and_mma
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_index_of_the_first_extreme(backend, name):
    net = Net(any_batch=True)
    x = net.features(height=5, width=6, scale=0.5)  # so that many are equal
    check_all(backend, net, [reduced(net, name, x, axis, axis == 2) for axis in (1, 2, -1)])


@pytest.mark.parametrize("name", ["sum", "max", "variance", "argmax"])
def test_reducing_the_batch_is_left_to_tvm(name):
    net = Net()
    y = reduced(net, name, net.features(), 0)
    model = ci8.compile(net.module(y), device="cpu")
    assert [entry.reason for entry in model.report.declined] == ["it is over the batch axis"]
    assert_meets_contract(model(*net.arrays), y.value, roundings=0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_mean_of_all_pixels_is_still_a_pool(layout):
    net = Net(layout=layout)
    model = check("reference", net, net.mean(net.features()), roundings=0)
    assert ops_of(model)[-2:] == ["conv", "average_pool"]


@reference_and_mma
def test_log_softmax(backend):
    net = Net(any_batch=True)
    x, outputs = net.features(height=3, width=4, scale=0.25), []
    for axis in (1, 2, -1):
        value = x.value - np.logaddexp.reduce(x.value, axis, keepdims=True)
        outputs.append(net.term(nn.log_softmax(x.expr, axis), value))
    check_all(backend, net, outputs)


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_adaptive_pools_of_any_size(backend, layout):
    net = Net(layout=layout, any_batch=True)
    x, outputs = net.features(height=12, width=7, zero_point=-20), []
    for sizes in [(1, 1), (3, 7), (5, 3), (1, 2), (6, 16)]:
        value = x.value
        for axis, count in zip(map(layout.index, "HW"), sizes, strict=True):
            edges = np.arange(count + 1) * value.shape[axis] / count
            windows = map(range, np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int))
            value = np.stack([value.take(window, axis).mean(axis) for window in windows], axis)
        outputs.append(net.term(nn.adaptive_avg_pool2d(x.expr, sizes, layout), value))
    check_all(backend, net, outputs)


def norm_op(net, name, x):
    channel, spatial = net.channel_axis, tuple(map(net.layout.index, "HW"))
    axes = {"layer": (channel,), "rms": (channel,), "last": (3,), "planes": (2, 3)}.get(name)
    along = axes or (channel,)
    gain, bias = (net.floats([x.value.shape[axis] for axis in along]) for _ in range(2))
    constants = relax.const(gain), relax.const(bias)
    shape = [size if axis in along else 1 for axis, size in enumerate(x.value.shape)]
    if name == "rms":
        expr, bias = nn.rms_norm(x.expr, constants[0], axes, 0.1), 0 * bias
        value = standardized(x.value, axes, 0.1, centered=False)
    elif name == "instance":
        expr = nn.instance_norm(x.expr, *constants, channel, spatial, 0.1)
        value = standardized(x.value, spatial, 0.1)
    elif name == "group":
        expr = nn.group_norm(x.expr, *constants, 4, channel, spatial, 0.1)
        nhwc = net.to_nhwc(x.value)
        value = standardized(nhwc.reshape(*nhwc.shape[:3], 4, -1), (1, 2, 4), 0.1)
        value = net.from_nhwc(value.reshape(nhwc.shape))
    else:
        expr, value = nn.layer_norm(x.expr, *constants, axes, 0.1), standardized(x.value, axes, 0.1)
    return net.term(expr, value * gain.reshape(shape) + bias.reshape(shape))


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", ["layer", "rms", "instance", "group"])
def test_a_norm_and_its_quantize_are_one_layer(backend, layout, name):
    net = Net(layout=layout, any_batch=True)
    y = net.quantize(norm_op(net, name, net.features(zero_point=9)), 0.0317)
    assert ops_of(check(backend, net, y))[-2:] == ["conv", "normalize"]


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_layer_norms_over_other_axes(backend, layout):
    net = Net(layout=layout, any_batch=True)
    x = net.features(height=4, width=5)
    check_all(backend, net, [norm_op(net, name, x) for name in ("last", "planes")])


class Spelling:
    """The parts of a norm over some axes, with an epsilon of 0.1."""

    def __init__(self, net, x, axes):
        self.net, self.x, self.axes = net, x, axes
        self.count = int(np.prod([x.value.shape[axis] for axis in axes]))

    def __getattr__(self, name):
        if name in ("mean", "sum", "variance", "std"):
            return lambda x, axes=self.axes: reduced(self.net, name, x, axes)
        if name in ("sqrt", "rsqrt", "square", "abs", "negative"):
            return lambda x: function(self.net, name, x)
        return lambda a, b: self.net.binary(name, a, b)

    def d(self):
        return self.subtract(self.x, self.mean(self.x))

    def over_root(self, main, variance):
        return self.divide(main, self.sqrt(self.add(variance, 0.1)))

    def times_rsqrt(self, main, variance):
        return self.multiply(self.rsqrt(self.add(0.1, variance)), main)

    def distributed(self, shift):
        k = self.multiply(self.rsqrt(self.add(self.variance(self.x), 0.1)), np.arange(6))
        return self.add(self.multiply(self.x, k), shift(self.mean(self.x), k))


NORMS = {
    "tensorflow": lambda s: s.distributed(lambda m, k: s.subtract(np.arange(6), s.multiply(m, k))),
    "keras": lambda s: s.distributed(lambda m, k: s.add(s.multiply(s.negative(m), k), 2)),
    "power": lambda s: s.over_root(s.d(), s.mean(s.power(s.d(), 2))),
    "variance": lambda s: s.times_rsqrt(s.d(), s.variance(s.x)),
    "unbiased": lambda s: s.over_root(s.d(), s.multiply(s.variance(s.x), s.count / (s.count - 1))),
    "std": lambda s: s.divide(s.d(), s.std(s.x)),
    "sums": lambda s: s.times_rsqrt(s.d(), s.divide(s.sum(s.square(s.d())), s.count)),
    "moments": lambda s: s.times_rsqrt(
        s.d(), s.maximum(s.subtract(s.mean(s.multiply(s.x, s.x)), s.square(s.mean(s.x))), 0)
    ),
    "gain first": lambda s: s.over_root(s.multiply(s.d(), np.arange(6)), s.variance(s.x)),
    "gain in the root": lambda s: s.multiply(
        s.d(), s.multiply(s.rsqrt(s.add(s.variance(s.x), 0.1)), np.arange(6))
    ),
    "rms": lambda s: s.multiply(s.x, s.power(s.add(s.mean(s.square(s.x)), 0.1), -0.5)),
    "l2": lambda s: s.multiply(s.x, s.divide(3, s.sqrt(s.add(s.sum(s.square(s.abs(s.x))), 0.1)))),
}
LOOK_ALIKES = {
    "plus the mean": lambda s: s.distributed(lambda m, k: s.subtract(s.multiply(m, k), 2)),
    "not centered": lambda s: s.times_rsqrt(s.x, s.variance(s.x)),
    "centered only above": lambda s: s.over_root(s.d(), s.mean(s.square(s.x))),
    "epsilon outside": lambda s: s.divide(s.d(), s.add(s.std(s.x), 0.1)),
    "other axes": lambda s: s.over_root(s.d(), s.variance(s.x, (2,))),
    "half the mean": lambda s: s.over_root(
        s.subtract(s.x, s.multiply(s.mean(s.x), 0.5)), s.variance(s.x)
    ),
    "another tensor": lambda s: s.over_root(s.d(), s.variance(s.abs(s.x))),
    "no root": lambda s: s.divide(s.d(), s.add(s.variance(s.x), 0.1)),
    "times the root": lambda s: s.multiply(s.d(), s.sqrt(s.add(s.variance(s.x), 0.1))),
    "fourth powers": lambda s: s.over_root(s.d(), s.mean(s.power(s.d(), 4))),
    "transposed": lambda s: s.over_root(
        s.d(), s.net.reshape(s.variance(s.x, (2, 3)), 1, 1, s.x.value.shape[3])
    ),
}


@pytest.mark.parametrize(("layout", "axes"), [("NCHW", (1,)), ("NCHW", (2, 3)), ("NHWC", (3,))])
def test_every_spelling_is_one_norm(layout, axes):
    net = Net(layout=layout, any_batch=True)
    spelling = Spelling(net, net.features(6, 6, 6), axes)
    ops = ops_of(check_all("reference", net, [spell(spelling) for spell in NORMS.values()]))
    assert ops[ops.index("conv") + 1 :] == ["normalize"] * len(NORMS)


def test_what_only_looks_like_a_norm_keeps_its_meaning():
    net = Net(any_batch=True)
    spelling = Spelling(net, net.features(6, 6, 6), (2, 3))
    model = check_all("reference", net, [spell(spelling) for spell in LOOK_ALIKES.values()])
    assert "normalize" not in ops_of(model)


def unit_length(net, x, axis, floor=1e-12):
    """PyTorch's `normalize`."""
    s = Spelling(net, x, (axis,))
    return s.divide(x, s.maximum(s.sqrt(s.sum(s.square(x))), floor))


def projection(net, dtype, channels):
    """[batch, 4, 5, channels], stored as that type. One pixel is 0, and one is barely more."""
    x = net.eighths((2, 4, 5, channels), "float32")
    x[:, 0, 0], x[:, 0, 1] = 0, 2**-24 * (np.arange(channels) % 16 == 3)
    y = net.conv(net.input(x), net.constant(np.eye(channels, dtype="f4")[None, None]))
    return net.cast(net.cast(y, dtype), "float32")


@reference_and_gpu
@pytest.mark.parametrize(
    ("dtype", "floor", "is_one_layer"),
    [("float16", 1e-12, True), ("float16", 1e-6, False), ("float32", 1e-12, False)],
)
def test_unit_length_is_a_norm_if_no_stored_value_nears_the_floor(
    backend, dtype, floor, is_one_layer
):
    net = Net(layout="NHWC", any_batch=True)
    model = check_all(backend, net, [unit_length(net, projection(net, dtype, 32), 3, floor)])
    assert (ops_of(model)[-2:] == ["conv", "normalize"]) == is_one_layer


@reference_and_gpu
@pytest.mark.parametrize("axis", [2, 3], ids=["tokens", "depth"])
def test_a_norm_of_heads_reads_its_slice_where_it_lies(backend, axis):
    net = Net(layout="NHWC", any_batch=True)
    heads = net.transpose(net.reshape(projection(net, "float16", 96), 20, 6, 16), [0, 2, 1, 3])
    query, key, _ = (unit_length(net, part, axis) for part in net.split(heads, [2, 4], 1))
    model = check_all(backend, net, [net.matmul(query, net.transpose(key, [0, 1, 3, 2]))])
    assert ops_of(model)[-4:] == ["conv", "normalize", "normalize", "product"]


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1)])
def test_a_length_that_is_transposed_like_its_tensor_or_not(order):
    net = Net(layout="NHWC", any_batch=True)
    x = net.reshape(projection(net, "float16", 80), 10, 10, 16)
    s = Spelling(net, x, (3,))
    length = s.maximum(net.transpose(s.sqrt(s.sum(s.square(x))), order), 1e-12)
    unit = s.divide(net.transpose(x, order), length)
    outputs = [unit, s.divide(x, length)] if order[-1] == 3 else [unit]
    assert ops_of(check_all("reference", net, outputs)).count("normalize") == 1


def test_a_large_mean_stays_within_the_bound_which_moments_would_miss():
    net = Net(layout="NHWC")
    x = net.add(net.features(channels=64), 3000)
    y = NORMS["moments"](Spelling(net, x, (3,)))
    _, (actual,) = run("reference", net, y)
    assert_normalized(actual, x.value, 3, 0.1)
    narrow = x.value.astype(np.float32)
    mean = narrow.mean(3, keepdims=True)
    variance = np.abs((narrow**2).mean(3, keepdims=True) - mean**2)
    with pytest.raises(AssertionError):
        assert_normalized((narrow - mean) / np.sqrt(variance + 0.1), x.value, 3, 0.1)
