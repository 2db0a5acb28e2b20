"""A network for each form of op that must take open sizes, with sizes to try it at."""

import functools

import tvm_cudnn_int8 as ci8
from support.open_sizes import (
    HALVING,
    HEADS,
    SAME,
    attention,
    detector,
    encoder,
    image_net,
    segmenter,
    sequence_net,
)
from support.texts import random_inputs

ANY = [
    {"n": 2, "height": 12, "width": 16},
    {"n": 1, "height": 7, "width": 5},
    {"n": 3, "height": 4, "width": 9},
]
TINY = [*ANY, {"n": 2, "height": 1, "width": 1}]
EVEN = [{"n": 2, "height": 12, "width": 16}, {"n": 1, "height": 4, "width": 20}]
LENGTHS = [{"n": 2, "length": 17}, {"n": 1, "length": 1}, {"n": 3, "length": 40}]


def resized(mode, coordinates, more=""):
    return image_net(
        f"""d = Conv<{HALVING}>(c, k8)  sizes = Concat<axis=0>(ns, eight, hs, ws)
        y = Resize<mode="{mode}",
                   coordinate_transformation_mode="{coordinates}"{more}>(d, , , sizes)""",
        "int64[1] eight = {8}",
    )


def padded(mode):
    return image_net(
        f'p = Pad<mode="{mode}">(c, pads)  y = Conv(p, k8)', "int64[8] pads = {0,0,2,1,0,0,1,3}"
    )


TOKENS = """rows = Concat<axis=0>(ns, eight, rest)  flat = Reshape(c, rows)
    tokens = Transpose<perm=[0,2,1]>(flat)"""
EIGHT = "int64[1] eight = {8}"

CASES = {
    "detector": (detector(), [*EVEN, {"n": 3, "height": 7, "width": 11}]),
    "detector at batch 1": (detector("1"), EVEN),
    "segmenter": (segmenter(), TINY),
    "segmenter at batch 2": (segmenter("2"), ANY),
    "encoder": (encoder(), LENGTHS),
    "encoder at batch 1": (encoder("1"), LENGTHS),
    "encoder at batch 3": (encoder("3"), LENGTHS),
    "unpadded and dilated": (
        image_net("d = Conv<dilations=[1,2], pads=[0,1,0,1]>(c, k8)  y = Relu(d)"),
        ANY,
    ),
    "same padding": (image_net('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(c, k8)'), TINY),
    "same padding below": (
        image_net('y = Conv<auto_pad="SAME_LOWER", strides=[2,3]>(c, k8)'),
        TINY,
    ),
    "same padding as timm computes it": (
        image_net(
            """sizes = Gather(s, yx)  f = Cast<to=1>(sizes)
            ratio = Div(f, stride)  count = Ceil(ratio)
            span = Mul(count, stride)  reach = Add(span, unit)  lack = Sub(reach, f)
            total = Clip(lack, nought)  share = Div(total, stride)  before = Cast<to=7>(share)
            whole = Cast<to=7>(total)  after = Sub(whole, before)
            pads = Concat<axis=0>(at0, at0, before, at0, at0, after)
            p = Pad(c, pads)  y = Conv<strides=[2,2]>(p, k8)""",
            "float nought = {0}, float unit = {1}, float stride = {2}",
        ),
        TINY,
    ),
    "same pool": (
        image_net('y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3,3], strides=[2,2]>(c)'),
        ANY,
    ),
    "pools": (
        image_net(
            f"""m = MaxPool<kernel_shape=[3,3], {HALVING}>(c)
            y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(m)
            z = GlobalMaxPool(c)""",
            outputs="y, z",
        ),
        ANY,
    ),
    "transposed": (image_net(f"y = ConvTranspose<{HALVING}, output_padding=[1,0]>(c, k8)"), TINY),
    "transposed in groups": (
        image_net("y = ConvTranspose<strides=[2,3], group=2>(c, g)", g=(8, 2, 3, 3)),
        ANY,
    ),
    "patches": (image_net("y = Conv<strides=[5,5]>(x, p)", p=(8, 3, 5, 5)), ANY[:2]),
    "skip after padding": (
        image_net(
            f"""d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
            u = ConvTranspose<strides=[2,2]>(d, t)
            su = Shape<start=2>(u)  sc = Shape<start=2>(c)  lack = Sub(sc, su)
            before = Div(lack, two)
            after = Sub(lack, before)  pads = Concat<axis=0>(at0, at0, before, at0, at0, after)
            p = Pad(u, pads)  j = Concat<axis=1>(c, p)  y = Conv<{SAME}>(j, k16)""",
            t=(8, 8, 2, 2),
            k16=(8, 16, 3, 3),
        ),
        ANY,
    ),
    **{f"{mode} padding": (padded(mode), ANY) for mode in ("constant", "reflect", "edge")},
    "linear, corners": (resized("linear", "align_corners"), TINY),
    "linear, pytorch": (resized("linear", "pytorch_half_pixel"), TINY),
    "nearest": (resized("nearest", "asymmetric", ', nearest_mode="floor"'), TINY),
    "crop": (
        image_net(
            "p = Slice(c, starts, ends, yx, steps)  y = Conv<pads=[1,1,1,1]>(p, k8)",
            "int64[2] starts = {1, -3}, int64[2] ends = {-1, 99999}, int64[2] steps = {2, 1}",
        ),
        ANY,
    ),
    "split and join rows": (
        image_net(
            """top = Div(hs, two)  low = Sub(hs, top)  parts = Concat<axis=0>(top, low)
            a, b = Split<axis=2>(c, parts)  r = Relu(a)  y = Concat<axis=2>(b, r)"""
        ),
        ANY,
    ),
    "space to depth": (
        image_net("p = SpaceToDepth<blocksize=2>(c)  y = Conv(p, k32)", k32=(8, 32, 1, 1)),
        EVEN,
    ),
    "depth to space": (image_net('y = DepthToSpace<blocksize=2, mode="CRD">(c)'), TINY),
    "channel shuffle": (
        image_net(
            """d = Conv(c, one_by_one)  j = Concat<axis=1>(c, d)
            cut = Concat<axis=0>(ns, at2, eight, hs, ws)
            g = Reshape(j, cut)  t = Transpose<perm=[0,2,1,3,4]>(g)
            all = Concat<axis=0>(ns, rest, hs, ws)
            m = Reshape(t, all)  a, b = Split<axis=1, num_outputs=2>(m)  e = Conv(b, one_by_one)
            y = Add(a, e)""",
            EIGHT,
            one_by_one=(8, 8, 1, 1),
        ),
        TINY,
    ),
    "instance norm": (
        image_net("y = InstanceNormalization(c, gain, bias)", gain=(8,), bias=(8,)),
        ANY,
    ),
    "group norm": (
        image_net(
            """g = Reshape(c, groups)  m = InstanceNormalization(g, gain, bias)  sc = Shape(c)
            y = Reshape(m, sc)""",
            "int64[3] groups = {0, 2, -1}",
            gain=(2,),
            bias=(2,),
        ),
        ANY,
    ),
    "means along axes": (
        image_net("y = ReduceMean(c, at2)  z = ReduceSum<keepdims=0>(c, at3)", outputs="y, z"),
        TINY,
    ),
    "softmax over pixels": (image_net(f"{TOKENS}  y = Softmax<axis=2>(flat)", EIGHT), TINY),
    "tokens and back": (
        image_net(
            f"""{TOKENS}  d = MatMul(tokens, dense)  m = LayerNormalization(d, gain)
            t = Transpose<perm=[0,2,1]>(m)  sc = Shape(c)  image = Reshape(t, sc)
            y = Conv<{SAME}>(image, k8)""",
            EIGHT,
            dense=(8, 8),
            gain=(8,),
        ),
        TINY,
    ),
    "class token": (
        image_net(
            f"""{TOKENS}  each = Concat<axis=0>(ns, at1, eight)  first = Expand(token, each)
            j = Concat<axis=1>(first, tokens)  d = MatMul(j, dense)
            others = Slice(d, at1, end, at1)
            grid = Concat<axis=0>(ns, hs, ws, eight)  y = Reshape(others, grid)""",
            EIGHT,
            dense=(8, 8),
            token=(1, 1, 8),
        ),
        TINY,
    ),
    "causal attention": (
        sequence_net(
            f"""keys = Range(zero, l, one)  queries = Unsqueeze(keys, at1)
            hidden = Greater(keys, queries)
            bias = Where(hidden, lowest, nought)  {attention("e", "bias")}
            last = Gather<axis=1>(attended, minus)  y = MatMul(last, dense)""",
            "float nought = {0}, float lowest = {-inf}, int64 minus = {-1}",
            **HEADS,
        ),
        LENGTHS,
    ),
    "sinusoids and a masked mean": (
        sequence_net(
            """at = Range(zero, l, one)  f = Cast<to=1>(at)  column = Unsqueeze(f, at1)
            angle = Mul(column, rates)
            wave = Sin(angle)  x = Add(e, wave)  d = MatMul(x, dense)  m = Cast<to=1>(mask)
            w = Unsqueeze(m, at2)
            kept = Mul(d, w)  total = ReduceSum<keepdims=0>(kept, at1)  count = Cast<to=1>(l)
            y = Div(total, count)""",
            rates=(16,),
        ),
        LENGTHS,
    ),
    "positions counted as RoBERTa does": (
        sequence_net(
            """is_word = Greater(mask, zero)  words_only = Cast<to=7>(is_word)
            counted = CumSum(words_only, one)  total = ReduceSum(words_only, at1)
            shape = Concat<axis=0>(ns, at1)  all = Expand(kinds, shape)  few = Min(counted, three)
            kind = GatherElements<axis=1>(all, few)  t = Gather(words, kind)  x = Add(e, t)
            y = MatMul(x, dense)  z = Add(counted, total)""",
            "int64[1,4] kinds = {4, 0, 2, 1}",
            outputs="y, z",
        ),
        [*LENGTHS, {"n": 2, "length": 256}, {"n": 1, "length": 257}, {"n": 2, "length": 700}],
    ),
    "the token that CLIP pools": (
        sequence_net(
            """d = MatMul(e, dense)  place = ArgMax<axis=1>(ids)  images = Range(zero, n, one)
            image = Unsqueeze(images, at1)  both = Concat<axis=1>(image, place)
            y = GatherND(d, both)"""
        ),
        LENGTHS,
    ),
    "distances in buckets, as in T5": (
        sequence_net(
            f"""keys = Range(zero, l, one)  queries = Unsqueeze(keys, at1)
            apart = Sub(keys, queries)  far = Abs(apart)  f = Cast<to=1>(far)
            g = Add(f, unit)  h = Log(g)
            bucket = Cast<to=7>(h)  near = Gather(biases, bucket)  m = Neg(f)  fading = Exp(m)
            bias = Add(near, fading)  {attention("e", "bias")}  y = MatMul(attended, dense)""",
            "float unit = {1}",
            biases=(4,),
            **HEADS,
        ),
        LENGTHS,
    ),
    "a bias whose rows are a formula of 1": (
        sequence_net(
            f"""less = Sub(at1, ls)  first = Max(less, at0)  row = Slice(slopes, first, end, at1)
            bias = Slice(row, at0, ls, at2)  {attention("e", "bias")}
            y = MatMul(attended, dense)""",
            slopes=(2, 1, 40),
            **HEADS,
        ),
        LENGTHS,
    ),
    "a size that the exporter rounds towards zero": (
        image_net(
            """d = Conv<strides=[2,2]>(c, k8)  less = Sub(hs, at3)  halved = Div(less, at2)
            rows = Add(halved, at1)  shape = Concat<axis=0>(ns, eight, rows, rest)
            same = Reshape(d, shape)  y = Conv<pads=[1,1,1,1]>(same, k8)""",
            EIGHT,
        ),
        ANY,
    ),
    "positions counted over ones": (
        image_net(
            """shape = Concat<axis=0>(at1, at1, hs, ws)  wide = Mul(shape, spatial)
            mask = ConstantOfShape<value=float[1] {1}>(wide)  ones = Resize(mask, , , shape)
            down = CumSum(ones, two)
            across = CumSum(ones, three)  ratio = Div(down, across)  y = Add(c, ratio)""",
            "int64[4] spatial = {1, 1, 2, 3}",
        ),
        TINY,
    ),
    "centres of cells": (
        image_net(
            """f = Cast<to=1>(w)  at = Range(first, f, unit)  inner = Slice(at, at2, end)
            y = Mul(c, inner)""",
            "float unit = {1}, float first = {-1.5}",
        ),
        TINY,
    ),
    "a triangle, and a pad of minus infinity": (
        image_net(
            "t = Trilu(c, one)  p = Pad(t, pads, lowest)  y = MaxPool<kernel_shape=[2,2]>(p)",
            "int64[8] pads = {0,0,0,0,0,0,1,1}, float lowest = {-inf}",
        ),
        TINY,
    ),
    "scores that are an output": (
        sequence_net(
            """d = MatMul(e, dense)  t = Transpose<perm=[0,2,1]>(e)  raw = MatMul(d, t)
            y = Softmax(raw)  z = MatMul(y, e)""",
            outputs="y, z",
        ),
        LENGTHS,
    ),
}


@functools.cache
def network_of_integers():
    """It has a layer for each convolution kernel, and sums no floats."""
    model = image_net(
        f"""a = Relu(c)  p = MaxPool<kernel_shape=[3,3], {HALVING}>(a)
        b0 = Conv<{SAME}>(p, wide)  b = LeakyRelu(b0)
        d0 = Conv<{SAME}, group=64>(b, small)  d = Relu(d0)
        e0 = Conv<pads=[3,3,3,3], group=64>(d, large)  e = Relu(e0)
        f0 = Conv(e, up)  f = Relu(f0)  g0 = Conv(f, down)  g1 = Add(g0, b)  g = LeakyRelu(g1)
        m0 = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(g, square)  m = LeakyRelu(m0)
        n0 = Conv<{SAME}>(m, square)  o = Relu(n0)  y = Conv<{SAME}>(o, few)
        z = GlobalAveragePool(o)""",
        outputs="y, z",
        wide=(64, 8, 3, 3),
        small=(64, 1, 3, 3),
        large=(64, 1, 7, 7),
        up=(128, 64, 1, 1),
        down=(64, 128, 1, 1),
        square=(64, 64, 3, 3),
        few=(3, 64, 3, 3),
    )
    return ci8.quantize(model, random_inputs(model, n=8, height=32, width=32))
