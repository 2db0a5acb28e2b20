"""Clears away what exporters leave around a network's real ops."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .._data.onnx_file import replace_nodes


def simplify(model: onnx.ModelProto) -> None:
    """Names every node, makes initializers of Constant nodes, and drops what nothing needs."""
    graph = model.graph
    for node in graph.node:
        node.name = node.name or next(filter(None, node.output), "")
    try:
        editable = ir.from_proto(model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable)
        passes.RemoveUnusedNodesPass()(editable)
        nodes = [ir.serde.serialize_node(node) for node in editable.graph]
    except (ir.serde.SerdeError, TypeError) as error:
        raise ValueError(f"the model cannot be used: {error.__cause__ or error}") from None
    # Serializing the whole model would copy its weights.
    constants = {name: value.const_value for name, value in editable.graph.initializers.items()}
    for index in reversed(range(len(graph.initializer))):
        if constants.pop(graph.initializer[index].name, None) is None:
            del graph.initializer[index]
    for name, tensor in constants.items():
        assert tensor is not None
        ir.serde.serialize_tensor_into(graph.initializer.add(), tensor)
        graph.initializer[-1].name = name
    replace_nodes(graph, nodes)
