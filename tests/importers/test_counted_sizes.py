"""Sizes that depend on the data stay on the device, and results are onnxruntime's."""

import warnings

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.texts import assert_gives, by_onnxruntime, parse

CONSTANTS = """float limit = {0.5}, float[1] overlap = {0.25}, int64 zero = {0}, int64 one = {1},
    int64 two = {2}, int64 last = {-1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2},
    int64[1] at5 = {5}, int64[1] rest = {-1}, int64[1] end = {9223372036854775807}"""
MASKED = """high = Greater(s, limit)  where = NonZero(high)  at = Transpose(where)
    rows = GatherND(x, at)  sure = GatherND(s, at)  n = Shape(sure)"""
LIST = "float[40,4] x, float[40] s"
BOXES = "float[{0},{2},4] x, float[{0},{1},{2}] s"
SUPPRESSED = "kept = NonMaxSuppression(x, s, at5, overlap, limit)"
TO_FIVE = """first = Slice(z, at0, at5)  have = Shape<end=1>(first)  lack = Sub(at5, have)
    pads = Concat<axis=0>(at0, at0, lack, at0)  y = Pad(first, pads, limit)"""

# The results have fixed sizes, so the host reads no count.
FIXED = {
    "padded": (LIST, f"{MASKED} z = Mul(rows, rows) {TO_FIVE}"),
    "sum": (LIST, f"{MASKED} y = ReduceSum(rows, at0)"),
    "extremes": (
        LIST,
        f"{MASKED} m = Neg(rows) a = ReduceMax(m) b = ReduceMin(rows) y = Sub(a, b)",
    ),
    "count": (LIST, f"{MASKED} c = Cast<to=1>(n) y = Add(x, c)"),
    "compress": (LIST, f"high = Greater(s, limit) z = Compress<axis=0>(x, high) {TO_FIVE}"),
    "best": (LIST, f"{MASKED} k = Min(n, at5) v, i = TopK(sure, k) z = Gather(rows, i) {TO_FIVE}"),
    "joined": (
        LIST,
        f"{MASKED} few = Slice(rows, at1, at2) z = Concat<axis=0>(few, rows, x) {TO_FIVE}",
    ),
    "masked twice": (
        LIST,
        f"""{MASKED} c = Gather<axis=1>(rows, one)  big = Greater(c, limit)  b = NonZero(big)
        bt = Transpose(b)  z = GatherND(rows, bt) {TO_FIVE}""",
    ),
    "scattered": (LIST, f"{MASKED} m = Neg(rows) y = ScatterND(x, at, m)"),
    "assigned": (
        LIST,
        f"""{MASKED} c = Squeeze(n)  r = Range(zero, c, one)  i = Unsqueeze(r, at1)
        y = ScatterND(x, i, rows)""",
    ),
    "filled": (
        LIST,
        f"""{MASKED} size = Shape(rows)  ones = ConstantOfShape<value=float[1] {{1}}>(size)
        a, b = Split<axis=1, num_outputs=2>(rows)  p = Softmax(b)
        z = Concat<axis=1>(ones, a, p) {TO_FIVE}""",
    ),
    "coordinates": (
        "float[1,7,3,5] x",
        f"high = Greater(x, limit) w = NonZero(high) t = Transpose(w) z = Cast<to=1>(t) {TO_FIVE}",
    ),
    "one class": (
        BOXES.format(1, 1, 60),
        f"{SUPPRESSED} z = Cast<to=1>(kept) {TO_FIVE}",
    ),
    "first rows of many classes": (
        BOXES.format(2, 3, 60),
        f"kept = NonMaxSuppression(x, s, end, overlap, limit) z = Cast<to=1>(kept) {TO_FIVE}",
    ),
    "regions": (
        LIST,
        f"""{MASKED} shape = Concat<axis=0>(at1, at2, rest, at5)  image = Reshape(x, shape)
        zeros = ConstantOfShape<value=int64[1] {{0}}>(n)
        pooled = RoiAlign<output_height=2, spatial_scale=4.0,
            coordinate_transformation_mode="output_half_pixel">(image, rows, zeros)
        z = Flatten(pooled) {TO_FIVE}""",
    ),
}
# The host reads one count, to size the result.
COUNTED = {
    "rows": (LIST, f"{MASKED} y = Exp(rows)"),
    "from the end": (
        LIST,
        f"""{MASKED} i = Slice(where, at0, at1, at1)  j = Mul(i, zero)  k = Add(j, last)
        y = Gather(rows, k)""",
    ),
    "columns": (LIST, f"{MASKED} t = Transpose(x) y = Gather<axis=1>(t, where)"),
    "no rule": (LIST, f"{MASKED} t = Transpose(rows) y = MatMul(rows, t)"),
    "classes": (BOXES.format(1, 3, 60), f"{SUPPRESSED} y = Identity(kept)"),
    "any batch": (
        BOXES.format("n", 3, 60),
        f"""{SUPPRESSED} image = Slice(kept, at0, at1, at1)  box = Slice(kept, at2, end, at1)
        at = Concat<axis=1>(image, box)  y = GatherND(x, at)""",
    ),
    "any length": (BOXES.format(1, 2, "t"), f"{SUPPRESSED} y = Identity(kept)"),
    "mask of any length": (
        "float[1,t,4] x, float[1,t] s",
        "high = Greater(s, limit) w = NonZero(high) at = Transpose(w) y = GatherND(x, at)",
    ),
    "mask of any batch": (
        "float[n,9,4] x, float[n,9] s",
        "high = Greater(s, limit) w = NonZero(high) at = Transpose(w) y = GatherND(x, at)",
    ),
}


def feeds_for(model):
    """With some scores over the limit, few, none and all. Many tie."""
    random = np.random.default_rng(0)
    for open_size, low, high in (3, 0, 16), (1, -40, 11), (2, 0, 8), (37, 9, 16), (0, 9, 16):
        shapes = {
            one.name: [dim.dim_value or open_size for dim in one.type.tensor_type.shape.dim]
            for one in model.graph.input
        }
        if any(shape[0] == 0 for shape in shapes.values()):
            continue
        *others, scores = shapes
        feeds = {name: random.random(shapes[name], "f4") for name in others}
        yield feeds | {scores: np.float32(random.integers(low, high, shapes[scores]) / 16)}


def compiled_quietly(model, device):
    """A warning would name an op that runs on the host."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return ci8.compile(model, device=device)


def counts_read(compiled):
    return compiled._module["as_text"]().count("tensor_to_shape")


@pytest.mark.parametrize("name", [*FIXED, *COUNTED])
def test_matches_onnxruntime(name, device):
    model = parse(18, *(FIXED | COUNTED)[name], CONSTANTS)
    compiled = compiled_quietly(model, device)
    assert (counts_read(compiled) > 0) == (name in COUNTED)
    assert not [one for one in compiled.report.declined if "ci8_non" in one.op]
    for feeds in feeds_for(model):
        assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


def test_each_turn_of_an_unrolled_loop_gets_its_own_count():
    turn = """x{0} = Gather(x, {0})  h{0} = Greater(x{0}, limit)  k{0} = Compress(x{0}, h{0})
        n{0} = Shape(k{0})  f{0} = Cast<to=1>(n{0})  d{0} = Div(k{0}, f{0})
        m{0} = ReduceSum(d{0})"""
    body = turn.format("zero") + turn.format("one") + " y = Concat<axis=0>(mzero, mone)"
    model = parse(18, "float[2,30] x", body, CONSTANTS)
    compiled, feeds = (
        compiled_quietly(model, "cpu"),
        {"x": np.arange(60, dtype="f4").reshape(2, 30) / 40},
    )
    assert not counts_read(compiled)
    assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


def test_a_large_limit_holds_at_any_length():
    body, most = "y = NonMaxSuppression(x, s, most, overlap)", "int64[1] most = {4100}"
    model = parse(18, BOXES.format(1, 1, "t"), body, f"{CONSTANTS}, {most}")
    apart = np.arange(4200, dtype="f4")[None, :, None] + np.float32([0, 0, 1, 1])
    feeds = {"x": apart, "s": np.ones((1, 1, 4200), "f4")}
    assert_gives(compiled_quietly(model, "cpu"), feeds, by_onnxruntime(model, feeds))


def test_the_callers_int64_keeps_its_bits():
    model = parse(18, "int64[1,6] x", "w = NonZero(x) at = Transpose(w) y = GatherND(x, at)")
    ids = np.array([[0, 2**40, 3, 0, -(2**50), 2**32]])
    np.testing.assert_array_equal(ci8.compile(model, device="cpu")(ids), ids[ids != 0])


@pytest.mark.parametrize(
    "settings",
    [
        "spatial_scale=0.25",
        'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"',
        'mode="max", sampling_ratio=3, spatial_scale=0.5',
    ],
)
def test_roi_align(settings, device):
    body = f"y = RoiAlign<output_height=3, output_width=2, {settings}>(x, boxes, images)"
    model = parse(17, "float[2,5,12,9] x, float[r,4] boxes, int64[r] images", body)
    compiled, random = compiled_quietly(model, device), np.random.default_rng(0)
    for count in 200, 0:
        corners = random.uniform(-8, 30, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(0, 30, (count, 2))]).astype("f4")
        x = random.normal(size=(2, 5, 12, 9)).astype("f4")
        feeds = {"x": x, "boxes": boxes, "images": random.integers(0, 2, count)}
        assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


def predictions(images, anchors, sure_share, seed=0):
    """Whole corners and few scores, so that much ties."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 200, (images, 2, anchors))
    boxes = np.concatenate([corners, corners + random.integers(1, 80, corners.shape)], 1)
    scores = random.integers(65, 256, (images, 3, anchors)) / 256
    scores *= random.random((images, 1, anchors)) < sure_share
    return np.concatenate([boxes, scores], 1).astype("f4")


@pytest.mark.parametrize(
    "images, stacks, open_axes",
    [(1, False, {}), (3, False, {}), (2, True, {}), (1, False, {2: "t"})],
)
def test_a_one_stage_detector_is_one_region(images, stacks, open_axes, device):
    detectors = pytest.importorskip("support.detectors")
    module = detectors.OneStage(300, stacks)
    model = detectors.exported(module, [predictions(images, 8400, 0.01)], open_axes)
    compiled = compiled_quietly(model, device)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    found = []
    for share in 0, 0.01, 1:
        feeds = {"x0": predictions(images, 5040 if open_axes else 8400, share, seed=1)}
        (expected,) = by_onnxruntime(model, feeds)
        np.testing.assert_array_equal(compiled(**feeds), expected)
        found.append((expected[-1, :, 4] > 0).sum())
    assert 0 == found[0] < found[1] < found[2] == 300


def test_the_best_pairs_of_a_set_prediction_are_one_region(device):
    detectors, random = pytest.importorskip("support.detectors"), np.random.default_rng(0)
    feeds = {
        "x0": np.float32(random.integers(-200, 200, (3, 300, 64)) / 32),
        "x1": random.random((3, 300, 4), "f4"),
    }
    model = detectors.exported(detectors.SetPrediction(), list(feeds.values()), {0: "batch"})
    compiled = compiled_quietly(model, device)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    assert_gives(compiled, feeds, by_onnxruntime(model, feeds))
