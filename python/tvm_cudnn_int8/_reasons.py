"""Why a node is left to TVM, and what a user can do about it."""

from __future__ import annotations

import enum
from typing import NamedTuple

_AT_AN_END = "If it is before the first layer or after the last, it costs little."


class Cause(str, enum.Enum):
    """Libraries hold the values, so they never change. A cause cannot be stated without advice."""

    advice: str

    def __new__(cls, value: str, advice: str) -> Cause:
        member = str.__new__(cls, value)
        member._value_, member.advice = value, advice
        return member

    OP = (
        "op",
        f"Replace it with ops from docs/supported.md, or move it out of the model. {_AT_AN_END}",
    )
    FORM = "form", f"docs/supported.md lists the forms of this op that are offloaded. {_AT_AN_END}"
    ISOLATED = (
        "isolated",
        "It could be offloaded, but only along with a layer. Mend the declined nodes between it "
        "and the nearest convolution, if there are any.",
    )
    SHAPE = "shape", "Give the input's sizes with --input-shape: this op cannot leave them open."
    BATCH_AXIS = (
        "batch_axis",
        "Keep the batch as the first axis, with each image's values apart from the others'.",
    )
    OVERFLOW = (
        "overflow",
        "Split the layer's input channels between two layers, or keep it in float16 with "
        "`quantize --float16`.",
    )
    LIMIT = "limit", "Make the tensor or the setting smaller: docs/supported.md lists the limits."
    TRAINING = "training", "Export the model in inference mode, such as after model.eval()."
    QUANTIZATION = (
        "quantization",
        "Quantize the float model with `tvm-cudnn-int8 quantize`. Or give each activation one "
        "8-bit scale, and the weights one for each output channel.",
    )
    NOT_CONSTANT = "not_constant", "Export the model with that value frozen as a constant."
    LAYOUT = "layout", "Export the model in NCHW or NHWC."
    DTYPE = "dtype", f"Cast its tensors to float32, or do this step outside the model. {_AT_AN_END}"
    FUSION_OFF = "fusion_off", "Turn the `fusion` option on, and build for one device."
    UNRECORDED = (
        "unrecorded",
        "This library is too old to hold advice: inspect the model that it came from. "
        "docs/supported.md lists what is offloaded.",
    )


class Reason(NamedTuple):
    text: str  # for people alone: programs look at the cause
    cause: Cause
