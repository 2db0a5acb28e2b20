"""The layer graph: what the runtime executes. Every tensor has a batch axis, left implicit."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

import numpy as np

from .places import Places
from .steps import Step, TensorStep, require_kinds
from .tensors import Tensor
from .views import View

BYTE_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
INTEGER_RANGES = {**BYTE_RANGES, "int32": (-(2**31), 2**31 - 1)}
FLOATS = ("float16", "float32")
CHANNEL_ALIGNMENT = 16


@dataclass(frozen=True)
class Axis:
    size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    y: Axis = Axis()
    x: Axis = Axis()


@dataclass(frozen=True)
class GivenWeights:
    """In a tensor of the caller's. Strides are by group, filter, y, x and input channel."""

    tensor: Tensor
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Conv:
    """Sums (input - zero_point) * weights: in int32 for bytes, and else in float32."""

    weights: np.ndarray | GivenWeights  # OHWI; int8, or of the input's float type
    window: Window
    groups: int
    zero_point: int


@dataclass(frozen=True)
class MaxPool:
    window: Window


@dataclass(frozen=True)
class AveragePool:
    """Averages input - zero_point."""

    window: Window
    zero_point: int
    count_padding: bool


@dataclass(frozen=True)
class Pointwise:
    """The epilogue alone."""


@dataclass(frozen=True)
class Reshape:
    """Keeps each element's place in the two orders: CHW where planar, else HWC."""

    source_planar: bool
    result_planar: bool


@dataclass(frozen=True, eq=False)
class Gather:
    """The input at rows[y], columns[x], or `fill` where either is -1.

    With phases, each input pixel holds a block of that many pixels, one after another and each with
    its channels padded. The indices then count those.
    """

    rows: np.ndarray
    columns: np.ndarray
    fill: float = 0
    phases: tuple[int, int] = (1, 1)


@dataclass(frozen=True, eq=False)
class Interpolate:
    """Input - zero_point, blended linearly at coordinates that lie on the input."""

    rows: np.ndarray
    columns: np.ndarray
    zero_point: int


@dataclass(frozen=True)
class Softmax:
    """Of input * scale, over the channels."""

    scale: float


@dataclass(frozen=True)
class BatchMax:
    """Gives every image the largest of each element over all images."""


@dataclass(frozen=True)
class Join:
    """The input's channels, and then those of the rest. It becomes slices before it is saved."""

    rest: tuple[Tensor, ...]


@dataclass(frozen=True)
class Split:
    """The input's channels from `first` on. It becomes a slice before it is saved."""

    first: int


class Part(NamedTuple):
    tensor: Tensor
    places: Places


@dataclass(frozen=True, eq=False)
class Move:
    """The element of the one part that is inside, or `fill`. It is saved as other ops.

    The places have one shape, with any axes, and list the output as HWC.
    """

    parts: tuple[Part, ...]
    fill: float = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].places.shape

    def map(self, change: Callable[[Places], Places]) -> Move:
        return Move(tuple(Part(tensor, change(places)) for tensor, places in self.parts), self.fill)

    def has_fill(self) -> bool:
        return sum(part.places.count_inside() for part in self.parts) != self.parts[0].places.size

    def trimmed(self) -> Move:
        """Without the parts that give nothing."""
        parts = tuple(part for part in self.parts if part.places.count_inside())
        return Move(parts or self.parts[:1], self.fill)


@dataclass(frozen=True)
class Normalize:
    """Divides (input - zero_point) * scale, less its mean if centered, by its root mean square.

    Means are over each of `groups` runs of channels, in one pixel or over all of them.
    """

    groups: int
    over_pixels: bool
    centered: bool
    epsilon: float
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class ViewOp:
    """Reads its tensors through views. The layer's input is the first one's."""

    views: tuple[View, ...]


@dataclass(frozen=True, eq=False)
class Rearrange(ViewOp):
    """The stored element of the first view that is inside, or `fill`. Each is flat, as HWC."""

    fill: float = 0


@dataclass(frozen=True, eq=False)
class Embedding(ViewOp):
    """The stored rows of a table [rows, channels] that indices [pixels] pick."""


ReduceKind = Literal["sum", "sum_squares", "max", "min", "argmax", "argmin"]


@dataclass(frozen=True, eq=False)
class Reduce(ViewOp):
    """Over the last axis of one view [outputs, reduced]."""

    kind: ReduceKind


@dataclass(frozen=True, eq=False)
class Product(ViewOp):
    """Of [groups, rows, depth] and [groups, columns, depth], less their zero points, unscaled."""


@dataclass(frozen=True, eq=False)
class Attention(ViewOp):
    """softmax(scale * query . key + biases) . value. `result` places it in the layer's output."""

    result: View
    scale: float


@dataclass(frozen=True, eq=False)
class TopK(ViewOp):
    """For each line of one view [lines, length], the indices of its best elements, in order."""

    largest: bool


@dataclass(frozen=True, eq=False)
class Find(ViewOp):
    """For each line of one view: the indices of its elements that are not 0, zeros, their count."""


@dataclass(frozen=True, eq=False)
class Suppress(ViewOp):
    """Lists the boxes that stay as `Find` lists its indices, for each class.

    The views are scores [classes, boxes], corners [boxes, 4] and perhaps the number of boxes [1].
    """

    centered: bool
    most_overlap: float
    least_score: float | None


LayerOp = (
    Conv
    | MaxPool
    | AveragePool
    | Pointwise
    | Reshape
    | Gather
    | Interpolate
    | Softmax
    | BatchMax
    | Normalize
    | Rearrange
    | Embedding
    | Reduce
    | Product
    | Attention
    | TopK
    | Find
    | Suppress
    | Move
    | Join
    | Split
)


class Yields(Enum):
    """What an op hands to its epilogue when its input holds integers."""

    INPUT_VALUES = auto()  # so they keep to the range of the input's type
    SUMS = auto()  # any int32
    FRACTIONS = auto()  # or anything else


YIELDS: dict[type, Yields] = {
    Conv: Yields.SUMS,
    MaxPool: Yields.INPUT_VALUES,
    AveragePool: Yields.FRACTIONS,
    Pointwise: Yields.INPUT_VALUES,
    Reshape: Yields.INPUT_VALUES,
    Gather: Yields.INPUT_VALUES,
    Interpolate: Yields.FRACTIONS,
    Softmax: Yields.FRACTIONS,
    BatchMax: Yields.FRACTIONS,
    Normalize: Yields.FRACTIONS,
    Rearrange: Yields.INPUT_VALUES,
    Embedding: Yields.FRACTIONS,
    Reduce: Yields.FRACTIONS,
    Product: Yields.SUMS,
    Attention: Yields.FRACTIONS,
    TopK: Yields.FRACTIONS,
    Find: Yields.FRACTIONS,
    Suppress: Yields.FRACTIONS,
    Move: Yields.INPUT_VALUES,
    Join: Yields.INPUT_VALUES,
    Split: Yields.INPUT_VALUES,
}
require_kinds("YIELDS", YIELDS, get_args(LayerOp))


@dataclass(eq=False)
class Layer:
    name: str
    op: LayerOp
    input: Tensor
    output: Tensor
    epilogue: list[Step] = field(default_factory=list)

    def sources(self) -> list[Tensor]:
        """What the op reads, weights aside."""
        if isinstance(self.op, ViewOp):
            return [view.tensor for view in self.op.views]
        if isinstance(self.op, Move):
            return [part.tensor for part in self.op.parts]
        return [self.input, *(self.op.rest if isinstance(self.op, Join) else ())]

    def reads(self) -> list[Tensor]:
        return [*self.sources(), *(s.tensor for s in self.epilogue if isinstance(s, TensorStep))]

    def redirect(self, substitutes: Mapping[Tensor, Tensor]) -> None:
        """Makes the layer read other tensors."""
        self.input, *rest = (substitutes.get(tensor, tensor) for tensor in self.sources())
        if isinstance(self.op, Join):
            self.op = Join(tuple(rest))
        elif isinstance(self.op, Move):
            places = (part.places for part in self.op.parts)
            self.op = Move(tuple(map(Part, (self.input, *rest), places)), self.op.fill)
        elif isinstance(self.op, ViewOp):
            pairs = zip(self.op.views, (self.input, *rest), strict=True)
            views = tuple(dataclasses.replace(view, tensor=tensor) for view, tensor in pairs)
            self.op = dataclasses.replace(self.op, views=views)
        self.epilogue = [
            dataclasses.replace(step, tensor=substitutes.get(step.tensor, step.tensor))
            if isinstance(step, TensorStep)
            else step
            for step in self.epilogue
        ]


@dataclass(frozen=True)
class Port:
    tensor: Tensor
    shape: tuple[int, ...]  # after the batch axis if there is one, as the model has it


@dataclass
class LayerGraph:
    batch: int | None  # None for any
    layers: list[Layer] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    has_float16_scales: bool = False
