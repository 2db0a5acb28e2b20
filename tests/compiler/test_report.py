"""The report counts what the layers really multiply."""

import json

import numpy as np
import pytest
from onnx import helper

import tvm_cudnn_int8 as ci8
from support.models import images, onnx_model, run_onnxruntime, small_resnet
from support.running import operands_of
from tvm_cudnn_int8._reasons import Cause
from tvm_cudnn_int8._runtime.native import saved_report


def with_scales_of(dtype):
    """Q/DQ around one convolution, all in the scales' type."""
    node = helper.make_node
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["dq"]),
        node("DequantizeLinear", ["w", "scale", "zero"], ["dw"]),
        node("Conv", ["dq", "dw"], ["y"]),
    ]
    weights = np.arange(12, dtype=np.int8).reshape(4, 3, 1, 1)
    constants = {"scale": dtype(2**-4), "zero": np.int8(0), "w": weights}
    model = onnx_model(nodes, {"x": [1, 3, 4, 4]}, {"y": [1, 4, 4, 4]}, constants, 19)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.DeclinedWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_scales_of_either_width_are_counted_as_they_run(dtype):
    model, x = ci8.compile(with_scales_of(dtype), device="cpu"), images(1, 4).astype(dtype)
    (operand,) = operands_of(model)
    assert operand == "int8" or dtype is np.float16
    int8, floats = (1, 0) if operand == "int8" else (0, 1)
    assert str(model.report).startswith(
        f"Convolutions and products: {int8} in int8, {floats} in float. Left to TVM: "
    )
    assert model.report.convs_offloaded == model.report.convs_total == 1
    np.testing.assert_allclose(model(x), run_onnxruntime(with_scales_of(dtype), x), atol=4e-3)


@pytest.fixture(scope="module")
def mixed():
    """Two layers in int8 and one in float16, then an asinh and a product across images."""
    network = ci8.quantize(small_resnet(2), images(2), float16=["second"])
    network.graph.node.append(helper.make_node("Asinh", ["scores"], ["curve"]))
    product = helper.make_node("Einsum", ["curve", "curve"], ["y"], equation="ac,bc->ab")
    network.graph.node.append(product)
    network.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [2, 2]))
    return ci8.compile(network, device="cpu")


def test_the_headline_owns_up_to_products_that_tvm_runs(mixed):
    assert str(mixed.report).splitlines()[:2] == [
        f"Convolutions and products: 2 in int8, 1 in float. Left to TVM: "
        f"{len(mixed.report.declined)} ops, with 1 more of the convolutions and products.",
        "2 of 2 convolutions offloaded, in 1 region.",
    ]


def test_a_report_of_the_first_release_is_counted_from_the_layers(mixed):
    saved = json.loads(json.dumps(mixed.report.to_dict()))
    del saved["int8_products"], saved["float_products"]
    for node in saved["declined"]:
        del node["cause"]
    report = saved_report(saved, [mixed._program])
    assert report == mixed.report and str(report) == str(mixed.report)
    assert report.declined[0].cause is Cause.OP
    unknown = saved_report({**saved, "regions": 2}, [mixed._program])
    assert unknown.int8_products is None and "does not record" in str(unknown)
