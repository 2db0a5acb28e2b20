"""The forms of ONNX's Resize that Relax cannot state, as a matrix product along each axis.

Those are antialiasing, cropping, a kept aspect ratio, a scale that gives no whole number of pixels,
and axes other than an image's. A resize is linear, so onnxruntime's answers for single lines of
ones are its matrices.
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
LONGEST_AXIS = 2**13


def _matrix(
    size: Sequence[int], amounts: Sequence[Any], corners: Sequence[float], attrs: Mapping[str, Any]
) -> np.ndarray:
    """For the rows of an image of this size. The amounts are scales if floats, and else sizes."""
    import onnxruntime

    by_scales = isinstance(amounts[0], float)
    constants = [
        numpy_helper.from_array(
            np.array(amounts, np.float32 if by_scales else np.int64), "amounts"
        ),
        numpy_helper.from_array(np.array([corners[0], 0, corners[1], 1], "f4"), "region"),
    ]
    inputs = ["x", "region", "amounts"] if by_scales else ["x", "region", "", "amounts"]
    settings = {name: attrs[name] for name in _SETTINGS if name in attrs}
    node = helper.make_node("Resize", inputs, ["y"], axes=[2, 3], **settings)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([node], "resize", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def response(row: int) -> np.ndarray:
        image = np.zeros((1, 1, *size), np.float32)
        image[0, 0, row] = 1
        return session.run(None, {"x": image})[0][0, 0, :, 0]

    return np.stack([response(row) for row in range(size[0])])


def _apply(data: relax.Expr, axis: int, rank: int, matrix: np.ndarray, dtype: str) -> relax.Expr:
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    product = relax.op.matmul(relax.op.permute_dims(data, swap), relax.const(matrix, dtype))
    return relax.op.permute_dims(product, swap)


def resize_by_matrices(
    data: relax.Expr,
    shape: Sequence[Any],
    amounts: Mapping[int, Any],
    region: Mapping[int, Sequence[float]],
    attrs: Mapping[str, Any],
) -> relax.Expr:
    """`amounts` holds the node's scales or its sizes, and `region` what it crops, by axis."""
    dtype = str(data.ty.dtype)
    wide = "float32" if dtype in ("float16", "float32", "int8", "uint8") else "float64"
    data, covered = relax.op.astype(data, wide), np.ones((), bool)
    policy = attrs.get("keep_aspect_ratio_policy", b"stretch")
    for axis, amount in amounts.items():
        by_scale, corners = isinstance(amount, float), region.get(axis, [0, 1])
        is_kept = amount == 1 if by_scale else str(amount) == str(shape[axis])
        if is_kept and corners == [0, 1] and (by_scale or policy == b"stretch"):
            continue
        needed = [axis] if by_scale or policy == b"stretch" else amounts
        if not all(isinstance(n, int | float) for i in needed for n in (shape[i], amounts[i])):
            raise ValueError("in this form the sizes of the axes that it resizes must be known")
        if shape[axis] > LONGEST_AXIS:
            raise ValueError(f"in this form it resizes axes of at most {LONGEST_AXIS} elements")
        width, beside = 1, type(amount)(1)
        if not by_scale and policy != b"stretch":
            # The axis that sets the ratio goes beside it.
            pick = min if policy == b"not_larger" else max
            decider = pick(amounts, key=lambda other: amounts[other] / shape[other])
            width, beside = shape[decider], amounts[decider]
        matrix = _matrix([shape[axis], width], [amount, beside], corners, attrs)
        data = _apply(data, axis, len(shape), matrix, wide)
        if region:
            covered = covered & matrix.any(0).reshape(-1, *[1] * (len(shape) - 1 - axis))
    if not covered.all():
        outside = relax.const(attrs.get("extrapolation_value", 0.0), wide)
        data = relax.op.where(relax.const(covered), data, outside)
    return relax.op.astype(data if "float" in dtype else relax.op.round(data), dtype)
