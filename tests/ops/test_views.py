"""Chains of ops that only move elements, with the batch on any axis, against numpy."""

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import (
    check_all_exact,
    check_exact,
    ops_of,
    reference_and_gpu,
    reference_and_mma,
)
from support.views import (
    count_copies,
    cut,
    every_batch,
    expanded,
    random_chain,
    reshape,
    start,
    take,
)
from tvm_cudnn_int8._reasons import Cause

op = relax.op


@reference_and_mma
@every_batch
def test_any_chain_of_views_is_one_copy(backend, kind):
    net, x = start(kind, seed=len(kind))
    outputs = [random_chain(net, x) for _ in range(30)]
    model = check_all_exact(backend, net, *outputs)
    assert count_copies(model) <= len(outputs)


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
def test_a_convolution_of_folded_frames_stays_in_the_region(kind):
    net, x = start(kind)
    frames = net.round_trip(reshape(net, x, -3, 4, 4, 6), 2**-5)
    y = reshape(net, net.exact_conv(frames, 2, 3), -1, 6, 4, 6)
    model = ci8.compile(net.module(y), device="cpu")
    assert (model.report.convs_offloaded, model.report.regions) == (2, 1)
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


def image_numbers(net):
    count = len(net.arrays[0])
    numbers = net.term(
        op.arange(0, count if net.batch is None else net.batch, 1, "int32"), np.arange(count)
    )
    return reshape(net, numbers, -1, 1)


def flat_take(net, x, indices):
    flat = reshape(net, x, -x.value[0].size)
    value = flat.value.take(indices.value.astype(int), mode="wrap")
    return net.term(op.take(flat.expr, indices.expr, 0, "wrap"), value)


def indices_from(net, numbers, stride=288):
    return net.add(net.multiply(numbers, stride), net.constant(np.array([[7, 287, 0, 7]])))


@reference_and_mma
@every_batch
def test_each_image_picks_its_own_elements_by_flat_indices(backend, kind):
    net, x = start(kind)
    check_exact(backend, net, flat_take(net, x, indices_from(net, image_numbers(net))))


@pytest.mark.parametrize(
    "indices",
    [
        lambda net, numbers: indices_from(net, numbers, 100),
        lambda net, numbers: indices_from(net, numbers, 0),
        lambda net, numbers: indices_from(net, numbers, -288),
        # Images 0 and 1 find their own elements.
        lambda net, numbers: indices_from(net, net.multiply(numbers, numbers)),
        lambda net, numbers: indices_from(net, net.clip(numbers, 0, 1)),
    ],
)
@pytest.mark.parametrize("kind", ["open", "fixed"])
def test_indices_into_other_images_are_left_to_tvm(indices, kind):
    net, x = start(kind)
    y = flat_take(net, x, indices(net, image_numbers(net)))
    model = ci8.compile(net.module(y), device="cpu")
    assert "take" in [node.op for node in model.report.declined]
    np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_a_constant_that_counts_the_images_is_not_taken_for_one_image():
    net, x = start("open")
    y = net.add(reshape(net, x, -1, 288), net.cast(net.clip(image_numbers(net), 1, 9), "float32"))
    np.testing.assert_array_equal(ci8.compile(net.module(y), device="cpu")(*net.arrays), y.value)


@every_batch
def test_positions_that_are_summed_for_each_image_are_constants(kind):
    net, x = start(kind)
    ones = expanded(net, np.ones((1, 1, 4, 6), np.float32))
    check_exact(
        "reference", net, net.add(x, net.term(op.cumsum(ones.expr, 3), ones.value.cumsum(3)))
    )


@reference_and_gpu
def test_token_ids_and_masks_move_like_any_tensor(backend):
    net = Net(any_batch=True)
    ids, mask = net.input(net.random.integers(0, 10, (2, 5))), net.input(net.bytes((2, 5)) > 0)
    ids = net.concat([expanded(net, np.array([[9]])), ids], 1)
    mask = net.concat([expanded(net, np.array([[True]])), mask], 1)
    looked_up = [
        net.term(op.take(relax.const(table), ids.expr, 0), table.take(ids.value.astype(int), 0))
        for table in (net.bytes((10, 16)) / np.float32(64), net.bytes((10, 1)) > 0)
    ]
    rows = net.multiply(looked_up[0], net.cast(looked_up[1], "float32"))
    rows = net.multiply(rows, net.cast(reshape(net, mask, -1, 6, 1), "float32"))
    y = net.matmul(rows, net.constant(net.bytes((16, 4)) / np.float32(64)))
    check_all_exact(backend, net, y, cut(net, ids, 1, 0, 6, 2), net.concat([mask, mask], 1))
