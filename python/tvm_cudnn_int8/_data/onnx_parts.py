"""Walks the parts of an ONNX model, at any depth."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += (name for name in (*read, *(one.name for one in graph.output)) if name not in own)
    return [name for name in dict.fromkeys(names) if name]


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for graph in (graph for node in nodes for graph in subgraphs(node)):
        yield graph
        yield from _nested(graph.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    bodies = (model.graph, *model.functions)
    return [model.graph, *_nested(node for body in bodies for node in body.node)]


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in (*all_graphs(model), *model.functions) for node in body.node]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    sparse = [one.sparse_tensor for one in attributes if one.HasField("sparse_tensor")]
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def label(node: onnx.NodeProto) -> str:
    return f"node {node.name or ''.join(node.output[:1])!r} ({node.op_type})"
