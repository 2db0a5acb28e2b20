"""Chains of ops that only move elements, with the batch on any axis, against numpy."""

import math

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import check_all_exact, check_exact, ops_of, reference_and_mma
from tvm_cudnn_int8._reasons import Cause

op = relax.op
BATCHES = {"open": 3, "one": 1, "fixed": 4}
every_batch = pytest.mark.parametrize("kind", BATCHES)
COPIES = ("rearrange", "gather", "reshape", "pointwise")


def start(kind, seed=0, channels=12, height=4, width=6):
    net = Net(seed, any_batch=kind == "open")
    return net, net.features(channels, height, width, zero_point=3, batch=BATCHES[kind])


def reshape(net, x, *shape):
    """A size of -n is n times the batch."""
    images = len(net.arrays[0])
    batch = images if net.batch is None else net.batch
    sizes = [batch * -size if size < 0 else size for size in shape]
    value = x.value.reshape([images * -size if size < 0 else size for size in shape])
    return net.term(op.reshape(x.expr, sizes), value)


def cut(net, x, axis, begin, end, step=1):
    value = x.value[(slice(None),) * axis + (slice(begin, end, step),)]
    return net.term(op.strided_slice(x.expr, [axis], [begin], [end], [step]), value)


def roll(net, x, axis, shift):
    size = x.value.shape[axis]
    return net.concat([cut(net, x, axis, shift, size), cut(net, x, axis, 0, shift)], axis)


def take(net, x, indices, axis):
    indices = np.asarray(indices)
    expr = op.take(x.expr, relax.const(indices, "int64"), axis, "wrap")
    return net.term(expr, x.value.take(indices, axis))


def expanded(net, array):
    """A constant with a first axis of 1, repeated for every image."""
    images, rest = len(net.arrays[0]), array.shape[1:]
    shape = (images if net.batch is None else net.batch, *rest)
    constant = net.constant(array)
    return net.term(op.broadcast_to(constant.expr, shape), constant.value.repeat(images, 0))


class Chain:
    """Applies random views to a term whose axis `at` is the batch."""

    def __init__(self, net, x):
        self.net, self.x, self.at, self.random = net, x, 0, net.random

    def sizes(self):
        return [-1 if axis == self.at else n for axis, n in enumerate(self.x.value.shape)]

    def pick(self):
        axis = int(self.random.choice([a for a in range(self.x.value.ndim) if a != self.at]))
        return axis, self.x.value.shape[axis]

    def transpose(self, axes=None):
        axes = axes or self.random.permutation(self.x.value.ndim).tolist()
        self.x, self.at = self.net.transpose(self.x, axes), axes.index(self.at)

    def regroup(self):
        """Flattens everything, the batch too, and gives both of its sides new axes."""

        def factors(total):
            first = int(self.random.choice([n for n in range(1, total + 1) if total % n == 0]))
            return [first, total // first]

        sizes = self.sizes()
        before, after = math.prod(sizes[: self.at]), math.prod(sizes[self.at + 1 :])
        (a, b), (c, d) = factors(before), factors(after)
        merged = reshape(self.net, self.x, a, -b * c, d)
        before = factors(before) if before > 1 else []
        self.x, self.at = reshape(self.net, merged, *before, -1, *factors(after)), len(before)

    def slice(self):
        axis, size = self.pick()
        begin, step = int(self.random.integers(size // 2 + 1)), int(self.random.integers(1, 3))
        self.x = cut(self.net, self.x, axis, begin, size, step)

    def roll(self):
        axis, size = self.pick()
        if size > 1:
            self.x = roll(self.net, self.x, axis, int(self.random.integers(1, size)))

    def pad(self):
        widths = np.zeros((self.x.value.ndim, 2), int)
        widths[self.pick()[0]] = self.random.integers(0, 3, 2)
        expr = op.nn.pad(self.x.expr, widths.ravel().tolist())
        self.x = self.net.term(expr, np.pad(self.x.value, widths))

    def flip(self):
        axis, _ = self.pick()
        self.x = self.net.term(op.flip(self.x.expr, axis), np.flip(self.x.value, axis))

    def repeat(self):
        axis, _ = self.pick()
        self.x = self.net.term(op.repeat(self.x.expr, 2, axis), self.x.value.repeat(2, axis))

    def tile(self):
        axis, _ = self.pick()
        times = [1 + (other == axis) for other in range(self.x.value.ndim)]
        self.x = self.net.term(op.tile(self.x.expr, times), np.tile(self.x.value, times))

    def take(self):
        axis, size = self.pick()
        self.x = take(self.net, self.x, self.random.integers(-size, size, size + 1), axis)

    def finish(self):
        others = [axis for axis in range(self.x.value.ndim) if axis != self.at]
        self.transpose([self.at, *others])
        return self.x


VIEWS = [*["transpose", "regroup"] * 2, "slice", "roll", "pad", "flip", "repeat", "tile", "take"]


def random_chain(net, x):
    chain = Chain(net, x)
    for name in net.random.choice(VIEWS, net.random.integers(2, 8)):
        getattr(chain, name)()
    return chain.finish()


@reference_and_mma
@every_batch
def test_any_chain_of_views_is_one_copy(backend, kind):
    net, x = start(kind, seed=len(kind))
    outputs = [random_chain(net, x) for _ in range(30)]
    model = check_all_exact(backend, net, *outputs)
    # One more layer brings the input into the arena.
    assert sum(name in COPIES for name in ops_of(model)) <= len(outputs) + 1


@reference_and_mma
@every_batch
def test_constants_and_many_parts_join_along_any_axis(backend, kind):
    net, x = start(kind)
    tokens = net.transpose(reshape(net, x, -1, 12, 24), [0, 2, 1])
    token = expanded(net, net.floats((1, 1, 12)))
    others = [net.round_trip(net.multiply(x, n), 2**-3) for n in range(1, 12)]
    check_all_exact(
        backend,
        net,
        net.concat([token, tokens], 1),
        net.concat([x, expanded(net, np.ones((1, 2, 4, 6), np.float32)), x], 1),
        net.concat(others, 2),
        net.concat([x, others[0], net.pad(x, value=1.0, W=(1, 0))], 3),
    )


@reference_and_mma
@every_batch
def test_dense_layers_and_broadcasts_take_the_batch_anywhere(backend, kind):
    net, x = start(kind, channels=16)
    weights = net.dequantize(net.constant(net.bytes((16, 8))), 2**-6)
    first = net.transpose(reshape(net, x, -1, 16, 24), [2, 0, 1])  # [tokens, batch, channels]
    rows = reshape(net, net.matmul(reshape(net, first, -24, 16), weights), 24, -1, 8)
    windows = reshape(net, net.transpose(first, [1, 0, 2]), -4, 6, 16)
    mask = reshape(net, expanded(net, net.bytes((1, 4, 6, 1)) / np.float32(8)), -4, 6, 1)
    masked = net.add(net.add(net.matmul(windows, weights), mask), cut(net, windows, 2, 3, 4))
    check_all_exact(
        backend,
        net,
        net.transpose(net.add(rows, net.bytes((24, 1, 8)) / 4), [1, 0, 2]),
        reshape(net, masked, -1, 24, 8),
        net.matmul(take(net, first, 5, 0), weights),
    )


@pytest.mark.parametrize(
    "mix",
    [
        lambda net, x: reshape(net, net.transpose(x, [1, 0, 2, 3]), -1, 288),
        lambda net, x: net.term(op.flip(x.expr, 0), x.value[::-1]),
        lambda net, x: reshape(net, net.concat([x, x], 0), -1, 576),
    ],
)
@pytest.mark.parametrize("kind", ["open", "fixed"])
def test_views_that_mix_images_are_left_to_tvm(mix, kind):
    net, x = start(kind)
    y = mix(net, x)
    model = ci8.compile(net.module(y), device="cpu")
    assert model.report.declined[0].cause is Cause.BATCH_AXIS
    np.testing.assert_array_equal(model(*net.arrays), y.value)


@every_batch
def test_a_convolution_of_folded_frames_gets_a_region_of_its_own(kind):
    net, x = start(kind)
    frames = net.round_trip(reshape(net, x, -3, 4, 4, 6), 2**-5)
    y = reshape(net, net.exact_conv(frames, 2, 3), -1, 6, 4, 6)
    model = ci8.compile(net.module(y), device="cpu")
    assert model.report.convs_offloaded == model.report.regions == 2
    np.testing.assert_array_equal(model(*net.arrays), y.value)


@reference_and_mma
@pytest.mark.parametrize("scales", [None, (), (10,), (16,)])
@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_embedding(backend, scales, mode):
    net = Net(any_batch=True)
    reach = 10 if mode == "wrap" else 14
    indices = net.input(net.random.integers(-reach, reach, (2, 7), np.int32))
    if scales is None:
        table = net.constant(net.bytes((10, 16)) / np.float32(64))
    else:
        scale = 2.0 ** net.random.integers(-7, -4, scales)
        table = net.dequantize(net.constant(net.bytes((10, 16))), scale, axis=int(scales == (16,)))
    value = table.value.take(indices.value.astype(int), 0, mode=mode)
    rows = net.term(op.take(table.expr, indices.expr, 0, mode), value)
    weights = net.dequantize(net.constant(net.bytes((16, 8))), 2**-6)
    model, _ = check_exact(backend, net, net.matmul(net.round_trip(rows, 2**-5), weights))
    assert "embedding" in ops_of(model)
