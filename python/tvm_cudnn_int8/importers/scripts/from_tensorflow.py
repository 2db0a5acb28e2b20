"""A frozen graph, a SavedModel or a Keras model to ONNX, through tf2onnx."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")

import onnx
import tensorflow as tf
import tf2onnx

_OPSET = 18
_NEVER_OUTPUTS = ("Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault")

Shapes = dict[str, list[int]]


def _from_frozen_graph(path: Path, shapes: Shapes) -> onnx.ModelProto:
    """Its inputs are its placeholders, and its outputs are the nodes that nothing reads."""
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    read = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
    inputs = [f"{n.name}:0" for n in graph.node if n.op == "Placeholder" and n.name in read]
    outputs = [
        f"{n.name}:0" for n in graph.node if n.op not in _NEVER_OUTPUTS and n.name not in read
    ]
    if not inputs or not outputs:
        raise ValueError("it has no placeholder, or no output")
    if any(node.op in ("VarHandleOp", "VariableV2") for node in graph.node):
        raise ValueError("it still has variables: freeze it, or give its SavedModel")
    given = {name: shapes.get(name, shapes.get(name.removesuffix(":0"))) for name in inputs}
    for node in graph.node:
        if shape := given.get(f"{node.name}:0"):
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        elif f"{node.name}:0" in given and not node.attr["shape"].shape.dim:
            if node.attr["shape"].shape.unknown_rank:
                raise ValueError(f"input {node.name!r} has no shape: give one with --input-shape")
        node.attr.pop("_output_shapes", None)
    return tf2onnx.convert.from_graph_def(graph, None, inputs, outputs, _OPSET)[0]


def _from_saved_model(path: Path, shapes: Shapes) -> onnx.ModelProto:
    folder = str(path if path.is_dir() else path.parent)
    graph, inputs, outputs, names = tf2onnx.tf_loader.from_saved_model(
        folder, None, None, return_tensors_to_rename=True
    )
    return tf2onnx.convert.from_graph_def(
        graph, None, inputs, outputs, _OPSET, tensors_to_rename=names
    )[0]


def _from_keras(path: Path, shapes: Shapes) -> onnx.ModelProto:
    model = tf.keras.models.load_model(path, compile=False)
    signature = [tf.TensorSpec(shapes.get(x.name, x.shape), x.dtype, x.name) for x in model.inputs]

    @tf.function
    def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        nested = tf.nest.pack_sequence_as(model.input, inputs) if len(inputs) > 1 else inputs[0]
        return tf.nest.flatten(model(nested, training=False))

    converted = tf2onnx.convert.from_function(forward, signature, _OPSET)[0]
    names = getattr(model, "output_names", ())
    if len(set(names)) == len(converted.graph.output):
        for output, name in zip(converted.graph.output, names, strict=True):
            converted.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
    return converted


_READERS = {
    "frozen_graph": _from_frozen_graph,
    "saved_model": _from_saved_model,
    "keras": _from_keras,
}


def main(source: str, destination: str, form: str, shapes: str) -> None:
    try:
        model = _READERS[form](Path(source), json.loads(shapes))
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:300])
    for value in model.graph.input:
        for batch in value.type.tensor_type.shape.dim[:1]:
            if batch.dim_param:  # tf2onnx makes up a different name for each input
                batch.dim_param = "batch"
    onnx.save(model, destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
