"""A compiled model, and `load`."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ._data.signature import Input, bind_arguments, check_named_sizes
from ._data.structure import nested, without_gradient
from ._options import given_options, options
from ._plugin import register
from ._report import Report
from ._runtime import ffi
from ._runtime.calls import GpuCaller, HostCaller, map_results, raise_if_out_of_memory
from ._runtime.destinations import Destinations, dtype_name, is_on
from ._runtime.elf import seal
from ._runtime.exchange import library_of
from ._runtime.feeding import feed
from ._runtime.linking import link
from ._runtime.native import query, saved_report
from ._runtime.ptx import imports_packer
from ._runtime.targets import OLDEST_ARCH, architecture_number, parse_device
from ._runtime.tensor_info import TensorInfo, describe_outputs
from ._support.replacing import replacing

register()

_TVM_ALIGNMENT = 64  # what TVM's kernels assume of a tensor's address
NEEDS_GPU = (
    "this library has ops that TVM compiled for CUDA, so it needs a GPU. "
    'For the CPU, compile the model with device="cpu" (--device cpu)'
)


def options_for(device: str | None) -> contextlib.AbstractContextManager[None]:
    if device is not None and parse_device(device) == tvm.cpu():
        return options(executor="reference")
    return options(executor=None if device is None else ffi.executor_in_force() or "cuda")


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Model:
    """Loads a library that `Model.save` or TVM's `export_library` wrote.

    A library is native code: load only those that you trust.

    Args:
        device: "cuda", "cuda:N" or "cpu". By default, the kind that it was compiled for.
    """
    file = Path(path).resolve()
    ffi.require_library(file)
    # The system's loader would answer a path that it has seen with the old contents.
    with tempfile.TemporaryDirectory() as folder, options_for(device):
        alias = Path(folder, "model.so")
        alias.symlink_to(file)
        try:
            module = tvm_ffi.load_module(alias, keep_module_alive=False)
        except RuntimeError as error:
            if "load_from_bytes.cuda" in str(error):
                raise ValueError(NEEDS_GPU) from None
            raise
    return Model(module, device, file)


def _unpickle(library: bytes, device: str | None, settings: Mapping[str, Any]) -> Model:
    with tempfile.TemporaryDirectory() as folder, options(**settings):
        path = Path(folder, "model.so")
        path.write_bytes(library)
        return load(path, device=device)


class Model:
    """Made by `compile` and `load`. Call it with its inputs, by position or by name.

    numpy arrays are copied to the device, and numpy arrays come back. Other DLPack tensors must be
    on the model's device, and are used without a copy, on their library's current stream. Several
    outputs come back as a tuple, or as the PyTorch module gave them.
    One image with no batch axis gives results with none.
    `out` names a tensor, or one for each output, to write the results to and return.
    The first call compiles kernels, and faster ones arrive as tuning goes on in the background.
    It pickles as its library, its device and its options.
    """

    def __init__(
        self,
        module: tvm.runtime.Module,
        device: str | None,
        file: Path | None = None,
        arch: str = OLDEST_ARCH,
        names_card: bool = False,
    ):
        self._module = module
        self._arch, self._names_card = arch, names_card
        self._settings = device, dict(given_options())
        self._program = ffi.find_program(module)
        if self._program is None:
            raise ValueError(f"{file} was not compiled with -libs=cudnn")
        # Held open, since the path may come to name another library.
        self._file = None if file is None else os.open(file, os.O_RDONLY)
        if self._file is not None:
            weakref.finalize(self, os.close, self._file)
        metadata = self._query("metadata")
        self._report = saved_report(metadata["report"], [self._program])
        self._inputs = [Input.from_dict(spec) for spec in metadata["inputs"]]
        self._output_names: list[str] = metadata["output_names"]
        self._structure = metadata.get("structure")  # if it was a PyTorch module
        self._device = self._choose_device(device, metadata["target_kind"])

    @property
    def report(self) -> Report:
        return self._report

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Each has a `name`, a `shape` in which a text names an open size, and a `dtype`."""
        return tuple(TensorInfo(spec.name, spec.shape, spec.dtype) for spec in self._inputs)

    @functools.cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """Likewise, in the order of a call's results."""
        return describe_outputs(self._module, self._query("metadata"), self.inputs)

    def map(self, batches: Iterable[Any], *, ahead: int = 4) -> Iterator[Any]:
        """Yields the result of each batch, in order, with up to `ahead` batches under way.

        A batch is one input, a tuple of them, or a dict by name. Leave its arrays unchanged until
        its result has come.
        """
        return feed(self, batches, ahead)

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        caller = self._caller
        if out is not None and any(spec.name == "out" for spec in self._inputs[len(positional) :]):
            named["out"], out = out, None
        given = bind_arguments(self._inputs, positional, named)
        try:
            shortcut = caller.shortcuts.find(given)
            results = shortcut(given, out) if shortcut else None
            if results is None:
                results = self._call_with_checks(given, out)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        if out is None and self._structure is not None:
            return nested(self._structure, results)
        return results

    def _call_with_checks(self, given: Sequence[Any], out: Any) -> Any:
        single = bool(given) and all(map(Input.lacks_batch_axis, self._inputs, given))
        if single:
            given = [data[None] for data in given]
        tensors = list(map(self._checked, self._inputs, given))
        if len(tensors) > 1:
            check_named_sizes(self._inputs, tensors)
        if out is not None:
            self._caller(tensors, Destinations(out, self._device, single))
            return out
        results = self._caller(tensors)
        if single:
            results = map_results(lambda one: one[0] if one.shape[:1] == (1,) else one, results)
        return results

    def wait_for_tuning(self) -> None:
        """Finishes tuning for the sizes of recent calls, and takes the fastest kernels.

        Those that sum floats in another order are among them, so results may change in their last
        bits. If calls have overlapped, it tunes for that too. It does nothing if tuning is off.
        """
        self._query("wait_for_tuning")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a library that carries our runtime. If that fails, an older file stays whole.

        For a target that names a card, this also compiles the kernels of first calls into it.
        """
        with replacing(path, "model.so") as partial:
            if self._file is None:
                if self._names_card and self._query("executor") != "reference":
                    self._build_kernels()
                packer = imports_packer(self._module, self._arch)
                self._module.export_library(str(partial), fcompile=link, fpack_imports=packer)
                seal(partial)
            else:
                shutil.copy(f"/proc/self/fd/{self._file}", partial)

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Any, ...]]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.so")
            self.save(path)
            return _unpickle, (path.read_bytes(), *self._settings)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Has TVM free its kernels and constants so that no CUDA graph capture is ended."""
        if not exiting() and isinstance(vars(self).get("_caller"), GpuCaller):
            assert self._program is not None
            with contextlib.suppress(RuntimeError):  # as in a forked child, which has no GPU
                self._program["cudnn_int8.free"](self._device.index, vars(self).clear)

    def _build_kernels(self) -> None:
        try:
            self._query("build_kernels", architecture_number(self._arch))
        except RuntimeError as error:
            message = f"the library's kernels will be compiled where it runs, since here {error}"
            warnings.warn(message, stacklevel=3)

    def _query(self, name: str, *arguments: Any) -> Any:
        return query(self._program, name, *arguments)

    @property
    def _has_cuda(self) -> bool:
        """Whether TVM compiled kernels of its own for it."""
        return any(module.kind == "cuda" for module in ffi.modules_in(self._module))

    def _choose_device(self, device: str | None, target_kind: str | None) -> tvm.runtime.Device:
        """Where the VM keeps tensors, which TVM's own kernels decide if there are any."""
        if self._has_cuda:
            if device == "cpu":
                raise ValueError(NEEDS_GPU)
        elif self._query("executor") == "reference" or (
            self._report.declined and target_kind != "cuda"
        ):
            return tvm.cpu()
        return parse_device(device or "cuda")

    @functools.cached_property
    def _runnable(self) -> tvm.runtime.Module:
        if not self._device.exist:
            raise RuntimeError(
                f"there is no usable GPU {self._device}. "
                'To run on the CPU instead, ask for device="cpu" (--device cpu)'
            )
        return tvm.runtime.Executable(self._module).jit()

    @functools.cached_property
    def _caller(self) -> HostCaller:
        if self._device == tvm.cpu():
            return HostCaller(self._runnable, self._device)
        whole = self._report.regions == 1 and not self._report.declined
        return GpuCaller(self._runnable, self._program, self._device, whole and not self._has_cuda)

    def _checked(self, spec: Input, data: Any) -> Any:
        if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
            return spec.from_host(data)
        if self._structure is not None and getattr(data, "requires_grad", False):
            data = without_gradient(spec.name, data)
        spec.check(dtype_name(data), tuple(data.shape))
        if not is_on(data, self._device):
            raise ValueError(
                f"input {spec.name!r} is on {getattr(data, 'device', 'another device')}, "
                f"and the model is on {self._device}: move it there, or pass a numpy array"
            )
        return library_of(data).dense(data, _TVM_ALIGNMENT if self._report.declined else 1)
