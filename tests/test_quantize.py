import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tvm_cudnn_int8 as ci8
from support.models import images, onnx_model, run_onnxruntime, small_resnet
from support.running import layers_of
from tvm_cudnn_int8.quantize import quantize_model

SAMPLES = images(16)


def quantize(model, symmetric=False, samples=SAMPLES):
    return quantize_model(model, lambda: [{"image": samples}], symmetric)


def activation_parameters(model):
    constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    nodes = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {n.input[0]: (constants[n.input[1]].item(), constants[n.input[2]].item()) for n in nodes}


@pytest.mark.parametrize("opset", [11, 17, 21])
@pytest.mark.parametrize("symmetric", [False, True])
def test_result_is_standard_onnx_close_to_the_float_model(opset, symmetric):
    original = small_resnet(opset=opset)
    quantized = quantize(original, symmetric)
    onnx.checker.check_model(quantized, full_check=True)
    expected, actual = run_onnxruntime(original, SAMPLES), run_onnxruntime(quantized, SAMPLES)
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()

    model = ci8.compile(quantized, device="cpu")
    assert (model.report.declined, len(layers_of(model))) == ((), 6)
    assert np.abs(model(SAMPLES) - actual).max() < 0.005 * np.abs(expected).max()


def test_only_stored_tensors_are_quantized():
    parameters = activation_parameters(quantize(small_resnet()))
    assert set(parameters) == {"image", "r1", "p1", "r2", "average", "features"}
    assert parameters["r1"] == parameters["p1"] and parameters["average"] == parameters["features"]
    assert (parameters["image"][1], parameters["r1"][1]) == (0, -128)
    symmetric = activation_parameters(quantize(small_resnet(), symmetric=True))
    assert {zero_point for _, zero_point in symmetric.values()} == {0}


def test_an_outlier_does_not_set_the_scale():
    samples = np.random.default_rng(0).uniform(-1, 1, (64, 3, 32, 32)).astype(np.float32)
    samples[0, 0, 0, 0] = 50
    scale, _ = activation_parameters(ci8.quantize(small_resnet(), samples, method="percentile"))[
        "image"
    ]
    assert scale == pytest.approx(1 / 127, rel=0.02)


def test_dead_channel_and_a_tensor_that_is_also_an_output():
    weights = np.zeros((3, 3, 1, 1), np.float32)
    weights[1:] = [[[[0.5]]], [[[1e-20]]]]
    nodes = [
        helper.make_node("Conv", ["image", "w", "b"], ["first"]),
        helper.make_node("Conv", ["first", "w", "b"], ["second"]),
    ]
    shape = ["n", 3, 32, 32]
    constants = {"w": weights, "b": np.full(3, -1.2, np.float32)}
    original = onnx_model(nodes, {"image": shape}, {"first": shape, "second": shape}, constants)
    for result in ci8.compile(quantize(original), device="cpu")(SAMPLES):
        np.testing.assert_allclose(result[:, ::2], -1.2, rtol=1e-6)


def test_refusals():
    with pytest.raises(ValueError, match="quantized already"):
        quantize(quantize(small_resnet()))
    with pytest.raises(ValueError, match="not finite"):
        quantize(small_resnet(), samples=SAMPLES * np.float32(np.nan))
