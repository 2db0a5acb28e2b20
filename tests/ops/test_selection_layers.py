"""The layers that list indices, against numpy and onnxruntime."""

import numpy as np
import pytest

from support.programs import Layers, places_in
from support.running import reference_and_gpu
from support.texts import by_onnxruntime, parse
from tvm_cudnn_int8.graph.ir.layers import Find, Suppress, TopK
from tvm_cudnn_int8.graph.ir.steps import Affine
from tvm_cudnn_int8.graph.ir.tensors import Tensor
from tvm_cudnn_int8.graph.ir.views import view_of


def whole(layers, array):
    tensor = layers.input(array)
    return view_of(tensor, places_in(tensor))


def ranked_layers():
    random, layers, expected = np.random.default_rng(0), Layers(), []
    awkward = random.choice([0.0, -0.0, np.inf, -np.inf, 1e-42, 3e38, 1], (2, 2, 700))
    cases = [
        (random.normal(size=(2, 200, 8)).astype("f4"), 2, True),
        (random.normal(size=(2, 150, 600)).astype("f2"), 70, False),
        (random.normal(size=(2, 1, 9100)).astype("f4"), 100, True),
        (random.normal(size=(2, 1, 5000)).astype("f4"), 5000, False),
        (np.ones((2, 1, 24000), "f4"), 1500, True),
        (random.integers(-128, 128, (2, 3, 3000)).astype("i1"), 300, True),
        (random.integers(2**30, 2**30 + 50, (2, 1, 300)).astype("i4") * [[[1]], [[-1]]], 9, True),
        (awkward.astype("f4"), 500, False),
        (np.ones((2, 1, 1), "f4"), 1, True),
    ]
    for x, count, largest in cases:
        x = x.astype("i4") if x.dtype == "i8" else x
        op = TopK((whole(layers, x),), largest)
        layers.output(layers.add(op, Tensor("int32", 1, x.shape[1], count)))
        keys = x.astype("f8") * (-1 if largest else 1)
        expected.append(np.argsort(keys, kind="stable")[..., :count])
    return layers, expected


@reference_and_gpu
def test_top_k_takes_the_first_of_equals(backend):
    layers, expected = ranked_layers()
    np.testing.assert_equal(layers.run(backend), expected)


@reference_and_gpu
def test_a_nan_is_the_largest_and_steps_follow(backend):
    layers, x = Layers(), np.float32([[[1, np.nan, np.inf, -np.nan, -5]]])
    for largest in True, False:
        op = TopK((whole(layers, x),), largest)
        layers.output(layers.add(op, Tensor("float32", 1, 1, 5), [Affine(0.5, 1)]))
    orders = np.float32([[[[1, 3, 2, 0, 4]]], [[[4, 0, 2, 1, 3]]]])
    np.testing.assert_equal(layers.run(backend), orders / 2 + 1)


def listed(indices, room):
    return [*indices, *[0] * (room - len(indices)), len(indices)]


def found_layers():
    random, layers, expected = np.random.default_rng(0), Layers(), []
    for lines, length, dtype in (1, 1, "u1"), (300, 70, "f4"), (1, 8400, "i1"), (2, 30001, "i4"):
        shares = np.array([0, 0.02, 0.5, 1]).reshape(4, 1, 1)
        x = (random.random((4, lines, length)) < shares).astype(dtype)
        layers.output(layers.add(Find((whole(layers, x),)), Tensor("int32", 1, lines, length + 1)))
        expected.append(np.array([[listed(*line.nonzero(), length) for line in one] for one in x]))
    return layers, expected


@reference_and_gpu
def test_find(backend):
    layers, expected = found_layers()
    np.testing.assert_equal(layers.run(backend), expected)


def kept_by_onnxruntime(boxes, scores, room, centered, overlap, least):
    limits = f"int64[1] most = {{{room}}}, float[1] overlap = {{{overlap}}}"
    limits += "" if least is None else f", float[1] least = {{{least}}}"
    operands = "b, s, most, overlap" + ", least" * (least is not None)
    body = f"y = NonMaxSuppression<center_point_box={int(centered)}>({operands})"
    model = parse(17, "float[1,n,4] b, float[1,c,n] s", body, limits)
    (rows,) = by_onnxruntime(model, {"b": boxes[None], "s": scores[None]})
    return [listed(rows[rows[:, 1] == kind, 2], room) for kind in range(len(scores))]


def suppressed_layers():
    """On a grid of whole numbers, many overlaps are exactly at the limit and many scores tie."""
    random, layers, expected = np.random.default_rng(0), Layers(), []
    cases = [  # boxes, classes, room, the side of the picture, centered, overlap, least score
        (8400, 1, 300, 640, False, 0.7, None),
        (8400, 1, 500, 12, False, 0.125, None),
        (3000, 2, 3000, 300, True, 0.5, 0.25),
        (90, 80, 7, 30, False, 0.5, 0.5),
        (20, 1, 33, 20, False, 0.0, -1.0),
    ]
    for length, classes, room, side, centered, overlap, least in cases:
        corners = random.integers(0, side, (4, length, 2))
        sizes = random.integers(0 if centered else -6, 25, (4, length, 2))
        boxes = np.concatenate([corners, sizes + corners * (not centered)], 2).astype("f4")
        scores = (random.integers(-40, 200, (4, classes, length)) / 256).astype("f4")
        boxes[0] *= random.uniform(0.9, 1.1, boxes[0].shape)
        counts = np.int32([length, length, length // 9, 0] if least is None else [length] * 4)
        views = [whole(layers, scores), whole(layers, boxes)]
        if least is None:
            real = layers.input(counts.reshape(4, 1, 1))
            views.append(view_of(real, places_in(real).ravel()))
        else:
            scores[3] = least
        op = Suppress(tuple(views), centered, overlap, least)
        layers.output(layers.add(op, Tensor("int32", 1, classes, room + 1)))
        images = zip(boxes, scores, counts, strict=True)
        settings = room, centered, overlap, least
        expected.append([kept_by_onnxruntime(b[:n], s[:, :n], *settings) for b, s, n in images])
    return layers, list(map(np.array, expected))


@reference_and_gpu
def test_suppression_matches_onnxruntime(backend):
    layers, expected = suppressed_layers()
    assert expected[0][0, 0, -1] == 300 and expected[2][0, 0, -1] > 1024
    np.testing.assert_equal(layers.run(backend), expected)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [61, 90])
def test_kernels_compile(architecture):
    for make in ranked_layers, found_layers, suppressed_layers:
        kernels = make()[0].compile_kernels(architecture)
        assert "select" in {kernel["tactic"] for kernel in kernels}
