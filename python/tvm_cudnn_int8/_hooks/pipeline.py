"""Makes `tvm.compile` partition when the target has `libs: ["cudnn"]`.

TVM's CUDA pipeline never reads `libs` and has no hook, so its functions are wrapped.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm.relax.backend import cuda

from .._support.patching import wrap


@tvm.transform.module_pass(opt_level=0, name="PartitionForCudnnInt8")
def _partition(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    # Imported late: this file loads during `import tvm`, which the front end itself may have begun.
    from ..relax import partition_for_cudnn_int8

    return partition_for_cudnn_int8(mod)


def _is_ours(target: Any) -> bool:
    is_cuda = isinstance(target, tvm.target.Target) and target.kind.name == "cuda"
    return is_cuda and "cudnn" in target.attrs.get("libs", ())


def hook_cuda_pipeline() -> None:
    @wrap(cuda.pipeline, "library_dispatch_passes")
    def library_dispatch_passes(stock: Any, target: tvm.target.Target) -> list[tvm.transform.Pass]:
        # First, because constant folding would turn the int8 weights into float32.
        ours = [_partition] if _is_ours(target) else []
        return ours + stock(target)

    cuda.library_dispatch_passes = cuda.pipeline.library_dispatch_passes

    @wrap(tvm.relax, "build")
    def build(
        stock: Any,
        mod: tvm.IRModule,
        target: Any = None,
        params: Any = None,
        relax_pipeline: Any = "default",
        *more: Any,
        **named: Any,
    ) -> tvm.runtime.Executable:
        if not _is_ours(target) or relax_pipeline != "default":
            return stock(mod, target, params, relax_pipeline, *more, **named)
        from ..relax.cuda_build import build_for_cuda

        return build_for_cuda(
            mod, target, lambda lowered: stock(lowered, target, params, None, *more, **named)
        )
