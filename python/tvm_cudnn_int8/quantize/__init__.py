"""A float model and samples to a Q/DQ ONNX model.

The package's `__init__` imports `quantize`, which then hides this module's own name. So nothing
may be imported here until a function is called.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .settings import Settings

if TYPE_CHECKING:
    import numpy as np
    import onnx
    import torch


def quantize(
    model: str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module,
    calibration: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    method: str | None = None,
    percentile: float | None = None,
    symmetric: bool = False,
    float16: Sequence[str] = (),
    bias_correction: bool = True,
    equalization: bool = True,
    target: float | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    example_inputs: Any = None,
    resize: int | str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
) -> onnx.ModelProto:
    """Quantizes a float model to standard Q/DQ ONNX. No GPU is needed.

    It holds some samples back, and measures the result on them. `accuracy_of` gives the figures,
    and a poor result gives an `AccuracyWarning`.

    Args:
        model: an ONNX model, a PyTorch module, or the path of any model that `compile` reads.
        calibration: a folder of photos; an .npy or .npz file; an array, or arrays by input name,
            with samples along the first axis; or an iterable of samples or batches.
        output: where to save the result, which is also returned.
        method: how ranges are chosen: "mse" (the default), "percentile", "entropy" or "minmax".
        percentile: the share of magnitudes, in percent, that "percentile" does not clip.
        symmetric: keeps every zero point 0, at the price of half the steps after a ReLU.
        float16: the layers to keep in float16, by name, by a pattern such as "head.*", or by a
            kind such as "depthwise".
        bias_correction: takes each layer's mean error out of its bias.
        equalization: rescales channels between layers, so that one scale suits them all.
        target: the least share of samples with the same class, mean cosine, or 1 less the relative
            error, or else the least `metric`. Layers go to float16 until it is reached.
        metric: a function of the float model's and the quantized model's outputs for one batch,
            each an array or a tuple of them. Higher is better, and the mean is reported.
        input_shapes: shapes by input name, in place of those that the model states.
        example_inputs: for a PyTorch module, as in `compile`. Calibration arrays serve as such.
        resize: for photos, the short side before the centre crop, "stretch" or "letterbox".
        mean: for photos, whose pixels run from 0 to 1. By default, ImageNet's.
        std: likewise.
        bgr: for photos, puts blue first after normalizing.
    """
    import onnx

    from .._data.onnx_file import describe_inputs
    from .._data.photo_settings import overridden, recorded
    from .._support.replacing import check_destination
    from ..importers import read_model
    from ..importers.modules import examples_among, exported, is_module
    from .pipeline import run_pipeline, save_onnx
    from .samples import open_samples

    settings = Settings.choose(
        method,
        percentile,
        symmetric=symmetric,
        float16=(float16,) if isinstance(float16, str) else tuple(float16),
        bias_correction=bias_correction,
        equalization=equalization,
        target=target,
        metric=metric,
    )
    if output is not None:
        check_destination(Path(output))
    if is_module(model) and example_inputs is None:
        example_inputs = examples_among(calibration)
    model = exported(model, example_inputs, input_shapes)
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise TypeError(
            f"the model to quantize is a path, an ONNX model or a PyTorch module, not {type(model)}"
        )
    network = read_model(model, input_shapes)
    photos = {"resize": resize, "mean": mean, "std": std, "bgr": bgr or None}
    photos = overridden(recorded(network), photos)
    samples = open_samples(calibration, describe_inputs(network), **photos)
    if samples.skipped:
        warnings.warn(samples.describe_skipped(), stacklevel=2)
    result = run_pipeline(network, samples, settings).model
    if output is not None:
        save_onnx(result, output)
    return result


def quantize_model(
    model: onnx.ModelProto, batches: Callable[[], Iterable[dict[str, np.ndarray]]], symmetric: bool
) -> onnx.ModelProto:
    """`quantize`, with the samples from a function."""
    return quantize(model, batches(), symmetric=symmetric)
