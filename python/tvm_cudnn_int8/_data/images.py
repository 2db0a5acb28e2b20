"""Photos as model inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .._support.memory import require_memory
from .photo_files import open_photo
from .photo_settings import IMAGENET_MEAN, IMAGENET_STD, by_channel, check_normalization, overridden
from .signature import Input

WHOLE_PHOTO_MODES = ("stretch", "letterbox")
_CROP_FRACTION = 224 / 256
_LETTERBOX_GREY = (114, 114, 114)
_BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class Preprocessor:
    """By default, scales a photo so that its centre fills the input, as ImageNet models expect."""

    height: int
    width: int
    channels: int
    channels_first: bool
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    resize: int | str | None = None  # the short side before the crop, or one of WHOLE_PHOTO_MODES
    bgr: bool = False
    pixels: str | None = None  # the form in which a model that normalizes by itself takes bytes

    def __post_init__(self) -> None:
        check_normalization(self.mean, self.std)
        side = min(self.height, self.width)
        crops = isinstance(self.resize, int) and self.resize >= side
        if not crops and self.resize not in (None, *WHOLE_PHOTO_MODES):
            raise ValueError(
                f"resize is 'stretch', 'letterbox' or a short side of at least {side}, "
                f"not {self.resize!r}"
            )
        # Normalizing holds a few copies of float32.
        size = self.height * self.width * self.channels
        require_memory(16 * size, f"a photo of {self.width} by {self.height}")

    @classmethod
    def for_inputs(cls, inputs: Sequence[Input], **settings: Any) -> Preprocessor:
        """Takes the size and the layout from the model. Settings of None keep their defaults."""
        dtype = "uint8" if settings.get("pixels") else "float"
        shape = inputs[0].shape if len(inputs) == 1 and inputs[0].dtype.startswith(dtype) else None
        sizes = [size for size in (shape or ())[1:] if isinstance(size, int)]
        if len(shape or ()) != 4 or len(sizes) != 3 or not {sizes[0], sizes[2]} & {1, 3}:
            raise ValueError(
                "photos need one float image input whose size is known or given with "
                "--input-shape, and the model has "
                + ", ".join(f"{spec.name!r} {spec}" for spec in inputs)
            )
        given = overridden({}, settings)
        if given["pixels"].startswith("nchw") if "pixels" in given else sizes[0] in (1, 3):
            return cls(sizes[1], sizes[2], sizes[0], True, **given)
        return cls(sizes[0], sizes[1], sizes[2], False, **given)

    def _fit(self, photo: Image.Image) -> Image.Image:
        size = self.width, self.height
        if self.resize == "stretch" or (self.resize is None and photo.size == size):
            return photo.resize(size, _BICUBIC)
        if self.resize == "letterbox":
            return ImageOps.pad(photo, size, _BICUBIC, _LETTERBOX_GREY)
        zoom = max(self.width / photo.width, self.height / photo.height)
        if isinstance(self.resize, int):
            zoom = max(zoom, self.resize / min(photo.size))
        else:
            zoom /= _CROP_FRACTION
        width, height = min(self.width / zoom, photo.width), min(self.height / zoom, photo.height)
        left, top = (photo.width - width) / 2, (photo.height - height) / 2
        return photo.resize(size, _BICUBIC, (left, top, left + width, top + height))

    def open(self, source: Path | Image.Image) -> np.ndarray:
        return self(open_photo(source))

    def __call__(self, photo: Image.Image) -> np.ndarray:
        """Of an RGB photo, without a batch axis."""
        photo = self._fit(photo).convert("L" if self.channels == 1 else "RGB")
        image = np.asarray(photo).reshape(self.height, self.width, self.channels)
        if not self.pixels:  # rounded as in torchvision, and as in a model that takes pixels
            mean, std = (by_channel(values, self.channels) for values in (self.mean, self.std))
            image = (image.astype(np.float32) / 255 - mean) / std
        if self.pixels.endswith("bgr") if self.pixels else self.bgr:
            image = image[..., ::-1]
        return image.transpose(2, 0, 1) if self.channels_first else image
