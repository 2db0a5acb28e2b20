"""What a quantized model's metadata says of its factors and biases. `compare` needs them."""

from __future__ import annotations

import json
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from .editing import name_of
from .network import WEIGHTED_OPS
from .rescaling import LayerFactors

CORRECTED_KEY = "tvm_cudnn_int8.corrected_biases"
_BY_LAYER = "tvm_cudnn_int8.layer_factors"
# Version 0.1.0 named only one of the layers that write each set of channels.
_BY_FIRST_WRITER = "tvm_cudnn_int8.channel_factors"


def record_factors(model: ir.Model, factors: LayerFactors) -> None:
    lists = {
        layer: {side: [float(f"{x:.6g}") for x in values] for side, values in sides.items()}
        for layer, sides in factors.items()
    }
    model.metadata_props[_BY_LAYER] = json.dumps(lists, separators=(",", ":"))


def _spread(writer: ir.Node, factors: list[float], found: dict[str, dict]) -> None:
    """To all the layers around the tensors that the writer's result is tied to."""
    tensors = [writer.outputs[0]]
    for value in tensors:  # grows meanwhile
        for node in (*value.consumers(), value.producer()):
            if node is not None and node.op_type in WEIGHTED_OPS:
                found[name_of(node)]["output" if node is value.producer() else "input"] = factors
            elif node is not None and node.op_type != "Shape":
                data = node.inputs[: 2 if node.op_type in ("Add", "Sub") else 1]
                tied = (x for x in (*data, node.outputs[0]) if x is not None and x.producer())
                tensors += [x for x in tied if x not in tensors]


def recorded_factors(model: ir.Model) -> LayerFactors | None:
    """By the quantized model's own names. None if another quantizer made it."""
    if _BY_LAYER in model.metadata_props:
        found = named = json.loads(model.metadata_props[_BY_LAYER])
    elif _BY_FIRST_WRITER in model.metadata_props:
        found, named = defaultdict(dict), json.loads(model.metadata_props[_BY_FIRST_WRITER])
        for node in model.graph:
            if node.name in named:
                _spread(node, named[node.name], found)
    else:
        return None
    if not named.keys() <= set(map(name_of, model.graph)):
        raise ValueError(
            "the quantized model's layers were renamed after quantizing, so its channels cannot "
            "be matched to the float model's. Compare the file that `quantize` wrote"
        )
    return {
        layer: {side: np.array(values, np.float32) for side, values in sides.items()}
        for layer, sides in found.items()
    }
