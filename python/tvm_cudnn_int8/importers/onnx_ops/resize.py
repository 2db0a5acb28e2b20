"""Resize, and the Upsample that came before it."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax

from ..resize_matrices import LONGEST_AXIS, resize_by_matrices
from .operands import (
    Attributes,
    Converter,
    Inputs,
    as_tensor,
    cast,
    constant,
    literal,
    opset_of,
    run_time_sizes,
    setting,
    sizes_of,
    typed,
)
from .sampling import LEGACY, resample

op = relax.op


def _scaled(size: Any, scale: float) -> Any:
    """None if that is no whole number."""
    if not isinstance(size, int):
        return size * int(scale) if scale.is_integer() else None
    exact = float(np.float32(size) * np.float32(scale))
    return int(exact) if exact - int(exact) <= 1e-3 else None


def _is_same(size: Any, other: Any) -> bool:
    return other is not None and str(size) == str(other)


def _resize_image(data: relax.Expr, after: list[Any], attrs: Attributes) -> relax.Expr | None:
    """With Relax's own ops, if the batch and the channels stay."""
    before = sizes_of(data)
    kept = [axis for axis, size in enumerate(before) if _is_same(size, after[axis])]
    rank, method = len(before), attrs.get("mode", b"nearest").decode()
    if rank not in (3, 4, 5) or 0 not in kept or not {1, rank - 1} & set(kept):
        return None
    if rank == 5 and method == "cubic" and attrs.get("exclude_outside"):
        return None  # TVM would mix up the axes' weights
    if rank == 3:
        image = _resize_image(op.expand_dims(data, 2), [*after[:2], 1, after[2]], attrs)
        return None if image is None else op.squeeze(image, 2)
    axes = "DHW"[5 - rank :]
    coordinates = attrs.get("coordinate_transformation_mode", b"half_pixel").decode()
    return (op.image.resize2d if rank == 4 else op.image.resize3d)(
        data,
        after[2:] if 1 in kept else after[1:-1],
        layout=f"NC{axes}" if 1 in kept else f"N{axes}C",
        method="nearest_neighbor" if method == "nearest" else method,
        coordinate_transformation_mode=coordinates.removesuffix("_symmetric"),
        rounding_method=attrs.get("nearest_mode", b"round_prefer_floor").decode(),
        cubic_alpha=attrs.get("cubic_coeff_a", -0.75),
        cubic_exclude=attrs.get("exclude_outside", 0),
    )


def _is_given(expr: relax.Expr | None) -> bool:
    """Opset 11 has an empty tensor stand for one that is left out."""
    array = constant(expr)
    return expr is not None and (array is None or array.size > 0)


def _is_plain(attrs: Attributes) -> bool:
    return (
        not attrs.get("antialias")
        and attrs.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        and attrs.get("coordinate_transformation_mode") != b"tf_crop_and_resize"
    )


def _require_batch_and_channels_kept(before: list[Any], after: list[Any]) -> None:
    """Each call checks it. The layers that follow need to know their channels."""
    builder = relax.BlockBuilder.current()
    builder.match_cast(relax.ShapeExpr(after[:2]), relax.ShapeType(before[:2]))


def _resize_to_computed_sizes(
    data: relax.Expr, sizes: dict[int, Any], attrs: Attributes
) -> relax.Expr:
    before = sizes_of(data)
    after = [sizes.get(axis, size) for axis, size in enumerate(before)]
    image = _resize_image(data, [*before[:2], *after[2:]], attrs) if _is_plain(attrs) else None
    if image is None:
        raise ValueError("in this form its sizes must be constant, not given at run time")
    _require_batch_and_channels_kept(before, after)
    return image


def _resize_by_open_scales(
    data: relax.Expr, scales: relax.Expr, axes: list[int], attrs: Attributes
) -> relax.Expr:
    """For scales, or sizes of the input, that only a call tells."""
    before, known = sizes_of(data), constant(scales)
    if not _is_plain(attrs) or (known is None and len(before) < 3):
        raise ValueError("in this form its scales and the sizes of its input must be constant")
    sizes = cast(as_tensor(typed(relax.ShapeExpr([before[axis] for axis in axes]))), "float32")
    counts = run_time_sizes(cast(op.multiply(sizes, scales), "int64"))
    after = list(before)
    for position, axis in enumerate(axes):
        if known is not None and known[position] == 1:
            continue
        after[axis] = counts[position]
        if known is not None and isinstance(before[axis], int):
            after[axis] = int(np.float32(before[axis]) * known[position])
        if known is not None or axis >= 2:
            data = resample(data, axis, after[axis], scales, position, attrs)
    if known is None:
        _require_batch_and_channels_kept(before, after)
    return data


def _resize_modern(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    data, region, scales, sizes = inputs[:4]
    before = sizes_of(data)
    axes = [axis % len(before) for axis in attrs.get("axes", range(len(before)))]
    by_sizes = _is_given(sizes)
    if not by_sizes and constant(scales) is None:
        return _resize_by_open_scales(data, scales, axes, attrs)
    given = run_time_sizes(sizes) if by_sizes else setting(scales, "scales").tolist()
    amounts, after = dict(zip(axes, given, strict=True)), list(before)
    if by_sizes and constant(sizes) is None and not isinstance(sizes, relax.ShapeExpr):
        return _resize_to_computed_sizes(data, amounts, attrs)
    is_batch_stale = _is_same(1, amounts.get(0)) or not isinstance(before[0], int)
    if by_sizes and len(before) > 2 and is_batch_stale:
        amounts.pop(0, None)  # it is the batch that the model was exported with
    for axis, amount in amounts.items():
        after[axis] = amount if by_sizes else _scaled(before[axis], amount)
    if _is_plain(attrs) and all(size is not None for size in after):
        if all(map(_is_same, before, after)):
            return data
        if (image := _resize_image(data, after, attrs)) is not None:
            return image
    resized = [before[axis] for axis in amounts if not _is_same(before[axis], after[axis])]
    has_matrices = all(isinstance(size, int) and size <= LONGEST_AXIS for size in resized)
    if not by_sizes and not has_matrices:
        return _resize_by_open_scales(data, scales, axes, attrs)
    crops = attrs.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    corners = setting(region, "region").reshape(2, -1).T.tolist() if crops else []
    return resize_by_matrices(data, before, amounts, dict(zip(axes, corners, strict=False)), attrs)


def _upsample(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    """Before opset 11, pixels are measured from their corners, and shrinking rounds up."""
    data, scales = inputs[0], attrs.get("scales") or constant(inputs[1])
    if "height_scale" in attrs:
        scales = [1, 1, attrs["height_scale"], attrs["width_scale"]]
    mode = attrs.get("mode", b"nearest").replace(b"bilinear", b"linear")
    settings = {"mode": mode, "coordinate_transformation_mode": b"asymmetric"}
    if scales is None:
        return _resize_modern([data, None, inputs[1], None], settings | {"nearest_mode": LEGACY})
    for rounding, pick in ((b"ceil", np.minimum), (b"floor", np.maximum)):
        part = literal(pick(scales, 1), "float32")
        data = _resize_modern([data, None, part, None], settings | {"nearest_mode": rounding})
    return data


def _resize(inputs: Inputs, attrs: Attributes) -> relax.Expr:
    return _upsample(inputs, attrs) if opset_of(attrs) < 11 else _resize_modern(inputs, attrs)


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _upsample}
