"""Graphs in the forms that exporters write, checked against onnxruntime."""

import numpy as np
import pytest
from onnx import helper
from onnxruntime.quantization import QuantFormat, QuantType

import tvm_cudnn_int8 as ci8
from support.models import images, onnx_model, quantize_with_onnxruntime, run_onnxruntime
from support.running import layers_of
from tvm_cudnn_int8.quantize import quantize_model

node = helper.make_node
# Each goes from "y", [batch, 8, 16, 16], to "flat", [batch, 8]; and the ops that it leaves to TVM.
MIDDLES = {
    "relu6 and depthwise": (
        [
            node("Clip", ["y", "zero", "six"], ["a"]),
            node("Conv", ["a", "depthwise"], ["b"], group=8, pads=[1] * 4),
            node("ReduceMean", ["b"], ["flat"], axes=[-1, -2], keepdims=0),
        ],
        set(),
    ),
    "view by the input's size": (
        [
            node("GlobalAveragePool", ["y"], ["a"]),
            node("Shape", ["a"], ["shape"]),
            node("Gather", ["shape", "first"], ["n"]),
            node("Unsqueeze", ["n", "axes"], ["sizes"]),
            node("Concat", ["sizes", "rest"], ["target"], axis=0),
            node("Reshape", ["a", "target"], ["flat"]),
        ],
        set(),
    ),
    "concatenation": (
        [
            node("MaxPool", ["y"], ["a"], kernel_shape=[3, 3], pads=[1] * 4),
            node("Concat", ["y", "a"], ["b"], axis=1),
            node("Conv", ["b", "squeeze"], ["c"]),
            node("GlobalAveragePool", ["c"], ["d"]),
            node("Flatten", ["d"], ["flat"]),
        ],
        {"concat"},
    ),
    "skip, pool and dense": (
        [
            node("Conv", ["y", "depthwise", "bias"], ["a"], group=8, auto_pad="SAME_UPPER"),
            node("Add", ["a", "y"], ["b"]),
            node("AveragePool", ["b"], ["c"], kernel_shape=[15, 15], strides=[15, 15]),
            node("Flatten", ["c"], ["d"]),
            node("Gemm", ["d", "square", "bias"], ["flat"], transB=1),
        ],
        set(),
    ),
    "leaky relu and softmax": (
        [
            node("LeakyRelu", ["y"], ["a"], alpha=0.2),
            node("GlobalAveragePool", ["a"], ["b"]),
            node("Flatten", ["b"], ["c"]),
            node("Softmax", ["c"], ["flat"]),
        ],
        {"leakyrelu", "mean", "reshape", "softmax"},
    ),
    "silu": (
        [
            node("Sigmoid", ["y"], ["a"]),
            node("Mul", ["y", "a"], ["b"]),
            node("GlobalAveragePool", ["b"], ["c"]),
            node("Flatten", ["c"], ["flat"]),
        ],
        {"sigmoid", "multiply"},
    ),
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
    nodes, left = MIDDLES[middle]
    first = node("Conv", ["image", "w"], ["y"], strides=[2, 2], pads=[0, 0, 1, 1])
    nodes = [first, *nodes, node("MatMul", ["flat", "head"], ["scores"])]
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
    assert {declined.op for declined in model.report.declined} - {"quantize", "dequantize"} == left
    assert left or not model.report.declined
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
    assert model.report.declined == () and "; clamp" in layers_of(model)[-1]["signature"]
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


def assert_exact(onnx_graph, left=()):
    model = ci8.compile(onnx_graph, device="cpu")
    assert model.report.convs_offloaded == 1
    assert tuple(declined.op for declined in model.report.declined) == left
    np.testing.assert_array_equal(model(images(2)), run_onnxruntime(onnx_graph, images(2)))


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
    assert_exact(qdq_convolution(**{place: [pad]}, pads=[0, 0, 0, 2, 0, 0, 1, 1]))


@pytest.mark.parametrize(("inputs", "mode"), [(["one"], "constant"), ([], "reflect")])
def test_other_pads_stay_with_tvm(inputs, mode):
    pad = node("Pad", ["image", "pads", *inputs], ["padded"], mode=mode)
    model = qdq_convolution([pad], pads=[0, 0, 0, 2, 0, 0, 1, 1], one=np.float32(1))
    assert_exact(model, left=("pad",))
