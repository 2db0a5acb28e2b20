"""Brings a float model to the form that the other steps expect."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .editing import Editor, name_of, redirect
from .opsets import with_recent_opset
from .session import open_session

_FLOAT, _FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16


def is_quantized(model: onnx.ModelProto) -> bool:
    prefixes = "DequantizeLinear", "QLinear", "ConvInteger", "MatMulInteger"
    return any(node.op_type.startswith(prefixes) for node in model.graph.node)


def forget_types(model: ir.Model) -> None:
    """Of the inner tensors."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if not value.is_graph_output():
            value.type = value.shape = None


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _widen_float16(model: ir.Model) -> None:
    """Makes it all float32 inside. A float16 input or output keeps its type, behind a cast."""
    graph, editor = model.graph, Editor(model)
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == _FLOAT16:
            value.const_value, value.type = _widened(value.const_value), ir.TensorType(_FLOAT)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _FLOAT16:
                node.attributes.add(ir.AttrTensor(name, _widened(attribute.value)))
            elif name == "to" and attribute.value == _FLOAT16:
                node.attributes.add(ir.AttrInt64(name, _FLOAT))
    for value in (value for value in graph.inputs if value.dtype == _FLOAT16):
        readers = value.consumers()
        redirect(readers, value, editor.node("Cast", [value], f"{value.name}_float32", to=_FLOAT))
    for value in [value for value in graph.outputs if value.dtype == _FLOAT16 and value.producer()]:
        readers = value.consumers()
        redirect(readers, editor.follow(value, "Cast", to=_FLOAT16), value)
    editor.finish()


def name_nodes(model: ir.Model) -> None:
    """Users name layers, so each needs a name of its own."""
    taken = set()
    for node in model.graph:
        node.name = node.name or name_of(node.outputs[0])
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)


def tidy(model: ir.Model) -> ir.Model:
    """In place: one graph of named nodes in order, whose initializers are constants."""
    model.graph.sort()
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 7)
    name_nodes(model)
    return model


def normalize(original: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> ir.Model:
    """A tidy float32 copy, in an opset that has scales by channel. `feeds` are one batch."""
    model = tidy(with_recent_opset(original, feeds))
    forget_types(model)
    _widen_float16(model)
    return model


def fold(model: ir.Model) -> ir.Model:
    """A copy with constants and batch norms folded, and the types of its tensors known."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "folded.onnx"))
        open_session(model, save_folded_to=path)
        folded = ir.serde.deserialize_model(onnx.load(path))
    passes.RemoveUnusedOpsetsPass()(folded)
    name_nodes(folded)
    return passes.ShapeInferencePass(check_type=False, strict_mode=False)(folded).model
