"""Graphs in the forms that exporters write, checked against onnxruntime."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.quantization import QuantFormat, QuantType

import tvm_cudnn_int8 as ci8
from support.models import (
    images,
    onnx_model,
    quantize_with_onnxruntime,
    run_onnxruntime,
    small_resnet,
)
from support.running import layers_of
from tvm_cudnn_int8.quantize import quantize_model

node = helper.make_node
# Each goes from "y", [batch, 8, 16, 16], to "flat", [batch, 8].
MIDDLES = {
    "relu6 and depthwise": [
        node("Clip", ["y", "zero", "six"], ["a"]),
        node("Conv", ["a", "depthwise"], ["b"], group=8, pads=[1] * 4),
        node("ReduceMean", ["b"], ["flat"], axes=[-1, -2], keepdims=0),
    ],
    "view by the input's size": [
        node("GlobalAveragePool", ["y"], ["a"]),
        node("Shape", ["a"], ["shape"]),
        node("Gather", ["shape", "first"], ["n"]),
        node("Unsqueeze", ["n", "axes"], ["sizes"]),
        node("Concat", ["sizes", "rest"], ["target"], axis=0),
        node("Reshape", ["a", "target"], ["flat"]),
    ],
    "concatenation": [
        node("MaxPool", ["y"], ["a"], kernel_shape=[3, 3], pads=[1] * 4),
        node("Concat", ["y", "a"], ["b"], axis=1),
        node("Conv", ["b", "squeeze"], ["c"]),
        node("GlobalAveragePool", ["c"], ["d"]),
        node("Flatten", ["d"], ["flat"]),
    ],
    "skip, pool and dense": [
        node("Conv", ["y", "depthwise", "bias"], ["a"], group=8, auto_pad="SAME_UPPER"),
        node("Add", ["a", "y"], ["b"]),
        node("AveragePool", ["b"], ["c"], kernel_shape=[15, 15], strides=[15, 15]),
        node("Flatten", ["c"], ["d"]),
        node("Gemm", ["d", "square", "bias"], ["flat"], transB=1),
    ],
    "leaky relu and softmax": [
        node("LeakyRelu", ["y"], ["a"], alpha=0.2),
        node("GlobalAveragePool", ["a"], ["b"]),
        node("Flatten", ["b"], ["c"]),
        node("Softmax", ["c"], ["flat"]),
    ],
    "silu": [
        node("Sigmoid", ["y"], ["a"]),
        node("Mul", ["y", "a"], ["b"]),
        node("GlobalAveragePool", ["b"], ["c"]),
        node("Flatten", ["c"], ["flat"]),
    ],
}


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        ("QDQ", "QInt8", False),
        ("QDQ", "QUInt8", True),
        ("QOperator", "QUInt8", False),
        ("QOperator", "QInt8", True),
    ],
)
def test_exported_forms(middle, form, activations, per_channel, tmp_path):
    random = np.random.default_rng(0)
    shapes = {
        "w": (8, 3, 3, 3),
        "depthwise": (8, 1, 3, 3),
        "squeeze": (8, 16, 1, 1),
        "head": (8, 50),
        "square": (8, 8),
        "bias": (8,),
    }
    constants = {name: random.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
    constants |= {
        "zero": np.float32(0),
        "six": np.float32(6),
        "first": 0,
        "axes": [0],
        "rest": [-1],
    }
    first = node("Conv", ["image", "w"], ["y"], strides=[2, 2], pads=[0, 0, 1, 1])
    nodes = [first, *MIDDLES[middle], node("MatMul", ["flat", "head"], ["scores"])]
    original = onnx_model(nodes, {"image": [None, 3, 32, 32]}, {"scores": [None, 50]}, constants)
    x = images(8)
    # Weights of 7 bits, because onnxruntime's integer kernels saturate on CPUs without VNNI.
    path = quantize_with_onnxruntime(
        original,
        x,
        tmp_path / "int8.onnx",
        quant_format=QuantFormat[form],
        activation_type=QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,
    )

    model = ci8.compile(path, device="cpu")
    assert model.report.convs_offloaded == model.report.convs_total > 0
    assert (model.report.regions, model.report.declined) == (1, ())
    expected = run_onnxruntime(path, x)
    assert np.abs(model(x) - expected).max() <= 1.01 * np.ptp(expected) / 255


@pytest.mark.parametrize("bounds", [["low", "high"], ["low"], ["", "high"]])
def test_clip_is_fused(bounds):
    weights = np.random.default_rng(0).normal(0, 0.3, (3, 3, 3, 3)).astype(np.float32)
    nodes = [node("Conv", ["image", "w"], ["a"]), node("Clip", ["a", *bounds], ["y"])]
    constants = {"w": weights, "low": np.float32(-0.25), "high": np.float32(0.5)}
    original = onnx_model(nodes, {"image": [8, 3, 32, 32]}, {"y": [8, 3, 30, 30]}, constants)
    x = images(8)
    quantized = quantize_model(original, lambda: [{"image": x}], symmetric=False)
    model = ci8.compile(quantized, device="cpu")
    assert model.report.declined == () and "clamp" in layers_of(model)[-1]["fused"]
    np.testing.assert_allclose(model(x), run_onnxruntime(quantized, x), atol=1e-5)
    # With no convolution beside it, it is TVM's.
    alone = onnx_model(nodes[1:], {"a": x.shape}, {"y": x.shape}, constants)
    np.testing.assert_array_equal(ci8.compile(alone, device="cpu")(x), run_onnxruntime(alone, x))
    assert ci8.compile(alone).report.regions == 0


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_auto_pad(mode, strides):
    weights = np.random.default_rng(0).normal(0, 0.3, (4, 3, 3, 4)).astype(np.float32)
    nodes = [node("Conv", ["image", "w"], ["y"], auto_pad=mode, strides=strides)]
    original = onnx_model(nodes, {"image": ["n", 3, 32, 32]}, {"y": None}, {"w": weights})
    x = images(2)
    quantized = quantize_model(original, lambda: [{"image": x}], symmetric=False)
    model = ci8.compile(quantized, device="cpu")
    assert model.report.declined == ()
    np.testing.assert_allclose(model(x), run_onnxruntime(quantized, x), atol=1e-5)


def qdq_convolution(before=(), between=(), scale_shape=(), zero_point=True, axis=0, **constants):
    """image -> `before` -> Q -> DQ -> `between` -> Conv. Each list ends in the name "padded"."""
    random = np.random.default_rng(0)
    constants |= {
        "step": np.float32(2**-5),
        "zero": np.int8(7),
        "integers": random.integers(-127, 128, (16, 3, 3, 3), np.int8),
        "scales": (2.0 ** random.integers(-9, -6, scale_shape)).astype(np.float32),
        "zeros": np.zeros(scale_shape, np.int8),
    }
    weights = ["integers", "scales", "zeros"][: 2 + zero_point]
    nodes = [
        *before,
        node("QuantizeLinear", ["padded" if before else "image", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["x"]),
        *between,
        node("DequantizeLinear", weights, ["w"], axis=axis),
        node("Conv", ["padded" if between else "x", "w"], ["y"], strides=[2, 2], pads=[1, 0, 0, 0]),
    ]
    return onnx_model(nodes, {"image": [2, 3, 32, 32]}, {"y": None}, constants)


def assert_exact(onnx_graph):
    model = ci8.compile(onnx_graph, device="cpu")
    assert model.report.convs_offloaded == 1
    assert model.report.declined == ()
    np.testing.assert_array_equal(model(images(2)), run_onnxruntime(onnx_graph, images(2)))
    return model


@pytest.mark.parametrize(
    "form",
    [
        {"scale_shape": (1,)},
        {"scale_shape": (16,), "axis": -4},
        {"scale_shape": (16,), "zero_point": False},
        {"zero_point": False},
    ],
    ids=str,
)
def test_ways_to_state_a_scale(form):
    assert_exact(qdq_convolution(**form))


def test_constants_as_nodes_and_initializers_as_inputs():
    model = qdq_convolution(scale_shape=(16,))
    graph = model.graph
    moved = [node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer[2:]]
    nodes = [*moved, *graph.node]
    del graph.initializer[2:], graph.node[:]
    graph.node.extend(nodes)
    graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, []) for t in graph.initializer
    )
    assert_exact(model)


@pytest.mark.parametrize(("place", "source"), [("before", "image"), ("between", "x")])
def test_pad_of_zeros_joins_the_convolution(place, source):
    pad = node("Pad", [source, "pads"], ["padded"])
    model = assert_exact(qdq_convolution(**{place: [pad]}, pads=[0, 0, 0, 2, 0, 0, 1, 1]))
    assert not any(layer["op"] == "gather" for layer in layers_of(model))


@pytest.mark.parametrize(
    ("inputs", "mode", "pads"),
    [
        (["one"], "constant", [0, 0, 0, 2, 0, 0, 1, 1]),
        ([], "constant", [0, 0, -1, 2, 0, 0, 1, -3]),
        (["", "axes"], "constant", [1, 2, 0, 3]),
        *(([], mode, [0, 0, 0, 2, 0, 0, 1, 1]) for mode in ("reflect", "edge", "wrap")),
    ],
)
def test_other_pads(inputs, mode, pads):
    pad = node("Pad", ["image", "pads", *inputs], ["padded"], mode=mode)
    model = qdq_convolution([pad], pads=pads, one=np.float32(1), axes=[-1, 2])
    model.opset_import[0].version, model.ir_version = 19, 9
    assert_exact(model)


def newest_opset():
    """In which onnxruntime can run a Q/DQ model."""
    for opset in range(onnx.defs.onnx_opset_version(), 20, -1):
        with contextlib.suppress(Exception):
            model = qdq_convolution()
            model.opset_import[0].version = opset
            run_onnxruntime(model, images(2))
            return opset
    raise AssertionError("onnxruntime runs no recent opset")


@pytest.mark.parametrize("opset", [13, 18, 19, 21, "newest"])
def test_opsets_with_external_data(opset, tmp_path):
    original = small_resnet(softmax=True, opset=newest_opset() if opset == "newest" else opset)
    path, x = tmp_path / "int8.onnx", images(4)
    quantize_with_onnxruntime(original, x, path, per_channel=True, use_external_data_format=True)
    assert path.with_suffix(".onnx.data").stat().st_size > 2000
    model = ci8.compile(path, device="cpu")
    assert (model.report.convs_offloaded, model.report.declined) == (2, ())
    np.testing.assert_allclose(model(x), run_onnxruntime(path, x), atol=1.01 / 255)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_weights_with_zero_points(form, tmp_path):
    x, unsigned = images(4), QuantType.QUInt8
    settings = {"quant_format": QuantFormat[form], "activation_type": unsigned}
    path = quantize_with_onnxruntime(
        small_resnet(), x, tmp_path / "int8.onnx", weight_type=unsigned, **settings
    )
    model, expected = ci8.compile(path, device="cpu"), run_onnxruntime(path, x)
    assert (model.report.convs_offloaded, model.report.declined) == (2, ())
    assert np.abs(model(x) - expected).max() <= 1.01 * np.ptp(expected) / 255


@pytest.mark.parametrize("weight_zero_point", ["", "one"])
@pytest.mark.parametrize("padding", [{"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_LOWER"}], ids=str)
def test_conv_integer(padding, weight_zero_point):
    random = np.random.default_rng(0)
    constants = {"w": random.integers(0, 128, (6, 2, 3, 2), np.uint8)}
    constants |= {"zero": np.uint8(37), "one": np.uint8(60)}
    inputs = ["x", "w", "zero", weight_zero_point]
    nodes = [node("ConvInteger", inputs, ["y"], group=2, strides=[2, 1], **padding)]
    original = onnx_model(nodes, {"x": ["n", 4, 9, 9]}, {"y": None}, constants)
    original.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    original.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    model, x = ci8.compile(original, device="cpu"), random.integers(0, 256, (2, 4, 9, 9), np.uint8)
    assert (model.report.convs_offloaded, model.report.declined) == (1, ())
    np.testing.assert_array_equal(model(x), run_onnxruntime(original, x), strict=True)


def resize(*inputs, **attributes):
    return [node("Resize", ["a", "", *inputs], ["y"], **attributes)]


SIZES_OF_A = [node("Shape", ["a"], ["shape"]), node("Slice", ["shape", "zero", "two"], ["leading"])]
# Each goes from "a", [batch, 4, 7, 10], to "y".
FLOAT_FORMS = {
    "resize by scales": resize("scales", nearest_mode="floor"),
    "resize along axes": resize("", "pixels", axes=[3, 2], mode="linear"),
    "resize by the input's size": [
        *SIZES_OF_A,
        node("Concat", ["leading", "pixels"], ["sizes"], axis=0),
        *resize("", "sizes", mode="linear", coordinate_transformation_mode="align_corners"),
    ],
    "chunk": [
        node("Shape", ["a"], ["channels"], start=1, end=2),
        node("Div", ["channels", "two"], ["half"]),
        node("Slice", ["a", "half", "channels", "one"], ["y"]),
    ],
    "slice that lists every axis": [node("Slice", ["a", "starts", "ends"], ["y"])],
    "uneven split": [node("Split", ["a"], ["b", "c", "y"], axis=3, num_outputs=3)],
    "hard-swish": [node("HardSwish", ["a"], ["y"])],
    "hard sigmoid": [node("HardSigmoid", ["a"], ["y"], alpha=0.3)],
    "max and min": [node("Max", ["low", "a"], ["b"]), node("Min", ["b", "high"], ["y"])],
    "global max": [node("GlobalMaxPool", ["a"], ["y"])],
    **{
        f"{op} {mode}": [node(op, ["a"], ["y"], kernel_shape=[4, 3], strides=[2, 2], auto_pad=mode)]
        for op in ("MaxPool", "AveragePool")
        for mode in ("SAME_UPPER", "SAME_LOWER")
    },
    **{
        f"transposed {key} {value}": [
            node("ConvTranspose", ["a", "back"], ["y"], strides=[2, 2], **{key: value})
        ]
        for key, value in [("output_shape", [14, 19]), ("auto_pad", "SAME_UPPER")]
    },
}


def after_a_convolution(nodes):
    random = np.random.default_rng(0)
    constants = {
        "w": random.normal(0, 0.5, (4, 3, 4, 1)).astype("f"),
        "back": random.normal(size=(4, 2, 3, 3)).astype("f"),
        **{"scales": np.float32([1, 1, 2, 1.5]), "odd_scales": np.float32([1, 1, 1.5, 1])},
        "smaller": np.float32([1, 1, 0.5, 0.3]),
        **{"zero": [0], "one": [1], "two": [2], "pixels": [13, 5]},
        **{"starts": [0, 0, 1, 0], "ends": [2**31 - 1, 2**31 - 1, 2**31 - 1, -2]},
        **{"low": np.float32(-0.5), "high": np.float32(1)},
    }
    nodes = [node("Conv", ["image", "w"], ["a"]), *nodes]
    return onnx_model(nodes, {"image": [None, 3, 10, 10]}, {"y": None}, constants, opset=18)


@pytest.mark.parametrize("form", FLOAT_FORMS)
def test_ops_arrive_in_a_form_that_is_offloaded(form):
    original, x = after_a_convolution(FLOAT_FORMS[form]), images(3, 10)
    model = ci8.compile(original, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    np.testing.assert_allclose(model(x), run_onnxruntime(original, x), atol=2e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        resize("odd_scales"),
        resize("odd_scales", mode="linear"),
        resize("smaller", mode="cubic", antialias=1),
        [
            node(
                "Resize",
                ["a", "", "", "pixels"],
                ["y"],
                axes=[2, 3],
                keep_aspect_ratio_policy="not_larger",
            )
        ],
    ],
)
def test_a_resize_that_relax_cannot_state_is_right(nodes):
    original, x = after_a_convolution(nodes), images(3, 10)
    model = ci8.compile(original, device="cpu")
    assert model.report.convs_offloaded == 1
    np.testing.assert_allclose(model(x), run_onnxruntime(original, x), atol=2e-5)


def test_local_functions():
    original = after_a_convolution([node("Rectify", ["a"], ["y"], domain="local")])
    body = [node("Relu", ["x"], ["y"])]
    function = helper.make_function("local", "Rectify", ["x"], ["y"], body, original.opset_import)
    original.functions.append(function)
    original.opset_import.append(helper.make_opsetid("local", 1))
    model, x = ci8.compile(original, device="cpu"), images(2, 10)
    assert model.report.declined == ()
    np.testing.assert_allclose(model(x), run_onnxruntime(original, x), atol=2e-5)
