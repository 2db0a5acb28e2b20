"""Writes layer graphs as a program, with weights padded and packed as the kernels read them.

docs/program-format.md defines the format.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import struct
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from .ir.layers import (
    CHANNEL_ALIGNMENT,
    Attention,
    Conv,
    Gather,
    GivenWeights,
    Interpolate,
    Layer,
    LayerGraph,
    LayerOp,
    Port,
    ViewOp,
)
from .ir.steps import (
    AddTensor,
    Affine,
    CombineConstant,
    CombineStep,
    Function,
    IntegerAffine,
    IntegerLookup,
    Step,
)
from .ir.symbolic.arrays import OpenArray, arange, scalar
from .ir.symbolic.expr import is_fixed
from .ir.tensors import Tensor
from .ir.views import View
from .serialize_formulas import FormulaWriter, Json

FORMAT_VERSION = 3
_PREAMBLE = struct.Struct("<4sIII")
_ALIGNMENT = 256
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Blob:
    def __init__(self) -> None:
        self.data = bytearray()

    def add(self, data: bytes | bytearray) -> Json:
        place = {"offset": len(self.data), "size": len(data)}
        self.data += data
        self.data += bytes(-len(data) % _ALIGNMENT)
        return place


def _pad_channels(array: np.ndarray, *axes: int) -> np.ndarray:
    extra = [-size % CHANNEL_ALIGNMENT * (axis in axes) for axis, size in enumerate(array.shape)]
    return np.pad(array, [(0, count) for count in extra])


def _float32(values: np.ndarray | float) -> np.ndarray:
    return np.clip(values, -_FLOAT32_MAX, _FLOAT32_MAX).astype("<f4")


def _name(item: Step | LayerOp) -> str:
    """The format names each op and step as its class is named."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(item).__name__).lower()


def _for_each_channel(values: np.ndarray | float, channels: int) -> np.ndarray:
    if is_fixed(channels):
        return _pad_channels(np.broadcast_to(values, channels), 0)
    padded = channels + -channels % CHANNEL_ALIGNMENT
    return np.where(arange(padded) < scalar(channels), np.asarray(values), 0)


class _RegionWriter:
    def __init__(self, sizes: Sequence[str]) -> None:
        self.constants = _Blob()
        self.formulas = FormulaWriter(sizes, self.constants.add)
        self.indices: dict[Tensor, int] = {}

    def index(self, tensor: Tensor) -> int:
        return self.indices.setdefault(tensor, len(self.indices))

    def port(self, port: Port) -> Json:
        return {"tensor": self.index(port.tensor), "shape": port.shape}

    def array(self, values: np.ndarray, dtype: str) -> Json:
        if isinstance(values, OpenArray):
            element = self.formulas.place(values.astype(dtype).element)
            return {"elements": element, "shape": values.shape, "dtype": dtype}
        return self.constants.add(values.astype(dtype, copy=False).tobytes())

    def by_channel(self, step: Affine | IntegerAffine, channels: int, dtype: str) -> Json:
        def vector(values: np.ndarray | float) -> Json:
            values = _float32(values) if dtype == "float32" else values
            return self.array(_for_each_channel(values, channels), dtype)

        return {"scales": vector(step.scale), "biases": vector(step.bias)}

    def field(self, value: Tensor | float) -> float | None:
        if isinstance(value, Tensor):
            return self.index(value)
        if isinstance(value, int):
            return value
        return None if math.isinf(value) else float(_float32(value))

    def operand(self, step: CombineStep, channels: int) -> Json:
        if not isinstance(step, CombineConstant):
            fields = {key: self.field(v) for key, v in vars(step).items() if key != "operator"}
            return {**fields, "scale": float(_float32(step.scale))}
        dtype = "int32" if step.operator.integer else "float32"
        values = np.asarray(step.constant).astype(dtype)
        if values.ndim == 0 and np.isfinite(values):  # JSON has no infinities
            return {"number": values.item()}
        return {"values": self.array(_for_each_channel(values, channels), dtype)}

    def step(self, step: Step, channels: int) -> Json:
        if isinstance(step, CombineStep):
            name, swapped, integer, condition = dataclasses.astuple(step.operator)
            return {
                "kind": "integer_combine" if integer else "combine",
                "operator": name,
                "swapped": swapped,
                **({} if condition is None else {"condition": condition}),
                **self.operand(step, channels),
            }
        if isinstance(step, Function):
            return {"kind": "function", "name": step.name}
        if isinstance(step, IntegerAffine):
            return {"kind": _name(step), **self.by_channel(step, channels, "int32")}
        if isinstance(step, IntegerLookup):
            table, signed = self.constants.add(step.table.tobytes()), step.table.dtype == np.int8
            return {"kind": _name(step), **vars(step), "table": table, "signed": signed}
        if isinstance(step, AddTensor):
            step = dataclasses.replace(step, scale=float(_float32(step.scale)))
        if isinstance(step, Affine):
            if np.ndim(step.scale) or np.ndim(step.bias):
                return {"kind": "channel_affine", **self.by_channel(step, channels, "float32")}
            step = Affine(float(_float32(step.scale)), float(_float32(step.bias)))
        return {"kind": _name(step), **{key: self.field(v) for key, v in vars(step).items()}}

    def conv(self, conv: Conv) -> Json:
        fields = {
            "window": dataclasses.asdict(conv.window),
            "groups": conv.groups,
            "zero_point": conv.zero_point,
        }
        if isinstance(conv.weights, GivenWeights):
            given = {**vars(conv.weights), "tensor": self.index(conv.weights.tensor)}
            return {**fields, "given_weights": given}
        weights = _pad_channels(conv.weights, *((0, 3) if conv.groups == 1 else (0,)))
        fields["weights"] = self.constants.add(weights.tobytes())
        if conv.zero_point:
            corrections = -conv.zero_point * weights.sum(axis=(1, 2, 3), dtype=np.int64)
            fields["corrections"] = self.array(corrections, "int32")
        return fields

    def view(self, view: View, tensor: Tensor | None = None) -> Json:
        entries = [np.empty((0, 2), np.int32)]
        axes: list[list[Json]] = [[] for _ in view.axes]
        for saved, modes in zip(axes, view.axes, strict=True):
            for mode in modes:
                if np.ndim(mode.pixel):
                    saved.append({"size": mode.size, "table": sum(e.shape[0] for e in entries)})
                    columns = [np.reshape(term, (-1, 1)) for term in (mode.pixel, mode.channel)]
                    entries.append(np.concatenate(columns, 1))
                else:
                    saved.append(vars(mode))
        fields = {**vars(view)}
        if (pixels := fields.pop("pixel_table")) is not None:
            fields["pixel_table"] = {"size": len(pixels), "table": sum(map(len, entries))}
            entries.append(np.stack([pixels, np.zeros_like(pixels)], 1))
        return {
            **fields,
            "tensor": self.index(tensor or view.tensor),
            "scale": float(_float32(view.scale)),
            "axes": axes,
            "tables": self.array(np.concatenate(entries), "int32"),
        }

    def op(self, op: LayerOp, output: Tensor) -> Json:
        if isinstance(op, ViewOp):
            fields = {**vars(op), "views": list(map(self.view, op.views))}
            if isinstance(op, Attention):  # fusing may have given the layer another output
                fields["result"] = self.view(op.result, output)
            return fields
        if isinstance(op, Conv):
            return self.conv(op)
        if not isinstance(op, Gather | Interpolate):
            return dataclasses.asdict(op)
        places = {"rows": self.array(op.rows, "int32"), "columns": self.array(op.columns, "int32")}
        if isinstance(op, Gather):
            return {
                **places,
                "fill": op.fill,
                "phase_rows": op.phases[0],
                "phase_columns": op.phases[1],
            }
        return {
            **places,
            "row_fractions": self.array(op.rows - np.floor(op.rows), "float32"),
            "column_fractions": self.array(op.columns - np.floor(op.columns), "float32"),
            "zero_point": op.zero_point,
        }

    def layer(self, layer: Layer) -> Json:
        return {
            "name": layer.name,
            "op": _name(layer.op),
            "input": self.index(layer.input),
            "output": self.index(layer.output),
            "epilogue": [self.step(step, layer.output.channels) for step in layer.epilogue],
            **self.op(layer.op, layer.output),
        }

    def tensor(self, tensor: Tensor) -> Json:
        keys = "dtype", "height", "width", "channels", "storage"
        fields = {key: getattr(tensor, key) for key in keys}
        if tensor.is_bool:
            fields["dtype"] = "bool"
        if not tensor.batched:
            fields["batched"] = False
        if tensor.within:
            fields["within"] = {"tensor": self.index(tensor.within[0]), "channel": tensor.within[1]}
        if tensor.data is not None:
            fields["data"] = self.array(tensor.data, tensor.dtype)
        return fields


def serialize_region(graph: LayerGraph, sizes: Sequence[str] = ()) -> tuple[Json, bytearray]:
    """A region's header, which lacks only its name and its place, and its constants."""
    writer = _RegionWriter(sizes)
    header = {
        "batch": graph.batch,
        "inputs": [writer.port(port) for port in graph.inputs],
        "layers": [writer.layer(layer) for layer in graph.layers],
        "outputs": [writer.port(port) for port in graph.outputs],
    }
    for host, _ in [tensor.within for tensor in writer.indices if tensor.within]:
        writer.index(host)
    tensors = [writer.tensor(tensor) for tensor in writer.indices]
    header = writer.formulas.filled_in({**header, "tensors": tensors})
    if writer.formulas.operations:
        header["formulas"] = writer.formulas.operations
    return header, writer.constants.data


def serialize_program(
    regions: Mapping[str, tuple[Json, bytearray]],
    executor: str,
    metadata: Json,
    open_sizes: Json | None = None,
) -> bytes:
    constants = _Blob()
    headers = [
        {"name": name, "constants": constants.add(data), **header}
        for name, (header, data) in regions.items()
    ]
    fields: Json = {"executor": executor, "metadata": json.dumps(metadata), "regions": headers}
    if open_sizes:
        fields["open_sizes"] = open_sizes
    header = json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
    header += b" " * (-(_PREAMBLE.size + len(header)) % _ALIGNMENT)
    body = header + constants.data
    return _PREAMBLE.pack(b"CI8P", FORMAT_VERSION, zlib.crc32(body), len(header)) + body
