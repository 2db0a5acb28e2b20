"""Small networks whose height, width or length is open, in the forms that exporters write."""

import numpy as np
from onnx.numpy_helper import from_array

from support.texts import parse

_NUMBERS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3},
    int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2}, int64[1] at3 = {3},
    int64[1] rest = {-1}, int64[1] end = {9223372036854775807}, int64[2] yx = {2, 3},
    float[4] twice = {1, 1, 2, 2}, float half = {0.5}"""
SAME = "pads=[1,1,1,1]"
HALVING = f"{SAME}, strides=[2,2]"


def with_weights(model, weights):
    random = np.random.default_rng(1)
    for name, shape in weights.items():
        values = random.normal(
            0, np.prod(shape[1:] if len(shape) > 2 else shape[:1]) ** -0.5, shape
        )
        model.graph.initializer.append(from_array(values.astype("f4"), name))
    return model


def image_net(body, constants="", outputs="y", batch="n", **weights):
    """`c` is a convolution of the image to 8 channels, and `k8` are weights for another.

    `ns`, `hs` and `ws` are the image's sizes as vectors, and `h` and `w` as numbers.
    """
    start = f"""c = Conv<{SAME}>(x, k)  s = Shape(x)  h = Gather(s, two)  w = Gather(s, three)
        ns = Gather(s, at0)  hs = Gather(s, at2)  ws = Gather(s, at3)"""
    constants = ", ".join(filter(None, (_NUMBERS, constants)))
    model = parse(18, f"float[{batch},3,height,width] x", f"{start} {body}", constants, outputs)
    return with_weights(model, {"k": (8, 3, 3, 3), "k8": (8, 8, 3, 3), **weights})


def sequence_net(body, constants="", outputs="y", batch="n", **weights):
    """`e` is an embedding [n, length, 16] of `ids`, `ls` its length as a vector, and `l` alone."""
    start = """e = Gather(words, ids)  s = Shape(ids)  n = Gather(s, zero)  l = Gather(s, one)
        ns = Gather(s, at0)  ls = Gather(s, at1)"""
    constants = ", ".join(filter(None, (_NUMBERS, constants)))
    inputs = f"int64[{batch},length] ids, int64[{batch},length] mask"
    model = parse(18, inputs, f"{start} {body}", constants, outputs)
    return with_weights(model, {"words": (5, 16), "dense": (16, 16), **weights})


def _anchors(level, stride):
    """As Ultralytics has them: the centre of each cell, and its stride."""
    return f"""
    s{level} = Shape(p{level})  h{level} = Gather(s{level}, two)  w{level} = Gather(s{level}, three)
    hf{level} = Cast<to=1>(h{level})  wf{level} = Cast<to=1>(w{level})
    ry{level} = Range(nought, hf{level}, unit)  rx{level} = Range(nought, wf{level}, unit)
    cy{level} = Add(ry{level}, half)  cx{level} = Add(rx{level}, half)
    column{level} = Unsqueeze(cy{level}, at1)  grid{level} = Gather(s{level}, yx)
    gy{level} = Expand(column{level}, grid{level})  gx{level} = Expand(cx{level}, grid{level})
    uy{level} = Unsqueeze(gy{level}, at2)  ux{level} = Unsqueeze(gx{level}, at2)
    xy{level} = Concat<axis=2>(ux{level}, uy{level})  a{level} = Reshape(xy{level}, pairs)
    count{level} = Mul(h{level}, w{level})  counts{level} = Unsqueeze(count{level}, at0)
    stride{level} = ConstantOfShape<value=float[1] {{{stride}}}>(counts{level})
    flat{level} = Reshape(p{level}, rows)"""


def detector(batch="n"):
    """Two levels, joined by upsampling, whose heads are flattened and decoded against anchors."""
    return image_net(
        f"""r = Relu(c)  d0 = Conv<{HALVING}>(r, k8)  r0 = Relu(d0)  p1 = Conv<{HALVING}>(r0, k8)
        up = Resize<mode="nearest", coordinate_transformation_mode="asymmetric",
                    nearest_mode="floor">(p1, , twice)
        joined = Concat<axis=1>(up, r0)  p0 = Conv(joined, k16)
        rows = Concat<axis=0>(ns, eight, rest)
        {_anchors(0, 2)} {_anchors(1, 4)}
        heads = Concat<axis=2>(flat0, flat1)  boxes, logits = Split<axis=1>(heads, parts)
        all = Concat<axis=0>(a0, a1)  anchors = Transpose(all)
        strides = Concat<axis=0>(stride0, stride1)  centres = Add(anchors, boxes)
        placed = Mul(centres, strides)  scores = Sigmoid(logits)
        y = Concat<axis=1>(placed, scores)""",
        """float nought = {0}, float unit = {1}, int64[2] pairs = {-1, 2}, int64[1] eight = {8},
        int64[2] parts = {2, 6}""",
        batch=batch,
        k16=(8, 16, 1, 1),
    )


def segmenter(batch="n"):
    """With a gate from a global mean, and resized to the image whatever its size."""
    return image_net(
        f"""r = Relu(c)  d = Conv<{HALVING}>(r, k8)  a = Relu(d)  mean = GlobalAveragePool(a)
        g = Conv(mean, gate)  open = Sigmoid(g)  gated = Mul(a, open)
        e = Conv<{HALVING}>(gated, k8)
        sizes = Concat<axis=0>(ns, eight, hs, ws)  y = Resize<mode="linear">(e, , , sizes)""",
        "int64[1] eight = {8}",
        batch=batch,
        gate=(8, 8, 1, 1),
    )


def attention(x, bias):
    """Two heads over `x`, which give `attended`."""
    return f"""split = Concat<axis=0>(ns, ls, at2, rest)  whole = Concat<axis=0>(ns, ls, rest)
        q0 = MatMul({x}, wq)  q1 = Reshape(q0, split)  q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul({x}, wk)  k1 = Reshape(k0, split)  k = Transpose<perm=[0,2,3,1]>(k1)
        v0 = MatMul({x}, wv)  v1 = Reshape(v0, split)  v = Transpose<perm=[0,2,1,3]>(v1)
        raw = MatMul(q, k)  scaled = Mul(raw, half)  scores = Add(scaled, {bias})
        weights = Softmax(scores)  o = MatMul(weights, v)  back = Transpose<perm=[0,2,1,3]>(o)
        attended = Reshape(back, whole)"""


HEADS = dict.fromkeys(("wq", "wk", "wv"), (16, 16))


def encoder(batch="n"):
    """As BERT in transformers: at most 40 positions, and a mask that is picked by flat indices."""
    positions = ", ".join(map(str, range(40)))
    return sequence_net(
        f"""places = Slice(buffer, at0, ls, at1)  p = Gather(table, places)
        kinds = GatherElements<axis=1>(kind_buffer, places)  every = Expand(kinds, s)
        t = Gather(words, every)  typed = Add(e, t)  sum = Add(typed, p)
        x = LayerNormalization(sum, gain)
        kept = Cast<to=9>(mask)  flat = Reshape(kept, rest)  images = Range(zero, n, one)
        firsts = Mul(images, l)  starts = Unsqueeze(firsts, after)  keys = Range(zero, l, one)
        at = Add(starts, keys)  seen = Gather(flat, at)  bias = Where(seen, nought, lowest)
        {attention("x", "bias")}
        projected = MatMul(attended, dense)  y = Add(projected, x)
        first = Gather<axis=1>(y, zero)  pooled = MatMul(first, dense)""",
        f"""int64[1,40] buffer = {{{positions}}}, int64[1,40] kind_buffer = {{{"0, " * 39}0}},
        int64[3] after = {{1, 2, 3}}, float nought = {{0}}, float lowest = {{-3e38}}""",
        "y, pooled",
        batch,
        table=(40, 16),
        gain=(16,),
        **HEADS,
    )
