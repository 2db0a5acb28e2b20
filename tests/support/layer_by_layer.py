"""Compares a quantized network with its producer's runtime, one layer at a time.

We run the whole network with each quantized tensor as an output. The peer then runs each layer on
our inputs to that layer, so no difference is carried from one layer to the next.

The bounds follow from the arithmetic contract:

- A result is the integer nearest to the layer's unrounded value, which the peer works out in
  float32. It may be the other neighbour only where that value is within `NEAR_TIE` of a half.
- That makes it at most one step from any kernel whose own error is less than a step.
- A float16 result is the nearest too, but for float32's error in the largest of its tensor.
"""

import dataclasses
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvm_cudnn_int8 as ci8

from .lite import in_tensorflow

NEAR_TIE = 0.01  # of a step: float32's error in a sum of some thousand products of bytes
_FLOAT16 = onnx.TensorProto.FLOAT16


@dataclasses.dataclass
class Layer:
    kind: str
    name: str
    ours: np.ndarray
    theirs: np.ndarray
    unrounded: np.ndarray  # in steps, with the zero point
    operand: float = 0  # the largest, in the result's steps

    @property
    def is_quantized(self):
        return self.ours.dtype.kind in "iu" and self.unrounded.dtype.kind == "f"

    @property
    def steps_from_peer(self):
        return np.abs(self.ours.astype(int) - self.theirs)

    @property
    def steps_from_unrounded(self):
        limits = np.iinfo(self.ours.dtype)
        return np.abs(self.ours - self.unrounded.clip(limits.min, limits.max))

    @property
    def noise(self):
        """In steps. It matters only where the result's step is finer than float32 can tell.

        Keras's layer norm has such a result: the mean of values whose mean was just subtracted.
        """
        return self.operand * np.finfo("f4").eps

    @property
    def is_nearest(self):
        return self.steps_from_unrounded.max() <= 0.5 + NEAR_TIE + self.noise

    @property
    def is_nearest_half(self):
        half_step = np.spacing(np.abs(self.ours)).astype("f4") / 2
        slack = 1e-5 * np.abs(self.unrounded).max()
        return (np.abs(self.ours - self.unrounded) <= half_step + slack).all()

    @property
    def is_within_a_step(self):
        return self.steps_from_peer.max() <= 1 + self.noise


def compile_tflite(content, folder, device="cpu", **settings):
    (folder / "model.tflite").write_bytes(content)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ci8.DeclinedWarning)  # dynamic-range layers run in float
        return ci8.compile(folder / "model.tflite", device=device, **settings)


def results_of(model, inputs):
    results = model(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def tflite_layers(content, inputs, folder):
    """Our model with every layer as an output, and the layers. The file's own outputs are first."""
    content = in_tensorflow("interpreting.with_every_layer", content)
    model = compile_tflite(content, folder)
    ours = results_of(model, inputs)
    theirs = in_tensorflow("interpreting.run_layers_apart", content, inputs, ours)
    layers = [Layer(*peer[:2], mine, *peer[2:]) for mine, peer in zip(ours, theirs, strict=True)]
    for layer in layers:
        assert (layer.ours.shape, layer.ours.dtype) == (layer.theirs.shape, layer.theirs.dtype)
    return model, layers


def _with_outputs(model, names):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model


def _rounds(node):
    is_half = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == _FLOAT16
    return is_half or node.op_type == "QuantizeLinear"


def onnx_layers(quantized, inputs):
    """The same for a Q/DQ model and onnxruntime. A layer is all between two roundings."""
    constants = {t.name: numpy_helper.to_array(t) for t in quantized.graph.initializer}
    producers = {node.output[0]: node for node in quantized.graph.node}
    ends = [n for n in quantized.graph.node if _rounds(n) and n.input[0] not in constants]
    outputs = [value.name for value in quantized.graph.output]
    integers, reals = [node.output[0] for node in ends], [node.input[0] for node in ends]
    model = ci8.compile(_with_outputs(quantized, outputs + integers), device="cpu")
    ours = dict(zip(outputs + integers, model(**inputs), strict=True))

    wanted = list(dict.fromkeys(outputs + integers + reals))
    apart, feeds = _with_outputs(quantized, wanted), dict(inputs)
    for name in integers:
        feeds[f"our {name}"] = ours[name]
        dtype = helper.np_dtype_to_tensor_dtype(ours[name].dtype)
        apart.graph.input.append(helper.make_tensor_value_info(f"our {name}", dtype, None))
    for node in apart.graph.node:
        node.input[:] = [f"our {name}" if name in integers else name for name in node.input]
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(apart.SerializeToString(), settings)
    theirs = dict(zip(wanted, session.run(wanted, feeds), strict=True))

    layers = [Layer("output", name, ours[name], theirs[name], theirs[name]) for name in outputs]
    for node in ends:
        (real, *settings), name = node.input, node.output[0]
        scale, zero_point = [constants[one].item() for one in settings] or (1, 0)
        steps = theirs[real] / scale + zero_point
        kind = producers[real].op_type if real in producers else "input"
        layers.append(Layer(kind, name, ours[name], theirs[name], steps))
    return model, layers
