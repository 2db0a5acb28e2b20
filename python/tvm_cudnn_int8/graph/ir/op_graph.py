"""A model as a front end hands it over: one node for each of its ops, with its own shapes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..._reasons import Cause
from .decline import Decline
from .symbolic.arrays import broadcast_to
from .symbolic.expr import Expr

# At any rank: the channels come first after the batch axis, or last.
NCHW, NHWC = "NCHW", "NHWC"
# A constant that is expanded along an open batch is worked out for this many images.
_TRIAL_BATCH = 2


class Multiple(str):
    """A size that is a whole number of times an open batch. As text, it is its formula."""

    variable: str
    factor: int

    def __new__(cls, variable: str, factor: int = 1) -> Multiple:
        times = f"({factor})" if isinstance(factor, Expr) else factor
        size = super().__new__(cls, variable if factor == 1 else f"{variable} * {times}")
        size.variable, size.factor = variable, factor
        return size


def for_each_image(size: int | str, batch: int | str) -> int:
    """The size over the batch, or 0 if that is no whole number that is the same for any batch."""
    if isinstance(size, Multiple) and isinstance(batch, Multiple):
        return for_each_image(size.factor, batch.factor) if size.variable == batch.variable else 0
    if not isinstance(size, str) and not isinstance(batch, str) and batch:
        return 0 if size % batch else size // batch
    return int(size == batch)


def trial_shape(shape: Sequence[int | str] | None) -> tuple[int, ...] | None:
    """That of a constant's array. Only one axis may depend on an open batch."""
    sizes = [n.factor * _TRIAL_BATCH if isinstance(n, Multiple) else n for n in shape or ()]
    known = tuple(size for size in sizes if not isinstance(size, str))
    if shape is None or len(known) < len(shape) or sum(isinstance(n, str) for n in shape) > 1:
        return None
    return known


class Images(NamedTuple):
    """Where the batch lies in a value: along `axis`, on which each image has `size` indices.

    The images take turns there, with `run` indices each.
    """

    batch: int | str
    axis: int = 0
    size: int = 1
    run: int = 1


def axis_order(rank: int, layout: str) -> tuple[int, ...]:
    """The axes after the first as the arena nests them, which is with the channels last."""
    return (*range(2, rank), 1) if layout == NCHW and rank > 1 else tuple(range(1, rank))


def as_hwc(sizes: Sequence[int]) -> tuple[int, int, int]:
    """Of sizes that end with the channels. All axes before the width make up the height."""
    return math.prod(sizes[:-2]), math.prod(sizes[-2:-1]), sizes[-1]


@dataclass(frozen=True, eq=False)
class Constant:
    """With a scale, `values` are integers that stand for values * scale."""

    values: np.ndarray
    scale: np.ndarray | None = None  # of the same rank as the values, and broadcast to them
    # If the values count along an open batch: what they would be if every image had the number 0.
    uncounted: np.ndarray | None = None

    def real(self) -> np.ndarray:
        real = self.values.astype(np.float64)
        return real if self.scale is None else real * self.scale

    def transpose(self, axes: list[int]) -> Constant:
        scale = None if self.scale is None else self.scale.transpose(axes)
        return Constant(self.values.transpose(axes), scale)

    def rearranged(self, change: Callable[[np.ndarray], np.ndarray]) -> Constant:
        values, scale = change(self.values), self.scale
        if scale is not None and scale.size == 1:
            return Constant(values, scale.reshape((1,) * values.ndim))
        if scale is not None:
            scale = change(broadcast_to(scale, self.values.shape))
        return Constant(values, scale)


@dataclass(eq=False)
class Value:
    # Text stands for an open batch or an unknown size, and an `Expr` for a formula of open sizes.
    shape: tuple[int | str, ...] | None  # None is not a ranked tensor
    dtype: str
    source: Any = None  # the front end's object
    constant: Constant | None = None
    is_output: bool = False
    producer: Node | None = field(default=None, repr=False)
    consumers: list[Node] = field(default_factory=list, repr=False)
    layout: str = NCHW  # how we read the shape
    images: Images | None = None  # of a claimed node's output. Any other's first axis is its batch

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def _images(self) -> Images:
        assert self.shape
        return self.images or Images(self.shape[0])

    @property
    def batch(self) -> int | str:
        return self._images.batch

    @property
    def batch_axis(self) -> int:
        """The axis whose size is a multiple of the batch. For a batch of 1 it means nothing."""
        return self._images.axis

    @property
    def batch_run(self) -> int:
        return self._images.run

    @property
    def has_batch_first(self) -> bool:
        """Whether the first axis is the batch alone, as in a port."""
        return self.images is None or (self.images.axis, self.images.size) == (0, 1)

    @property
    def one_image(self) -> tuple[int, ...]:
        """The shape for a batch of 1. A constant has no images, and gives its array's."""
        if self.constant:
            return self.constant.values.shape
        _, axis, size, _ = self._images
        sizes = (size if at == axis else n for at, n in enumerate(self.shape or ()))
        return tuple(n if isinstance(n, Expr) else int(n) for n in sizes)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """One image's sizes after the first axis."""
        return self.one_image[1:]

    def order(self, layout: str | None = None) -> tuple[int, ...]:
        """All axes, as the arena nests them."""
        return 0, *axis_order(self.rank, layout or self.layout)

    def sizes(self, layout: str | None = None) -> tuple[int, ...]:
        """The spatial sizes, and then the channels."""
        return tuple(self.one_image[axis] for axis in self.order(layout)[1:])

    def hwc(self, layout: str | None = None) -> tuple[int, int, int]:
        return as_hwc((self.one_image[0], *self.sizes(layout)))

    def one_image_of(self, array: np.ndarray) -> np.ndarray:
        """Of a constant that broadcasts against this value, with its rank. All must be alike."""
        array = array.reshape((1,) * (self.rank - array.ndim) + array.shape)
        batch, axis, size, run = self._images
        if batch == 1 or array.shape[axis] == 1:
            return array
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        turns = array.reshape(*before, size // run, -1, run, *after)
        first = turns.take([0], axis + 1)
        if (turns != first).any():
            raise Decline("its constant varies along the batch axis", Cause.BATCH_AXIS)
        return first.reshape(*before, size, *after)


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
    # Rather than lose it, the ops that moved the batch before it are left to TVM.
    insists_on_batch_first = False
    # Its inputs and output have one layout, whichever that is.
    is_elementwise = False
    # It only moves or selects elements, so it works on the integers behind a dequantize.
    keeps_quantization = False
    # Its `fold` knows an open axis from others, as do those of anchors and the two kinds above.
    folds_by_image = False

    def layouts(self, node: Node) -> tuple[str, str] | None:
        """Those of the first input and the output, if the op fixes them."""
        return None

    def natural_layout(self, node: Node) -> str | None:
        """The output's, if no neighbour fixes it."""
        return None

    @property
    def needs_batch_first(self) -> bool:
        """Whether the first axis of what it reads and writes must be the batch alone."""
        return not self.is_elementwise and type(self).batch_axis is Op.batch_axis

    def batch_axis(self, node: Node) -> int:
        """The output's. Raises Decline if the op would mix images.

        It is not asked for a batch of 1, where every op keeps images apart. By default, axes line
        up as in broadcasting.
        """
        axes = {value.batch_axis - value.rank for value in self.reads(node)}
        if len(axes) > 1:
            raise Decline("its inputs differ in their batch axis", Cause.BATCH_AXIS)
        return node.output.rank + axes.pop()

    def batch_run(self, node: Node) -> int:
        """See `Images`. Only an op that splits or lengthens the batch axis changes it."""
        assert node.output.shape
        size, reads = node.output.shape[self.batch_axis(node)], self.reads(node)
        for value in reads:
            assert value.shape
            if (value.shape[value.batch_axis], value.batch_run) != (size, reads[0].batch_run):
                raise Decline("it changes the batch axis", Cause.BATCH_AXIS)
        return reads[0].batch_run

    def keeps_rows_apart(self, node: Node) -> bool:
        """Whether it can take images that lie one above the other for a single one."""
        return False

    def for_stack(self, node: Node, count: int) -> tuple[Any, ...] | None:
        """If it keeps channels apart: the op and its constants for `count` times as many."""
        return None

    def for_column(self, node: Node) -> tuple[Op, int, int] | None:
        """If rows of zeros can keep images apart: the op, and the rows of each, in and out."""
        return None

    def fold(self, node: Node) -> Constant | None:
        """The result for constant inputs, if the op can work it out."""
        return None

    def is_linear(self, node: Node) -> bool:
        """Whether values that grow evenly from image to image still do so afterwards."""
        return False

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


def is_open(value: Value) -> bool:
    return any(isinstance(size, str) for size in value.shape or ())


def are_fixed(value: Value, axes: Sequence[int]) -> bool:
    return all(isinstance((value.shape or ())[axis], int) for axis in axes)


def _folded(node: Node) -> Constant | None:
    """What holds for a trial batch holds for any only if the op does not depend on its size."""
    op, constants = node.op, [value.constant for value in node.inputs if value.constant]
    only_maps = is_open(node.output) and (
        op.is_elementwise or op.keeps_quantization or op.is_anchor or op.folds_by_image
    )
    if any(map(is_open, node.inputs)) and not only_maps:
        return None
    if all(constant.uncounted is None for constant in constants):
        return op.fold(node)
    if not op.is_linear(node):
        return None
    inputs = [
        value if c.uncounted is None else replace(value, constant=Constant(c.uncounted))
        for value, c in zip(node.inputs, constants, strict=True)
    ]
    result, uncounted = op.fold(node), op.fold(replace(node, inputs=inputs))
    if not result or not uncounted or np.array_equal(result.values, uncounted.values):
        return result
    return replace(result, uncounted=uncounted.values)


@dataclass
class OpGraph:
    nodes: list[Node] = field(default_factory=list)  # producers first

    def add(self, node: Node) -> None:
        """Folds the node if all its inputs are constants."""
        if not node.activations():
            with contextlib.suppress(Decline):
                node.output.constant = _folded(node)
        node.output.producer = node
        for value in node.inputs:
            value.consumers.append(node)
        self.nodes.append(node)
