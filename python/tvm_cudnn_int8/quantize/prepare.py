"""Brings a float model to the form that the other steps expect."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, numpy_helper

from .._onnx_file import graph_inputs, standard_opset
from .session import open_session

_PER_CHANNEL_OPSET = 13


def is_quantized(model: onnx.ModelProto) -> bool:
    prefixes = "DequantizeLinear", "QLinear", "ConvInteger", "MatMulInteger"
    return any(node.op_type.startswith(prefixes) for node in model.graph.node)


def _widen_float16(graph: onnx.GraphProto) -> None:
    """Makes it all float32 inside. A float16 input or output keeps its type, behind a cast."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type != TensorProto.FLOAT16:
            continue
        outer, inner = value.name, f"{value.name}_float32"
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [inner if name == outer else name for name in names]
        if value in graph.input:
            cast = onnx.helper.make_node("Cast", [outer], [inner], to=TensorProto.FLOAT)
            graph.node.insert(0, cast)
        else:
            cast = onnx.helper.make_node("Cast", [inner], [outer], to=TensorProto.FLOAT16)
            graph.node.append(cast)


def name_nodes(graph: onnx.GraphProto) -> None:
    """Users name layers, so each needs a name of its own."""
    taken = set()
    for node in graph.node:
        node.name = node.name or node.output[0]
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)


def normalize(original: onnx.ModelProto) -> onnx.ModelProto:
    """A float32 copy, with named nodes and an opset that has scales by channel."""
    model = onnx.ModelProto()
    if standard_opset(original) < _PER_CHANNEL_OPSET:
        original = onnx.version_converter.convert_version(original, _PER_CHANNEL_OPSET)
    model.CopyFrom(original)
    # onnxruntime does not fold initializers that are also listed as inputs.
    inputs = graph_inputs(model)
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    _widen_float16(model.graph)
    name_nodes(model.graph)
    return model


def fold(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with constants and batch norms folded, and the types of its tensors known."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "folded.onnx"))
        open_session(model, save_folded_to=path)
        folded = onnx.load(path)
    domains = {"", *(node.domain for node in folded.graph.node)}
    used = [entry for entry in folded.opset_import if entry.domain in domains]
    del folded.opset_import[:]
    folded.opset_import.extend(used)
    for node in folded.graph.node:
        node.name = node.name.removesuffix("/MatMulAddFusion")  # keep the name that users know
    name_nodes(folded.graph)
    return onnx.shape_inference.infer_shapes(folded)
