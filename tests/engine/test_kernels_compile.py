"""Our kernels compile for each architecture. NVRTC needs no GPU for that."""

import pytest

import tvm_cudnn_int8 as ci8
from support.every_op import every_op_net
from support.net import Net
from support.open_size_cases import CASES, network_of_integers
from support.texts import random_inputs


@pytest.mark.parametrize("architecture", [61, 90])
def test_each_op_and_step_compiles(architecture):
    net, outputs = every_op_net()
    kernels = ci8.compile(net.module(*outputs))._query("compile_kernels", 2, architecture, 1)
    assert {"depthwise", "fma", "softmax"} <= {k["tactic"] for k in kernels}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
def test_kernels_for_any_size_compile(architecture):
    """A kernel that takes an open size for a constant raises here."""
    names = [
        "detector",
        "encoder",
        "instance norm",
        "means along axes",
        "scores that are an output",
        "positions counted as RoBERTa does",
        "the token that CLIP pools",
    ]
    models = [network_of_integers()]
    for model, sizes in map(CASES.get, names):
        models.append(ci8.quantize(model, random_inputs(model, **sizes[0] | {"n": 8})))
    for model in models:
        assert ci8.compile(model)._query("build_kernels", architecture) > 0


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
