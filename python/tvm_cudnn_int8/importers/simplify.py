"""Clears away what exporters leave around a network's real ops."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper

from .._data.onnx_file import node_attributes, replace_nodes


def _hoist_constants(graph: onnx.GraphProto) -> None:
    """Makes initializers of Constant nodes."""
    types = {"value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}
    nodes = []
    for node in graph.node:
        form = node.attribute[0].name if node.op_type == "Constant" else None
        if form == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        elif form in types:
            array = np.array(node_attributes(node)[form], types[form])
            graph.initializer.append(numpy_helper.from_array(array, node.output[0]))
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)


def _drop_unused(graph: onnx.GraphProto) -> None:
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a subgraph may use any tensor
    needed, nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            nodes.append(node)
    replace_nodes(graph, nodes[::-1])
    needed.update(value.name for value in graph.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def simplify(model: onnx.ModelProto) -> None:
    _hoist_constants(model.graph)
    _drop_unused(model.graph)
