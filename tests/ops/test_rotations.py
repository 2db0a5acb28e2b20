"""A rotary embedding is one kernel, and what only resembles one keeps its meaning."""

import numpy as np
import pytest
from tvm import relax

from support.arena import program_of
from support.net import Net
from support.running import check, check_all_exact, ops_of, reference_and_gpu

TOKENS, HEADS, DEPTH = 7, 2, 16


def heads_of(net, dtype, count=3):
    """Parts of one projection, each [batch, heads, tokens, depth], in which all sums are exact."""
    x = net.input(net.eighths((2, TOKENS, 16), dtype))
    y = net.matmul(x, net.constant(net.eighths((16, count * HEADS * DEPTH), dtype, 2)))
    y = net.transpose(net.reshape(y, TOKENS, count * HEADS, DEPTH), [0, 2, 1, 3])
    return net.split(y, [HEADS * part for part in range(1, count)], 1) if count > 1 else [y]


def negated(net, x):
    return net.term(relax.op.negative(x.expr), -x.value)


def by_halves(net, x):
    first, second = net.split(x, [DEPTH // 2], 3)
    return net.concat([negated(net, second), first], 3)


def by_neighbours(net, x):
    shape = x.value.shape[1:]
    first, second = net.split(net.reshape(x, *shape[:2], DEPTH // 2, 2), [1], 4)
    return net.reshape(net.concat([negated(net, second), first], 4), *shape)


def rotated(net, x, turn, tables, kept=0, swapped=False):
    """The first `kept` tokens stay as they are."""
    before, x = net.split(x, [kept], 2) if kept else (None, x)
    terms = [net.multiply(x, tables[0][kept:]), net.multiply(turn(net, x), tables[1][kept:])]
    y = net.add(*terms[:: -1 if swapped else 1])
    return net.concat([before, y], 2) if kept else y


def tables_for(net):
    return net.eighths((2, TOKENS, DEPTH), "float32", 4)


def scores(net, query, key):
    query, key = (net.cast(x, "float32") for x in (query, key))
    return net.matmul(query, net.transpose(key, [0, 1, 3, 2]))


@reference_and_gpu
@pytest.mark.parametrize(
    ("dtype", "turn", "kept", "swapped"),
    [
        ("float32", by_halves, 0, False),
        ("float32", by_neighbours, 1, True),
        ("float16", by_halves, 2, True),
        ("float16", by_neighbours, 0, False),
        ("float16", by_neighbours, 1, False),
    ],
)
def test_a_rotation_is_one_kernel(backend, dtype, turn, kept, swapped):
    net = Net(any_batch=True)
    tables = tables_for(net)
    query, key = (rotated(net, x, turn, tables, kept, swapped) for x in heads_of(net, dtype)[:2])
    model = check_all_exact(backend, net, scores(net, query, key))
    assert ops_of(model)[-4:] == ["conv", "rearrange", "rearrange", "product"]
    assert model._query("compile_kernels", 2, 90, 1)


@reference_and_gpu
def test_a_rotation_after_a_norm_of_each_head(backend):
    net = Net(any_batch=True)
    tables, gain, parts = tables_for(net), net.floats(DEPTH), []
    for x in heads_of(net, "float32")[:2]:
        unit = x.value / np.sqrt((x.value**2).mean(3, keepdims=True) + 0.1)
        y = net.term(relax.op.nn.rms_norm(x.expr, relax.const(gain), 3, 0.1), unit * gain)
        parts.append(rotated(net, y, by_halves, tables))
    ops = ops_of(check(backend, net, scores(net, *parts), roundings=0))
    assert sorted(ops[ops.index("conv") + 1 : -1]) == ["normalize"] * 2 + ["rearrange"] * 2


@reference_and_gpu
def test_each_float16_rounding_stays(backend):
    net = Net(any_batch=True)
    (x,), tables = heads_of(net, "float16", 1), net.floats((2, TOKENS, DEPTH))
    y = rotated(net, x, by_halves, tables, kept=1)
    check_all_exact(backend, net, net.transpose(y, [0, 2, 1, 3]))


def test_rotations_share_their_tables():
    net = Net(any_batch=True)
    tables = tables_for(net)
    query, key = (rotated(net, x, by_halves, tables) for x in heads_of(net, "float32")[:2])
    (region,) = program_of(net.module(scores(net, query, key)))[1]["regions"]
    assert sum(tensor["storage"] == "constant" for tensor in region["tensors"]) == 2


def shuffled(net, x):
    """By a move that may repeat or drop elements."""
    axis = int(net.random.integers(1, 4))
    size = x.value.shape[axis]
    picks = net.random.choice(size, size, replace=net.random.random() < 0.3)
    return net.term(relax.op.take(x.expr, relax.const(picks), axis), x.value.take(picks, axis))


@pytest.mark.parametrize("seed", range(24))
def test_any_two_moves_of_a_tensor(seed):
    net = Net(seed, any_batch=True)
    random, parts = net.random, heads_of(net, "float32", 2)
    kept = int(random.integers(3))
    before, x = net.split(parts[1], [kept], 2) if kept else (None, parts[1])
    terms = []
    for _ in range(2):
        term = shuffled(net, x) if random.random() < 0.7 else x
        shape = [size if random.random() < 0.7 else 1 for size in x.value.shape[1:]]
        terms.append(net.multiply(term, net.eighths(shape, "float32", 4)))
    y = net.binary(str(random.choice(["add", "subtract", "maximum"])), *terms)
    if kept:
        y = net.concat([shuffled(net, before) if random.random() < 0.5 else before, y], 2)
    others = [one for one in (terms[0], y) if random.random() < 0.2]
    check_all_exact("reference", net, scores(net, y, parts[0]), *others)
