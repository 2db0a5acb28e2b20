"""Reads the layers of a float or quantized model as it states them, and pairs them up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .editing import array_of, name_of
from .network import WEIGHTED_OPS, along, by_group, scale_channels
from .placement import SELECTING
from .rescaling import LayerFactors
from .session import Probe

# A scale and a zero point.
Rounding = tuple[np.ndarray, np.ndarray]
UNRELATED = "the second model was not quantized from the first"
_RELATED = 0.5  # weights further apart than this belong to different layers


@dataclass(eq=False)
class StatedLayer:
    """Its constants are worked out, and the factors that equalization gave them are taken out."""

    node: ir.Node
    result: str  # the tensor that has the bias in it
    weights: np.ndarray  # for a dense layer, [outputs, inputs]
    bias: np.ndarray | None
    precision: str
    input_rounding: Rounding | None
    output_rounding: Rounding | None
    factors: Mapping[str, np.ndarray]  # those that the model's "input" and "output" tensors have

    @property
    def name(self) -> str:
        return name_of(self.node)

    def by_channel(self, values: np.ndarray) -> np.ndarray:
        """Shaped to broadcast against its input or its result."""
        return along(values, 1, self.weights.ndim)


Pair = tuple[StatedLayer, StatedLayer]


def is_transposed(node: ir.Node) -> bool:
    """Whether a dense layer's weights are [inputs, outputs]."""
    return node.op_type in ("Gemm", "MatMul") and not node.attributes.get_int("transB")


def _constants(graph: ir.Graph) -> set[ir.Value | None]:
    found: set[ir.Value | None] = {None, *graph.initializers.values()}
    for node in graph:
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if found.issuperset(node.inputs) and not has_subgraph:
            found.update(node.outputs)
    return found


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    while value and (node := value.producer()) is not None:
        if node.op_type not in SELECTING - {"Concat"}:
            return node if node.op_type == "DequantizeLinear" else None
        value = node.inputs[0]
    return None


def _quantizer(value: ir.Value) -> ir.Node | None:
    return next((node for node in value.consumers() if node.op_type == "QuantizeLinear"), None)


class _Reader:
    def __init__(self, model: ir.Model) -> None:
        constants = _constants(model.graph)
        self.nodes = [
            node
            for node in model.graph
            if node.op_type in WEIGHTED_OPS
            and node.inputs[0] not in constants
            and constants.issuperset(node.inputs[1:])
        ]
        kinds = ("QuantizeLinear", "DequantizeLinear", "Add")
        sources = (*self.nodes, *(node for node in model.graph if node.op_type in kinds))
        wanted = (value for node in sources for value in node.inputs if value in constants)
        computed = [name_of(value) for value in wanted if value and value.producer() is not None]
        self.computed = Probe(model, computed)({}) if computed else {}

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        return self.computed.get(name_of(value), array_of(value))

    def rounding(self, node: ir.Node | None) -> Rounding | None:
        if node is None or (scale := self.array(node.inputs[1])) is None:
            return None
        zero_point = self.array(node.inputs[2]) if len(node.inputs) > 2 else None
        zero_point = np.zeros(scale.shape, np.uint8) if zero_point is None else zero_point
        return scale.astype(np.float32), zero_point

    def added_bias(
        self, value: ir.Value, shape: Sequence[int]
    ) -> tuple[np.ndarray, ir.Value] | None:
        """The constant and the result, if all that reads the value is the addition of a bias."""
        if len(readers := value.consumers()) == 1 and not value.is_graph_output():
            node = readers[0]
            if node.op_type == "Cast":
                return self.added_bias(node.outputs[0], shape)
            added = (
                self.array(node.inputs[node.inputs[0] is value]) if node.op_type == "Add" else None
            )
            if added is not None and added.shape == shape:
                return added.ravel(), node.outputs[0]
        return None

    def read(self, node: ir.Node, factors: Mapping[str, np.ndarray]) -> StatedLayer:
        stated, *others = map(self.array, node.inputs[1:])
        assert stated is not None
        precision = "int8" if _dequantizer(node.inputs[1]) is not None else str(stated.dtype)
        weights = stated.swapaxes(0, -1) if is_transposed(node) else stated
        weights = np.multiply(
            weights, node.attributes.get_float("alpha", 1.0), dtype="f4", order="C"
        )
        bias, result = next(iter(others), None), node.outputs[0]
        shape = len(weights), *[1] * (weights.ndim - 2)
        if bias is None and (added := self.added_bias(result, shape)):
            bias, result = added
        if bias is not None:
            bias = bias.astype(np.float32) * np.float32(node.attributes.get_float("beta", 1.0))
            bias /= factors.get("output", 1)
        if factors:
            groups = node.attributes.get_int("group", 1)
            undoing = (
                1 / factors[side] if side in factors else None for side in ("output", "input")
            )
            scale_channels(by_group(weights, groups, node.op_type == "ConvTranspose"), *undoing)
        before, after = (
            self.rounding(_dequantizer(node.inputs[0])),
            self.rounding(_quantizer(result)),
        )
        return StatedLayer(node, name_of(result), weights, bias, precision, before, after, factors)


def read_layers(model: ir.Model, factors: LayerFactors | None = None) -> list[StatedLayer]:
    reader = _Reader(model)
    return [reader.read(node, (factors or {}).get(name_of(node), {})) for node in reader.nodes]


def distance(exact: StatedLayer, quantized: StatedLayer) -> float:
    """From 0 for equal weights, to about 0.7 for unrelated ones."""
    size = np.linalg.norm(exact.weights) + np.linalg.norm(quantized.weights)
    return float(np.linalg.norm(exact.weights - quantized.weights) / (size or 1))


def match(exact: Sequence[StatedLayer], quantized: Sequence[StatedLayer]) -> list[Pair]:
    """By name, or else by weights: converters rename layers, and a new export reuses names."""
    left, pairs = list(exact), []
    for layer in quantized:
        alike = [one for one in left if one.weights.shape == layer.weights.shape]
        named = [one for one in alike if one.name == layer.name and distance(one, layer) < _RELATED]
        if alike:
            partner = min(named or alike, key=lambda one: distance(one, layer))
            left.remove(partner)
            pairs.append((partner, layer))
    return pairs


def require_related(pairs: Sequence[Pair]) -> None:
    if not pairs or np.median([distance(*pair) for pair in pairs]) > _RELATED:
        raise ValueError(f"{UNRELATED}: their weights differ")
