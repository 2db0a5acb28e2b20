"""`compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tvm

from ._model import Model, options_for
from ._runtime.ffi import executor_in_force
from ._runtime.targets import cuda_target

if TYPE_CHECKING:
    import onnx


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
    from .importers.culprit import Uncompilable, compile_naming_failures
    from .relax.host_calls import warn_of_host_ops
    from .relax.partition import partition

    target = cuda_target(target)
    arch = str(target.attrs["arch"])
    uncompilable: set[str] = set()
    while True:
        mod = import_model(model, input_shapes, uncompilable)
        with options_for(device):
            if executor_in_force() == "reference":
                target = tvm.target.Target("llvm")
            try:
                executable = compile_naming_failures(partition(mod, target.kind.name), target)
                break
            except Uncompilable as failure:
                if failure.node in uncompilable:
                    raise
                uncompilable.add(failure.node)  # onnxruntime may run it
    if target.kind.name != "cuda":  # the build for CUDA warns by itself
        warn_of_host_ops(mod)
    return Model(executable.mod, device, arch=arch)
