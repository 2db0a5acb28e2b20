"""Ops that move elements, for a `Net` whose batch may lie on any axis."""

import math

import numpy as np
import pytest
from tvm import relax

from support.net import Net, Term
from support.running import ops_of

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
    constant = Term(relax.const(array, str(array.dtype)), array.astype(np.float64))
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


def count_copies(model):
    """Without the one that brings the input into the arena."""
    return sum(name in COPIES for name in ops_of(model)) - 1
