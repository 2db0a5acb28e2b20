"""Gathers the regions of one model into a program, and reports on the rest."""

from __future__ import annotations

import hashlib
import json
import warnings

from .._reasons import Reason
from .._report import Declined, DeclinedWarning, Report, with_products
from .builder import Builder
from .ir.layers import BYTE_RANGES, Attention, Conv, Layer, Product
from .ir.op_graph import Node, OpGraph, Value
from .lower import lower_region
from .ops import Dequantize
from .ops.base import origin
from .partition.regions import Partition, Region, partition_graph
from .passes import optimize
from .rules import OpenSizes, rules_of
from .serialize import Json, serialize_program, serialize_region
from .serialize_formulas import serialize_sizes


def _is_quantized(value: Value) -> bool:
    producer = origin(value).producer
    return value.dtype in BYTE_RANGES or bool(producer and isinstance(producer.op, Dequantize))


def _operand_type(layer: Layer) -> str | None:
    """Attention counts as one product, that of its queries and keys."""
    if not isinstance(layer.op, Conv | Product | Attention):
        return None
    dtypes = [tensor.dtype for tensor in layer.sources()[:2]]
    return min(dtypes, key=BYTE_RANGES.__contains__)


def _digest(header: Json, constants: bytes | bytearray = b"") -> str:
    """Functions are named by content, so that modules that were partitioned apart can be linked."""
    return hashlib.sha256(json.dumps(header).encode() + constants).hexdigest()[:12]


class ProgramBuilder:
    def __init__(self, fusion: bool, sizes: OpenSizes | None = None) -> None:
        self._fusion, self._sizes = fusion, sizes or OpenSizes({})
        self._lowered: dict[Region, Builder] = {}
        self._regions: dict[str, tuple[Json, bytearray]] = {}
        self._declined: dict[Node, Reason] = {}
        self._in_float: dict[Node, str] = {}
        self._convs_offloaded = 0
        self._operand_types: list[str] = []

    def partition(self, graph: OpGraph) -> Partition:
        refused: dict[Node, Reason] = {}
        partition = partition_graph(graph, refused)
        # Only lowering tells whether an op can do without the values of open sizes.
        while self._sizes.inputs:
            self._lowered = {region: lower_region(region) for region in partition.regions}
            failures = [
                one for builder in self._lowered.values() for one in builder.failures.items()
            ]
            if not failures:
                claimed = {node for region in partition.regions for node in region.nodes}
                self._sizes.require(rules_of(graph, claimed))
                break
            refused.update(failures)
            partition = partition_graph(graph, refused)
        self._declined.update(partition.declined)
        return partition

    def add_region(self, region: Region) -> str:
        """Compiles a region, and returns the name of the function that runs it."""
        builder = self._lowered.pop(region, None) or lower_region(region)
        assert not builder.failures, builder.failures
        self._in_float.update(builder.in_float)
        optimize(builder.graph, self._fusion)
        header, constants = serialize_region(builder.graph, list(self._sizes.inputs))
        name = f"cudnn_int8_region{len(self._regions)}_{_digest(header, constants)}"
        self._regions[name] = header, constants
        self._convs_offloaded += sum(node.op.is_convolution for node in region.nodes)
        self._operand_types += filter(None, map(_operand_type, builder.graph.layers))
        return name

    def takes_sizes(self, name: str) -> bool:
        """Whether a region's function is passed the open sizes, after its inputs."""
        return "formulas" in self._regions[name][0]

    def size_check(self) -> Json | None:
        """The function that refuses wrong open sizes. None if no right ones are known."""
        example = self._sizes.example() if self._sizes.inputs else None
        saved = example and serialize_sizes(self._sizes, example)
        return {"name": f"cudnn_int8_sizes_{_digest(saved)}", **saved} if saved else None

    def report(self) -> Report:
        report = Report(
            convs_total=self._convs_offloaded + sum(n.op.is_convolution for n in self._declined),
            convs_offloaded=self._convs_offloaded,
            regions=len(self._regions),
            declined=tuple(Declined(n.name, n.kind, *why) for n, why in self._declined.items()),
        )
        return with_products(report, self._operand_types)

    def _why_in_float(self, node: Node) -> str:
        source = origin(node.inputs[0]).producer
        if source and source in self._declined and not source.op.is_convolution:
            reason = self._declined[source]
            return f"its input comes from {source.name}, which is declined: {reason.text}"
        return self._in_float[node]

    def warn_of_slow_convolutions(self) -> None:
        slow = [
            f"\n  {node.name} is left to TVM: {reason.text}"
            for node, reason in self._declined.items()
            if node.op.is_convolution and any(map(_is_quantized, node.inputs))
        ]
        # With float weights, it is the model that asks for a float convolution.
        slow += [
            f"\n  {node.name} runs in float: {self._why_in_float(node)}"
            for node in self._in_float
            if node.op.is_convolution and _is_quantized(node.inputs[1])
        ]
        if slow:
            more = f"\n  and {len(slow) - 5} more" if len(slow) > 5 else ""
            message = "these quantized convolutions will be slow:"
            warnings.warn(message + "".join(slow[:5]) + more, DeclinedWarning, stacklevel=2)

    def serialize(self, executor: str, metadata: Json) -> bytes:
        metadata = {**metadata, "report": self.report().to_dict()}
        if check := self.size_check():
            metadata["example_sizes"] = {size["name"]: size["example"] for size in check["sizes"]}
        return serialize_program(self._regions, executor, metadata, check)
