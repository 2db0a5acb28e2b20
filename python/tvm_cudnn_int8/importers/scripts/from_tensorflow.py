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


def _repeated_image(merge: tf.Operation) -> tf.Tensor | None:
    """The image whose rows or columns this op, and the two before it, repeat."""
    tile = merge.inputs[0].op if merge.type == "Reshape" else None
    if (
        tile is None
        or tile.type != "Tile"
        or tile.inputs[0].op.type not in ("ExpandDims", "Reshape")
    ):
        return None
    tensors = tile.inputs[0].op.inputs[0], tile.inputs[0], merge.inputs[0], merge.outputs[0]
    if [x.shape.rank for x in tensors] != [4, 5, 5, 4]:
        return None
    (h, w, c), *later = (x.shape.as_list()[1:] for x in tensors)
    _, a, b, _ = later[1]
    is_repeat = all((h, w, c, a, b)) and later in (
        [[h, 1, w, c], [h, a, w, c], [h * a, w, c]],
        [[h, w, 1, c], [h, w, b, c], [h, w * b, c]],
    )
    return tensors[0] if is_repeat else None


def _resize_repeats(graph: tf.compat.v1.GraphDef) -> None:
    """Keras's UpSampling2D goes by way of five axes, which the engine does not have."""
    with tf.Graph().as_default() as typed:
        tf.import_graph_def(graph, name="")
    nodes = {node.name: node for node in graph.node}
    sources: dict[str, str] = {}
    for merge in typed.get_operations():
        if (image := _repeated_image(merge)) is not None:
            sources[merge.outputs[0].name] = sources.get(image.name, image.name)
            size = graph.node.add(name=f"{merge.name}/size", op="Const")
            size.attr["dtype"].type = tf.int32.as_datatype_enum
            pixels = tf.make_tensor_proto(merge.outputs[0].shape.as_list()[1:3], tf.int32)
            size.attr["value"].tensor.CopyFrom(pixels)
            resize = nodes[merge.name]
            resize.op, resize.input[:] = (
                "ResizeNearestNeighbor",
                [sources[f"{merge.name}:0"], size.name],
            )
            resize.attr.pop("Tshape", None)


def _to_onnx(
    graph: tf.compat.v1.GraphDef, inputs: list[str], outputs: list[str], names: dict[str, str]
) -> onnx.ModelProto:
    # Keras marks its grouped convolutions for XLA, which keeps them from being inlined.
    functions = graph.library.function
    for item in (*graph.node, *functions, *(node for f in functions for node in f.node_def)):
        for mark in ("_XlaMustCompile", "_noinline"):
            item.attr.pop(mark, None)
    _resize_repeats(graph)
    convert = tf2onnx.convert.from_graph_def
    return convert(graph, None, inputs, outputs, _OPSET, tensors_to_rename=names)[0]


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
    for node in graph.node:
        node.attr.pop("_output_shapes", None)
        if f"{node.name}:0" in inputs:
            stated = node.attr["shape"].shape
            if given := shapes.get(node.name, shapes.get(f"{node.name}:0")):
                stated.CopyFrom(tf.TensorShape(given).as_proto())
            elif stated.unknown_rank:
                raise ValueError(f"input {node.name!r} has no shape: give one with --input-shape")
    return _to_onnx(graph, inputs, outputs, {})


def _from_saved_model(path: Path, shapes: Shapes) -> onnx.ModelProto:
    folder = str(path if path.is_dir() else path.parent)
    return _to_onnx(
        *tf2onnx.tf_loader.from_saved_model(folder, None, None, return_tensors_to_rename=True)
    )


def _from_keras(path: Path, shapes: Shapes) -> onnx.ModelProto:
    model = tf.keras.models.load_model(path, compile=False)
    specs = [tf.TensorSpec(shapes.get(x.name, x.shape), x.dtype, x.name) for x in model.inputs]

    def forward(*inputs: tf.Tensor) -> list[tf.Tensor]:
        nested = tf.nest.pack_sequence_as(model.input, inputs) if len(inputs) > 1 else inputs[0]
        return tf.nest.flatten(model(nested, training=False))

    function = tf.function(forward, autograph=False).get_concrete_function(*specs)
    inputs = [tensor.name for tensor in function.inputs[: len(specs)]]
    outputs = [tensor.name for tensor in function.outputs]
    names = dict(zip(inputs, (spec.name for spec in specs), strict=True))
    if len(set(getattr(model, "output_names", ()))) == len(outputs):
        names |= zip(outputs, model.output_names, strict=True)
    graph = tf2onnx.tf_loader.from_function(function, inputs, outputs)
    return _to_onnx(graph, inputs, outputs, names)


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
