"""Forms of ops that ONNX's node tests leave out: old opsets, open sizes and narrow types."""

import itertools
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import tvm_cudnn_int8 as ci8
from support.models import images, quantize_with_onnxruntime, small_resnet
from support.texts import (
    assert_gives,
    assert_matches_onnxruntime,
    by_onnxruntime,
    parse,
    random_inputs,
)

IMAGE, LINE, VOLUME = "float[n,2,5,7] x", "float[n,2,7] x", "float[n,2,3,5,4] x"
MATRIX = "float[n,6] x"


def scales(*values):
    return f"float[{len(values)}] s = {{{', '.join(map(str, values))}}}"


def ints(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


# The arguments of `parse`.
RESIZES = {
    **{
        f"{op} {opset} {mode} by {factors}": (opset, IMAGE, *node)
        for mode in ("nearest", "linear")
        for factors in ([1.0, 1.0, 2.0, 3.0], [1.0, 1.0, 1.5, 2.3])
        for op, opset, *node in [
            ("Upsample", 7, f'y = Upsample<mode="{mode}", scales={factors}>(x)'),
            ("Upsample", 9, f'y = Upsample<mode="{mode}">(x, s)', scales(*factors)),
            ("Resize", 10, f'y = Resize<mode="{mode}">(x, s)', scales(*factors)),
        ]
    },
    "Resize 10 down": (10, IMAGE, "y = Resize(x, s)", scales(1, 1, 0.6, 0.6)),
    "Resize 10 up and down": (10, IMAGE, "y = Resize(x, s)", scales(1, 1, 0.6, 2)),
    "Resize 11 with empty scales": (
        *(11, LINE, "y = Resize(x, e, e, t)"),
        f"float[0] e = {{}}, {ints('t', 3, 2, 11)}",
    ),
    **{
        f"{mode} of {inputs} by {factors}": (
            *(13, inputs, f'y = Resize<mode="{mode}">(x, , s)', scales(*factors)),
        )
        for mode in ("nearest", "linear")
        for inputs, factors in [
            (LINE, [1, 1, 1.5]),
            (LINE, [1, 1, 2]),
            (VOLUME, [1, 1, 1.5, 0.7, 2]),
            (VOLUME, [1, 1, 2, 3, 0.5]),
            ("float[4,6] x", [1.5, 2]),
        ]
    },
    "of channels": (13, IMAGE, "y = Resize(x, , s)", scales(1, 2, 2, 2)),
    "of bytes": (13, "uint8[n,2,5,7] x", "y = Resize(x, , s)", scales(1, 1, 1.5, 1.5)),
    "of an open image": (13, "float[n,2,h,w] x", "y = Resize(x, , s)", scales(1, 1, 2, 2)),
    **{
        f"of an open image, {settings}": (
            *(19, "float[n,2,h,w] x", f"y = Resize<{settings}>(x, , s)", scales(1, 1, 0.5, 1.7)),
        )
        for settings in [
            'nearest_mode="round_prefer_ceil"',
            'mode="linear", coordinate_transformation_mode="align_corners"',
            'mode="cubic", coordinate_transformation_mode="pytorch_half_pixel"',
        ]
    },
    "by computed scales": (
        *(10, "float[n,2,h,w] x, float[n,2,9,4] z"),
        "a = Shape(x) b = Shape(z) c = Cast<to=1>(a) d = Cast<to=1>(b) s = Div(d, c)"
        "y = Resize(x, s)",
    ),
    "to another's size": (
        *(13, "float[n,2,4,4] x, float[n,2,h,w] z"),
        't = Shape(z) y = Resize<mode="linear">(x, , , t)',
    ),
    "to a computed size": (
        *(13, "float[n,2,h,w] x"),
        'a = Shape(x) b = Mul(a, k) t = Max(a, b) y = Resize<mode="linear">(x, , , t)',
        ints("k", 1, 1, 2, 3),
    ),
}
OLD_OPSETS = {
    "Slice 1": (9, IMAGE, f"y = Slice<starts=[1,-3], ends=[{2**63 - 1},-1], axes=[2,3]>(x)"),
    "Slice 1 without axes": (9, MATRIX, "y = Slice<starts=[0,2], ends=[1000000000,5]>(x)"),
    "TopK 10": (10, MATRIX, "y, i = TopK(x, k)", ints("k", 3), "y, i"),
    "TopK 1": (9, MATRIX, "y, i = TopK<k=2>(x)", "", "y, i"),
    "Pad 2": (9, IMAGE, "y = Pad<pads=[0,0,1,-1,0,0,2,1], value=1.5>(x)"),
    "Clip 6": (9, MATRIX, "y = Clip<min=-0.5>(x)"),
    "Split 2": (9, MATRIX, "y, z = Split<axis=1, split=[2,4]>(x)", "", "y, z"),
    "Softmax 1": (9, IMAGE, "y = Softmax<axis=2>(x)"),
    "LogSoftmax 1": (9, IMAGE, "y = LogSoftmax(x)"),
    "ReduceSum 1": (9, IMAGE, "y = ReduceSum<axes=[1,3], keepdims=0>(x)"),
    "Dropout 7": (9, MATRIX, "y = Dropout<ratio=0.3>(x)"),
    "Scatter 9": (
        *(9, "float[2,6] x, float[2,1] u", "y = Scatter<axis=1>(x, i, u)"),
        "int64[2,1] i = {-1, 2}",
    ),
    "OneHot 9": (9, "int64[n,2] x", "y = OneHot(x, d, s)", f"{ints('d', 4)}, {scales(-1, 2)}"),
}
POOLS = {
    f"{op} {settings}": (19, "float[n,2,8,7] x", f"y = {op}<kernel_shape=[3,2], {settings}>(x)")
    for op, settings in [
        *itertools.product(
            ["MaxPool", "AveragePool", "LpPool"],
            [
                "strides=[2,3], ceil_mode=1, pads=[1,1,1,1]",
                "strides=[3,2], ceil_mode=1, pads=[1,0,1,1], dilations=[2,3]",
            ],
        ),
        ("AveragePool", "strides=[3,2], ceil_mode=1, pads=[1,0,0,1], count_include_pad=1"),
        ("AveragePool", "strides=[2,2], pads=[1,0,1,1], dilations=[2,1], count_include_pad=1"),
    ]
} | {
    f"indices {settings}": (17, inputs, f"y, i = MaxPool<{settings}>(x)", "", "y, i")
    for inputs, settings in [
        (IMAGE, "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"),
        (IMAGE, "kernel_shape=[2,2], strides=[2,2], ceil_mode=1, storage_order=1"),
        ("uint8[n,2,5,7] x", "kernel_shape=[2,3], dilations=[2,1]"),  # with ties
        (LINE, "kernel_shape=[3]"),
        (VOLUME, "kernel_shape=[2,2,2], storage_order=1"),
    ]
}
OTHERS = {
    **{
        f"{op} of an open image, {side}": (
            *(19, "float[n,1,h,w] x, float[2,1,2,3] z"),
            f'y = {op}<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_{side}">({inputs})',
        )
        for op, inputs in [("Conv", "x, z"), ("MaxPool", "x"), ("AveragePool", "x")]
        for side in ("UPPER", "LOWER")
    },
    "pooled regions": (
        *(17, "float[2,2,8,8] x", "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r)"),
        "float[2,5] r = {1,2,4,10,12, 0,0,0,14,8}",
    ),
    "unpool with pads": (
        *(17, IMAGE),
        "p, i = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,0]>(x)"
        "y = MaxUnpool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,0]>(p, i)",
    ),
    "unpool to the input's shape": (
        *(17, IMAGE),
        "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) t = Shape(x)"
        "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, t)",
    ),
    "regions of a smaller map": (
        *(17, "float[2,2,8,8] x"),
        "y = RoiAlign<spatial_scale=0.25, output_height=2, output_width=3>(x, r, i)",
        f"float[2,4] r = {{2,3,20,25, 8,1,30,14}}, {ints('i', 1, 0)}",
    ),
    "layer norm with a scale that broadcasts": (
        *(17, "float[n,3,4] x", "y = LayerNormalization<axis=1>(x, s)", scales(1, 2, 3, 4)),
    ),
    "skip layer norm without a bias": (
        *(17, "float[n,3,4] x, float[n,3,4] z"),
        *("y, , , t = com.microsoft.SkipLayerNormalization(x, z, s)", scales(1, 2, 3, 4), "y, t"),
    ),
    "uneven chunks": (
        *(17, "float[n,10] x", "q = SplitToSequence<axis=1>(x, k) y = SequenceAt(q, i)"),
        "int64 k = {6}, int64 i = {-1}",
    ),
    "one part": (18, MATRIX, "y = Split<num_outputs=1>(x)"),
    "shape as an output": (17, IMAGE, "y = Shape(x) z = Gather(y, i)", "int64 i = {0}", "y, z"),
    "expand an open batch": (17, "float[n,1] x", "y = Expand(x, t)", ints("t", 2, 1, 4)),
    "expand to an open size": (17, "float[k,2] x, float[n,2] z", "t = Shape(z) y = Expand(x, t)"),
    "reshape what is found": (
        *(17, "float[12] x"),
        "p = Relu(x) f = NonZero(p) a = Shape(f) t = Min(a, k) r = Reshape(f, t) y = Neg(r)",
        ints("k", 0, -1),
    ),
    "top of what there is": (
        *(17, "float[n] x", "a = Shape(x) t = Min(a, k) y, i = TopK(x, t)", ints("k", 5), "y, i"),
    ),
    "sum of nothing": (17, "float[none,4] x", "y = ReduceSum(x, t)", ints("t", 0)),
    "integer power": (17, "int64[n,6] x, int64[6] z", "a = Add(x, k) y = Pow(a, z)", ints("k", -2)),
    "float16 Atan": (17, "float16[n,6] x", "y = Atan(x)"),
    "float16 grid": (17, "float16[n,2,4,4] x, float16[n,3,3,2] z", "y = GridSample(x, z)"),
    "float16 Elu": (17, "float16[n,6] x", "y = Elu(x)"),
    "float16 mean of many": (*(17, "float16[n,9000] x", "a = Abs(x) y = ReduceMean<axes=[1]>(a)"),),
    "a branch that cannot run": (
        *(17, MATRIX),
        "y = If(c) <then_branch = a () => (float[n,6] p) { p = Neg(x) },"
        " else_branch = b () => (float[n,6] q) { q = Reshape(x, t) }>",
        f"bool c = {{1}}, {ints('t', 7, 11)}",
    ),
}
FORMS = RESIZES | OLD_OPSETS | POOLS | OTHERS


@pytest.mark.parametrize("form", FORMS)
def test_form_matches_onnxruntime(form):
    assert_matches_onnxruntime(parse(*FORMS[form]), h=5, w=6, k=1, none=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_form_compiles_for_cuda(form):
    ci8.compile(parse(*FORMS[form]))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_form_on_the_gpu(form):
    model = parse(*FORMS[form])
    feeds = random_inputs(model, h=5, w=6, k=1, none=0)
    assert_gives(ci8.compile(model), feeds, by_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (6, "Add<broadcast=1, axis=1>(x, s)", lambda x, s: x + s[:, None, None]),
        (6, "Mul<broadcast=1>(x, s)", lambda x, s: x * s),
        (6, "PRelu(x, s)", lambda x, s: np.where(x < 0, x * s[:, None, None], x)),
        (1, "Concat(x, x)", lambda x, s: np.concatenate([x, x], 1)),
        (1, "Reshape<shape=[0,-1]>(x)", lambda x, s: x.reshape(2, -1)),
        (1, 'Cast<to="FLOAT16">(x)', lambda x, s: x.astype("f2")),
        (1, "Pad<paddings=[0,0,0,1,0,0,0,0]>(x)", lambda x, s: np.insert(x, 0, 0, 3)),
        (1, "Upsample<height_scale=2.0, width_scale=1.0>(x)", lambda x, s: x.repeat(2, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_opsets_older_than_onnxruntime_runs(opset, node, expected):
    model = parse(opset, "float[2,3,3,3] x, float[3] s", f"y = {node}")
    feeds = random_inputs(model)
    assert_gives(ci8.compile(model, device="cpu"), feeds, [expected(**feeds)])


def with_convolution(opset, body, constants=""):
    model = parse(opset, "float[n,3,8,8] x", f"a = Conv(x, w) {body}", constants)
    weights = np.random.default_rng(0).normal(0, 0.3, (4, 3, 3, 3)).astype("f4")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


@pytest.mark.parametrize(
    "form",
    [
        (9, "y = Upsample(a, s)", scales(1, 1, 2, 2)),
        (10, 'y = Resize<mode="linear">(a, s)', scales(1, 1, 2, 2)),
        (9, "y = Slice<starts=[1], ends=[3], axes=[1]>(a)"),
        (9, "b = Relu(a) c = Dropout(b) y = Sum(a, b, c)"),
    ],
    ids=lambda form: form[1],
)
def test_old_forms_are_offloaded(form):
    report = assert_matches_onnxruntime(with_convolution(*form)).report
    assert (report.regions, report.declined) == (1, ())


@pytest.mark.parametrize("opset", [11, 12])
def test_qlinear_softmax_of_an_old_opset(opset, tmp_path):
    x, form = images(4), {"quant_format": QuantFormat.QOperator, "reduce_range": True}
    original = small_resnet(softmax=True, opset=opset)
    original.graph.node[-1].attribute.append(onnx.helper.make_attribute("axis", 1))
    path = quantize_with_onnxruntime(
        original, x, tmp_path / "int8.onnx", activation_type=QuantType.QUInt8, **form
    )
    assert "QLinearSoftmax" in {node.op_type for node in onnx.load(path).graph.node}
    model = ci8.compile(path, device="cpu")
    assert model.report.declined == ()
    (expected,) = by_onnxruntime(onnx.load(path), {"image": x})
    np.testing.assert_allclose(model(x), expected, atol=1.01 / 255)


@pytest.mark.parametrize("opset", [12, 17])
def test_qlinear_softmax_that_flattens(opset):
    node = "y = com.microsoft.QLinearSoftmax<axis=1, opset=12>(x, s, z, t, z)"
    constants = "float s = {0.5}, float t = {0.00390625}, uint8 z = {0}"
    model = parse(opset, "uint8[n,2,3] x", node, constants)
    feeds = random_inputs(model)
    (expected,) = by_onnxruntime(model, feeds)
    np.testing.assert_allclose(ci8.compile(model, device="cpu")(**feeds), expected, atol=1)


@pytest.mark.parametrize(("opset", "weights"), [(21, "QInt4"), (17, "QUInt4")])
def test_int4_weights_multiply_in_int8(opset, weights, tmp_path):
    x, settings = images(4), {"weight_type": QuantType[weights], "per_channel": True}
    settings["activation_type"] = QuantType.QUInt8
    path = quantize_with_onnxruntime(small_resnet(opset=opset), x, tmp_path / "q.onnx", **settings)
    model = ci8.compile(path, device="cpu")
    assert (model.report.convs_offloaded, model.report.declined) == (2, ())
    (expected,) = by_onnxruntime(onnx.load(path), {"image": x})
    assert np.abs(model(x) - expected).max() <= 1.01 * np.ptp(expected) / 255


@pytest.mark.parametrize("zero_points", ["", "zeros"])
def test_packed_weights(zero_points):
    node = (
        f"y = com.microsoft.MatMulNBits<K=40, N=5, bits=4, block_size=16>(x, w, s, {zero_points})"
    )
    model, random = parse(21, "float[n,40] x", node.replace(", )", ")")), np.random.default_rng(0)
    arrays = {"w": random.integers(0, 256, (5, 3, 8), "u1"), "s": random.random((5, 3), "f4") / 8}
    arrays |= {"zeros": random.integers(0, 256, (5, 2), "u1")} if zero_points else {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    assert_matches_onnxruntime(model)


@pytest.mark.parametrize("dtype", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2", "FLOAT4E2M1"])
def test_quantizing_through_a_narrow_type(dtype):
    number = getattr(onnx.TensorProto, dtype)
    body = f"q = QuantizeLinear<output_dtype={number}>(x, s) y = DequantizeLinear(q, s)"
    model = parse(23, "float[n] x", body, "float s = {0.5}")
    # Ties, subnormal numbers, and those past the largest.
    x = np.outer(np.arange(-64, 65), 2.0 ** np.arange(-22, 14)).astype("f4").ravel()
    narrow = onnx.helper.tensor_dtype_to_np_dtype(number)
    bits = 8 if "8" in dtype else 4
    numbers = np.arange(2**bits, dtype="u1").view(narrow).astype("f4")
    numbers = numbers[np.isfinite(numbers)]
    steps = np.clip(np.rint(x * 2) if "INT" in dtype else x * 2, numbers.min(), numbers.max())
    expected = steps.astype(narrow).astype("f4") / 2
    np.testing.assert_array_equal(ci8.compile(model, device="cpu")(x), expected)


def test_tensorrt_float8_pair():
    body = "q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(q, s)"
    model = ci8.compile(parse(17, "float[5] x", body, "float s = {2}"), device="cpu")
    x = np.float32([0.3, -34, 38, 5000, 0.005])
    np.testing.assert_array_equal(model(x), [0.3125, -32, 40, 896, 2**-8])


@pytest.mark.filterwarnings("error:TVM has no CUDA kernel")
def test_any_name_will_do_for_an_input():
    model, name = parse(17, MATRIX, "y = Erf(x)"), "serving/größe-1:0"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch.size"
    ci8.compile(model)
    assert_matches_onnxruntime(model)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_mean_of_integers_keeps_their_type(dtype):
    body = "a = Sub(x, k) b = ReduceMean<axes=[1]>(a) y = Add(b, a)"
    assert_matches_onnxruntime(parse(17, f"{dtype}[n,6] x", body, f"{dtype} k = {{2}}"), n=9)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_tvm_prints_nothing(target, capfd):
    body = """a = Pow(x, k)  b = LpPool<p=3, kernel_shape=[1]>(a)  c = ScatterND(b, i, b)
        s = ReduceSum<keepdims=0>(x)  t = Pow(s, k)  d = ScatterElements(c, j, c)  y = Add(d, t)"""
    constants = "float k = {3}, int64[2,1] i = {1, 0}, int64[2,1,2] j = {1, 0, 0, 1}"
    model = parse(18, "float[2,1,2] x", body, constants)
    assert_matches_onnxruntime(model) if target == "cpu" else ci8.compile(model)
    assert capfd.readouterr() == ("", "")


REFUSALS = {
    "the op is not supported": (17, MATRIX, "[here] y = Zap(x)"),
    r"\(trt::Relu\): the op is not": (17, MATRIX, "[here] y = trt.Relu(x)"),
    "its axes must be constant": (17, "bfloat16[2] x, int64[1] t", "[here] y = ReduceSum(x, t)"),
    r"its result is seq\(tensor": (17, f"{MATRIX}, int64 t", "[here] y = SplitToSequence(x, t)"),
    "input 'x' is string": (19, "string[2] x", "[here] y = Equal(x, x)"),
    "its result is float8_e4m3fn": (19, MATRIX, "[here] a = Cast<to=17>(x) y = Cast<to=1>(a)"),
    "an index is outside": (17, MATRIX, "[here] y = Gather<axis=1>(x, t)", ints("t", 6)),
    r": the first input shape .*6.* not broadcastable": (
        *(17, f"{MATRIX}, float[5] z", "[here] y = Add(x, z)"),
    ),
    "lacks the attribute 'size'": (17, IMAGE, "[here] y = LRN(x)"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusal_is_one_line_that_names_the_node_and_the_cause(cause, capfd):
    with pytest.raises(ValueError, match=f"^cannot import node 'here' .*{cause}.*\\Z"):
        ci8.compile(parse(*REFUSALS[cause]), device="cpu")
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def without_onnxruntime(monkeypatch):
    """As if it could not run the node either."""
    monkeypatch.setattr(onnxruntime, "InferenceSession", mock.Mock(side_effect=RuntimeError))


def test_a_failure_after_the_import_names_its_node(without_onnxruntime):
    body = (
        """a = Neg(x) b = Greater(a, x) [here] c = ScatterND<reduction="add">(b, i, b) y = Not(c)"""
    )
    model = parse(18, "float[2] x", body, "int64[2,1] i = {1, 0}")
    with pytest.raises(ValueError, match=r"^TVM cannot compile node 'here': .+\Z"):
        ci8.compile(model, device="cpu")


def test_an_attribute_that_no_converter_reads_is_refused(monkeypatch, without_onnxruntime):
    """As one from a later opset would be."""
    from tvm_cudnn_int8.importers.converters import CONVERTERS

    monkeypatch.delitem(CONVERTERS, "IsInf")
    ci8.compile(parse(17, MATRIX, "y = IsInf<detect_negative=1>(x)"), device="cpu")
    with pytest.raises(ValueError, match="its attribute detect_negative is not supported"):
        ci8.compile(parse(17, MATRIX, "y = IsInf<detect_negative=0>(x)"), device="cpu")
