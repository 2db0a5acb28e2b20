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
from .base import Opaque
from .concat import Concat
from .convolution import Conv2d, Conv2dTranspose, Dense
from .elementwise import Cast, Clip, Identity, LeakyRelu, RoundAway, Sigmoid, Silu, Tanh
from .functions import Function, Negative, Softplus, Square
from .logic import Compare, Where
from .pooling import AveragePool2d, Max, MaxPool2d, Mean
from .quantization import Dequantize, Quantize
from .sampling import Pad, Repeat, Resize, Slice
from .shape import Broadcast, Reshape, Transpose
from .softmax import Softmax
from .take import Take

__all__ = [
    "Add",
    "AveragePool2d",
    "BatchNorm",
    "Broadcast",
    "Cast",
    "Clip",
    "Compare",
    "Concat",
    "Conv2d",
    "Conv2dTranspose",
    "Dense",
    "Dequantize",
    "Divide",
    "Extreme",
    "Function",
    "Identity",
    "LeakyRelu",
    "LeftShift",
    "Max",
    "MaxPool2d",
    "Mean",
    "Multiply",
    "Negative",
    "Op",
    "Opaque",
    "Pad",
    "Power",
    "Prelu",
    "Quantize",
    "Repeat",
    "Reshape",
    "Resize",
    "RightShift",
    "RoundAway",
    "Sigmoid",
    "Silu",
    "Slice",
    "Softmax",
    "Softplus",
    "Square",
    "Subtract",
    "Take",
    "Tanh",
    "Transpose",
    "Where",
]
