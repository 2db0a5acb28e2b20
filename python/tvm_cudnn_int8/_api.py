"""`compile` and `load`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm
import tvm_ffi

from ._model import NEEDS_GPU, Model
from ._options import options
from ._plugin import register
from ._runtime.ffi import executor_in_force, require_library
from ._runtime.targets import cuda_target, parse_device

if TYPE_CHECKING:
    import onnx

register()


def _options_for(device: str | None) -> contextlib.AbstractContextManager[None]:
    if device is not None and parse_device(device) == tvm.cpu():
        return options(executor="reference")
    return options(executor=None if device is None else executor_in_force() or "cuda")


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto | tvm.IRModule,
    target: tvm.target.Target | dict[str, Any] | str = "cuda -libs=cudnn",
    *,
    device: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Model:
    """Compiles a quantized model. No GPU is needed until the result is called.

    Args:
        model: the path of a model file, an ONNX model, or a Relax module.
        target: a CUDA target, as a Target, a dict, a tag or a string with flags.
        device: "cuda" (the default), "cuda:N", or "cpu" for the reference executor.
        input_shapes: shapes by input name, in place of those that a model file states.
    """
    from .importers import import_model
    from .importers.culprit import compile_naming_failures
    from .relax.partition import partition

    target = cuda_target(target)
    arch = str(target.attrs["arch"])
    mod = import_model(model, input_shapes)
    with _options_for(device):
        if executor_in_force() == "reference":
            target = tvm.target.Target("llvm")
        executable = compile_naming_failures(partition(mod, target.kind.name), target)
    return Model(executable.mod, device, arch=arch)


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Model:
    """Loads a library that `Model.save` or TVM's `export_library` wrote.

    A library is native code: load only those that you trust.

    Args:
        device: "cuda", "cuda:N" or "cpu". By default, the kind that it was compiled for.
    """
    file = Path(path).resolve()
    require_library(file)
    # The system's loader would answer a path that it has seen with the old contents.
    with tempfile.TemporaryDirectory() as folder, _options_for(device):
        alias = Path(folder, "model.so")
        alias.symlink_to(file)
        try:
            module = tvm_ffi.load_module(alias, keep_module_alive=False)
        except RuntimeError as error:
            if "load_from_bytes.cuda" in str(error):
                raise ValueError(NEEDS_GPU) from None
            raise
    return Model(module, device, file)
