"""Chooses the float tensors to round to float16, so that the engine stores them in two bytes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from .editing import array_of
from .network import Network
from .placement import ELEMENTWISE, SELECTING, Placement
from .scales import Grid

# A tensor's peak on the samples must lie between these. That leaves other data room up to
# float16's 65504, and keeps the values that matter clear of its subnormals.
_SMALLEST_PEAK, _LARGEST_PEAK = 2**-8, 8192
# Linear attention sums over all pixels, and a call may bring far more than the samples had.
_LARGEST_SUM = 256
_PRODUCTS = ("MatMul", "Einsum", "Attention")
_MOVES = SELECTING - {"Concat", "MaxPool", "GlobalMaxPool"}
_BETWEEN_PRODUCTS = (*_MOVES, "Softmax", "Exp", "Add", "Sub", "Mul", "Div", "Where", "Cast")


def fits_float16(peak: float) -> bool:
    return _SMALLEST_PEAK < peak < _LARGEST_PEAK


def _is_product(network: Network, node: ir.Node) -> bool:
    return node.op_type in _PRODUCTS and node.name not in network.layers


def has_room(network: Network, value: ir.Value, peak: float) -> bool:
    """Whether float16 also holds the tensor on other data."""
    node = value.producer()
    may_grow = node is not None and _is_product(network, node)
    return fits_float16(peak) and not (may_grow and peak > _LARGEST_SUM)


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


def _is_taken_apart(value: ir.Value) -> bool:
    """Whether several steps read slices of it, as in a rotary embedding. It must then be stored."""
    return any(
        (node.op_type in ("Slice", "Split") and len(set(_readers(value))) > 1)
        or (node.op_type in _MOVES and any(map(_is_taken_apart, node.outputs)))
        for node in value.consumers()
    )


def _before_norms(network: Network, placement: Placement) -> Iterator[ir.Value]:
    """Where a layer's epilogue ends, if what follows reads floats before another layer."""
    results = (layer.result for layer in network.layers.values())
    pending = [value for value in results if not _reaches(network, value, _PRODUCTS)]
    for value in pending:  # grows meanwhile
        readers = list(_readers(value))
        if all(map(_is_step, readers)) and not _is_taken_apart(value):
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


def _is_factor(network: Network, value: ir.Value | None) -> bool:
    """One number: a constant, or one that the graph computes from its sizes."""
    array = array_of(value)
    return not network.is_activation(value) if array is None else array.size == 1


def _computed_parts(network: Network, value: ir.Value | None) -> Iterator[ir.Value]:
    """Where a tensor's elements are computed, before they are moved around or scaled."""
    node = value and value.producer()
    if not value or not node or not network.is_activation(value):
        return
    is_scaling = node.op_type in ("Mul", "Div") and any(_is_factor(network, x) for x in node.inputs)
    if is_scaling or node.op_type in (*_MOVES, "Concat", "Expand", "Gather", "Tile"):
        for operand in node.inputs:
            yield from _computed_parts(network, operand)
    else:
        yield value


def _is_fused_weight(network: Network, value: ir.Value) -> bool:
    """Whether it is on the way from a product, through a softmax, that the engine never stores."""
    pending, is_past_softmax = [value], False
    for value in pending:  # grows meanwhile
        node = value.producer()
        if node and _is_product(network, node):
            return is_past_softmax
        if node and node.op_type in _BETWEEN_PRODUCTS:
            is_past_softmax |= node.op_type in ("Softmax", "Exp")
            pending += [x for x in node.inputs if x and x in network.shapes and x not in pending]
    return False


def _product_operands(network: Network, placement: Placement) -> Iterator[ir.Value]:
    """Tensor cores need both narrow, whatever a norm, a rotation or a softmax made of them.

    Only between layers: positions before those, and boxes after them, need float32.
    """
    after_layers: set[ir.Node] = set()
    for node in network.model.graph:
        is_later = node.op_type != "Shape" and not after_layers.isdisjoint(node.predecessors())
        if node.name in network.layers or is_later:
            after_layers.add(node)
        if _is_product(network, node) and placement.leads_to_layer(node):
            for part in (part for x in node.inputs[:3] for part in _computed_parts(network, x)):
                if part.producer() in after_layers and not _is_fused_weight(network, part):
                    yield part


def find_halved(network: Network, placement: Placement) -> list[ir.Value]:
    """What a norm reads, the residual stream, and the operands of products of two tensors."""
    results = (layer.result for layer in network.layers.values())
    found = [value for value in results if _reaches(network, value, _PRODUCTS)]
    found += [*_along_skips(network, placement), *_before_norms(network, placement)]
    found += _product_operands(network, placement)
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
