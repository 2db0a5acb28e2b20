"""A TFLite file to an ONNX model in Q/DQ form, with no need of TensorFlow.

tf2onnx and TVM both have such a reader. The first needs TensorFlow, and the second gives no ONNX
for the quantizer and fails on a quantized PAD.
"""

from __future__ import annotations

import struct
from pathlib import Path

import onnx

from .schema import read_model
from .walk import Refusal, convert


def load_tflite(path: Path) -> onnx.ModelProto:
    try:
        model = read_model(path.read_bytes())
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise ValueError(f"{path} is not a TFLite model, or is cut short") from None
    try:
        return convert(model)
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from refusal.__cause__
