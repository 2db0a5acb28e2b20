"""Chooses the float tensors to round to float16, so that the engine stores them in two bytes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from .network import Network
from .placement import ELEMENTWISE, SELECTING, Placement
from .scales import Grid

# A tensor's peak on the samples must lie between these. That leaves other data room up to
# float16's 65504, and keeps the values that matter clear of its subnormals.
_SMALLEST_PEAK, _LARGEST_PEAK = 2**-8, 8192
_PRODUCTS = ("MatMul", "Einsum", "Attention")
_MOVES = SELECTING - {"Concat", "MaxPool", "GlobalMaxPool"}


def fits_float16(peak: float) -> bool:
    return _SMALLEST_PEAK < peak < _LARGEST_PEAK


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


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    """Past the ops that only move it, which the engine folds away."""
    for node in value.consumers():
        if node.op_type in _MOVES:
            for result in node.outputs:
                yield from _readers(result)
        elif node.op_type != "Shape":
            yield node


def _is_step(node: ir.Node) -> bool:
    """A square is the start of a norm that is spelled out."""
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return node.op_type in (*ELEMENTWISE, "Concat") and not is_square


def _before_norms(network: Network, placement: Placement) -> Iterator[ir.Value]:
    """Where a layer's epilogue ends, if what follows reads floats before another layer."""
    results = (layer.result for layer in network.layers.values())
    pending = [value for value in results if not _reaches(network, value, _PRODUCTS)]
    for value in pending:  # grows meanwhile
        readers = list(_readers(value))
        if all(map(_is_step, readers)):
            pending += {node.outputs[0]: None for node in readers if node.outputs[0] not in pending}
        elif any(
            placement.reads_unrounded(node)
            and placement.leads_to_layer(node)
            and node.name not in network.layers
            for node in readers
        ):
            yield value


def float_sums(network: Network, placement: Placement) -> Iterator[ir.Node]:
    """The additions of a residual stream that stays float."""
    for node in network.model.graph:
        operands = placement.operands(node) if node.op_type == "Add" else []
        is_skip = len(operands) == 2 and network.shapes[operands[0]] == network.shapes[operands[1]]
        if (
            is_skip
            and placement.reads_unrounded(node)
            and not _reaches(network, node.outputs[0], ("Softmax",))
        ):
            yield node


def _along_skips(network: Network, placement: Placement) -> Iterator[ir.Value]:
    for node in float_sums(network, placement):
        # A tensor with one reader is passed on in registers, unless that reader is a norm.
        yield from (value for value in placement.operands(node) if len(value.consumers()) > 1)
        yield node.outputs[0]


def find_halved(network: Network, placement: Placement) -> list[ir.Value]:
    """What a norm reads, the residual stream, and an attention's queries, keys and values."""
    results = (layer.result for layer in network.layers.values())
    found = [value for value in results if _reaches(network, value, _PRODUCTS)]
    found += [*_along_skips(network, placement), *_before_norms(network, placement)]
    is_inner = (value for value in found if value.producer() and not value.is_graph_output())
    return list(dict.fromkeys(filter(network.is_activation, is_inner)))


def no_longer_int8(
    placement: Placement, grids: Mapping[ir.Value, Grid], float16: Collection[str]
) -> Iterator[ir.Value]:
    """Tensors that pools or skips keep in memory, and that now lead only to float16 layers."""
    for value, grid in grids.items():
        node = value.producer()
        is_computed = node is not None and node.op_type not in SELECTING
        if is_computed and not placement.is_stored(value) and not value.is_graph_output():
            is_cast = all(reader.name in float16 for reader in _readers(value))
            if not is_cast and fits_float16(grid.scale * (127 - grid.zero_point)):
                yield value
