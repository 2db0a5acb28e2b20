"""Passes other libraries' tensors to a model and back through DLPack, in order on one stream."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi

_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for the null stream


class Exchange:
    """For TVM's and PyTorch's tensors, whose stream tvm-ffi follows by itself."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._package: Any = sys.modules.get(kind.__module__.partition(".")[0])

    def dense(self, tensor: Any) -> Any:
        return tensor.contiguous() if hasattr(tensor, "contiguous") else tensor

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], device: Any) -> Any:
        return function(*tensors)

    def result(self, tensor: Any) -> Any:
        """Of the same kind as the caller's tensors."""
        if isinstance(tensor, self._kind) or not hasattr(self._package, "from_dlpack"):
            return tensor
        return self._package.from_dlpack(tensor)


class _Numpy(Exchange):
    def result(self, tensor: Any) -> Any:
        return (
            tensor.numpy() if isinstance(tensor, tvm.runtime.Tensor) else np.asarray(tensor.cpu())
        )


class _OnStream(Exchange):
    """For libraries that tvm-ffi does not know."""

    def stream(self, tensor: Any, device: Any) -> int:
        return tvm_ffi.get_raw_stream(device)

    def finish(self, device: Any, stream: int) -> None:
        """The library does not know of our work, and could reuse an input's memory under it."""
        device.sync(stream)

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], device: Any) -> Any:
        if device == tvm.cpu():
            return function(*tensors)
        stream = self.stream(tensors[0], device)
        ordered = [
            tensor
            if isinstance(tensor, tvm_ffi.Tensor)
            else tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM))
            for tensor in tensors
        ]
        with tvm_ffi.use_raw_stream(device, stream):
            results = function(*ordered)
        self.finish(device, stream)
        return results


class _Cupy(_OnStream):
    def dense(self, tensor: Any) -> Any:
        return self._package.ascontiguousarray(tensor)

    def stream(self, tensor: Any, device: Any) -> int:
        return self._package.cuda.get_current_stream(device.index).ptr

    def finish(self, device: Any, stream: int) -> None:
        pass  # all that CuPy does next is behind our work on the stream


class _Jax(_OnStream):
    def stream(self, tensor: Any, device: Any) -> int:
        """JAX has no current stream. This is the one that it keeps for other libraries."""
        (owner,) = tensor.devices()
        return owner.get_stream_for_external_ready_events()

    def result(self, tensor: Any) -> Any:
        return sys.modules["jax"].dlpack.from_dlpack(tensor)


_BY_PACKAGE = {
    "cupy": _Cupy,
    "jax": _Jax,
    "jaxlib": _Jax,
    "numpy": _Numpy,
    "torch": Exchange,
    "tvm": Exchange,
    "tvm_ffi": Exchange,
}


def exchange_for(data: Any) -> Exchange:
    kind: Any = type(data)
    return _exchange_for_kind(kind)


@functools.cache
def _exchange_for_kind(kind: type) -> Exchange:
    for base in kind.__mro__:
        if known := _BY_PACKAGE.get(base.__module__.partition(".")[0]):
            return known(base)
    return _OnStream(kind) if hasattr(kind, "__dlpack__") else _Numpy(kind)
