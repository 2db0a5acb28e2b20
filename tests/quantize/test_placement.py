"""Where the quantizer puts Q/DQ in the blocks of common networks."""

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import images, run_onnxruntime

SAMPLES = images(8, 16)


def mobilenet(net):
    def relu6(name, x):
        return net.op("Clip", name, x, net.constant(0), net.constant(6))

    x = net.op("HardSwish", "x", net.conv("stem", "image", 3, 16, 3))
    y = relu6("wide", net.conv("expand", x, 16, 32))
    y = relu6("mixed", net.conv("depthwise", y, 32, 32, 3, group=32))
    y = net.op("Add", "sum", net.conv("project", y, 32, 16), x)
    return net.conv("head", y, 16, 8), ["image", "x", "wide", "mixed", "sum"]


def efficientnet(net):
    x = net.silu("x", net.conv("stem", "image", 3, 16, 3))
    y = net.silu("mixed", net.conv("depthwise", x, 16, 16, 3, group=16))
    gate = net.silu("few", net.conv("squeeze", net.op("GlobalAveragePool", "mean", y), 16, 4))
    gate = net.op("Sigmoid", "gate", net.conv("excite", gate, 4, 16))
    y = net.conv("project", net.op("Mul", "gated", gate, y), 16, 8)
    return y, ["image", "x", "mixed", "mean", "few", "gated"]


def densenet(net):
    def layer(name, x, channels):
        statistics = (net.constant(net.random.uniform(0.5, 1, channels)) for _ in range(4))
        x = net.op("BatchNormalization", f"{name}.norm", x, *statistics)
        return net.conv(name, net.op("Relu", f"{name}.in", x), channels, 16, 3)

    stem = net.conv("stem", "image", 3, 16, 3)
    first = layer("first", stem, 16)
    second = layer("second", net.op("Concat", "two", stem, first, axis=1), 32)
    y = layer("third", net.op("Concat", "three", stem, first, second, axis=1), 48)
    return y, ["image", "first.in", "second.in", "third.in", "stem first second two three"]


def unet(net):
    skip = net.op("Relu", "skip", net.conv("down", "image", 3, 16, 3))
    x = net.op("MaxPool", "pooled", skip, kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Relu", "low", net.conv("middle", x, 16, 32, 3))
    weights = net.constant(net.random.normal(0, 0.2, (32, 16, 2, 2)))
    x = net.op("ConvTranspose", "up", x, weights, strides=[2, 2])
    y = net.conv("head", net.op("Concat", "both", skip, x, axis=1), 32, 2, 3)
    return y, ["image", "low", "skip pooled up both"]


def centernet(net):
    x = net.op("Relu", "x", net.conv("stem", "image", 3, 16, 3))
    weights = net.constant(net.random.normal(0, 0.5, (16, 1, 4, 4)))
    x = net.op("ConvTranspose", "up", x, weights, strides=[2, 2], pads=[1] * 4, group=16)
    return net.conv("head", x, 16, 2), ["image", "x", "up"]


def yolo(net):
    x = net.silu("x", net.conv("stem", "image", 3, 32, 3))
    net.nodes.append(onnx.helper.make_node("Split", [x], ["left", "right"], "split", axis=1))
    y = net.silu("low", net.conv("down", "right", 16, 16, 3, strides=[2, 2]))
    y = net.op("Resize", "up", y, "", net.constant([1, 1, 2, 2]), mode="nearest")
    y = net.op("Concat", "both", "left", y, axis=1)
    boxes = net.op("Mul", "pixels", net.conv("boxes", y, 32, 4), net.constant(640))
    scores = net.op("Sigmoid", "chances", net.conv("scores", y, 32, 4))
    return net.op("Concat", "y", boxes, scores, axis=1), ["image", "x left right low up both"]


@pytest.mark.parametrize("block", [mobilenet, efficientnet, densenet, unet, centernet, yolo])
def test_only_stored_tensors_are_quantized(block):
    net = FloatNet(16)
    output, groups = block(net)
    original = net.model(output)
    quantized = ci8.quantize(original, SAMPLES)
    onnx.checker.check_model(quantized, full_check=True)

    constants = {tensor.name: tensor.raw_data for tensor in quantized.graph.initializer}
    by_scale = {}
    for node in quantized.graph.node:
        if node.op_type == "QuantizeLinear":
            by_scale.setdefault(constants[node.input[1]], set()).add(
                node.input[0].removesuffix("_scaled")
            )
    assert sorted(map(sorted, by_scale.values())) == sorted(sorted(g.split()) for g in groups)

    stated = run_onnxruntime(quantized, SAMPLES)
    assert relative_error(stated, run_onnxruntime(original, SAMPLES)) < 0.05
    model = ci8.compile(quantized, device="cpu")
    assert (model.report.declined, model.report.regions) == ((), 1)
    assert relative_error(model(SAMPLES), stated) < 0.005


def test_a_skewed_tensor_gets_a_zero_point_unless_that_would_slow_a_convolution():
    net = FloatNet(16)
    x = net.silu("before_3x3", net.conv("first", "image", 3, 16))
    x = net.silu("before_1x1", net.conv("second", x, 16, 16, 3))
    quantized = ci8.quantize(net.model(net.conv("third", x, 16, 16)), SAMPLES)
    zero_points = {t.name: onnx.numpy_helper.to_array(t) for t in quantized.graph.initializer}
    assert zero_points["before_3x3_scaled_zero_point"] == 0
    assert np.int8(-128) < zero_points["before_1x1_scaled_zero_point"] < -100


def test_a_shared_scale_covers_a_part_that_is_computed_from_another():
    net = FloatNet(16)
    small = net.op("Relu", "small", net.conv("first", "image", 3, 16))
    both = net.op("Concat", "both", small, net.conv("large", small, 16, 16, gains=10), axis=1)
    original = net.model(net.conv("y", both, 32, 8))
    actual = run_onnxruntime(ci8.quantize(original, SAMPLES), SAMPLES)
    assert relative_error(actual, run_onnxruntime(original, SAMPLES)) < 0.15
