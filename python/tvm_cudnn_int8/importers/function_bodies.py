"""Replaces an op that has no converter with the simpler ops that the standard defines it by."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx

from .._data.onnx_file import replace_nodes, standard_opset
from .._data.onnx_parts import subgraphs

Schema = Any  # onnx's OpSchema, whose stubs lack the functions


def _schema_with_body(node: onnx.NodeProto, opset: int) -> Schema | None:
    try:
        schema: Schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _body(
    schema: Schema,
    node: onnx.NodeProto,
    opset: int,
    types: Mapping[str, onnx.TypeProto],
) -> onnx.FunctionProto:
    if schema.has_function:
        version = max(v for v in schema.function_opset_versions if v <= opset)
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
    known = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
    build = schema.get_context_dependent_function_with_opset_version
    body = onnx.FunctionProto.FromString(build(version, node.SerializeToString(), known))
    if not body.node:
        raise ValueError("the standard has no definition for it in this form")
    for inner in body.node:
        if (node.op_type, inner.op_type) == ("Bernoulli", "Greater"):
            inner.op_type = "Less"  # as it stands, the definition gives 0 with the probability of 1
    return body


def _bind(
    node: onnx.NodeProto, rename: Callable[[str], str], given: Mapping[str, onnx.AttributeProto]
) -> None:
    """Gives a node of a definition, and those in its subgraphs, the caller's names and settings."""
    node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
    for graph in subgraphs(node):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = rename(value.name)
        for inner in graph.node:
            _bind(inner, rename, given)
    for attribute in [one for one in node.attribute if one.ref_attr_name]:
        name, value = attribute.name, given[attribute.ref_attr_name]
        if value.type:
            attribute.CopyFrom(value)
            attribute.name = name
        else:
            node.attribute.remove(attribute)


def _inlined(
    node: onnx.NodeProto, body: onnx.FunctionProto, schema: Schema
) -> Iterator[onnx.NodeProto]:
    """Each bears the node's name, which is the one that users know."""
    name, prefix = node.name or node.output[0], next(filter(None, node.output))
    outer = dict.fromkeys(["", *body.input], "") | dict(zip(body.input, node.input, strict=False))
    outer |= {own: given for own, given in zip(body.output, node.output, strict=False) if given}
    attributes = {key: a.default_value for key, a in schema.attributes.items()}
    attributes |= {attribute.name: attribute for attribute in node.attribute}

    def rename(own: str) -> str:
        return outer.get(own, f"{prefix}::{own}")

    for inner in body.node:
        _bind(inner, rename, attributes)
        inner.name = name
        yield inner


def _types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    make = onnx.helper.make_tensor_type_proto
    types = {tensor.name: make(tensor.data_type, tensor.dims) for tensor in graph.initializer}
    return types | {
        value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)
    }


def expand_function_bodies(
    model: onnx.ModelProto, has_converter: Callable[[onnx.NodeProto], bool]
) -> None:
    opset = standard_opset(model)
    stepwise: set[str] = set()
    whole: set[str] = set()  # the results of nodes that are left for onnxruntime

    def schema_of(node: onnx.NodeProto) -> Schema | None:
        is_kept = has_converter(node) and stepwise.isdisjoint(node.output)
        return (
            None if is_kept or whole.intersection(node.output) else _schema_with_body(node, opset)
        )

    while any(map(schema_of, model.graph.node)):
        types, nodes = _types(model), []
        for node in model.graph.node:
            if (schema := schema_of(node)) is None:
                nodes.append(node)
                continue
            try:
                body = list(_inlined(node, _body(schema, node, opset, types), schema))
            except (ValueError, RuntimeError):
                whole.update(filter(None, node.output))
                nodes.append(node)
                continue
            nodes += body
            stepwise.difference_update(node.output)
            first = types.get("".join(node.input[:1]), onnx.TypeProto())
            if first.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
                # The standard's float16 attention rounds each step of its softmax.
                stepwise.update(inner.output[0] for inner in body if inner.op_type == "Softmax")
        replace_nodes(model.graph, nodes)
