"""Follows the batch through the graph, so that a region can be lowered as if for one image."""

from __future__ import annotations

from collections.abc import Iterable

from ..._reasons import Cause
from ..ir.op_graph import Images, Node, Value, for_each_image
from ..ops.base import require


def locate_images(node: Node) -> Images:
    """Where they lie in the node's output. Raises Decline unless it keeps them apart."""
    op, reads, shape = node.op, node.op.reads(node), node.output.shape
    assert shape
    batch = reads[0].batch
    require(all(v.batch == batch for v in reads), "it changes the batch axis", Cause.BATCH_AXIS)
    if op.needs_batch_first:
        is_first = all(value.has_batch_first for value in reads) and shape[0] == batch
        if is_first:
            return Images(batch)
        images = reads[0].images
        is_stack = images and images.axis == 0 and shape[0] == (reads[0].shape or ())[0]
        takes_stack = is_stack and (
            op.keeps_rows_apart(node) or op.for_stack(node, 1) or op.for_column(node)
        )
        require(takes_stack, "it changes the batch axis", Cause.BATCH_AXIS)
        assert images
        return images
    # With one image there is nothing to keep apart.
    axis = 0 if batch == 1 else op.batch_axis(node)
    size = for_each_image(shape[axis], batch)
    require(size, "it changes the batch axis", Cause.BATCH_AXIS)
    return Images(batch, axis, size, size if batch == 1 else op.batch_run(node))


def first_to_move_the_batch(values: Iterable[Value]) -> set[Node]:
    """The nodes to leave to TVM, so that these values can be ports."""
    nodes, seen = set(), set()
    stack = [value for value in values if not value.has_batch_first]
    while stack:
        node = stack.pop().producer
        assert node
        if node not in seen:
            seen.add(node)
            moved = [value for value in node.op.reads(node) if not value.has_batch_first]
            stack += moved
            if not moved:
                nodes.add(node)
    return nodes
