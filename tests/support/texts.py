"""Models in ONNX's text form, run on random inputs and compared with onnxruntime."""

import numpy as np
import onnx.parser
import onnxruntime

import tvm_cudnn_int8 as ci8


def parse(opset, inputs, body, constants="", outputs="y"):
    """The outputs' types are left for each executor to work out."""
    results = ", ".join(f"float {name}" for name in outputs.split(", "))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "trt" : 1]>'
        f"g ({inputs}) => ({results}) {f'<{constants}>' if constants else ''} {{ {body} }}"
    )
    for output in model.graph.output:
        output.ClearField("type")
    return model


def random_inputs(model, **sizes):
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or sizes.get(dim.dim_param, 3) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = random.normal(size=shape) if dtype.kind == "f" else random.integers(0, 5, shape)
        feeds[value.name] = np.asarray(values).astype(dtype)
    return feeds


def by_onnxruntime(model, feeds):
    """As the graph is written: its optimizer would change the arithmetic."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)


def assert_gives(compiled, feeds, expected):
    results = compiled(**feeds)
    for actual, wanted in zip(results if len(expected) > 1 else [results], expected, strict=True):
        tolerance = 2e-3 if wanted.dtype == np.float16 else 2e-5
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(actual, wanted)


def assert_matches_onnxruntime(model, **sizes):
    compiled, feeds = ci8.compile(model, device="cpu"), random_inputs(model, **sizes)
    assert_gives(compiled, feeds, by_onnxruntime(model, feeds))
    return compiled
