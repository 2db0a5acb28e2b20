"""Random formulas, and random chains of moves over open sizes, against plain numbers and numpy."""

import functools
import math
import operator
import random

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8.graph.ir.decline import Decline
from tvm_cudnn_int8.graph.ir.symbolic import algebra
from tvm_cudnn_int8.graph.ir.symbolic.arrays import arange
from tvm_cudnn_int8.graph.ir.symbolic.expr import atom, evaluate, least, most

H, W = atom("size", "h"), atom("size", "w")
OPERATORS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul)),
    *((op, op) for op in (operator.floordiv, operator.mod) * 2),
    (algebra.minimum, np.minimum),
    (algebra.maximum, np.maximum),
    (algebra.less, lambda a, b: np.less(a, b).astype(int)),
]


def test_formulas_keep_their_values_and_their_bounds():
    chance = random.Random(0)
    h, w, i = np.array([(h, w, i) for h in (1, 2, 7, 12) for w in (1, 3, 8) for i in range(w)]).T
    leaves = {"h": h, "w": w, 0: i}
    for _ in range(150):
        pool = [(H, h), (W, w), (algebra.index(0, W), i)]
        pool += [(n, np.full_like(h, n)) for n in chance.sample(range(-3, 9), 3)]
        for _ in range(6):
            (ours, theirs), (a, x), (b, y) = chance.choice(OPERATORS), *chance.choices(pool, k=2)
            if ours in (operator.floordiv, operator.mod) and not y.all():
                continue
            formula, values = ours(a, b), theirs(x, y)
            assert (evaluate(formula, lambda leaf: leaves[leaf.args[0]]) == values).all(), (a, b)
            assert least(formula) <= values.min() and values.max() <= most(formula), formula
            pool.append((formula, values))


def test_one_size_has_one_formula():
    assert ((H + 1) // 2 + 1) // 2 == (H - 1) // 4 + 1
    assert (algebra.index(0, H) * W + algebra.index(1, W)) // W == algebra.index(0, H)
    assert (least(H % 4), most(H % 4)) == (0, 3)


@pytest.mark.parametrize(
    "use",
    [
        lambda: range(H),
        lambda: H < W,
        lambda: 1 / H,
        lambda: len(arange(H)),
        lambda: np.unique(arange(H)),
    ],
)
def test_asking_for_a_value_declines(use):
    with pytest.raises(Decline):
        use()


class Chain:
    """Each axis after the batch is a list of factors, and each factor a function of (h, w)."""

    def __init__(self, seed, batch):
        self.chance, self.builder = random.Random(seed), relax.BlockBuilder()
        self.sizes = tvm.ir.Var("h", "int64"), tvm.ir.Var("w", "int64")
        self.batch = batch or tvm.ir.Var("n", "int64")
        self.axes = [[lambda h, w: h], [lambda h, w: w], [lambda h, w: 2, lambda h, w: 3]]
        self.steps = []  # each takes an array, h and w

    def shape(self):
        axes = self.axes
        return lambda *sizes: [math.prod(factor(*sizes) for factor in axis) for axis in axes]

    def step(self, call, by_numpy):
        self.x = self.builder.emit(call)
        self.steps.append(by_numpy)

    def resize_axis(self, change):
        """Picks an axis, and gives it another size."""
        axis = self.chance.randrange(len(self.axes))
        old = self.shape()
        self.axes = [*self.axes[:axis], [lambda *s: change(old(*s)[axis])], *self.axes[axis + 1 :]]
        return axis + 1

    def reshape(self):
        factors = [factor for axis in self.axes for factor in axis]
        if self.chance.random() < 0.2:
            self.chance.shuffle(factors)
        cuts = sorted(
            self.chance.sample(range(1, len(factors)), self.chance.randrange(len(factors)))
        )
        self.axes = [factors[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        shape = self.shape()
        call = relax.op.reshape(self.x, [self.batch, *shape(*self.sizes)])
        self.step(call, lambda x, *sizes: x.reshape(len(x), *shape(*sizes)))

    def transpose(self):
        order = self.chance.sample(range(len(self.axes)), len(self.axes))
        self.axes, axes = [self.axes[at] for at in order], [0, *(at + 1 for at in order)]
        self.step(relax.op.permute_dims(self.x, axes), lambda x, *_: x.transpose(axes))

    def flip(self):
        axis = self.chance.randrange(len(self.axes)) + 1
        self.step(relax.op.flip(self.x, axis), lambda x, *_: np.flip(x, axis))

    def pad(self):
        widths = np.zeros((len(self.axes) + 1, 2), int)
        widths[self.resize_axis(lambda size: size + 3)] = 1, 2
        mode, spelling = self.chance.choice([("constant", "constant"), ("edge", "replicate")])
        call = relax.op.nn.pad(self.x, widths.ravel().tolist(), spelling)
        self.step(call, lambda x, *_: np.pad(x, widths, mode))

    def thin(self):
        axis = self.resize_axis(lambda size: (size + 1) // 2)
        call = relax.op.strided_slice(self.x, [axis], [0], [self.x.ty.shape[axis]], [2], True)
        self.step(call, lambda x, *_: x.take(range(0, x.shape[axis], 2), axis))

    def join(self):
        axis, other = self.resize_axis(lambda size: 2 * size), self.chance.choice([0, 1])
        second = self.builder.emit(relax.op.nn.relu(self.x)) if other else self.x
        call = relax.op.concat([self.x, second], axis)
        self.step(call, lambda x, *_: np.concatenate([x, np.maximum(x, 0) if other else x], axis))

    def repeat(self):
        axis = self.resize_axis(lambda size: 2 * size)
        self.step(relax.op.repeat(self.x, 2, axis), lambda x, *_: x.repeat(2, axis))

    def center(self):
        axis = self.chance.randrange(len(self.axes)) + 1
        call = relax.op.subtract(self.x, self.builder.emit(relax.op.mean(self.x, axis, True)))
        self.step(call, lambda x, *_: x - x.mean(axis, keepdims=True))

    def dense(self):
        if isinstance(size := self.shape()(*self.sizes)[-1], int) and size < 100:
            weights = np.random.default_rng(size).normal(0, size**-0.5, (size, size)).astype("f4")
            self.step(relax.op.matmul(self.x, relax.const(weights)), lambda x, *_: x @ weights)

    def module(self):
        self.x = image = relax.Var("x", relax.TensorType([self.batch, *self.sizes, 6], "float32"))
        moves = [self.reshape, self.transpose] * 3
        moves += [self.flip, self.pad, self.thin, self.join, self.repeat, self.center, self.dense]
        with self.builder.function("main", [image]):
            with self.builder.dataflow():
                for move in (self.dense, *self.chance.choices(moves, k=7), self.dense):
                    move()
                result = self.builder.emit_output(self.x)
            self.builder.emit_func_output(result)
        return self.builder.get()


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(30, 180), marks=pytest.mark.slow)])
def test_random_chains_of_moves_are_right_at_every_size(seeds):
    whole = 0
    for seed in seeds:
        chain = Chain(seed, [None, 1, 2][seed % 3])
        model = ci8.compile(chain.module(), device="cpu")
        whole += not model.report.declined
        for sizes in ((5, 3), (1, 4), (6, 6), (2, 1)):
            x = np.random.default_rng(seed).normal(size=(1 if seed % 3 == 1 else 2, *sizes, 6))
            wanted = functools.reduce(lambda x, step, s=sizes: step(x, *s), chain.steps, x)
            np.testing.assert_allclose(model(x), wanted, 1e-4, 1e-4, err_msg=f"{seed} {sizes}")
    assert whole >= 0.8 * len(seeds)
