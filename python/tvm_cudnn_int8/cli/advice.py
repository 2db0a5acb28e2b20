"""What a user can do about a node that was left to TVM."""

from __future__ import annotations

import re

_MOVE = "If it is before the first layer or after the last, it costs little."
# The first pattern that is found in the reason counts.
_BY_REASON = (
    (
        r"comes from .* declined",
        "Mend the node that the reason names, and this one follows.",
    ),
    (
        r"not connected",
        "It could be offloaded, but only along with a layer. Mend the declined nodes between "
        "it and the nearest convolution, if there are any.",
    ),
    (
        r"no such op",
        "Replace it with ops from docs/supported.md, or move it out of the model. " + _MOVE,
    ),
    (
        r"not known|no known|unexpected shape",
        "Give the input's sizes with --input-shape. Only the batch may be left open.",
    ),
    (
        r"batch axis",
        "Keep the batch as the first axis, with each image's values apart from the others'.",
    ),
    (
        r"overflow",
        "Split the layer's input channels between two layers, or keep it in float16 with "
        "`quantize --float16`.",
    ),
    (
        r"2\^\d+|too large|out of range",
        "Make the tensor or the setting smaller: docs/supported.md lists the limits.",
    ),
    (r"training", "Export the model in inference mode, such as after model.eval()."),
    (
        r"scale|zero point|quantize|8-bit",
        "Quantize the float model with `tvm-cudnn-int8 quantize`. Or give each activation one "
        "8-bit scale, and the weights one for each output channel.",
    ),
    (
        r"not (a |one )?constants?|computed at run time",
        "Export the model with that value frozen as a constant.",
    ),
    (r"layout", "Export the model in NCHW or NHWC."),
    (
        r"tensor of|works on|differ in type|not integers",
        "Cast its tensors to float32, or do this step outside the model. " + _MOVE,
    ),
)
_OTHERWISE = "docs/supported.md lists the forms of this op that are offloaded. " + _MOVE


def advice_for(reason: str) -> str:
    return next((text for pattern, text in _BY_REASON if re.search(pattern, reason)), _OTHERWISE)
