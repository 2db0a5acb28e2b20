"""`compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tvm

from ._data.photo_settings import PIXEL_FORMATS
from ._model import Model, options_for
from ._runtime.ffi import executor_in_force
from ._runtime.targets import cuda_target, names_card

if TYPE_CHECKING:
    import onnx
    import torch


def _pixel_settings(model: Any, pixels: str | None, **settings: Any) -> dict[str, Any]:
    if pixels is None:
        if any(value is not None for value in settings.values()):
            raise ValueError("mean, std and bgr are built in only with pixels (--pixels)")
        return {}
    if str(pixels).lower() not in PIXEL_FORMATS:
        raise ValueError(f"pixels is one of {', '.join(PIXEL_FORMATS)}, not {pixels!r}")
    if isinstance(model, tvm.IRModule):
        raise ValueError("pixels applies to model files; a Relax module has its own inputs")
    return {"pixels": pixels.lower(), **settings}


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto | tvm.IRModule | torch.nn.Module,
    target: tvm.target.Target | dict[str, Any] | str = "cuda -libs=cudnn",
    *,
    device: str | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    example_inputs: Any = None,
    pixels: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
) -> Model:
    """Compiles a quantized model. No GPU is needed until the result is called.

    Args:
        model: the path of a model file, an ONNX model, a Relax module or a PyTorch module.
        target: a CUDA target, as a Target, a dict, a tag or a string with flags.
        device: "cuda" (the default), "cuda:N", or "cpu" for the reference executor.
        input_shapes: shapes by input name, in place of those that a model file states.
        example_inputs: for a PyTorch module, a tensor, a tuple of arguments, or a dict of them.
        pixels: builds the preprocessing in, so that the model takes uint8 images in this form:
            "nhwc" or "nchw" for RGB, and "nhwc_bgr" or "nchw_bgr" for blue first, as in OpenCV.
        mean: with `pixels`, that of red, green and blue from 0 to 1. By default it is what
            `quantize` calibrated with, or else ImageNet's.
        std: likewise.
        bgr: with `pixels`, whether the network itself wants blue first. It has the same default.
    """
    from .importers import import_model
    from .importers.culprit import Uncompilable, compile_naming_failures
    from .importers.modules import exported
    from .relax.host_calls import warn_of_host_ops
    from .relax.partition import partition
    from .relax.small_values import keep_small_values

    photos = _pixel_settings(model, pixels, mean=mean, std=std, bgr=bgr)
    is_named, target = names_card(target), cuda_target(target)
    arch = str(target.attrs["arch"])
    model = exported(model, example_inputs, input_shapes)
    uncompilable: set[str] = set()
    while True:
        mod = import_model(model, input_shapes, uncompilable, photos)
        with options_for(device):
            if executor_in_force() == "reference":
                target = tvm.target.Target("llvm")
            offloaded = keep_small_values(partition(mod, target.kind.name))
            try:
                executable = compile_naming_failures(offloaded, target)
                break
            except Uncompilable as failure:
                if failure.node in uncompilable:
                    raise
                uncompilable.add(failure.node)  # onnxruntime may run it
    if target.kind.name != "cuda":  # the build for CUDA warns by itself
        warn_of_host_ops(mod)
    return Model(executable.mod, device, arch=arch, names_card=is_named)
