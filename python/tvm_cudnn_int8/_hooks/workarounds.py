"""What TVM 0.19 needs to work with today's numpy, onnx and TensorFlow.

| Failure                                              | Workaround                              |
|------------------------------------------------------|-----------------------------------------|
| TVM's LLVM and TensorFlow's abort in one process     | TVM's symbols are not made global       |
| `from_tensorflow` rejects MatMul's gradient hints    | They are dropped                        |
| `relay.quantize` finds "no definition of List"       | Unused functions are removed first      |
| `relay.quantize` uses `np.math`, which is gone       | It gets Python's `math`                 |
| `from_onnx` uses `onnx.mapping`, which is gone       | It gets a stand-in while it runs        |
| `relay.build` downloads tuning logs, or fails to     | Not for `-libs=cudnn`; one quiet try    |

Each looks for its failure first, and changes nothing where that is absent. None changes numpy,
onnx or TensorFlow for other code. An abort cannot be tried out, so the first looks for its cause:
TensorFlow is installed, and TVM would show it the symbols of another LLVM.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._support.patching import wrap

_GRADIENT_HINTS = ("grad_a", "grad_b", "grad_x", "grad_y")


@contextlib.contextmanager
def _llvm_kept_private() -> Iterator[None]:
    stock = ctypes.CDLL

    class Loader(ctypes.CDLL):
        def __init__(self, name: Any, mode: int = ctypes.DEFAULT_MODE, *rest: Any, **named: Any):
            is_tvm = name and Path(name).name == "libtvm.so"
            if is_tvm and hasattr(stock(name, ctypes.RTLD_LOCAL), "LLVMContextCreate"):
                mode = ctypes.RTLD_LOCAL
            super().__init__(name, mode, *rest, **named)

    setattr(ctypes, "CDLL", Loader)  # noqa: B010
    try:
        yield
    finally:
        setattr(ctypes, "CDLL", stock)  # noqa: B010


def import_tvm() -> None:
    """Must come before TensorFlow's import, which would bind to the LLVM that TVM shows."""
    clash = "tvm" not in sys.modules and importlib.util.find_spec("tensorflow")
    with _llvm_kept_private() if clash else contextlib.nullcontext():
        import tvm  # noqa: F401


def _drop_gradient_hints() -> None:
    from tvm.relay.frontend.tensorflow_ops import _convert_map

    def convert(stock: Any, inputs: Any, attrs: dict[str, Any], *rest: Any) -> Any:
        kept = {name: value for name, value in attrs.items() if name not in _GRADIENT_HINTS}
        return stock(inputs, kept, *rest)

    for op in ("MatMul", "BatchMatMul", "BatchMatMulV2"):
        _convert_map[op] = functools.partial(convert, _convert_map[op])


def _remove_prelude_before_quantizing() -> None:
    from tvm import relay

    @wrap(sys.modules["tvm.relay.quantize.quantize"], "prerequisite_optimize")
    def prerequisite_optimize(stock: Any, mod: Any, params: Any = None) -> Any:
        if any(var.name_hint == "List" for var in mod.get_global_type_vars()):
            mod = relay.transform.RemoveUnusedFunctions()(mod)
        return stock(mod, params)


def _restore_numpy_math() -> None:
    import numpy as np
    from tvm.relay.quantize import _calibrate

    if "math" not in vars(np):
        _calibrate.np = types.SimpleNamespace(**vars(np), math=math)


@contextlib.contextmanager
def _onnx_mapping() -> Iterator[None]:
    import onnx

    if "onnx.mapping" in sys.modules or importlib.util.find_spec("onnx.mapping"):
        yield
        return
    mapping = sys.modules["onnx.mapping"] = types.ModuleType("onnx.mapping")
    vars(mapping)["TENSOR_TYPE_TO_NP_TYPE"] = {
        code: onnx.helper.tensor_dtype_to_np_dtype(code)
        for code in onnx.helper.get_all_tensor_dtypes()
    }
    try:
        yield
    finally:
        del sys.modules["onnx.mapping"]


def _restore_onnx_mapping() -> None:
    from tvm.relay import frontend

    @wrap(frontend.onnx, "from_onnx")
    def from_onnx(stock: Any, *arguments: Any, **named: Any) -> Any:
        with _onnx_mapping():
            return stock(*arguments, **named)

    frontend.from_onnx = frontend.onnx.from_onnx


def _spare_tuning_downloads() -> None:
    from tvm.autotvm import tophub
    from tvm.contrib.download import download
    from tvm.ir import Array
    from tvm.target import Target

    unreachable: set[str] = set()

    def logs_of(backend: str) -> Path:
        name = f"{backend}_{tophub.PACKAGE_VERSION[backend]}.log"
        return Path(tophub.AUTOTVM_TOPHUB_ROOT_PATH, name)

    @wrap(tophub, "context")
    def context(stock: Any, target: Any, extra_files: Any = None) -> Any:
        asked = tophub.AUTOTVM_TOPHUB_LOC_VAR in os.environ or extra_files
        targets = target if isinstance(target, list | tuple | Array) else [target]
        ours = any(isinstance(one, Target) and "cudnn" in one.libs for one in targets)
        if ours and not asked and not logs_of("cuda").is_file():
            return tophub.EmptyContext()
        return stock(target, extra_files)

    # The importers build small graphs for llvm, and each would try, wait and warn again.
    def check_backend(location: str, backend: str) -> bool:
        logs = logs_of(tophub._alias(backend))
        if location not in unreachable:
            try:
                download(f"{location}/{logs.name}", logs, retries=1)  # unless they are there
            except OSError:
                unreachable.add(location)
        return logs.is_file()

    tophub.check_backend = check_backend


def apply_to_compiler() -> None:
    _drop_gradient_hints()
    _remove_prelude_before_quantizing()
    _restore_numpy_math()
    _restore_onnx_mapping()
    _spare_tuning_downloads()
