"""What text and vision transformers do besides their layers stays in the region, at any batch."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import tvm_cudnn_int8 as ci8
from support.running import compile_for, ops_of, reference_and_gpu
from support.texts import assert_gives, by_onnxruntime, parse

# y is [batch, 4, 5, 6], e is [batch, 5, 6], and ids is [batch, 5], from -5 to 4.
HEAD = """c = Conv(x, w)  q = QuantizeLinear(c, scale)  y = DequantizeLinear(q, scale)
wrapped = Gather(table, ids)  e = MatMul(wrapped, matrix)
n = Shape<end=1>(x)  count = Squeeze(n)  images = Range(zero, count, one) """
GRID = "g = Conv(x, pair) h = Mul(g, small) grid = Transpose<perm=[0,2,3,1]>(h) z = GridSample"
ALL_OF_Y = """size = Concat<axis=0>(n, two, single)  u = Unsqueeze(images, inner)
i = Expand(u, size)  j = Expand(planes, size)  places = Concat<axis=2>(i, j)
new = Slice(c, ones, threes, ones) """
HEADS = "s = Reshape(y, heads) {} whole = Concat<axis=0>(n, last) z = Reshape(t, whole)"
ONES = "shape = Concat<axis=0>(n, five) mask = ConstantOfShape<value=float[1] {1}>(shape) "
TIMES_E = "f = Cast<to=1>(i)  u = Unsqueeze(f, last)  z = Mul(e, u)"
FORMS = {
    "the last token, by TorchScript": """k = Cast<to=6>(ids)  a = ArgMax<axis=1,keepdims=0>(k)
        f = Flatten<axis=2>(e)  m = Mul(images, five)  i = Add(a, m)  z = Gather(f, i)""",
    "a token, by dynamo": """a = ReduceMin<axes=[1]>(ids)  u = Unsqueeze(images, last)
        i = Concat<axis=1>(u, a)  z = GatherND(e, i)""",
    "pixels of each image": """u = Unsqueeze(images, inner)  k = Unsqueeze(ids, last)  s = Shape(k)
        i = Expand(u, s)  h = Max(k, minus)  l = Min(h, three)
        all = Concat<axis=2>(i, l, k)  z = GatherND(y, all)""",
    "tokens by index": """u = Unsqueeze(ids, last)  s = Shape(e)  i = Expand(u, s)
        z = GatherElements<axis=1>(e, i)""",
    "elements by index": "u = Unsqueeze(ids, last)  z = GatherElements<axis=2>(e, u)",
    "bytes by index": """u = Unsqueeze(ids, inner)  z = GatherElements<axis=3>(y, u)""",
    "relative positions": """s = Concat<axis=0>(n, relative)  i = Expand(offsets, s)
        z = GatherElements<axis=-1>(y, i)""",
    "token types": """s = Concat<axis=0>(n, five)  types = Expand(kinds, s)
        i = GatherElements<axis=1>(types, ids)  r = Gather(table, i)  z = Add(e, r)""",
    "positions from a mask": """b = Greater(ids, zero)  m = Cast<to=6>(b)  i = CumSum(m, one)
        r = Gather(table, i)  z = Add(e, r)""",
    "a running sum of int64": "a = Sub(ids, three)  i = CumSum(a, one) " + TIMES_E,
    "a running sum of floats": "z = CumSum(y, three)",
    "lengths": "i = ReduceSum(ids, last) " + TIMES_E,
    "assigned planes": ALL_OF_Y + "z = ScatterND(y, places, new)",
    "planes among zeros": ALL_OF_Y
    + "s = Shape(y)  blank = ConstantOfShape(s)  z = ScatterND(blank, places, new)",
    "cleared planes": ALL_OF_Y
    + "s = Shape(new)  blank = ConstantOfShape(s)  z = ScatterND(y, places, blank)",
    "assigned planes, by dynamo": """t = Transpose<perm=[1,0,2,3]>(y)
        new = Slice(t, ones, threes)  m = Neg(new)  s = ScatterND(t, planes, m)
        z = Transpose<perm=[1,0,2,3]>(s)""",
    "fold": """s = Reshape(y, columns)
        z = Col2Im<strides=[2,1], pads=[1,0,0,0], dilations=[1,2]>(s, image, block)""",
    "pooled heads": HEADS.format("t = MaxPool<kernel_shape=[2,3], pads=[1,1,0,1]>(s)"),
    "convolved heads": HEADS.format("t = Conv<group=2, pads=[1,1,1,1], strides=[2,2]>(s, depth)"),
    "patches of frames": HEADS.format("t = Conv<strides=[5,2]>(s, patch)"),
    "a permutation by letters": 'z = Einsum<equation="bijn->bnij">(y)',
    "cubic": 'z = Resize<mode="cubic">(y, , , larger)',
    "cubic, smaller": """z = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5,
        coordinate_transformation_mode="align_corners">(y, , , smaller)""",
    "trilinear": 'u = Unsqueeze(y, ones)  z = Resize<mode="linear">(u, , , volume)',
    "grid": GRID + "(y, grid)",
    "grid, border": GRID + '<padding_mode="border", align_corners=1>(y, grid)',
    "grid, reflection": GRID + '<padding_mode="reflection">(y, grid)',
    "grid, nearest": GRID + '<mode="nearest">(y, grid)',
    "grid, the same for all images": """s = Concat<axis=0>(n, ones, ones, ones)
        e2 = Expand(spots, s)
        z = GridSample(y, e2)""",
    "grid, over a constant": "s = Concat<axis=0>(n, ones, ones, ones)  e2 = Expand(positions, s) "
    + GRID
    + "(e2, grid)",
    "triangles": "a = Trilu(y, one)  b = Trilu<upper=0>(y, minus)  z = Sub(a, b)",
    "a triangle of truths": "p = Greater(e, small)  t = Trilu<upper=0>(p)  z = Where(t, e, small)",
    "a triangle for all images": """s = Shape(e)  a = Expand(sines, s)  t = Trilu(a)
        z = Mul(e, t)""",
    "rotary": """a = Slice(e, zeros, threes, last)  b = Slice(e, threes, end, last)  m = Neg(b)
        t = Concat<axis=-1>(m, a)  z = Mul(t, sines)""",
    "rotary, in pairs": """a = Slice(e, zeros, end, last, two)  b = Slice(e, ones, end, last, two)
        m = Neg(b)  u = Unsqueeze(m, last)  v = Unsqueeze(a, last)  t = Concat<axis=-1>(u, v)
        s = Shape(e)  r = Reshape(t, s)  z = Mul(r, sines)""",
    "queries that are alike for all images": """s = Shape(e)  a = Expand(sines, s)
        b = MatMul(a, matrix)  l = LayerNormalization(b, gain, gain)  t = Transpose<perm=[0,2,1]>(l)
        p = MatMul(l, t)  o = Softmax(p)  v = MatMul(o, a)  m = ReduceMean<axes=[1]>(v)
        g = Sigmoid(m)  z = Mul(e, g)""",
    "a mask of ones": ONES
    + """u = Unsqueeze(mask, corner)  s = Concat<axis=0>(ones, n, ones, six)
        r = Resize(u, , , s)  k = Squeeze(r, zeros)  p = CumSum(k, two)  g = Gather(p, images)
        z = Add(e, g)""",
    "resized positions": """r = Resize<mode="cubic">(positions, , , plane)  z = Add(y, r)""",
}
INTEGERS = {
    **{"zero": 0, "one": 1, "three": 3, "minus": -4, "end": [99]},
    **{"zeros": [0], "ones": [1], "two": [2], "threes": [3], "five": [5], "six": [6]},
    **{"single": [1], "last": [-1], "inner": [1, 2], "corner": [0, 2]},
    "planes": [[3], [0]],
    "relative": [4, 5, 5],
    "offsets": np.subtract.outer(range(5), range(5)),
    "kinds": [[0, 2, 1, 1, 4]],
    "columns": [-1, 12, 10],
    "image": [3, 9],
    "block": [2, 3],
    "heads": [-1, 2, 5, 6],
    "larger": [1, 4, 9, 13],
    "smaller": [1, 4, 4, 3],
    "volume": [1, 1, 6, 7, 4],
    "plane": [1, 4, 5, 6],
}
FLOATS = {
    **{"w": (4, 4, 1, 1), "pair": (2, 4, 1, 1), "depth": (2, 1, 3, 3), "positions": (1, 4, 3, 3)},
    **{"table": (6, 6), "matrix": (6, 6), "sines": (5, 6), "gain": (6,), "patch": (3, 2, 5, 3)},
    "spots": (1, 3, 7, 2),
}


def source_of(body, batch):
    inputs = f"float[{batch},4,5,6] x, int64[{batch},5] ids"
    model = parse(17 + ("Col2Im" in body), inputs, HEAD + body, outputs="z")
    random = np.random.default_rng(0)
    arrays = {
        name: random.integers(-9, 9, shape).astype("f4") / 8 for name, shape in FLOATS.items()
    }
    arrays |= {"scale": np.float32(1 / 16), "small": np.float32(0.3137)}
    arrays |= {name: np.array(values) for name, values in INTEGERS.items()}
    model.graph.initializer.extend(from_array(array, name) for name, array in arrays.items())
    return model


def feeds_for(batch):
    random = np.random.default_rng(1)
    x = random.integers(-9, 9, (batch, 4, 5, 6)).astype("f4") / 4
    return {"x": x, "ids": random.integers(-5, 5, (batch, 5))}


def check(backend, body, batch):
    source, feeds = source_of(body, batch), feeds_for(3 if batch == "batch" else batch)
    if "Resize" in body and batch != 1:  # onnxruntime takes the batch in `sizes` as it stands
        each = (dict(zip(feeds, one, strict=True)) for one in zip(*feeds.values(), strict=True))
        alone = source_of(body, 1)
        parts = [by_onnxruntime(alone, {k: v[None] for k, v in one.items()}) for one in each]
        expected = list(map(np.concatenate, zip(*parts, strict=True)))
    else:
        expected = by_onnxruntime(source, feeds)
    model = compile_for(backend, source)
    assert (model.report.regions, model.report.declined) == (1, ())
    assert_gives(model, feeds, expected)
    return model


@reference_and_gpu
@pytest.mark.parametrize("form", FORMS)
def test_form_is_offloaded(backend, form):
    check(backend, FORMS[form], "batch")


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_form_is_offloaded_at_a_fixed_batch(form, batch):
    check("reference", FORMS[form], batch)


@pytest.mark.parametrize("form", ["rotary", "rotary, in pairs"])
def test_a_rotation_is_one_layer_at_most(form):
    ops = ops_of(check("reference", FORMS[form], "batch"))
    assert len(ops[ops.index("conv") + 1 :]) <= 1


@pytest.mark.parametrize(
    "body",
    [
        "f = Flatten<axis=2>(e)  m = Mul(images, five)  a = ReduceMin<axes=[1], keepdims=0>(ids)"
        " i = Add(a, m)  z = Gather(f, i)",
        "a = Sub(count, images)  b = Sub(a, one)  u = Unsqueeze(b, last)  z = ScatterND(y, u, c)",
        "f = Flatten(y)  z = Trilu(f)",
    ],
    ids=["rows of the image before", "images in reverse", "a triangle of images"],
)
def test_what_crosses_images_is_left_to_tvm(body):
    source, feeds = source_of(body, "batch"), feeds_for(3)
    model = ci8.compile(source, device="cpu")
    assert model.report.declined
    assert_gives(model, feeds, by_onnxruntime(source, feeds))


@pytest.mark.parametrize(
    "mask",
    [
        "m = Identity(mask)",
        "s = Concat<axis=0>(n, last)  m = Reshape(mask, s)",
        "u = Unsqueeze(images, inner)  s = Concat<axis=0>(n, five, ones)  i = Expand(u, s)"
        " t = Transpose(kinds)  j = Expand(t, s)  b = Concat<axis=2>(i, j)  m = GatherND(mask, b)",
    ],
    ids=["broadcast", "reshaped", "gathered"],
)
def test_inputs_may_name_one_batch_differently(mask):
    source = source_of(mask + " k = Unsqueeze(m, last)  z = Mul(e, k)", "s1")
    source.graph.input.extend(parse(17, "float[s2,5] mask", "y = Neg(mask)").graph.input)
    feeds = feeds_for(3) | {"mask": np.arange(15, dtype="f4").reshape(3, 5)}
    model = ci8.compile(source, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert_gives(model, feeds, by_onnxruntime(source, feeds))
    with pytest.raises(ValueError, match="mask"):
        model(**feeds | {"mask": feeds["mask"][:2]})


@reference_and_gpu
@pytest.mark.parametrize("length", [7, 70000])
def test_integers_are_reduced_exactly(backend, length):
    """float32 cannot tell these apart."""
    body = """s = ReduceSum(ids, axis)  high = ReduceMax<axes=[1]>(ids)
        low = ReduceMin<axes=[1]>(ids)  first = ArgMax<axis=1>(ids)  least = ArgMin<axis=1>(ids)
        m = Max(s, high, low, first, least)  f = Cast<to=1>(m)  y = MatMul(f, one)"""
    constants = "int64[1] axis = {1}, float[1,1] one = {1}"
    source = parse(17, f"int64[n,{length}] ids", body, constants, "s, high, low, first, least, y")
    ids = np.random.default_rng(0).integers(-9, 9, (4, length))
    ids[:, 1:5] += [2**30, 2**30, -(2**30), -(2**30)]
    ids[1, 5:7], ids[2, 5:7], ids[3, 5] = 2**31 - 99999, -(2**31) + 99999, 2**40
    model, most = compile_for(backend, source), 2**31 - 1
    assert model.report.declined == ()
    narrow = ids.clip(-most, most)
    sums = np.array([ids[0].sum(), most, -most, most])
    expected = sums, narrow.max(1), ids.min(1), ids.argmax(1), ids.argmin(1)
    np.testing.assert_equal([result[:, 0] for result in model(ids)[:5]], list(expected))
