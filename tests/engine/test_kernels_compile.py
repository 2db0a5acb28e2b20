"""Our kernels compile for each architecture. NVRTC needs no GPU for that."""

import pytest

import tvm_cudnn_int8 as ci8
from support.every_op import every_op_net
from support.net import Net


@pytest.fixture(scope="module")
def model():
    net = Net(any_batch=True)
    x = net.round_trip(net.input(net.random.normal(size=(1, 3, 32, 32)).astype("float32")))
    x = net.relu(net.conv_layer(x, 128, (3, 3), padding=(1,) * 4))
    x = net.pool("max", net.round_trip(x, zero_point=-128), (3, 3), (2, 2), (1,) * 4)
    x = net.round_trip(net.add(net.conv_layer(x, 128, (3, 3), padding=(1,) * 4), x), zero_point=3)
    return ci8.compile(net.module(net.dense_layer(net.round_trip(net.mean(x)), 10)))


@pytest.mark.parametrize(
    ("architecture", "shared_kib"),
    [(75, 64), (80, 163), (86, 99), (90, 227), (100, 227), (120, 99)],
)
def test_each_tactic_compiles(model, architecture, shared_kib):
    kernels = model._query("compile_kernels", 4, architecture, 1)
    expected = {"mma", "split_k", "stem", "direct", "pool", "pointwise"}
    assert {k["tactic"] for k in kernels} == expected | ({"wgmma"} if architecture == 90 else set())
    assert max(k["shared_bytes"] for k in kernels) <= shared_kib * 1024


@pytest.mark.parametrize("architecture", [75, 90])
def test_each_op_and_step_compiles(architecture):
    net, outputs = every_op_net()
    kernels = ci8.compile(net.module(*outputs))._query("compile_kernels", 2, architecture, 1)
    assert {"depthwise", "fma", "softmax"} <= {k["tactic"] for k in kernels}


@pytest.mark.parametrize("classes", [10, 100, 1000])
def test_softmax_compiles_for_a_few_lanes_a_warp_and_a_block(classes):
    net = Net()
    y = net.softmax(net.dense_layer(net.dequantize(net.input(net.bytes((1, 16))), 0.1), classes), 1)
    kernels = ci8.compile(net.module(y))._query("compile_kernels", 1, 90, 1)
    assert "softmax" in {k["tactic"] for k in kernels}


def test_wgmma_shares_the_constants_of_every_kind_of_step():
    net = Net()
    y = net.conv_layer(net.quantized_input(1, 16, 9, 9, zero_point=5), 100)
    y = net.binary("divide", net.constant(net.floats((100, 1, 1))), y)
    model = ci8.compile(net.module(net.pool("max", y, (2, 2), (2, 2))))
    kernels = model._query("compile_kernels", 512, 90, 1)
    (wgmma,) = (k for k in kernels if k["tactic"] == "wgmma")
    assert "divide" in wgmma["signature"]
    assert wgmma["knobs"]["shared_constants"] == 1
