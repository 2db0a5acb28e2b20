"""A TFLite file to an ONNX model in Q/DQ form, with no need of TensorFlow.

tf2onnx and TVM both have such a reader. The first needs TensorFlow, and the second gives no ONNX
for the quantizer and fails on a quantized PAD.
"""

from __future__ import annotations

import struct
from pathlib import Path

import onnx

from .builder import Builder
from .operators import OPERATORS
from .rewrites import rejoin
from .schema import read_graph


def load_tflite(path: Path) -> onnx.ModelProto:
    try:
        graph = read_graph(path.read_bytes())
    except (struct.error, AttributeError, IndexError, TypeError, ValueError):
        raise ValueError(f"{path} is not a TFLite model, or is cut short") from None
    operators = rejoin(graph)
    unknown = sorted({operator.kind for operator in operators} - OPERATORS.keys())
    if unknown:
        raise ValueError(f"{path} has TFLite ops that are not supported: {', '.join(unknown)}")
    builder = Builder(graph.inputs)
    for operator in operators:
        builder.node_name = operator.outputs[0].name
        try:
            OPERATORS[operator.kind](builder, operator)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            where = f"{operator.kind} {builder.node_name!r} in {path}"
            raise ValueError(f"cannot import {where}: {error}") from error
    return builder.finish(graph.outputs)
