import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import images, onnx_model, run_onnxruntime, small_resnet
from support.processes import run_python
from support.running import layers_of, operands_of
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
    assert set(parameters) == {"image", "r1", "p1", "r2", "average_scaled", "features"}
    assert (
        parameters["r1"] == parameters["p1"]
        and parameters["average_scaled"] == parameters["features"]
    )
    assert (parameters["image"][1], parameters["r1"][1]) == (0, -128)
    symmetric = activation_parameters(quantize(small_resnet(), symmetric=True))
    assert {zero_point for _, zero_point in symmetric.values()} == {0}


def input_limit(samples, **settings):
    net = FloatNet()
    quantized = ci8.quantize(net.model(net.conv("y", "image", 3, 1)), samples, **settings)
    return 127 * activation_parameters(quantized)["image"][0]


def test_each_method_against_its_definition():
    samples = np.random.default_rng(0).laplace(size=(64, 3, 32, 32)).astype(np.float32)
    samples[0, 0, 0, 0] = 25
    magnitudes = np.abs(samples.ravel())
    assert input_limit(samples, method="minmax") == pytest.approx(25)
    assert input_limit(samples, percentile=99) == pytest.approx(np.percentile(magnitudes, 99), 0.01)

    def squared_error(limit):
        steps = np.rint(magnitudes * 127 / limit).clip(max=127)
        return np.mean((steps * limit / 127 - magnitudes) ** 2)

    least = min(map(squared_error, np.arange(1, 25, 0.25)))
    assert squared_error(input_limit(samples)) < 1.01 * least < 0.9 * squared_error(25)
    # Divergence drops a lone outlier, and clips nothing of an even spread.
    assert np.percentile(magnitudes, 99.9) < input_limit(samples, method="entropy") < 13
    even = np.random.default_rng(0).uniform(-1, 1, samples.shape)
    assert input_limit(even, method="entropy") == pytest.approx(1, 0.01)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    samples = SAMPLES[:6]
    np.save(tmp_path / "x.npy", samples)
    np.savez(tmp_path / "x.npz", image=samples)
    expected = ci8.quantize(small_resnet(), samples, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == expected
    for source in (
        tmp_path / "x.npy",
        str(tmp_path / "x.npz"),
        {"image": samples.astype(np.float64)},
        list(samples),
        iter([samples[:4], samples[4:]]),
        ({"image": sample, "label": 0} for sample in samples),
        ((batch, np.zeros(2)) for batch in np.split(samples, 3)),
    ):
        assert ci8.quantize(small_resnet(), source) == expected


@pytest.mark.parametrize("method", ["percentile", "minmax"])
def test_memory_does_not_grow_with_the_samples(method):
    def peak(count):
        tracemalloc.start()
        ci8.quantize(small_resnet(), (images(1, seed=i) for i in range(count)), method=method)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    few = peak(10), peak(10)  # the first may import
    assert peak(200) - few[1] < 20 * SAMPLES[0].nbytes


def test_bias_correction_removes_a_layers_mean_error():
    net = FloatNet()
    original, samples = net.model(net.conv("y", "image", 3, 8, 3)), SAMPLES + 3

    def mean_error(**settings):
        quantized = ci8.quantize(original, samples, **settings)
        error = run_onnxruntime(quantized, samples) - run_onnxruntime(original, samples)
        return np.abs(error.mean((0, 2, 3), np.float64)).max()

    assert mean_error() < 1e-5 and mean_error(bias_correction=False) > 1e-2


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 2, 1, 3]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER", "group": 3},
    ],
)
def test_bias_correction_sees_the_layers_own_windows(attributes):
    net, samples = FloatNet(), SAMPLES + np.linspace(0, 6, 32, dtype=np.float32)
    weights = net.constant(net.random.normal(size=(6, 3 // attributes.get("group", 1), 3, 3)))
    original = net.model(net.op("Conv", "y", "image", weights, **attributes))
    ours, theirs = (
        run_onnxruntime(m, samples) for m in (ci8.quantize(original, samples), original)
    )
    assert np.abs((ours - theirs).mean((0, 2, 3), np.float64)).max() < 1e-5


def test_bias_correction_makes_up_for_rounding_before_a_pool():
    net = FloatNet()
    x = net.op(
        "GlobalAveragePool", "mean", net.op("Sigmoid", "x", net.conv("first", "image", 3, 8))
    )
    net.constants[net.nodes[0].input[2]][:] = -10  # so that most values round to 0
    net.constants[net.nodes[0].input[1]] *= 2
    original = net.model(net.conv("y", x, 8, 4))

    def mean_error(**settings):
        quantized = ci8.quantize(original, SAMPLES, **settings)
        error = run_onnxruntime(quantized, SAMPLES) - run_onnxruntime(original, SAMPLES)
        return np.linalg.norm(error.mean(0))

    assert mean_error() < 0.2 * mean_error(bias_correction=False)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MatMul"])
def test_weights_are_rounded_against_their_inputs_covariance(op):
    """600 channels that mix 8 signals: more than one block, and room to make up for errors."""
    random = np.random.default_rng(0)
    data = (random.normal(size=(19, 8, 8, 8)) @ random.normal(size=(8, 600))).astype(np.float32)
    data = data if op == "MatMul" else data.transpose(0, 3, 1, 2)
    shape = {"Conv": (4, 600, 1, 1), "ConvTranspose": (600, 4, 2, 2), "MatMul": (600, 4)}[op]
    weights = random.normal(size=shape).astype(np.float32)

    def model(array):
        node = helper.make_node(op, ["x", "w"], ["y"])
        return onnx_model([node], {"x": ["n", *data.shape[1:]]}, {"y": None}, {"w": array})

    quantized = ci8.quantize(model(weights), data[:16])
    stated = {t.name: numpy_helper.to_array(t) for t in quantized.graph.initializer}
    scales = stated["y.weight_scale"].reshape(-1, *[1] * (weights.ndim - 1 - (op != "Conv")))
    expected = run_onnxruntime(model(weights), data[16:])
    ours, nearest = (
        relative_error(run_onnxruntime(model(integers * scales), data[16:]), expected)
        for integers in (stated["y.weight_int8"], np.rint(weights / scales))
    )
    assert ours < 0.5 * nearest


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.AccuracyWarning")
def test_equalization_saves_small_channels():
    net, gains = FloatNet(), np.geomspace(1, 100, 16)
    x = net.op("Relu", "x", net.conv("first", "image", 3, 16, 3, gains))
    x = net.op("Add", "sum", net.conv("second", x, 16, 16, 3, group=16), x)
    y = net.conv("third", x, 16, 16)
    net.constants[net.nodes[-1].input[1]] /= gains[:, None, None].astype(np.float32)
    original, unseen = net.model(y), images(4, seed=2).clip(-2, 2)
    expected = run_onnxruntime(original, unseen)
    with_it, without = (
        relative_error(
            run_onnxruntime(ci8.quantize(original, SAMPLES, equalization=on), unseen), expected
        )
        for on in (True, False)
    )
    assert with_it < 0.5 * without


def test_float16_layers(device):
    original = small_resnet()
    quantized = ci8.quantize(original, SAMPLES, float16=["sec*", "head"])
    onnx.checker.check_model(quantized, full_check=True)
    assert set(activation_parameters(quantized)) == {"image"}
    stated, expected = run_onnxruntime(quantized, SAMPLES), run_onnxruntime(original, SAMPLES)
    assert relative_error(stated, expected) < 0.01
    model = ci8.compile(quantized, device=device)
    assert (model.report.declined, model.report.regions) == ((), 1)
    assert operands_of(model) == ["int8", "float16", "float16"]
    assert relative_error(model(SAMPLES), stated) < 0.002


def test_a_float16_model_keeps_the_types_of_its_ends():
    model = small_resnet()
    expected = run_onnxruntime(model, SAMPLES)
    for tensor in model.graph.initializer:
        half = numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    actual = run_onnxruntime(ci8.quantize(model, SAMPLES), SAMPLES.astype(np.float16))
    assert actual.dtype == np.float16 and relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
def test_dense_layers_in_other_forms(op):
    net = FloatNet(4)
    weights, bias = net.constant(net.random.normal(size=(48, 5))), net.constant([[1, 2, 3, 4, 5]])
    x = net.op("Flatten", "x", "image")
    if op == "Gemm":
        y = net.op(op, "y", x, weights, bias, alpha=0.5, beta=2.0)
    else:
        y = net.op("Add", "y", net.op(op, "product", x, weights), bias)
    original, samples = net.model(y), images(8, 4)
    quantized = ci8.quantize(original, samples)
    assert list(activation_parameters(quantized)) == ["image", "x"]
    actual = ci8.compile(quantized, device="cpu")(samples)
    assert relative_error(actual, run_onnxruntime(original, samples)) < 0.02


def test_onnxruntimes_default_settings_give_what_the_model_states():
    """Its integer kernel would saturate on the first layer, on x86 without VNNI."""
    net = FloatNet()
    x = net.op("Relu", "x", net.conv("first", "image", 3, 16, 3))
    net.constants[net.nodes[0].input[1]][:] = 0.1
    quantized = ci8.quantize(net.model(net.conv("y", x, 16, 4)), SAMPLES)
    session = onnxruntime.InferenceSession(quantized.SerializeToString())
    (actual,) = session.run(None, {"image": SAMPLES})
    assert relative_error(actual, run_onnxruntime(quantized, SAMPLES)) < 0.001


def test_a_weak_channels_bias_survives_onnxruntimes_integer_kernels():
    net = FloatNet()
    x = net.conv("x", "image", 3, 4, gains=[1e-12, 1, 1, 1])
    net.constants[net.nodes[-1].input[2]][0] = 2
    original = net.model(net.conv("y", x, 4, 4))
    quantized = ci8.quantize(original, SAMPLES, symmetric=True).SerializeToString()
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate on AVX2
    (actual,) = onnxruntime.InferenceSession(quantized, settings).run(None, {"image": SAMPLES})
    assert relative_error(actual, run_onnxruntime(original, SAMPLES)) < 0.03


@pytest.mark.parametrize(
    "first", ["import tvm_cudnn_int8", "import tvm_cudnn_int8.quantize.samples"]
)
def test_the_function_and_the_package_share_a_name(first, tmp_path):
    code = f"""
        {first}
        from tvm_cudnn_int8.quantize import quantize_model
        import sys, tvm_cudnn_int8 as ci8
        print(type(ci8.quantize).__name__, "tvm" in sys.modules, "rich" in sys.modules)
    """
    assert run_python(code, tmp_path).split() == ["function", "False", "False"]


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
    for settings, message in [
        ({"method": "kl"}, "one of mse, percentile, entropy, minmax"),
        ({"percentile": 0.999}, "between 50 and 100"),
        ({"percentile": 99, "method": "mse"}, "takes no percentile"),
        ({"float16": "secnod"}, r"nearest are \['second'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ci8.quantize(small_resnet(), SAMPLES, **settings)
    with pytest.raises(ValueError, match="no samples"):
        ci8.quantize(small_resnet(), iter([]))
