"""A model as a front end hands it over: one node for each of its ops, with its own shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._reasons import Cause, Reason

# At any rank: the channels come first after the batch axis, or last.
NCHW, NHWC = "NCHW", "NHWC"


def axis_order(rank: int, layout: str) -> tuple[int, ...]:
    """The axes after the batch as the arena nests them, which is with the channels last."""
    return (*range(2, rank), 1) if layout == NCHW else tuple(range(1, rank))


def as_hwc(sizes: Sequence[int]) -> tuple[int, int, int]:
    """Of sizes that end with the channels. All axes before the width make up the height."""
    return math.prod(sizes[:-2]), math.prod(sizes[-2:-1]), sizes[-1]


class Decline(Exception):
    """Says why a node is left to TVM. By default, the engine has the op, but not in this form."""

    def __init__(self, text: str, cause: Cause = Cause.FORM) -> None:
        super().__init__(text)
        self.reason = Reason(text, cause)


@dataclass(frozen=True, eq=False)
class Constant:
    """With a scale, `values` are integers that stand for values * scale."""

    values: np.ndarray
    scale: np.ndarray | None = None  # of the same rank as the values, and broadcast to them

    def real(self) -> np.ndarray:
        real = self.values.astype(np.float64)
        return real if self.scale is None else real * self.scale

    def transpose(self, axes: list[int]) -> Constant:
        scale = None if self.scale is None else self.scale.transpose(axes)
        return Constant(self.values.transpose(axes), scale)


@dataclass(eq=False)
class Value:
    shape: tuple[int | str, ...] | None  # a name is a symbolic size; None is not a ranked tensor
    dtype: str
    source: Any = None  # the front end's object
    constant: Constant | None = None
    is_output: bool = False
    producer: Node | None = field(default=None, repr=False)
    consumers: list[Node] = field(default_factory=list, repr=False)
    layout: str = NCHW  # how we read the shape

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def batch(self) -> int | str:
        assert self.shape
        return self.shape[0]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The sizes after the batch axis."""
        assert self.shape
        return tuple(int(size) for size in self.shape[1:])

    def sizes(self, layout: str | None = None) -> tuple[int, ...]:
        """The spatial sizes, and then the channels."""
        shape = self.image_shape
        return tuple(shape[axis - 1] for axis in axis_order(self.rank, layout or self.layout))

    def hwc(self, layout: str | None = None) -> tuple[int, int, int]:
        return as_hwc(self.sizes(layout))


@dataclass(eq=False)
class Node:
    name: str
    kind: str  # the front end's name for the op
    op: Op
    inputs: list[Value]
    output: Value
    source: Any = None  # the front end's object

    def activations(self) -> list[Value]:
        return [value for value in self.inputs if value.constant is None]


class Op:
    is_convolution = False
    # A region is worth making only around a convolution or a dense layer.
    is_anchor = False
    # Its inputs and output have one layout, whichever that is.
    is_elementwise = False
    # It only moves or selects elements, so it works on the integers behind a dequantize.
    keeps_quantization = False

    def layouts(self, node: Node) -> tuple[str, str] | None:
        """Those of the first input and the output, if the op fixes them."""
        return None

    def fold(self, node: Node) -> Constant | None:
        """The result for constant inputs, if the op can work it out."""
        return None

    def check(self, node: Node) -> None:
        """Raises Decline unless `lower` can take the node."""

    def reads(self, node: Node) -> list[Value]:
        """The inputs that have a batch axis."""
        return node.activations()

    def given_weights(self, node: Node) -> list[Value]:
        """The values that a region must be passed whole for this node, which is claimed."""
        return []

    def is_view(self, node: Node) -> bool:
        """Whether consumers read through the node to its input, in whichever region they are."""
        return False

    def lower(self, node: Node, builder: Any) -> Any:
        """Adds layers through a `Builder`, and returns where the result is `Stored`."""
        raise NotImplementedError


@dataclass
class OpGraph:
    nodes: list[Node] = field(default_factory=list)  # producers first

    def add(self, node: Node) -> None:
        """Folds the node if all its inputs are constants."""
        if node.inputs and not node.activations():
            node.output.constant = node.op.fold(node)
        node.output.producer = node
        for value in node.inputs:
            value.consumers.append(node)
        self.nodes.append(node)
