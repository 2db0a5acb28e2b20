"""Finds what to judge a detector by. In its list of boxes, a tiny error may swap two rows."""

from __future__ import annotations

import onnx_ir as ir

from .editing import name_of
from .network import Network

# The result that says which rows were chosen.
_CHOICES = {"Compress": 0, "NonMaxSuppression": 0, "NonZero": 0, "TopK": 1}


def _activated(result: ir.Value) -> ir.Value:
    """A sigmoid after the layer counts as part of it, as in DETR's boxes."""
    readers = result.consumers()
    return readers[0].outputs[0] if [one.op_type for one in readers] == ["Sigmoid"] else result


def judged_tensors(network: Network) -> list[str]:
    """The outputs, but in place of chosen rows the results of the last layers before the choice."""
    graph, chosen = network.model.graph, set[ir.Value | None]()
    for node in graph:
        if not chosen.isdisjoint(node.inputs):
            chosen.update(node.outputs)
        elif node.op_type in _CHOICES:
            chosen.update(node.outputs[_CHOICES[node.op_type] :])
    if not any(output in chosen and network.is_activation(output) for output in graph.outputs):
        return list(map(name_of, graph.outputs))
    results = {_activated(layer.result) for layer in network.layers.values()} - chosen
    pending = {output: None for output in graph.outputs if output in chosen}
    for node in reversed(graph):
        if node.op_type != "Shape" and any(x in pending and x not in results for x in node.outputs):
            pending.update(dict.fromkeys(filter(None, node.inputs)))
    found = [*(x for x in graph.outputs if x not in chosen), *(x for x in pending if x in results)]
    return list(map(name_of, dict.fromkeys(found or graph.outputs)))
