"""Runs a compiled module's main function for any thread, on its tensors' stream."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from .exchange import library_of

_OUT_OF_MEMORY = re.compile("out.of.memory", re.IGNORECASE)


def map_results(convert: Callable[[Any], Any], results: Any) -> Any:
    if hasattr(results, "__dlpack__"):
        return convert(results)
    return tuple(map_results(convert, result) for result in results)


class HostCaller:
    """Takes numpy arrays and DLPack tensors. Results are of the same kind as the first."""

    def __init__(self, module: tvm.runtime.Module) -> None:
        self._module = module
        # A VM has one call stack, so each call in progress needs one. They share the engine.
        self._idle: list[Callable[..., Any]] = []

    def _new_main(self) -> Callable[..., Any]:
        # A pool would keep a buffer for every size that it has seen.
        return VirtualMachine(self._module, tvm.cpu(), "naive")["main"]

    @contextlib.contextmanager
    def _main(self) -> Iterator[Callable[..., Any]]:
        main = None
        with contextlib.suppress(IndexError):
            main = self._idle.pop()
        main = main or self._new_main()
        try:
            yield main
        finally:
            self._idle.append(main)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        arguments = [tvm.runtime.tensor(t) if isinstance(t, np.ndarray) else t for t in tensors]
        with self._main() as main:
            results = main(*arguments)
        if tensors and not isinstance(tensors[0], np.ndarray):
            return map_results(library_of(tensors[0]).result, results)
        return map_results(lambda result: result.numpy(), results)


class GpuCaller(HostCaller):
    def __init__(
        self, module: tvm.runtime.Module, program: tvm_ffi.Module, device: tvm.runtime.Device
    ) -> None:
        super().__init__(module)
        self._device = device
        self._call, self._upload, self._download = (
            program[f"cudnn_int8.{name}"] for name in ("call", "upload", "download")
        )

    def _new_main(self) -> Callable[..., Any]:
        def load() -> Callable[..., Any]:
            # It holds only TVM's constants, which a pool would hand on while kernels read them.
            allocators = {self._device: VirtualMachine.NAIVE_ALLOCATOR}
            return VirtualMachine(self._module, self._device, allocators)["main"]

        # They are copied on the default stream, which this waits for.
        return self._call(self._device.index, [0], None, True, load)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        device = self._device
        foreign = [(library_of(t), t) for t in tensors if not isinstance(t, np.ndarray)]
        streams = list(dict.fromkeys(library.stream(t, device) for library, t in foreign))
        streams = streams or [tvm_ffi.get_raw_stream(device)]
        waits = not all(library.follows_stream for library, _ in foreign)
        first = library_of(tensors[0]) if foreign and foreign[0][1] is tensors[0] else None
        loans = first and first.loans(tensors[0])
        arguments = [self._argument(tensor, streams[0]) for tensor in tensors]
        with self._main() as main:
            lend = loans and loans.lend
            results = self._call(device.index, streams, lend, waits, main, *arguments)
        if first is None:
            return map_results(lambda result: self._to_numpy(result, streams[0]), results)
        results = map_results(first.result, results)
        return map_results(loans.own, results) if loans else results

    def _argument(self, tensor: Any, stream: int) -> Any:
        if not isinstance(tensor, np.ndarray):
            return library_of(tensor).argument(tensor, stream)
        dtype = tvm_ffi.dtype(str(tensor.dtype))
        return self._upload(tensor.ctypes.data, tensor.shape, dtype, self._device.index, stream)

    def _to_numpy(self, result: Any, stream: int) -> np.ndarray:
        array = np.empty(result.shape, str(result.dtype).rpartition(".")[2])
        self._download(result, array.ctypes.data, stream)
        return array


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """TVM and PyTorch report a full GPU as a RuntimeError, and TVM leaves CUDA's error pending."""
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        ctypes.CDLL("libcudart.so.13").cudaGetLastError()
        raise MemoryError("the GPU is out of memory: use a smaller batch") from error
