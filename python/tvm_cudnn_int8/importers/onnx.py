"""TVM's ONNX importer, made to keep the names of nodes and to give ops that we can claim."""

from __future__ import annotations

import contextlib
import io
import json
from typing import Any

import onnx
import onnx.inliner
import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from .._onnx_file import standard_opset
from ..relax.partition import NAMES_ATTRIBUTE
from .converters import CONVERTERS
from .qoperator import expand_qoperators
from .simplify import simplify


class _Importer(ONNXGraphImporter):
    def __init__(self) -> None:
        super().__init__({}, "float32", sanitize=False)
        self._dtype: dict[str, str] = {}  # take each input's type from the model
        self.node_of_result: dict[str, str] = {}

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        others = {node.op_type for node in graph.node} - CONVERTERS.keys()
        nodes = [onnx.NodeProto(op_type=op) for op in others]
        super()._check_for_unsupported_ops(onnx.GraphProto(node=nodes))

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> relax.Expr:
        name = attrs["tvm_custom"]["name"]
        try:
            convert = CONVERTERS.get(op_name)
            ours = convert([inputs[index] for index in range(5)], attrs) if convert else None
            if ours is None:
                result = super()._convert_operator(op_name, inputs, attrs, opset)
            else:
                result = self.bb.normalize(ours)
        except Exception as error:
            raise ValueError(f"TVM cannot import node {name!r} ({op_name}): {error}") from error
        if isinstance(result, relax.Call) and isinstance(result.ty, relax.TensorType):
            result = self.bb.emit(result)
            self.node_of_result[result.name] = name
        return result


def _node_names(main: relax.Function, node_of_result: dict[str, str]) -> dict[str, str]:
    """A node that became several bindings ends with the one that has its result."""
    names: dict[str, str] = {}
    unnamed: list[str] = []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        variable = binding.var.name
        unnamed.append(variable)
        if isinstance(binding.value, relax.Var) and binding.value.name in names:
            names[unnamed.pop()] = names[binding.value.name]
        elif variable in node_of_result:
            names.update(dict.fromkeys(unnamed, node_of_result[variable]))
            unnamed.clear()
    return names


def import_onnx(model: onnx.ModelProto) -> tvm.IRModule:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    expand_qoperators(model.graph)
    simplify(model)
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    importer = _Importer()
    try:
        # On failure the importer prints whole tensors.
        with contextlib.redirect_stdout(io.StringIO()):
            mod = importer.from_onnx(model.graph, standard_opset(model))
    except tvm.error.OpNotImplemented as error:
        raise ValueError(str(error)) from None
    names = {
        "nodes": _node_names(mod["main"], importer.node_of_result),
        "outputs": [output.name for output in model.graph.output],
    }
    return mod.with_attr(NAMES_ATTRIBUTE, json.dumps(names))
