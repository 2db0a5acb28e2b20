"""Chooses the float tensors to round to float16, so that the engine stores them in two bytes."""

from __future__ import annotations

import onnx_ir as ir

from .network import Network
from .placement import SELECTING, Placement

# Samples must stay below this, which leaves other data room up to float16's 65504.
LARGEST_HALVED = 8192
_PRODUCTS = ("MatMul", "Einsum", "Attention")


def _reaches(network: Network, value: ir.Value, ops: tuple[str, ...]) -> bool:
    """Whether such an op reads the value, once it is moved around, scaled or masked."""
    for node in value.consumers():
        if node.name not in network.layers and node.op_type in ops:
            return True
        if node.op_type in (*SELECTING, "Gather", "Mul", "Div", "Where", "Cast") and any(
            _reaches(network, result, ops) for result in node.outputs
        ):
            return True
    return False


def find_halved(network: Network, placement: Placement) -> list[ir.Value]:
    """The residual stream between norms, and an attention's queries, keys and values."""
    results = (layer.result for layer in network.layers.values())
    found = [value for value in results if _reaches(network, value, _PRODUCTS)]
    for node in network.model.graph:
        operands = placement.operands(node) if node.op_type == "Add" else []
        is_skip = len(operands) == 2 and network.shapes[operands[0]] == network.shapes[operands[1]]
        if (
            is_skip
            and placement.reads_unrounded(node)
            and not _reaches(network, node.outputs[0], ("Softmax",))
        ):
            # A tensor with one reader is passed on in registers, unless that reader is a norm.
            found += [value for value in operands if len(value.consumers()) > 1]
            found.append(node.outputs[0])
    is_inner = (value for value in found if value.producer() and not value.is_graph_output())
    return list(dict.fromkeys(filter(network.is_activation, is_inner)))
