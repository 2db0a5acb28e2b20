"""Makes `tvm.compile` partition when the target has `libs: ["cudnn"]`.

TVM's CUDA pipeline never reads `libs` and has no hook, so one of its functions is wrapped.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm.relax.backend import cuda

from ._patching import wrap


@tvm.transform.module_pass(opt_level=0, name="PartitionForCudnnInt8")
def _partition(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    # Imported late: this file loads during `import tvm`, which the front end itself may have begun.
    from .relax import partition_for_cudnn_int8

    return partition_for_cudnn_int8(mod)


def hook_cuda_pipeline() -> None:
    @wrap(cuda.pipeline, "library_dispatch_passes")
    def library_dispatch_passes(stock: Any, target: tvm.target.Target) -> list[tvm.transform.Pass]:
        # First, because constant folding would turn the int8 weights into float32.
        ours = [_partition] if "cudnn" in target.attrs.get("libs", ()) else []
        return ours + stock(target)

    cuda.library_dispatch_passes = cuda.pipeline.library_dispatch_passes
