"""A TFLite file to an ONNX model in Q/DQ form, with no need of TensorFlow.

tf2onnx and TVM both have such a reader. The first needs TensorFlow, and the second gives no ONNX
for the quantizer and fails on a quantized PAD.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import onnx

from .schema import Model, read_model
from .walk import Refusal, convert


def _close_sizes(model: Model, shapes: Mapping[str, Sequence[Any]]) -> None:
    """Paddings and the like may be computed from the sizes that the file leaves open."""
    for name, tensor in zip(model.input_names, model.graphs[0].inputs, strict=True):
        given = shapes.get(name, shapes.get(name.removesuffix(":0"), ()))
        if len(given) == tensor.rank:
            sizes = [int(n) if isinstance(n, Integral) and int(n) > 0 else -1 for n in given]
            pairs = zip(tensor.signature, sizes, strict=True)
            tensor.resize([stated if stated >= 0 else size for stated, size in pairs])


def load_tflite(path: Path, shapes: Mapping[str, Sequence[Any]] | None = None) -> onnx.ModelProto:
    try:
        model = read_model(path.read_bytes())
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ValueError(f"{path} is not a TFLite model, or is cut short") from None
    _close_sizes(model, shapes or {})
    try:
        return convert(model)
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from refusal.__cause__
