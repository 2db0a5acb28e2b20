"""The graphs of a TFLite flatbuffer, as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tflite

from .buffers import read_data, vector


def _names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_TYPES = _names_in(tflite.TensorType)
_OPTIONS = _names_in(tflite.BuiltinOptions)
_BUILTIN_CODE_SLOT = 10
_none = partial(np.zeros, 0)


@dataclasses.dataclass(eq=False)
class Tensor:
    name: str  # for messages: a file's names may be missing or repeated
    dtype: str
    shape: list[int]  # at the sizes that the converter was shown
    signature: list[int]  # -1 for any size
    scales: np.ndarray = dataclasses.field(default_factory=_none)  # empty unless it is quantized
    zero_points: np.ndarray = dataclasses.field(default_factory=_none)
    axis: int = 0  # of the scales, if there are several
    data: np.ndarray | None = None
    flaw: str = ""  # why it cannot be read
    integers: Tensor | None = None  # the quantized constant that `data` was dequantized from
    sizes: np.ndarray | None = None  # its values as objects, if it holds sizes and some are open

    @property
    def rank(self) -> int:
        return len(self.shape)

    def resize(self, signature: Sequence[int]) -> None:
        self.shape, self.signature = [abs(size) for size in signature], [*signature]


@dataclasses.dataclass(frozen=True)
class OpenSize:
    """A size that the file leaves open. One that is computed from such sizes is None."""

    tensor: Tensor
    axis: int


def sizes_of(tensor: Tensor) -> list[Any]:
    return [n if n >= 0 else OpenSize(tensor, axis) for axis, n in enumerate(tensor.signature)]


def constant(name: str, array: np.ndarray) -> Tensor:
    return Tensor(name, str(array.dtype), [*array.shape], [*array.shape], data=array)


class NoOptions:
    """The interpreter takes each option of an op that has none to be 0."""

    def __getattr__(self, field: str) -> Callable[[], int]:
        return lambda: 0


@dataclasses.dataclass
class Operator:
    kind: str
    inputs: list[Any]  # tensors, with None for those left out
    outputs: list[Tensor]
    options: Any = dataclasses.field(default_factory=NoOptions)
    window: dict[str, Any] | None = None  # ONNX's attributes, in place of those of the options


@dataclasses.dataclass
class Graph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclasses.dataclass
class Model:
    graphs: list[Graph]  # the main one, and then loops' bodies and other signatures
    input_names: list[str]
    output_names: list[str]


def _tables(table: Any, field: str) -> list[Any]:
    item: Callable[[int], Any] = getattr(table, field)
    return [item(index) for index in range(getattr(table, f"{field}Length")())]


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _read_tensor(stored: Any, model: Any, content: bytes) -> Tensor:
    dtype = _TYPES.get(stored.Type(), f"type {stored.Type()}").lower()
    shape, quantization = vector(stored, "Shape").tolist(), stored.Quantization()
    signature = vector(stored, "ShapeSignature").tolist() or shape
    tensor = Tensor(_text(stored.Name()), dtype.replace("int4", "int8"), shape, signature)
    if "int" in dtype and vector(quantization, "Scale").any():  # a scale of 0 stands for none
        tensor.scales = vector(quantization, "Scale")
        tensor.zero_points = np.resize(vector(quantization, "ZeroPoint"), tensor.scales.shape)
        tensor.axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
    if quantization is not None and quantization.DetailsType():
        tensor.flaw = "is quantized in blocks, or in a custom way"
    elif tensor.dtype not in np.sctypeDict or "complex" in dtype:
        tensor.flaw = f"is of {dtype}"
    elif stored.IsVariable():  # a recurrent layer's state, as the interpreter resets it
        start = tensor.zero_points[0] if tensor.scales.size else 0
        tensor.data = np.broadcast_to(np.array(start, tensor.dtype), shape)
    else:
        tensor.data = read_data(stored, dtype, model.Buffers(stored.Buffer()), content)
    return tensor


def _kind(code: Any) -> str:
    """A writer may fill in either of two fields. The package's accessor hides the newer one."""
    slot = code._tab.Offset(_BUILTIN_CODE_SLOT)
    newer = slot and np.frombuffer(code._tab.Bytes, "<i4", 1, code._tab.Pos + slot).item()
    builtin = max(newer, code.DeprecatedBuiltinCode())
    if builtin == tflite.BuiltinOperator.CUSTOM:
        name = " ".join(_text(code.CustomCode()).split())
        return f"{name} ({'it needs TensorFlow' if name.startswith('Flex') else 'custom'})"
    return tflite.BUILTIN_OPCODE2NAME.get(builtin, f"builtin {builtin}")


def _read_operator(stored: Any, model: Any, tensors: list[Tensor]) -> Operator:
    operator = Operator(
        _kind(model.OperatorCodes(stored.OpcodeIndex())),
        [tensors[index] if index >= 0 else None for index in vector(stored, "Inputs")],
        [tensors[index] for index in vector(stored, "Outputs")],
    )
    table = stored.BuiltinOptions()
    if table is not None and stored.BuiltinOptionsType() in _OPTIONS.keys() - {0}:
        operator.options = getattr(tflite, _OPTIONS[stored.BuiltinOptionsType()])()
        operator.options.Init(table.Bytes, table.Pos)
    return operator


def _read_graph(stored: Any, model: Any, content: bytes) -> Graph:
    tensors = [_read_tensor(tensor, model, content) for tensor in _tables(stored, "Tensors")]
    for index, tensor in enumerate(tensors):
        tensor.name = tensor.name or f"tensor_{index}"
    return Graph(
        [tensors[index] for index in vector(stored, "Inputs")],
        [tensors[index] for index in vector(stored, "Outputs")],
        [_read_operator(operator, model, tensors) for operator in _tables(stored, "Operators")],
    )


def _port_names(model: Any, side: str, tensors: list[Tensor], taken: set[str]) -> list[str]:
    """Those that the model's author gave in its signature, or else the tensors' own."""
    signatures = [s for s in _tables(model, "SignatureDefs") if s.SubgraphIndex() == 0]
    entries = _tables(signatures[0], side) if signatures else []
    names: list[str] = []
    for index, tensor in zip(vector(model.Subgraphs(0), side), tensors, strict=True):
        entry = next((entry for entry in entries if entry.TensorIndex() == index), None)
        name = tensor.name
        if entry is not None:
            entries.remove(entry)
            name = tensor.name = _text(entry.Name()) or name
        while name in taken:
            name = f"{name}_{len(names)}"
        taken.add(name)
        names.append(name)
    return names


def read_model(content: bytes) -> Model:
    if content[4:8] != b"TFL3":
        raise ValueError("no TFLite identifier")
    model, taken = tflite.Model.GetRootAs(content), set[str]()
    graphs = [_read_graph(graph, model, content) for graph in _tables(model, "Subgraphs")]
    inputs = _port_names(model, "Inputs", graphs[0].inputs, taken)
    return Model(graphs, inputs, _port_names(model, "Outputs", graphs[0].outputs, taken))
