"""Makes a model that takes a normalized float image take its uint8 pixels.

pixels -> transpose -> cast -> / 255 -> - mean -> / std -> swap red and blue -> the model
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._data import photo_settings
from .._data.onnx_file import describe_inputs, graph_inputs, replace_nodes, standard_opset
from .._data.onnx_parts import all_nodes, subgraphs
from .._data.signature import Input

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_OLDEST_OPSET = 7  # in which arithmetic broadcasts


def _find_image(inputs: list[Input]) -> tuple[int, int]:
    """Its place among the inputs, and the axis of its channels."""
    images = [
        (place, 1 if spec.shape[1] in (1, 3) else 3)
        for place, spec in enumerate(inputs)
        if spec.dtype.startswith("float") and spec.shape and len(spec.shape) == 4
        if {spec.shape[1], spec.shape[3]} & {1, 3}
    ]
    if len(images) != 1:
        raise ValueError(
            "pixels need one float image input, NCHW or NHWC with 1 or 3 channels, and the model "
            "has " + ", ".join(f"{spec.name!r} {spec}" for spec in inputs)
        )
    return images[0]


def _read_instead(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in subgraphs(node):
            if all(value.name != old for value in (*inner.input, *inner.initializer)):
                _read_instead(inner, old, new)
    for value in (*graph.output, *graph.value_info):
        if value.name == old:
            value.name = new


class _Chain:
    """Nodes that each read the one before."""

    def __init__(self, model: onnx.ModelProto, first: str) -> None:
        graph = model.graph
        self._graph, self.last, self._prefix = graph, first, "pixels."
        self.nodes: list[onnx.NodeProto] = []
        taken = [name for node in all_nodes(model) for name in node.output]
        taken += [value.name for value in (*graph.input, *graph.initializer)]
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"

    def add(self, label: str, op: str, *constants: np.ndarray, **attributes: Any) -> None:
        name = self._prefix + label
        names = [f"{name}.{place}" for place in range(len(constants))]
        self._graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        self.nodes.append(helper.make_node(op, [self.last, *names], [name], name, **attributes))
        self.last = name


def _prepend(model: onnx.ModelProto, form: str, settings: Mapping[str, Any]) -> None:
    inputs = describe_inputs(model)
    place, axis = _find_image(inputs)
    image = graph_inputs(model)[place]
    tensor = image.type.tensor_type
    channels = tensor.shape.dim[axis].dim_value
    swaps = channels == 3 and form.endswith("bgr") != bool(settings["bgr"])
    order = slice(None, None, -1 if form.endswith("bgr") else 1)
    mean, std = (
        photo_settings.by_channel(settings[name], channels)[order].reshape(-1, *[1] * (3 - axis))
        for name in ("mean", "std")
    )

    chain = _Chain(model, image.name)
    if form.startswith("nchw") != (axis == 1):
        there, back = (_TO_NCHW, _TO_NHWC) if axis == 1 else (_TO_NHWC, _TO_NCHW)
        chain.add("layout", "Transpose", perm=there)
        dims = [tensor.shape.dim[index] for index in back]
        tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=dims))
    chain.add("floats", "Cast", to=onnx.TensorProto.FLOAT)
    chain.add("scaled", "Div", np.array(255, np.float32))
    chain.add("centered", "Sub", mean)
    chain.add("normalized", "Div", std)
    if swaps:
        chain.add("swapped", "Gather", np.array([2, 1, 0]), axis=axis)
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        chain.add("converted", "Cast", to=tensor.elem_type)
    tensor.elem_type = onnx.TensorProto.UINT8
    _read_instead(model.graph, image.name, chain.last)
    replace_nodes(model.graph, [*chain.nodes, *model.graph.node])


def take_pixels(model: onnx.ModelProto, given: Mapping[str, Any]) -> dict[str, Any]:
    """Changes the model if "pixels" are given. Returns what is known of its photos."""
    recorded = photo_settings.recorded(model)
    if (form := given.get("pixels")) is None:
        return recorded
    if standard_opset(model) < _OLDEST_OPSET:
        raise ValueError(f"pixels need a model of opset {_OLDEST_OPSET} or later")
    settings = photo_settings.overridden({**photo_settings.DEFAULTS, **recorded}, given)
    photo_settings.check_normalization(settings["mean"], settings["std"])
    _prepend(model, form, settings)
    if not recorded and (missing := [name for name in ("mean", "std") if given.get(name) is None]):
        warnings.warn(
            "the model does not say how its photos are normalized, so ImageNet's "
            f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} built in. "
            "If it was trained otherwise, give mean and std (--mean, --std)",
            stacklevel=4,
        )
    return settings
