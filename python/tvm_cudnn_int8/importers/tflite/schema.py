"""The main graph of a TFLite flatbuffer, as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite


def _names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_TYPES = _names_in(tflite.TensorType)
_OPTIONS = _names_in(tflite.BuiltinOptions)


@dataclasses.dataclass(eq=False)
class Tensor:
    name: str
    dtype: str
    shape: list[int]  # at the sizes that the converter was shown
    signature: list[int]  # -1 for any size
    scales: np.ndarray  # empty unless it is quantized
    zero_points: np.ndarray
    axis: int  # of the scales, if there are several
    data: np.ndarray | None

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclasses.dataclass
class Operator:
    kind: str
    inputs: list[Any]  # tensors, with None for those left out
    outputs: list[Tensor]
    options: Any
    window: dict[str, Any] | None = None  # ONNX's attributes, in place of those of the options


@dataclasses.dataclass
class Graph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


def _vector(table: Any, field: str) -> np.ndarray:
    if table is None or not getattr(table, f"{field}Length")():
        return np.zeros(0, int)
    return getattr(table, f"{field}AsNumpy")()


def _tables(table: Any, field: str) -> list[Any]:
    item: Callable[[int], Any] = getattr(table, field)
    return [item(index) for index in range(getattr(table, f"{field}Length")())]


def _read_tensor(tensor: Any, model: Any, content: bytes) -> Tensor:
    dtype, shape = _TYPES[tensor.Type()].lower(), _vector(tensor, "Shape").tolist()
    buffer, quantization = model.Buffers(tensor.Buffer()), tensor.Quantization()
    stored = _vector(buffer, "Data").tobytes()
    if buffer.Offset() > 1:  # large models keep their weights behind the flatbuffer
        stored = content[buffer.Offset() : buffer.Offset() + buffer.Size()]
    is_plain = stored and dtype in np.sctypeDict and tensor.Sparsity() is None
    return Tensor(
        (tensor.Name() or b"tensor").decode(errors="replace"),
        dtype,
        shape,
        _vector(tensor, "ShapeSignature").tolist() or shape,
        _vector(quantization, "Scale") if "int" in dtype else np.zeros(0),
        _vector(quantization, "ZeroPoint"),
        quantization.QuantizedDimension() if quantization and len(shape) > 1 else 0,
        np.frombuffer(stored, dtype).reshape(shape) if is_plain else None,
    )


def _read_operator(operator: Any, model: Any, tensors: list[Tensor]) -> Operator:
    code = model.OperatorCodes(operator.OpcodeIndex())
    builtin = code.BuiltinCode()
    kind = (code.CustomCode() or b"").decode() or tflite.BUILTIN_OPCODE2NAME.get(builtin, builtin)
    table, options = operator.BuiltinOptions(), None
    if table is not None and operator.BuiltinOptionsType() in _OPTIONS.keys() - {0}:
        options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
    inputs = [tensors[index] if index >= 0 else None for index in _vector(operator, "Inputs")]
    return Operator(str(kind), inputs, [tensors[i] for i in _vector(operator, "Outputs")], options)


def _name_by_signature(model: Any, tensors: list[Tensor]) -> None:
    """A signature has the names that the model's author gave."""
    for signature in _tables(model, "SignatureDefs"):
        if signature.SubgraphIndex() == 0:
            for entry in (*_tables(signature, "Outputs"), *_tables(signature, "Inputs")):
                tensors[entry.TensorIndex()].name = entry.Name().decode()


def read_graph(content: bytes) -> Graph:
    if content[4:8] != b"TFL3":
        raise ValueError("no TFLite identifier")
    model = tflite.Model.GetRootAs(content)
    main = model.Subgraphs(0)
    tensors = [_read_tensor(tensor, model, content) for tensor in _tables(main, "Tensors")]
    _name_by_signature(model, tensors)
    return Graph(
        [tensors[index] for index in _vector(main, "Inputs")],
        [tensors[index] for index in _vector(main, "Outputs")],
        [_read_operator(operator, model, tensors) for operator in _tables(main, "Operators")],
    )
