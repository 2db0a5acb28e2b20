"""Runs a compiled module's main function for any thread, on its tensors' stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from .destinations import Destinations, dtype_name
from .exchange import library_of
from .shortcuts import Shortcuts

_OUT_OF_MEMORY = re.compile("out.of.memory", re.IGNORECASE)


def map_results(convert: Callable[[Any], Any], results: Any) -> Any:
    if hasattr(results, "__dlpack__"):
        return convert(results)
    return tuple(map_results(convert, result) for result in results)


class _Owner:
    """Lets go of its attributes through `free`, where TVM's unloading ends no CUDA graph capture.

    An exception's traceback can keep one of these for longer than its model.
    """

    free: Callable[[Callable[[], None]], None] | None = None

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.free and not exiting():
            with contextlib.suppress(RuntimeError):  # as in a forked child, which has no GPU
                self.free(vars(self).clear)


class _Machine(_Owner):
    """No local variable may hold `main`, since a traceback would keep that too."""

    def __init__(self, main: Callable[..., Any], owner: _Owner) -> None:
        self.main, self.free = main, owner.free


class HostCaller(_Owner):
    """Takes numpy arrays and DLPack tensors. Results are of the same kind as the first."""

    def __init__(self, module: tvm.runtime.Module, device: tvm.runtime.Device) -> None:
        self._module, self._device = module, device
        self.shortcuts = Shortcuts(device)
        # A VM has one call stack, so each call in progress needs one. They share the engine.
        self._idle: list[_Machine] = []

    def _new_main(self) -> Callable[..., Any]:
        # A pool would keep a buffer for every size that it has seen.
        return VirtualMachine(self._module, tvm.cpu(), "naive")["main"]

    @contextlib.contextmanager
    def _machine(self) -> Iterator[_Machine]:
        machine = None
        with contextlib.suppress(IndexError):
            machine = self._idle.pop()
        machine = machine or _Machine(self._new_main(), self)
        try:
            yield machine
        finally:
            self._idle.append(machine)

    def __call__(self, tensors: Sequence[Any], out: Destinations | None = None) -> Any:
        arguments = [tvm.runtime.tensor(t) if isinstance(t, np.ndarray) else t for t in tensors]
        with self._machine() as machine:
            results = machine.main(*arguments)
        if out:
            for result, tensor in out.paired_with(results):
                target = tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor)
                target[...] = np.from_dlpack(result).reshape(target.shape)
            return None
        if tensors and not isinstance(tensors[0], np.ndarray):
            return map_results(library_of(tensors[0]).result, results)
        return map_results(lambda result: result.numpy(), results)


class GpuCaller(HostCaller):
    def __init__(
        self,
        module: tvm.runtime.Module,
        program: tvm_ffi.Module,
        device: tvm.runtime.Device,
        is_one_region: bool,
    ) -> None:
        super().__init__(module, device)
        self.free = functools.partial(program["cudnn_int8.free"], device.index)
        self._is_one_region = is_one_region
        self._call, self._upload, self._download, self._copy, self._trace, self._borrow_stream = (
            program[f"cudnn_int8.{name}"]
            for name in ("call", "upload", "download", "copy", "trace", "borrow_stream")
        )
        self._idle_streams: list[tuple[int, Any]] = []  # each handle, with what keeps it alive

    def _new_main(self) -> Callable[..., Any]:
        def load() -> Callable[..., Any]:
            # It holds only TVM's constants, which a pool would hand on while kernels read them.
            allocators = {self._device: VirtualMachine.NAIVE_ALLOCATOR}
            return VirtualMachine(self._module, self._device, allocators)["main"]

        # They are copied on the default stream, which this waits for.
        return self._call(self._device.index, [0], None, True, load)

    def __call__(self, tensors: Sequence[Any], out: Destinations | None = None) -> Any:
        device = self._device
        given = [*tensors, *out.tensors] if out else tensors
        foreign = [(library_of(t), t) for t in given if not isinstance(t, np.ndarray)]
        streams = list(dict.fromkeys(library.stream(t, device) for library, t in foreign))
        waits = not all(library.follows_stream for library, _ in foreign)
        if streams or (chosen := tvm_ffi.get_raw_stream(device)):
            return self._run(tensors, out, streams or [chosen], waits)
        # On the default stream, one thread's copies would wait for another's kernels.
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            keeper = self._borrow_stream(device.index)
            stream = keeper(), keeper
        try:
            return self._run(tensors, out, [stream[0]], waits)
        finally:
            self._idle_streams.append(stream)

    def _run(
        self, tensors: Sequence[Any], out: Destinations | None, streams: list[int], waits: bool
    ) -> Any:
        on_gpu = bool(tensors) and not isinstance(tensors[0], np.ndarray)
        first = library_of(tensors[0]) if on_gpu else None
        loans = first and first.loans(tensors[0])
        arguments = [self._argument(tensor, streams[0]) for tensor in tensors]
        traces = self._is_one_region and on_gpu and self.shortcuts.is_worth_tracing(tensors)
        found: list[Callable[..., Any]] = []
        tracer = (self._trace, found.append) if traces else ()
        settings = self._device.index, streams, loans and loans.lend, waits
        with self._machine() as machine:
            results = self._call(*settings, *tracer, machine.main, *arguments)
        if out:
            self._deliver(out.paired_with(results), streams, waits)
        if first is None:
            return None if out else map_results(lambda r: self._to_numpy(r, streams[0]), results)
        results = map_results(first.result, results)
        results = map_results(loans.own, results) if loans else results
        if traces:
            self.shortcuts.learn(tensors, found[0] if found else None, results)
        return results

    def _deliver(self, pairs: list[tuple[Any, Any]], streams: list[int], waits: bool) -> None:
        for result, tensor in pairs:
            if isinstance(tensor, np.ndarray):
                self._download(result, tensor.ctypes.data, streams[0])
            else:
                target = library_of(tensor).argument(tensor, streams[0])
                self._call(self._device.index, streams, None, waits, self._copy, result, target)

    def _argument(self, tensor: Any, stream: int) -> Any:
        if not isinstance(tensor, np.ndarray):
            return library_of(tensor).argument(tensor, stream)
        dtype = tvm_ffi.dtype(str(tensor.dtype))
        return self._upload(tensor.ctypes.data, tensor.shape, dtype, self._device.index, stream)

    def _to_numpy(self, result: Any, stream: int) -> np.ndarray:
        array = np.empty(result.shape, dtype_name(result))
        self._download(result, array.ctypes.data, stream)
        return array


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """TVM and PyTorch report a full GPU as a RuntimeError, and TVM leaves CUDA's error pending."""
    if _OUT_OF_MEMORY.search(str(error)):
        ctypes.CDLL("libcudart.so.13").cudaGetLastError()
        raise MemoryError("the GPU is out of memory: use a smaller batch") from error
