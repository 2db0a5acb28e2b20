"""The ops that front ends translate to. Each says when we take it and which layers it becomes."""

from ..ir.op_graph import Op
from .arithmetic import (
    Add,
    BatchNorm,
    Divide,
    Extreme,
    LeftShift,
    Multiply,
    Power,
    Prelu,
    RightShift,
    Subtract,
)
from .attention import Attention
from .base import Opaque
from .concat import Concat
from .convolution import Conv2d, Conv2dTranspose, Dense
from .counting import Count, RunningSum
from .elementwise import Cast, Clip, Identity, LeakyRelu, RoundAway, Sigmoid, Silu, Tanh
from .functions import Function, Negative, Softplus, Square
from .grid import GridSample
from .indexing import Scatter, TakeAlong
from .logic import Compare, Where
from .normalization import Norm
from .pooling import AdaptiveAveragePool, AveragePool2d, MaxPool2d
from .product import Einsum
from .quantization import Dequantize, Quantize
from .reduction import REDUCTIONS, BatchMax, Max, Mean, Min, Reduction, Sum, Variance
from .sampling import Pad, Repeat, Resize, Slice
from .selection import Find, PickRows, Suppress, TopK
from .shape import Broadcast, Reshape, Transpose
from .softmax import LogSoftmax, Softmax
from .take import Take
from .triangle import Triangle

__all__ = [
    "REDUCTIONS",
    "AdaptiveAveragePool",
    "Add",
    "Attention",
    "AveragePool2d",
    "BatchMax",
    "BatchNorm",
    "Broadcast",
    "Cast",
    "Clip",
    "Compare",
    "Concat",
    "Conv2d",
    "Conv2dTranspose",
    "Count",
    "Dense",
    "Dequantize",
    "Divide",
    "Einsum",
    "Extreme",
    "Find",
    "Function",
    "GridSample",
    "Identity",
    "LeakyRelu",
    "LeftShift",
    "LogSoftmax",
    "Max",
    "MaxPool2d",
    "Mean",
    "Min",
    "Multiply",
    "Negative",
    "Norm",
    "Op",
    "Opaque",
    "Pad",
    "PickRows",
    "Power",
    "Prelu",
    "Quantize",
    "Reduction",
    "Repeat",
    "Reshape",
    "Resize",
    "RightShift",
    "RoundAway",
    "RunningSum",
    "Scatter",
    "Sigmoid",
    "Silu",
    "Slice",
    "Softmax",
    "Softplus",
    "Square",
    "Subtract",
    "Sum",
    "Suppress",
    "Take",
    "TakeAlong",
    "Tanh",
    "TopK",
    "Transpose",
    "Triangle",
    "Variance",
    "Where",
]
