"""What the quantizer chooses by its effect on the outputs: ranges, skips and float16."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import images, onnx_model, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error::tvm_cudnn_int8.AccuracyWarning")
SAMPLES = images(40, 8)


def top_of(quantized, tensor):
    constants = {t.name: numpy_helper.to_array(t) for t in quantized.graph.initializer}
    return constants[f"{tensor}_scale"] * (127 - int(constants[f"{tensor}_zero_point"]))


def two_branches(last="Identity"):
    net = FloatNet(8)
    parts = [
        net.conv(f"{name}.out", net.conv(name, "image", 3, 8, 3), 8, 8, gains=gain)
        for name, gain in (("loud", 1), ("quiet", 0.001))
    ]
    y = net.op("Add", "sum", *parts)
    model = net.model(net.op(last, "y", y, **({"axis": 1} if last == "ArgMax" else {})))
    if last == "ArgMax":
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


@pytest.mark.parametrize("last", ["Identity", "ArgMax"])
def test_a_tensor_whose_rounding_does_not_show_gets_room(last):
    chosen, seen = (
        ci8.quantize(two_branches(last), SAMPLES, equalization=False, method=method)
        for method in ("mse", "minmax")
    )
    assert top_of(chosen, "quiet") > 2 * top_of(seen, "quiet")
    assert top_of(chosen, "loud") < 1.25 * top_of(seen, "loud")


@pytest.mark.parametrize(("last", "is_clipped"), [("Tanh", True), ("Identity", False)])
def test_outliers_are_clipped_only_if_the_outputs_do_not_mind(last, is_clipped):
    samples = np.random.default_rng(0).normal(size=(40, 3, 8, 8)).astype(np.float32)
    samples[:, :, 0, :2] = 30, -30
    net = FloatNet(8)
    x = net.op("Conv", "x", "image", net.constant(np.ones((3, 1, 1, 1))), group=3)
    original = net.model(net.op(last, "y", x))
    chosen, seen = (ci8.quantize(original, samples, method=method) for method in ("mse", "minmax"))
    errors = [
        relative_error(run_onnxruntime(model, samples), run_onnxruntime(original, samples))
        for model in (chosen, seen)
    ]
    assert (top_of(chosen, "image") < 25) == is_clipped
    assert errors[0] < (0.8 if is_clipped else 1.05) * errors[1]


def with_skips(gain, channels_last):
    """Two blocks as in ConvNeXt. onnxruntime may move a sum to either side of a transposition."""
    net = FloatNet(8)

    def norm(name, x):
        scales = net.constant(np.geomspace(0.3, 3, 16))
        return net.op("LayerNormalization", name, x, scales)

    def moved(x, order):
        return net.op("Transpose", f"{x}.{order[1]}", x, perm=order)

    last, first = [0, 2, 3, 1], [0, 3, 1, 2]
    x = net.conv("stem", "image", 3, 16, 3)
    x = norm("start", moved(x, last)) if channels_last else x
    for name in ("one", "two"):
        y = net.conv(f"{name}.dw", moved(x, first) if channels_last else x, 16, 16, 3, group=16)
        weights = net.constant(net.random.normal(0, gain / 4, (16, 16)))
        y = net.op("MatMul", f"{name}.dense", norm(f"{name}.norm", moved(y, last)), weights)
        x = net.op("Add", name, x, y if channels_last else moved(y, first))
    return net.model(norm("y", x if channels_last else moved(x, last)))


def float16_tensors(model):
    casts = (node for node in model.graph.node if node.op_type == "Cast")
    return sum(node.attribute[0].i == onnx.TensorProto.FLOAT16 for node in casts)


@pytest.mark.parametrize("equalization", [True, False])
@pytest.mark.parametrize("channels_last", [True, False])
def test_a_skip_reads_int8_where_that_is_harmless(channels_last, equalization):
    original = with_skips(3, channels_last)
    quantized = ci8.quantize(original, SAMPLES, equalization=equalization)
    onnx.checker.check_model(quantized, full_check=True)
    # Only what the norms read is left.
    assert float16_tensors(quantized) == 3 + channels_last
    model, expected = ci8.compile(quantized, device="cpu"), run_onnxruntime(original, SAMPLES)
    assert (model.report.regions, model.report.declined) == (1, ())
    for actual in (model(SAMPLES), run_onnxruntime(quantized, SAMPLES)):
        assert relative_error(actual, expected) < 0.07


def test_a_skip_that_carries_the_result_stays_float16():
    assert float16_tensors(ci8.quantize(with_skips(0.01, False), SAMPLES)) == 5


def test_a_target_takes_the_skips_out_of_int8_too():
    original = with_skips(3, False)
    accuracy = ci8.accuracy_of(quantized := ci8.quantize(original, SAMPLES, target=0.997))
    assert accuracy["target_met"]
    assert relative_error(*(run_onnxruntime(m, SAMPLES) for m in (quantized, original))) < 0.003


def test_a_rough_result_is_mended_though_it_is_not_poor():
    net = FloatNet(8)
    x = net.op("Relu", "x", net.conv("first", "image", 3, 32, 3))
    x = net.conv("pairs", net.op("Relu", "wide", net.conv("second", x, 32, 32, 3)), 32, 4)
    x = net.conv("fragile", net.op("Add", "offset", x, net.constant(100)), 4, 4)
    weights = net.constants[net.nodes[-1].input[1]]
    weights -= weights.mean(1, keepdims=True)
    original = net.model(net.op("Flatten", "y", x))
    rough = ci8.accuracy_of(ci8.quantize(original, SAMPLES, target=0.01))
    assert rough["outputs"][0]["error"] > 0.1 and not rough["poor"]
    mended = ci8.accuracy_of(ci8.quantize(original, SAMPLES))
    assert mended["float16_layers"] == ["fragile"] and mended["outputs"][0]["error"] < 0.05


def gated():
    net = FloatNet(8)
    x = net.op("Relu", "x", net.conv("stem", "image", 3, 16, 3))
    gate = net.op("Sigmoid", "gate", net.conv("se", net.op("GlobalAveragePool", "mean", x), 16, 16))
    return net.model(net.conv("y", net.op("Mul", "gated", x, gate), 16, 4))


def test_nothing_is_rounded_to_int8_on_the_way_to_a_float16_layer():
    quantized = ci8.quantize(original := gated(), SAMPLES, float16="y")
    nodes = (node for node in quantized.graph.node if node.op_type == "QuantizeLinear")
    assert {node.input[0].removesuffix("_scaled") for node in nodes} == {"image", "mean"}
    model = ci8.compile(quantized, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert relative_error(model(SAMPLES), run_onnxruntime(original, SAMPLES)) < 0.02


def test_a_tensor_that_a_target_takes_out_of_int8_is_stored_as_float16():
    with pytest.warns(ci8.AccuracyWarning, match="not reached"):
        quantized = ci8.quantize(gated(), SAMPLES, target=1)
    # Each layer's input, and the tensor that waits for its gate.
    assert float16_tensors(quantized) == 4


def test_a_trial_that_is_not_finite_leaves_the_ranges_alone():
    """Less its mean error, a pool of zeros is negative, and has no root."""
    net = FloatNet(8)
    x = net.op("Relu", "x", net.conv("stem", "image", 3, 16))
    roots = net.op(
        "Pow", "roots", net.op("MaxPool", "pool", x, kernel_shape=[2, 2]), net.constant(0.5)
    )
    original = net.model(net.conv("y", roots, 16, 4))
    actual = run_onnxruntime(ci8.quantize(original, SAMPLES), SAMPLES)
    assert relative_error(actual, run_onnxruntime(original, SAMPLES)) < 0.05


def test_samples_of_many_lengths():
    net = FloatNet(8)
    x = net.op("Conv", "x", "sound", net.constant(net.random.normal(size=(8, 2, 3))))
    x = net.op("AveragePool", "pool", x, kernel_shape=[2])
    net.op("Conv", "y", x, net.constant(net.random.normal(size=(4, 8, 3))))
    original = onnx_model(net.nodes, {"sound": ["n", 2, "length"]}, {"y": None}, net.constants)
    # The longer one is not among those that the mean errors are taken over.
    samples = [
        net.random.normal(size=(1, 2, 30 + (index == 8))).astype("f4") for index in range(30)
    ]
    actual = run_onnxruntime(ci8.quantize(original, samples), samples[8])
    assert relative_error(actual, run_onnxruntime(original, samples[8])) < 0.05
