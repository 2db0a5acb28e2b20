"""Works out which axis of each value is its channels."""

from __future__ import annotations

from collections import deque

from ..ir.op_graph import NCHW, NHWC, OpGraph, Value
from ..ops import Norm


def infer_layouts(graph: OpGraph) -> None:
    """Spreads the layouts that ops fix through the elementwise ops around them.

    A value that is wanted both ways keeps its producer's, and lowering rearranges it.
    """
    settled: set[Value] = set()
    queue: deque[Value] = deque()

    def settle(value: Value, layout: str) -> None:
        if value not in settled and value.constant is None and layout in (NCHW, NHWC):
            value.layout = layout
            settled.add(value)
            queue.append(value)

    def spread() -> None:
        while queue:
            value = queue.popleft()
            for neighbour in (value.producer, *value.consumers):
                if neighbour is not None and neighbour.op.is_elementwise:
                    for other in (*neighbour.inputs, neighbour.output):
                        settle(other, value.layout)

    fixed = [(node, layouts) for node in graph.nodes if (layouts := node.op.layouts(node))]
    for node, (_, layout) in fixed:
        settle(node.output, layout)
    for node, (layout, _) in fixed:
        settle(node.inputs[0], layout)
    spread()
    # A norm needs its axis in the channels, and the moves before it can give any layout.
    for node in sorted(graph.nodes, key=lambda node: not isinstance(node.op, Norm)):
        if node.output not in settled and (natural := node.op.natural_layout(node)):
            settle(node.output, natural)
            spread()
