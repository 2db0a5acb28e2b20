"""Quantizes a float network with a real producer, and runs the result in that producer's runtime.

Each producer writes the model at `stem` plus its suffix, and returns its outputs for `checked`.
"""

import io
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from harness.checking import as_tuple

from .networks import architecture, condition
from .rows import CALIBRATION_IMAGES, CHECKED_IMAGES, Row

Outputs = list[np.ndarray]


def _as_arrays(result: torch.Tensor | tuple[torch.Tensor, ...]) -> Outputs:
    return [output.numpy() for output in as_tuple(result)]


def export_onnx(
    network: torch.nn.Module, images: np.ndarray, open_axes: Mapping[int, str] = {}
) -> onnx.ModelProto:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the older exporter is deprecated, and ten times as fast
        torch.onnx.export(
            network,
            (torch.from_numpy(images[:1]),),
            stream,
            input_names=["images"],
            dynamic_axes={"images": {0: "batch", **open_axes}},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(stream.getvalue())


def by_onnxruntime(
    form: str, network: torch.nn.Module, samples: np.ndarray, checked: np.ndarray, stem: Path
) -> Outputs:
    import onnxruntime
    from onnxruntime import quantization

    unsigned = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    settings = {
        "default": {},
        "per_channel": {"per_channel": True},
        "symmetric": {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
        "uint8": unsigned,
        "qoperator": {**unsigned, "quant_format": quantization.QuantFormat.QOperator},
    }[form]
    batches = ({"images": image[None]} for image in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(batches, None)

    path = stem.with_suffix(".onnx")
    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Calibration has no setting for threads, and would spin on every core while others work.
    with mock.patch.object(onnxruntime, "SessionOptions", lambda: options):
        quantization.quantize_static(export_onnx(network, samples), path, Reader(), **settings)
    if form == "qoperator":  # or its sums saturate on CPUs without VNNI
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": checked})


def by_ours(
    network: torch.nn.Module, samples: np.ndarray, checked: np.ndarray, stem: Path
) -> Outputs:
    import onnxruntime

    import tvm_cudnn_int8 as ci8

    path = stem.with_suffix(".onnx")
    ci8.quantize(export_onnx(network, samples), samples, path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"images": checked})


def by_pt2e(
    network: torch.nn.Module, samples: np.ndarray, checked: np.ndarray, stem: Path
) -> Outputs:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def export(module: torch.nn.Module) -> torch.export.ExportedProgram:
        example, batch = torch.from_numpy(samples[:2].copy()), torch.export.Dim.DYNAMIC
        # Without `strict`, the quantizer trips over a ReLU module that is called twice.
        return torch.export.export(module, (example,), dynamic_shapes=({0: batch},), strict=True)

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    observed = quantize_pt2e.prepare_pt2e(export(network).module(), quantizer)
    observed(torch.from_numpy(samples))
    quantized = quantize_pt2e.convert_pt2e(observed)
    torch.export.save(export(quantized), stem.with_suffix(".pt2"))
    return _as_arrays(quantized(torch.from_numpy(checked)))


def _resnet_in_tensorflow(graph: onnx.GraphProto, images: object) -> object:
    """Keras's own ResNet50 strides elsewhere, so it would not be the peer's network."""
    import tensorflow as tf

    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values["images"] = images
    for node in graph.node:
        attributes = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        x, *rest = (values[name] for name in node.input)
        if pad := max(attributes.get("pads", [0])):
            x = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        match node.op_type:
            case "Conv":
                filters = rest[0].transpose(2, 3, 1, 0)
                x = tf.nn.conv2d(x, filters, attributes["strides"], "VALID") + rest[1]
            case "MaxPool":  # after a ReLU, so a border of zeros changes nothing
                x = tf.nn.max_pool2d(x, attributes["kernel_shape"], attributes["strides"], "VALID")
            case "Relu":
                x = tf.nn.relu(x)
            case "Add":
                x = x + rest[0]
            case "GlobalAveragePool":
                x = tf.reduce_mean(x, (1, 2))
            case "Gemm":
                x = x @ rest[0].T + rest[1]
        values[node.output[0]] = x
    return values[graph.output[0].name]


def by_tflite(
    network: torch.nn.Module, samples: np.ndarray, checked: np.ndarray, stem: Path
) -> Outputs:
    import tensorflow as tf

    graph = export_onnx(network, samples).graph
    samples, checked = (images.transpose(0, 2, 3, 1) for images in (samples, checked))
    forward = tf.function(lambda images: _resnet_in_tensorflow(graph, images), autograph=False)
    traced = forward.get_concrete_function(tf.TensorSpec([None, *samples.shape[1:]]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.representative_dataset = lambda: ([image[None]] for image in samples)
    content = converter.convert()
    stem.with_suffix(".tflite").write_bytes(content)
    interpreter = tf.lite.Interpreter(model_content=content)
    source = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(source, checked.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source, checked)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


@torch.no_grad()
def produce(row: Row, folder: Path, network: torch.nn.Module | None = None) -> None:
    """Writes the row's model, and last an .npz file of what it and the float network give."""
    logging.getLogger().setLevel(logging.ERROR)
    samples = row.samples(CALIBRATION_IMAGES)
    checked = samples[:CHECKED_IMAGES]
    network = condition(network or architecture(row.network), torch.from_numpy(samples))
    floats = _as_arrays(network(torch.from_numpy(checked)))
    arguments = network, samples, checked, folder / row.name
    other = {"tflite": by_tflite, "pt2e": by_pt2e, "ours": by_ours}.get(row.producer)
    outputs = other(*arguments) if other else by_onnxruntime(row.producer, *arguments)
    arrays = {f"producer{index}": output for index, output in enumerate(outputs)}
    arrays |= {f"float{index}": output for index, output in enumerate(floats)}
    np.savez(folder / f"{row.name}.npz", **arrays)
