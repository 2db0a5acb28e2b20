"""Brings an ONNX model's tensors into the model, dense and whole."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from .._data.onnx_parts import all_graphs, all_nodes, all_tensors
from .._support.memory import require_memory
from .limits import check_constant, element_bits


def _raw_size(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * element_bits(tensor.data_type) // 8)


def _data_file(location: str, model_file: Path) -> Path:
    """onnxruntime's rule: a link may lead to where the model's own does, as in a download cache.

    Anywhere else is refused, or a model could have any of the user's files copied into its weights.
    """
    file = Path(os.path.realpath(model_file.parent / location))
    homes = os.path.realpath(model_file.parent), os.path.dirname(os.path.realpath(model_file))
    if not any(map(file.is_relative_to, homes)):
        raise ValueError(f"its external data {location!r} lies outside its folder: copy it there")
    if not file.is_file():
        raise ValueError(f"it lacks its external data, {model_file.parent / location}")
    return file


def _load_external(tensor: onnx.TensorProto, model_file: Path) -> None:
    """onnx's own loader refuses all links, hard ones too."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    file = _data_file(fields.get("location", ""), model_file)
    offset, size = int(fields.get("offset", 0)), _raw_size(tensor)
    if not 0 <= offset <= offset + size <= file.stat().st_size:
        raise ValueError(f"its external data, {fields['location']}, is cut short")
    if int(fields.get("length", 0)) not in (0, size):
        raise ValueError(f"the external data of tensor {tensor.name!r} does not fit its shape")
    require_memory(size, f"tensor {tensor.name!r}")
    with file.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(size)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _is_whole(tensor: onnx.TensorProto) -> bool:
    if min(tensor.dims, default=0) < 0 or not element_bits(tensor.data_type):
        return False
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == _raw_size(tensor)
    try:
        numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        return False
    return True


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    check_constant(f"sparse tensor {name!r}", sparse.values.data_type, sparse.dims)
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(sparse.dims, values.dtype)
    try:
        if indices.ndim == 2:
            array[tuple(indices.T)] = values
        else:
            array.flat[indices] = values
    except IndexError:
        raise ValueError(f"sparse tensor {name!r} has an index outside its shape") from None
    return numpy_helper.from_array(array, name)


def _drop_repeats(graph: onnx.GraphProto) -> None:
    """Merged models have them. If they differ, nothing says which is meant."""
    seen: dict[str, onnx.TensorProto] = {}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.name not in seen:
            seen[tensor.name] = tensor
        elif np.array_equal(
            numpy_helper.to_array(tensor), numpy_helper.to_array(seen[tensor.name])
        ):
            del graph.initializer[index]
        else:
            raise ValueError(f"two different tensors are named {tensor.name!r}")


def gather_weights(model: onnx.ModelProto, model_file: Path) -> None:
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_external(tensor, model_file)
        if not _is_whole(tensor):
            raise ValueError(f"tensor {tensor.name!r} does not hold what its shape and type say")
    for node in all_nodes(model):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("Constant", "sparse_value"):
                value = _dense(attribute.sparse_tensor)
                attribute.CopyFrom(onnx.helper.make_attribute("value", value))
    for graph in all_graphs(model):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        _drop_repeats(graph)
