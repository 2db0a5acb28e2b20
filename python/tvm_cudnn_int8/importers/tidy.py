"""Gives one form to the ONNX models that onnxruntime accepts, and says what ails the others."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir

from .._data.onnx_parts import all_graphs, all_nodes, label, subgraphs
from .limits import element_bits
from .weights import gather_weights


def _check_text(model: onnx.ModelProto) -> None:
    """protobuf gives bytes in place of text that is not UTF-8."""
    texts = [entry.domain for entry in model.opset_import]
    for node in all_nodes(model):
        texts += (node.name, node.op_type, node.domain, *node.input, *node.output)
        texts += (attribute.name for attribute in node.attribute)
    for graph in all_graphs(model):
        texts += (one.name for one in (*graph.input, *graph.output, *graph.initializer))
        texts += (dim.dim_param for one in graph.input for dim in one.type.tensor_type.shape.dim)
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"the name {text[:60]!r} is not UTF-8")


def _respell(model: onnx.ModelProto) -> None:
    for entry in (*model.opset_import, *all_nodes(model)):
        if entry.domain == "ai.onnx":
            entry.domain = ""
    for graph in all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0:  # how Paddle, among others, writes an open size
                    dim.ClearField("dim_value")


def _early_reads(graph: onnx.GraphProto, outer: set[str]) -> Iterator[tuple[str, str]]:
    """The tensors that are read before anything has made them, each with its reader."""
    own = {one.name for one in (*graph.input, *graph.initializer)}
    known = outer | own | {""}
    for node in graph.node:
        yield from ((name, label(node)) for name in node.input if name not in known)
        for body in subgraphs(node):
            yield from _early_reads(body, known)
        if not any(node.output):
            raise ValueError(f"{label(node)} has no output")
        for name in own.intersection(node.output) - {""}:
            raise ValueError(f"{label(node)} makes {name!r}, which exists already")
        own.update(node.output)
        known.update(node.output)
    yield from ((one.name, "an output") for one in graph.output if one.name not in known)


def _is_sorted(function: onnx.FunctionProto) -> bool:
    return not any(_early_reads(onnx.GraphProto(node=function.node), set(function.input)))


def _sort_nodes(model: onnx.ModelProto) -> None:
    """Tools that edit a graph tend to append their nodes."""
    early = dict(_early_reads(model.graph, set()))
    made = {name for node in all_nodes(model) for name in node.output}
    for name, reader in early.items():
        if name not in made:
            raise ValueError(f"{reader} needs the tensor {name!r}, which nothing makes")
    if not early and all(map(_is_sorted, model.functions)):
        return
    editable = onnx_ir.from_proto(model)
    try:
        editable.graph.sort()
        for function in editable.functions.values():
            function.sort()
    except ValueError:
        raise ValueError("its nodes form a cycle, so they have no order to run in") from None
    ordered = onnx_ir.to_proto(editable)
    for field, parts in (
        (model.graph.node, ordered.graph.node),
        (model.functions, ordered.functions),
    ):
        del field[:]
        field.extend(parts)


def tidy(model: onnx.ModelProto, file: Path | None) -> None:
    """Without a file, external data is looked for in the current folder, as onnx does."""
    try:
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no outputs or no opset")
        _check_text(model)
        for value in model.graph.input:
            if not element_bits(value.type.tensor_type.elem_type):
                raise ValueError(f"input {value.name!r} is not a tensor of a known type")
        gather_weights(model, file or Path("model"))
        _respell(model)
        _sort_nodes(model)
    except ValueError as error:
        raise ValueError(f"{file or 'the model'} cannot be used: {error}") from None
