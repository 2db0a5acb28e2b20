"""Moves vanish into weights, views and the order of pixels, and every value stays exact."""

import numpy as np
import pytest

from support.net import Net
from support.running import (
    check_all_exact,
    layers_of,
    ops_of,
    reference_and_gpu,
    reference_and_mma,
    run,
)
from support.views import (
    VIEWS,
    Chain,
    count_copies,
    cut,
    every_batch,
    reshape,
    roll,
    start,
    take,
)


def stored(net, x, zero_point=3):
    return net.round_trip(x, 2**-5, zero_point)


def dense(net, x, outputs):
    depth = x.value.shape[-1]
    scale = 2.0 ** -(6 + round(np.log2(depth) / 2))
    y = net.matmul(x, net.dequantize(net.constant(net.bytes((depth, outputs))), scale))
    return net.add(y, net.bytes(outputs) / 64)


def shuffled(net, x, groups=2):
    _, channels, *size = x.value.shape
    x = net.transpose(reshape(net, x, -1, groups, channels // groups, *size), [0, 2, 1, 3, 4])
    return reshape(net, x, -1, channels, *size)


@reference_and_gpu
@pytest.mark.parametrize("half", [16, 58])
def test_a_stage_of_shuffles_takes_no_copy(backend, half):
    net, x = start("open", channels=2 * half)
    for _ in range(5):
        kept, changed = net.split(x, [half])
        changed = stored(net, net.exact_conv(changed, half))
        changed = stored(net, net.exact_conv(changed, half, 3, groups=half))
        x = stored(
            net, shuffled(net, net.concat([kept, stored(net, net.exact_conv(changed, half))]))
        )
    assert count_copies(check_all_exact(backend, net, net.exact_conv(x, 8))) == 0


@reference_and_mma
def test_picked_and_padded_channels_fold_into_weights(backend):
    net, x = start("fixed", channels=40)
    picked = take(net, x, net.random.permutation(40)[:9], 1)
    outputs = [
        net.exact_conv(y, 8, 3) for y in (picked, net.pad(x, C=(3, 2)), cut(net, x, 1, 5, 30))
    ]
    assert count_copies(check_all_exact(backend, net, *outputs, net.exact_conv(x, 4))) == 0


def test_a_float_that_is_not_picked_stays_out_of_the_sums():
    net = Net()
    data = net.bytes((2, 8, 3, 3)) / np.float32(8)
    data[:, 1] = np.inf
    picked = take(net, net.relu(net.input(data)), [0, 4, 2], 1)
    y = net.conv(picked, net.constant(net.bytes((4, 3, 1, 1)) / np.float32(8)))
    check_all_exact("reference", net, y)


@reference_and_mma
def test_a_pixel_shuffle_copies_bytes(backend):
    net, x = start("open")
    y = reshape(net, net.exact_conv(x, 64), -1, 16, 2, 2, 4, 6)
    y = reshape(net, net.transpose(y, [0, 1, 4, 2, 5, 3]), -1, 16, 8, 12)
    y = stored(net, net.relu(net.multiply(y, 2.0 ** net.random.integers(-2, 2, (16, 1, 1)))))
    model = check_all_exact(backend, net, net.exact_conv(y, 4, 3))
    assert [one["input_dtype"] for one in layers_of(model) if one["op"] == "rearrange"] == ["int8"]
    assert count_copies(model) == 1


@reference_and_mma
@every_batch
def test_windows_and_rolls_around_dense_layers_vanish(backend, kind):
    net, x = start(kind, channels=16)
    x = net.transpose(x, [0, 2, 3, 1])
    y = reshape(net, roll(net, roll(net, x, 1, 1), 2, 1), -1, 2, 2, 2, 3, 16)
    y = reshape(net, net.transpose(y, [0, 1, 3, 2, 4, 5]), -4, 6, 16)
    y = net.add(dense(net, y, 32), net.bytes((6, 32)) / 64)
    y = reshape(net, dense(net, stored(net, y), 16), -1, 2, 2, 2, 3, 16)
    y = reshape(net, net.transpose(y, [0, 1, 3, 2, 4, 5]), -1, 4, 6, 16)
    y = stored(net, net.add(x, roll(net, roll(net, y, 1, 3), 2, 5)))
    model = check_all_exact(backend, net, net.exact_conv(net.transpose(y, [0, 3, 1, 2]), 4, 3))
    assert ops_of(model)[1:] == ["conv"] * 4


@reference_and_mma
@pytest.mark.parametrize("zero_points", [(0, 0, 0), (5, 0, -9)])
def test_the_parts_of_a_split_are_quantized_by_the_layer_before(backend, zero_points):
    net, x = start("open", channels=16)
    tokens = net.transpose(reshape(net, x, -1, 16, 24), [0, 2, 1])
    parts = net.transpose(reshape(net, dense(net, tokens, 48), -1, 24, 3, 16), [2, 0, 1, 3])
    outputs = [
        dense(net, net.round_trip(take(net, parts, index, 0), 2.0 ** -(4 + index), zero_point), 8)
        for index, zero_point in enumerate(zero_points)
    ]
    assert ops_of(check_all_exact(backend, net, *outputs))[1:] == ["conv"] * 5


@reference_and_mma
@every_batch
@pytest.mark.parametrize("shift", [0, 1])
def test_attention_finds_its_windows_and_heads(backend, kind, shift):
    net, x = start(kind, channels=32)
    y = x = net.transpose(stored(net, net.exact_conv(x, 32, 3)), [0, 2, 3, 1])
    y = reshape(net, roll(net, y, 2, shift) if shift else y, -1, 2, 2, 2, 3, 32)
    y = reshape(net, net.transpose(y, [0, 1, 3, 2, 4, 5]), -4, 6, 32)
    query, key, value = (
        net.round_trip(net.transpose(reshape(net, dense(net, y, 32), -4, 6, 2, 16), axes), scale)
        for axes, scale in (([0, 2, 1, 3], 2**-5), ([0, 2, 3, 1], 2**-4), ([0, 2, 1, 3], 2**-3))
    )
    y = net.matmul(net.softmax(net.multiply(net.matmul(query, key), 1 / 16), -1), value)
    y = dense(net, stored(net, reshape(net, net.transpose(y, [0, 2, 1, 3]), -4, 6, 32)), 32)
    y = reshape(
        net, net.transpose(reshape(net, y, -1, 2, 2, 2, 3, 32), [0, 1, 3, 2, 4, 5]), -1, 4, 6, 32
    )
    y = net.add(x, roll(net, y, 2, 6 - shift) if shift else y)
    model, (actual,) = run(backend, net, y)
    assert ops_of(model)[1:] == ["conv", "conv", "conv", "attention", "conv"]
    # A weight is below 1/4, and few of the 32 terms of a sum round to the next step of 1/32.
    np.testing.assert_allclose(actual, y.value, rtol=0, atol=4 / 4 / 32)


@reference_and_mma
def test_a_detectors_planes_reach_the_output_in_one_copy(backend):
    net, x = start("open")
    levels = [x, net.pool("max", x, (2, 2), (2, 2))]
    boxes, scores = (
        net.concat(
            [reshape(net, net.exact_conv(y, n), -1, n, y.value[0, 0].size) for y in levels], 2
        )
        for n in (4, 20)
    )
    model = check_all_exact(backend, net, net.concat([boxes, net.relu(scores)], 1))
    assert count_copies(model) == 1


class Network(Chain):
    """Has layers between its views."""

    def _last(self):
        if self.at == self.x.value.ndim - 1:
            self.transpose([self.at, *range(self.at)])
        return self.x.value.shape[-1]

    def dense(self):
        self._last()
        self.x = dense(self.net, stored(self.net, self.x), int(self.random.integers(1, 20)))

    def skip(self):
        count, x = self._last(), stored(self.net, self.x)
        self.x = self.net.add(x, dense(self.net, x, count))

    def scale(self):
        axis, size = self.pick()
        shape = [size if other == axis else 1 for other in range(self.x.value.ndim)]
        self.x = self.net.multiply(self.x, 2.0 ** self.random.integers(-1, 2, shape))

    def round(self):
        self.x = self.net.round_trip(self.x, 2**-4, int(self.random.integers(-9, 9)))

    def join(self):
        other = stored(self.net, self.net.relu(self.x))
        self.x = self.net.concat([other, stored(self.net, self.x)], self.pick()[0])


@reference_and_mma
@every_batch
def test_random_views_between_layers(backend, kind, seed=0):
    net, x = start(kind, seed=seed + len(kind))
    outputs = []
    for _ in range(12):
        network = Network(net, stored(net, net.exact_conv(x, 12)))
        for name in net.random.choice(
            [*VIEWS, *["dense", "skip", "scale", "round", "join"] * 2], 8
        ):
            getattr(network, name)()
        outputs.append(network.finish())
    check_all_exact(backend, net, *outputs)
