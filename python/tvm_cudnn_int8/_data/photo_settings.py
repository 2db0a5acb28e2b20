"""How photos are prepared for a model, which `quantize` records and `compile` hands on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import onnx

PHOTOS_KEY = "tvm_cudnn_int8.photos"
PIXEL_FORMATS = ("nhwc", "nchw", "nhwc_bgr", "nchw_bgr")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEFAULTS = {"resize": None, "mean": IMAGENET_MEAN, "std": IMAGENET_STD, "bgr": False}


def check_normalization(mean: Any, std: Any) -> None:
    for name, values in (("mean", mean), ("std", std)):
        with np.errstate(over="ignore"):
            numbers = np.asarray(values, np.float32)
        if numbers.size not in (1, 3) or not np.isfinite(numbers).all():
            raise ValueError(f"the {name} is one number or three, not {values}")
    if np.asarray(std, np.float32).min() <= 0:
        raise ValueError("the standard deviations must be positive")


def by_channel(values: Any, channels: int) -> np.ndarray:
    """A mean or deviation for red, green and blue, or for grey."""
    numbers = np.asarray(values, np.float64).ravel()
    return np.broadcast_to(numbers.mean() if channels == 1 else numbers, channels).astype("float32")


def overridden(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for a setting that was not given."""
    return {**settings, **{name: value for name, value in given.items() if value is not None}}


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For JSON, and with the defaults, so that a later release cannot change them."""
    full = overridden(DEFAULTS, settings)
    check_normalization(full["mean"], full["std"])
    numbers = {name: np.resize(np.float64(full[name]), 3).tolist() for name in ("mean", "std")}
    return {**full, **numbers, "bgr": bool(full["bgr"])}


def recorded(model: onnx.ModelProto) -> dict[str, Any]:
    """Empty unless the model is timm's, or `quantize` had photos or settings for them."""
    text = next((entry.value for entry in model.metadata_props if entry.key == PHOTOS_KEY), "{}")
    try:
        return {name: value for name, value in json.loads(text).items() if name in DEFAULTS}
    except (ValueError, AttributeError):
        raise ValueError(f"the model's metadata {PHOTOS_KEY!r} is damaged") from None
