"""Groups the nodes that we can run into as few regions as the nodes between them allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..._reasons import Cause, Reason
from ..ir.op_graph import Decline, Node, OpGraph, Value
from ..ops import Opaque
from .batches import first_to_move_the_batch
from .claim import check_node
from .layouts import infer_layouts

_LONELY = Reason("it is not connected to a convolution or dense layer", Cause.ISOLATED)
_MOVES_BATCH = Reason(
    "it moves or changes the batch axis, and the region ends before that is first again",
    Cause.BATCH_AXIS,
)


@dataclass(eq=False)
class Region:
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    given_weights: int = 0  # how many inputs, at the end, are weights and have no batch axis


@dataclass
class Partition:
    # An order to run everything in. It lacks the nodes that only computed what regions now hold.
    schedule: list[Node | Region]
    declined: dict[Node, Reason]

    @property
    def regions(self) -> list[Region]:
        return [item for item in self.schedule if isinstance(item, Region)]


class _Partitioner:
    def __init__(self, graph: OpGraph, refused: Mapping[Node, Reason]) -> None:
        self.nodes = graph.nodes
        self.claimed: set[Node] = set()
        self.reasons: dict[Node, Reason] = {}
        for node in self.nodes:
            is_plumbing = isinstance(node.op, Opaque) and node.op.reason is None
            if is_plumbing or node.output.constant is not None:
                continue
            try:
                check_node(node)
                if node in refused:
                    raise Decline(*refused[node])
                self.claimed.add(node)
            except Decline as why:
                node.output.images = None
                self.reasons[node] = why.reason
        self.views = {node for node in self.claimed if node.op.is_view(node)}
        # What no anchor could reach must not count as ours, or leaving it would cut a region.
        self.candidates = self.anchored(self.claimed, defaultdict(int))

    def stored_inputs(self, node: Node) -> list[Value]:
        """What a claimed node really reads: for a dequantized value, its integers."""
        stored = []
        for value in node.op.reads(node):
            while value.producer and value.producer in self.views:
                value = value.producer.inputs[0]
            stored.append(value)
        return stored

    def levels(self) -> dict[Node, int]:
        """How often the paths to a node leave our nodes. Equal levels can merge without a cycle."""
        levels: dict[Node, int] = {}
        floor = 0
        for node in self.nodes:
            level = floor
            ours = node in self.claimed
            weights = node.op.given_weights(node) if ours else []
            for value in (*node.inputs, *weights):
                if value.producer:
                    leaves = value.producer in self.candidates and (not ours or value in weights)
                    level = max(level, levels[value.producer] + leaves)
            levels[node] = level
            if isinstance(node.op, Opaque) and node.op.is_barrier:
                floor = level
        return levels

    def anchored(self, nodes: set[Node], levels: dict[Node, int]) -> set[Node]:
        """Those of the nodes that are connected, within their level, to an anchor."""
        neighbours: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for producer in (value.producer for value in self.stored_inputs(node)):
                if producer and producer in nodes and levels[producer] == levels[node]:
                    neighbours[node].append(producer)
                    neighbours[producer].append(node)
        stack = [node for node in nodes if node.op.is_anchor]
        reached = set(stack)
        while stack:
            fresh = set(neighbours[stack.pop()]) - reached
            reached |= fresh
            stack += fresh
        return reached

    def bypassed(self, taken: set[Node]) -> set[Node]:
        """The other nodes that nothing needs any more, since regions read what lies behind them."""
        needed: set[Value] = set()
        idle = set()
        for node in reversed(self.nodes):
            output = node.output
            is_barrier = isinstance(node.op, Opaque) and node.op.is_barrier
            if node in taken:
                needed.update(self.stored_inputs(node), node.op.given_weights(node))
            elif output in needed or output.is_output or not output.consumers or is_barrier:
                needed.update(node.inputs)
            else:
                idle.add(node)
        return idle

    def connect(self, nodes: list[Node], region_of: dict[Node, Region]) -> None:
        """Fills in each region's inputs and outputs."""
        inputs: dict[Region, dict[Value, None]] = defaultdict(dict)
        weights: dict[Region, dict[Value, None]] = defaultdict(dict)
        exported = {node.output for node in nodes if node.output.is_output}
        for node in nodes:
            region = region_of.get(node)
            if region is None:
                exported.update(node.inputs)
                continue
            weights[region].update(dict.fromkeys(node.op.given_weights(node)))
            for value in self.stored_inputs(node):
                if value.producer is None or region_of.get(value.producer) is not region:
                    inputs[region][value] = None
        for region, values in inputs.items():
            region.inputs = [*values, *weights[region]]
            region.given_weights = len(weights[region])
            exported.update(region.inputs)
        for region in inputs:
            region.outputs = [node.output for node in region.nodes if node.output in exported]

    def run(self) -> Partition:
        levels = self.levels()
        taken = self.anchored(self.candidates, levels)
        bypassed = self.bypassed(taken)
        nodes = [node for node in self.nodes if node not in bypassed]
        left: dict[int, list[Node]] = defaultdict(list)
        regions: dict[int, dict[int | str, Region]] = defaultdict(lambda: defaultdict(Region))
        region_of: dict[Node, Region] = {}
        declined: dict[Node, Reason] = {}
        for node in nodes:
            if node in taken:
                region_of[node] = regions[levels[node]][node.output.batch]
                region_of[node].nodes.append(node)
                continue
            left[levels[node]].append(node)
            if node in self.claimed or node in self.reasons:
                declined[node] = self.reasons.get(node, _LONELY)
        self.connect(nodes, region_of)
        schedule: list[Node | Region] = []
        for level in sorted({*left, *regions}):
            schedule += [*left[level], *regions[level].values()]
        return Partition(schedule, declined)


def partition_graph(graph: OpGraph, refused: Mapping[Node, Reason]) -> Partition:
    infer_layouts(graph)
    while True:
        partition = _Partitioner(graph, refused).run()
        ports = [value for one in partition.regions for value in (*one.inputs, *one.outputs)]
        ports += (
            x for one in partition.declined if one.op.insists_on_batch_first for x in one.inputs
        )
        # What follows a refused node takes its own first axis for the batch.
        if not (culprits := first_to_move_the_batch(ports)):
            return partition
        refused = {**refused, **dict.fromkeys(culprits, _MOVES_BATCH)}
