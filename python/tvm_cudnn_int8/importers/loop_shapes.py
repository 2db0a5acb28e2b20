"""The shapes of a Loop's results, which ONNX's own inference leaves unknown."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

# A size is a number, the name of an open one, or None. None for the whole is an unknown rank.
Shape = list[int | str | None] | None


def shape_of(value: onnx.ValueInfoProto) -> Shape:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]


def _one_turn(part: onnx.ModelProto, carried: Sequence[onnx.ValueInfoProto]) -> list[Shape]:
    """The shapes that the body gives, without a look at those that the exporter traced."""
    model = onnx.ModelProto(ir_version=part.ir_version, opset_import=part.opset_import)
    graph = model.graph
    graph.CopyFrom(helper.get_node_attr_value(part.graph.node[-1], "body"))
    del graph.value_info[:]
    for output in graph.output:
        output.ClearField("type")
    for value, given in zip(graph.input[2:], carried, strict=True):
        if given.type.HasField("tensor_type"):
            value.type.CopyFrom(given.type)
    own = {value.name for value in (*graph.input, *graph.initializer)}
    graph.input.extend(value for value in part.graph.input if value.name not in own)
    graph.initializer.extend(one for one in part.graph.initializer if one.name not in own)
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    found = {value.name: value for value in (*graph.output, *graph.value_info, *graph.input)}
    return [shape_of(found[output.name]) for output in graph.output[1:]]


def settle_shapes(part: onnx.ModelProto) -> dict[str, Shape]:
    """Of the results of the part's last node. A size is known if a turn leaves it as it was.

    The body is told the shapes of what it gathers, which onnxruntime needs after no turn at all.
    """
    loop = part.graph.node[-1]
    known = {value.name: value for value in part.graph.input} | {
        tensor.name: helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in part.graph.initializer
    }
    carried = [known.get(name, onnx.ValueInfoProto()) for name in loop.input[2:]]
    while True:
        before = list(map(shape_of, carried))
        turn = _one_turn(part, carried)
        after = list(map(_in_common, before, turn))
        if after == before:
            break
        carried = [
            helper.make_tensor_value_info("", value.type.tensor_type.elem_type, shape)
            if value.type.HasField("tensor_type")
            else value
            for value, shape in zip(carried, after, strict=True)
        ]
    shapes = dict(zip(loop.output, after, strict=False))
    body = helper.get_node_attr_value(loop, "body")
    gathered = zip(loop.output, body.output[1:], turn, strict=False)
    for name, output, shape in list(gathered)[len(carried) :]:
        if shape is not None and (element := output.type.tensor_type.elem_type):
            # Open axes are then empty too, so they cannot be named.
            sizes: Shape = [size if isinstance(size, int) else None for size in shape]
            output.type.CopyFrom(helper.make_tensor_type_proto(element, sizes))
            shapes[name] = [None, *(sizes or ())]
    return shapes


def _in_common(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]
