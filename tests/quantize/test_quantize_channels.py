"""A factor for each channel: it keeps the function, saves small channels, and costs no kernel."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import images, run_onnxruntime
from support.running import layers_of
from tvm_cudnn_int8.quantize.channels import ChannelFinder
from tvm_cudnn_int8.quantize.network import Network
from tvm_cudnn_int8.quantize.placement import Placement
from tvm_cudnn_int8.quantize.prepare import fold, normalize
from tvm_cudnn_int8.quantize.rescaling import rescale

SAMPLES = images(16, 8)


def integers(net, *values):
    return net.constant(values, np.int64)


def every_kind_of_layer(net):
    x = net.op("LeakyRelu", "x", net.conv("first", "image", 3, 12))
    x = net.op("Sub", "difference", x, net.conv("grouped", x, 12, 12, 3, group=3))
    weights = net.constant(net.random.normal(size=(12, 3, 2, 2)))
    x = net.op("Relu", "wide", net.op("ConvTranspose", "up", x, weights, strides=[2, 2], group=2))
    x = net.op("Tanh", "curved", net.conv("before_a_curve", x, 6, 5))
    x = net.op("Relu", "pixels", net.conv("before_flattening", x, 5, 2, strides=[8, 8]))
    x = net.op("Flatten", "flat", x)
    x = net.op("MatMul", "hidden", x, net.constant(net.random.normal(size=(8, 7))))
    y = net.op("Gemm", "y", x, net.constant(net.random.normal(size=(7, 4))))
    return y, {"grouped", "up", "before_a_curve", "before_flattening", "y"}


def gated(net):
    x = net.op("HardSwish", "x", net.conv("first", "image", 3, 16))
    y = net.silu("mixed", net.conv("depthwise", x, 16, 16, 3, group=16))
    few = net.conv("squeeze", net.op("ReduceMean", "mean", y, axes=[2, 3]), 16, 4)
    gate = net.op("Sigmoid", "gate", net.conv("excite", few, 4, 16))
    y = net.op("Add", "sum", net.conv("project", net.op("Mul", "gated", y, gate), 16, 16), x)
    y = net.op("Flatten", "flat", net.op("GlobalAveragePool", "pooled", y))
    y = net.op("Gemm", "y", y, net.constant(net.random.normal(size=(16, 4))))
    return y, {"depthwise", "squeeze", "excite", "project", "y"}


def split_and_joined(net):
    x = net.silu("x", net.conv("first", "image", 3, 32))
    net.nodes.append(onnx.helper.make_node("Split", [x], ["left", "right"], "split", axis=1))
    inner = net.op("Add", "sum", net.silu("more", net.conv("inner", "right", 16, 16, 3)), "left")
    part = net.op("Slice", "part", x, integers(net, 8), integers(net, 24), integers(net, 1))
    y = net.op("Concat", "all", inner, part, "right", axis=1)
    y = net.op("Resize", "up", y, "", net.constant([1, 1, 2, 2]), mode="nearest")
    return net.conv("y", y, 48, 4), {"inner", "y"}


def normalized_before_each_layer(net):
    stem = net.conv("stem", "image", 3, 16)
    both = net.op("Concat", "both", stem, net.conv("first", stem, 16, 16, 3), axis=1)
    statistics = (net.constant(net.random.uniform(0.5, 1, 32)) for _ in range(4))
    x = net.op("Relu", "x", net.op("BatchNormalization", "norm", both, *statistics))
    return net.conv("y", x, 32, 4), {"first", "y"}


def channels_last(net):
    stem = net.conv("stem", "image", 3, 16)
    x = net.op(
        "Transpose", "last", net.conv("depthwise", stem, 16, 16, 3, group=16), perm=[0, 2, 3, 1]
    )
    x = net.op("LayerNormalization", "norm", x, net.constant(net.random.uniform(1, 2, 16)))
    x = net.op("MatMul", "dense", x, net.constant(net.random.normal(size=(16, 16))))
    x = net.op("Add", "sum", net.op("Transpose", "back", x, perm=[0, 3, 1, 2]), stem)
    x = net.op("InstanceNormalization", "again", x, net.constant([1] * 16), net.constant([0] * 16))
    return net.conv("y", x, 16, 4), {"depthwise", "dense", "y"}


CONVOLUTIONAL = [every_kind_of_layer, gated, split_and_joined, normalized_before_each_layer]


@pytest.mark.parametrize("block", [*CONVOLUTIONAL, channels_last])
def test_any_factors_keep_the_float_function(block):
    net, feeds = FloatNet(8), {"image": SAMPLES[:1]}
    output, rescaled_readers = block(net)
    original = net.model(output)
    network = Network(fold(normalize(original, feeds)), feeds)
    finder = ChannelFinder(network, Placement(network, ()))
    chosen = [(one, net.random.uniform(0.2, 5, one.count).astype("f4")) for one in finder.find()]
    factors = rescale(finder, chosen).factors
    assert {name for name, sides in factors.items() if "input" in sides} == rescaled_readers
    results = (run_onnxruntime(model, SAMPLES) for model in (ir.to_proto(network.model), original))
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize("block", CONVOLUTIONAL)
def test_factors_cost_no_kernel(block):
    net = FloatNet(8)
    original = net.model(block(net)[0])
    quantized, plain = (ci8.quantize(original, SAMPLES, equalization=on) for on in (True, False))
    model = ci8.compile(quantized, device="cpu")
    assert (model.report.declined, model.report.regions) == ((), 1)
    assert len(layers_of(model)) <= len(layers_of(ci8.compile(plain, device="cpu")))
    assert relative_error(model(SAMPLES), run_onnxruntime(quantized, SAMPLES)) < 0.005


def test_a_small_skip_does_not_share_the_factors_of_a_large_sum():
    net, gains = FloatNet(8), np.geomspace(0.005, 2, 16)
    x = net.op("HardSwish", "x", net.conv("first", "image", 3, 16, 3, gains))
    y = net.op("Relu", "mixed", net.conv("depthwise", x, 16, 16, 3, 1 / gains, group=16))
    original = net.model(
        net.conv("y", net.op("Add", "sum", net.conv("project", y, 16, 16), x), 16, 8)
    )
    results = (
        run_onnxruntime(model, SAMPLES) for model in (ci8.quantize(original, SAMPLES), original)
    )
    assert relative_error(*results) < 0.05


@pytest.mark.parametrize("activation", ["HardSwish", "Tanh", "Relu"])
def test_a_depthwise_layers_small_channels_are_saved_after_any_activation(activation):
    net, gains = FloatNet(8), np.geomspace(0.005, 2, 16)
    x = net.op(activation, "x", net.conv("first", "image", 3, 16, 3, gains))
    original = net.model(net.conv("y", x, 16, 16, 3, 1 / gains, group=16))
    unseen = images(4, 8, seed=2).clip(-2, 2)
    expected = run_onnxruntime(original, unseen)
    with_it, without = (
        relative_error(
            run_onnxruntime(ci8.quantize(original, SAMPLES, equalization=on), unseen), expected
        )
        for on in (True, False)
    )
    assert with_it < 0.2 * without
