"""The layers that read through views, against numpy."""

import numpy as np
import pytest

from support.programs import Layers, places_in
from support.running import reference_and_gpu
from tvm_cudnn_int8.graph.ir.layers import Embedding, Rearrange
from tvm_cudnn_int8.graph.ir.steps import Affine
from tvm_cudnn_int8.graph.ir.tensors import Tensor
from tvm_cudnn_int8.graph.ir.views import view_of

RANDOM = np.random.default_rng(0)
# Each takes an image of [64 pixels, 48 channels] and a value for what lies outside it.
MOVES = {
    "windows": lambda x, _: x.reshape(2, 4, 2, 4, 48).transpose(0, 2, 1, 3, 4).reshape(64, 48),
    "roll": lambda x, _: np.roll(x.reshape(8, 8, 48), (3, -2), (0, 1)).reshape(64, 48),
    "transpose": lambda x, _: x.T,
    "shuffle": lambda x, _: x.reshape(64, 2, 24).transpose(0, 2, 1).reshape(64, 48),
    "heads": lambda x, _: x.reshape(64, 4, 12).transpose(1, 0, 2).reshape(256, 12),
    "flip": lambda x, _: x[::-3, 40:5:-1],
    "ragged": lambda x, _: x[:63, :35].reshape(49, 45),
    "broadcast": lambda x, _: np.broadcast_to(x[:, None, 8:32], (64, 3, 24)).reshape(192, 24),
    "pad": lambda x, fill: np.pad(x, [(2, 1), (16, 8)], constant_values=fill),
    "scramble": lambda x, _: np.random.default_rng(1).permutation(x.ravel()).reshape(96, 32),
}


def moved_layers(dtype):
    layers, x = Layers(), RANDOM.integers(-100, 100, (3, 64, 48)).astype(dtype)
    source = layers.input(x)
    for move in MOVES.values():
        places = move(places_in(source), -1)
        op = Rearrange((view_of(source, places.ravel()),), 7)
        layers.output(layers.add(op, Tensor(dtype, 1, *places.shape)))
    return layers, [np.stack([move(image, 7) for image in x]) for move in MOVES.values()]


def joined_layers():
    """A constant row, two tensors side by side, and an embedding of the same rows."""
    layers, token = Layers(), RANDOM.normal(size=(1, 32)).astype("f2")
    a, b = (RANDOM.normal(size=(2, 5, channels)).astype("f2") for channels in (20, 12))
    parts = layers.constant(token), layers.input(a), layers.input(b)
    pads = [(0, 5), (0, 0)], [(1, 0), (0, 12)], [(1, 0), (20, 0)]
    views = [
        view_of(part, np.pad(places_in(part), pad, constant_values=-1).ravel())
        for part, pad in zip(parts, pads, strict=True)
    ]
    layers.output(layers.add(Rearrange(tuple(views)), Tensor("float32", 1, 6, 32), [Affine(2)]))
    joined = np.concatenate([np.stack([token] * 2), np.concatenate([a, b], 2)], 1)

    rows = RANDOM.normal(size=(9, 24)).astype("f4")
    ids = np.array([[[0, 8, -1, 9]], [[-9, -10, 3, 3]]], np.int32)
    indices, table = layers.input(ids), layers.constant(rows)
    op = Embedding((view_of(indices, places_in(indices).ravel()), view_of(table, places_in(table))))
    layers.output(layers.add(op, Tensor("float32", 1, 4, 24)))
    picked = np.where(((ids >= -9) & (ids < 9))[:, 0, :, None], rows[ids[:, 0] % 9], np.nan)
    return layers, [2 * joined.astype("f4"), picked]


@reference_and_gpu
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_any_move_is_one_copy(backend, dtype):
    layers, expected = moved_layers(dtype)
    for name, result, wanted in zip(MOVES, layers.run(backend), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, name)


@reference_and_gpu
def test_parts_and_embeddings(backend):
    layers, expected = joined_layers()
    np.testing.assert_equal(layers.run(backend), expected)


def test_kernels_compile():
    assert "rearrange" in {kernel["tactic"] for kernel in joined_layers()[0].compile_kernels(75)}


def test_regular_moves_need_no_table():
    tensor = Tensor("int8", 8, 8, 48)
    for name in ("windows", "transpose", "shuffle", "heads", "flip", "broadcast"):
        (modes,) = view_of(tensor, MOVES[name](places_in(tensor), -1).ravel()).axes
        assert not any(np.ndim(mode.pixel) for mode in modes), name


def test_axes_that_do_not_add_up_have_no_view():
    tensor = Tensor("int8", 1, 100, 3)
    assert view_of(tensor, places_in(tensor).reshape(3, 100)) is None
    assert view_of(tensor, places_in(tensor).T).shape == (3, 100)
