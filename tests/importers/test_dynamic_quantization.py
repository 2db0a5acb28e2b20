"""onnxruntime's `quantize_dynamic` takes each range from the whole batch, at run time."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import tvm_cudnn_int8 as ci8
from support.models import images, run_onnxruntime, small_resnet
from support.running import compile_for, reference_and_mma
from support.texts import by_onnxruntime, random_inputs


@reference_and_mma
@pytest.mark.parametrize(("weights", "batch"), [("QInt8", "n"), ("QUInt8", 4), ("QUInt8", 1)])
def test_a_network_is_one_region(backend, weights, batch, tmp_path):
    path, x = tmp_path / "int8.onnx", images(1 if batch == 1 else 4)
    quantize_dynamic(small_resnet(batch), path, weight_type=QuantType[weights], reduce_range=True)
    assert {"ConvInteger", "MatMulInteger"} <= {n.op_type for n in onnx.load(path).graph.node}
    model, expected = compile_for(backend, path), run_onnxruntime(path, x)
    assert (model.report.regions, model.report.declined) == (1, ())
    assert np.abs(model(x) - expected).max() <= np.ptp(expected) / 255


def parse(inputs, body):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net ({inputs}) => (y) {{ {body} }}'
    )
    weights = np.random.default_rng(0).integers(-64, 64, (16, 16), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


PRODUCT = """q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
    floats = Cast<to=1>(sums)"""


@reference_and_mma
def test_one_large_image_sets_the_range_for_all(backend):
    model = parse("float[n, length, 16] x", f"{PRODUCT}  y = Mul(floats, scale)")
    compiled = compile_for(backend, model)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    x = random_inputs(model, n=11, length=5)["x"]
    x[3, 2, 1], x[9, 0, 0] = 40, -23.75  # so that the scale is a quarter
    (expected,) = by_onnxruntime(model, {"x": x})
    np.testing.assert_array_equal(compiled(x), expected)
    assert not np.array_equal(compiled(x[:3]), expected[:3])


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.DeclinedWarning")
@pytest.mark.parametrize(
    "ending",
    [
        "y = Mul(z, scale)",
        "t = Transpose<perm=[1, 0, 2]>(floats)  y = Mul(t, scale)",
        "y = Mul(scale, scale)",
        "m = ReduceMax<axes=[1, 2]>(z)  s = ReduceMax<keepdims=0>(m)  y = Mul(z, s)",
    ],
)
def test_a_scale_that_meets_other_tensors_is_still_one_number(ending):
    model = parse("float[n, 3, 16] x, float[k, 1, 16] z", f"{PRODUCT}  {ending}")
    feeds = random_inputs(model, n=2, k=5)
    (expected,) = by_onnxruntime(model, feeds)
    actual = ci8.compile(model, device="cpu")(**feeds)
    np.testing.assert_allclose(actual, expected, 1e-6, strict=True)
