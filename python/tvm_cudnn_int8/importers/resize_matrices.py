"""The forms of ONNX's Resize that Relax cannot state, as a matrix product along each axis.

Those are antialiasing, a kept aspect ratio, and a scale that gives no whole number of pixels.
A resize is linear, so onnxruntime's answers for single lines of ones are its matrices.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from tvm import relax

_SETTINGS = (
    "antialias",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "keep_aspect_ratio_policy",
    "mode",
    "nearest_mode",
)


def _matrices(size: Sequence[int], amounts: np.ndarray, attrs: Mapping[str, Any]) -> list[Any]:
    import onnxruntime

    inputs = ["x", "", "amounts"] if amounts.dtype.kind == "f" else ["x", "", "", "amounts"]
    settings = {name: attrs[name] for name in _SETTINGS if name in attrs}
    node = helper.make_node("Resize", inputs, ["y"], axes=[2, 3], **settings)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph(
        [node], "resize", [x], [y], [numpy_helper.from_array(amounts, "amounts")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def response(axis: int, line: int) -> np.ndarray:
        image = np.zeros(size, np.float32)
        image.swapaxes(0, axis)[line] = 1
        return session.run(None, {"x": image[None, None]})[0][0, 0].swapaxes(0, axis)[:, 0]

    return [np.stack([response(axis, line) for line in range(size[axis])]) for axis in (0, 1)]


def resize_by_matrices(
    data: relax.Expr, shape: Sequence[Any], given: np.ndarray, attrs: Mapping[str, Any]
) -> relax.Expr:
    """`given` is the node's scales or its sizes."""
    kept = [1] * 4 if given.dtype.kind == "f" else list(shape)
    amounts = list(kept)
    for axis, amount in zip(attrs.get("axes", range(4)), given.tolist(), strict=True):
        amounts[axis] = amount
    axes, channels = ((2, 3), 1) if amounts[1] == kept[1] else ((1, 2), 3)
    size, dtype = [shape[axis] for axis in axes], str(data.ty.dtype)
    crops = attrs.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if crops or amounts[channels] != kept[channels] or any(isinstance(n, str) for n in size):
        raise ValueError("in this form it must resize a whole image of a known height and width")
    matrices = _matrices(size, np.array([amounts[axis] for axis in axes], given.dtype), attrs)
    data = relax.op.astype(data, "float32")
    for axis, matrix in zip(axes, matrices, strict=True):
        swap = [3 if i == axis else axis if i == 3 else i for i in range(4)]
        product = relax.op.matmul(relax.op.permute_dims(data, swap), relax.const(matrix))
        data = relax.op.permute_dims(product, swap)
    return relax.op.astype(data if "float" in dtype else relax.op.round(data), dtype)
