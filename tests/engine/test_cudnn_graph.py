"""What cuDNN is asked for, checked without a GPU."""

import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import layers_of


def cudnn_graph(net, y):
    """That of the one convolution, with its result kept in the arena where it can be."""
    if str(y.expr.ty.dtype) != "int32":
        y = net.in_arena(y)
    (graph,) = (layer["cudnn"] for layer in layers_of(ci8.compile(net.module(y))) if layer["cudnn"])
    return graph


def tensor(graph, role):
    (found,) = (t for t in graph["tensors"] if t["role"] == role)
    return found["dtype"], found["dimensions"], found["strides"]


def kinds(graph):
    return [op["kind"] for op in graph["ops"]]


def test_int8_to_int8_is_nhwc_with_padded_channels():
    net = Net()
    x = net.quantized_input(1, 18, 9, 7)
    y = net.conv_layer(x, 36, (3, 2), stride=(2, 1), padding=(0, 1, 2, 0), dilation=(1, 2))
    graph = cudnn_graph(net, net.quantize(net.relu(y), 0.1))
    assert tensor(graph, "input") == ("int8", [1, 32, 9, 7], [2016, 1, 224, 32])
    assert tensor(graph, "weights") == ("int8", [48, 32, 3, 2], [192, 1, 64, 32])
    assert tensor(graph, "output") == ("int8", [1, 48, 5, 6], [1440, 1, 288, 48])
    assert (graph["padding"], graph["stride"], graph["dilation"]) == ([0, 1, 2, 0], [2, 1], [1, 2])
    assert kinds(graph) == ["conv", "multiply", "add", "relu"]
    assert [op["compute"] for op in graph["ops"]] == ["int32", "float32", "float32", "float32"]


def test_float32_output():
    net = Net()
    graph = cudnn_graph(net, net.conv_layer(net.quantized_input(1, 16, 4, 4), 16))
    assert tensor(graph, "output")[0] == "float32"


def test_int32_output_never_passes_through_a_float():
    net = Net()
    y = net.conv(net.input(net.bytes((1, 16, 4, 4))), net.constant(net.bytes((16, 16, 1, 1))))
    graph = cudnn_graph(net, y)
    assert [t["dtype"] for t in graph["tensors"]] == ["int8", "int8", "int32", "int32"]
    assert [(op["kind"], op["compute"]) for op in graph["ops"]] == [
        ("conv", "int32"),
        ("identity", "int32"),
    ]


def test_rounding_before_a_skip_is_an_int8_tensor():
    net = Net()
    skip = net.in_arena(net.quantized_input(1, 16, 4, 4))
    y = net.round_trip(net.conv_layer(net.quantized_input(1, 16, 4, 4), 16))
    graph = cudnn_graph(net, net.quantize(net.add(y, skip), 0.1))
    virtual = [t["dtype"] for t in graph["tensors"] if t["role"] == "virtual"]
    assert virtual[0] == "float32", "typed int32, the convolution's result can crash cuDNN"
    assert virtual.count("int8") == 1
    assert tensor(graph, "added")[0] == "int8"
    assert graph["steps_left"] == 0


def test_zero_points_need_a_padded_copy_and_a_tail():
    net = Net()
    x = net.dequantize(net.input(net.bytes((1, 16, 4, 4))), 2**-6, 7)
    y = net.add(net.exact_conv(x, 16, 3), net.eighths((1, 16, 1, 1), "float32"))
    graph = cudnn_graph(net, net.quantize(y, 2**-3, 5))  # with ties, its zero point stays a step
    assert graph["copies_input"] and graph["padding"] == [0, 0, 0, 0]
    assert tensor(graph, "input")[1] == [1, 16, 6, 6]
    assert (tensor(graph, "output")[0], graph["steps_left"]) == ("float32", 2)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_floats_are_summed_in_float32_by_the_convolution_alone(dtype):
    net = Net()
    x, w = net.input(net.floats((1, 5, 4, 4), dtype)), net.floats((20, 5, 1, 1), dtype)
    graph = cudnn_graph(net, net.conv(x, net.constant(w)))
    assert [t["dtype"] for t in graph["tensors"]] == [dtype] * 3
    assert [(op["kind"], op["compute"]) for op in graph["ops"]] == [("conv", "float32")]


def test_a_slice_has_the_strides_of_its_host():
    net = Net()
    x = net.quantized_input(1, 16, 4, 4)
    other = net.round_trip(net.in_arena(net.quantized_input(1, 32, 4, 4)), 0.1)
    graph = cudnn_graph(net, net.concat([other, net.round_trip(net.conv_layer(x, 16), 0.1)]))
    assert tensor(graph, "output") == ("int8", [1, 16, 4, 4], [768, 1, 192, 48])
