"""What a call needs to know of each library whose tensors it takes through DLPack."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for the null stream


class Library:
    """For any DLPack producer. Its own streams are unknown, so a call waits for its work."""

    follows_stream = False
    is_writable = True

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._package: Any = sys.modules.get(kind.__module__.partition(".")[0])

    def dense(self, tensor: Any, alignment: int) -> Any:
        return tensor.contiguous() if hasattr(tensor, "contiguous") else tensor

    def stream(self, tensor: Any, device: Any) -> int:
        return tvm_ffi.get_raw_stream(device)

    def argument(self, tensor: Any, stream: int) -> Any:
        """Ready for work on the stream."""
        return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM))

    def arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """The same, for a library that follows its current stream."""
        return tensors

    def loans(self, tensor: Any) -> TorchLoans | None:
        return None

    def makers(self, results: Sequence[Any]) -> list[Callable[[], Any]]:
        """Each makes an empty tensor like one of these, if the library allocates our results."""
        return []

    def result(self, tensor: Any) -> Any:
        """Of the same kind as the caller's tensors."""
        if isinstance(tensor, self._kind) or not hasattr(self._package, "from_dlpack"):
            return tensor
        return self._package.from_dlpack(tensor)


class _WithCurrentStream(Library):
    """All that the library does next is behind our work on its current stream."""

    follows_stream = True

    def argument(self, tensor: Any, stream: int) -> Any:
        return tensor


class _Tvm(_WithCurrentStream):
    def result(self, tensor: Any) -> Any:
        # tvm-ffi answers with PyTorch's tensors if any argument is one.
        return tensor if isinstance(tensor, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(tensor)


class TorchLoans:
    """One call's memory, taken from PyTorch's allocator.

    Results are then PyTorch's own tensors, so `record_stream` and a graph's pool hold for them.
    """

    def __init__(self, like: Any) -> None:
        self._device = like.device
        self._torch: Any = sys.modules["torch"]
        self._buffers: dict[int, Any] = {}

    def lend(self, size: int, *returned: int) -> int:
        for address in returned:
            del self._buffers[address]
        buffer = self._torch.empty(size // 8 + 1, dtype=self._torch.int64, device=self._device)
        self._buffers[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    def own(self, result: Any) -> Any:
        buffer = self._buffers.get(result.data_ptr())
        if buffer is None:  # an input, or one of the model's constants
            return result.clone()
        return buffer.view(result.dtype).as_strided(result.shape, result.stride())


class _Torch(_WithCurrentStream):
    def dense(self, tensor: Any, alignment: int) -> Any:
        tensor = tensor.contiguous()
        return tensor.clone() if tensor.data_ptr() % alignment else tensor

    def stream(self, tensor: Any, device: Any) -> int:
        # As tvm-ffi and Triton ask. `current_stream` builds an object on every call.
        return self._package._C._cuda_getCurrentRawStream(device.index)

    def loans(self, tensor: Any) -> TorchLoans:
        return TorchLoans(tensor)

    def makers(self, results: Sequence[Any]) -> list[Callable[[], Any]]:
        return [
            functools.partial(self._package.empty, like.shape, dtype=like.dtype, device=like.device)
            for like in results
        ]


class _Cupy(_WithCurrentStream):
    def dense(self, tensor: Any, alignment: int) -> Any:
        usable = tensor.flags.c_contiguous and not tensor.data.ptr % alignment
        return tensor if usable else tensor.copy()

    def stream(self, tensor: Any, device: Any) -> int:
        return self._package.cuda.get_current_stream(device.index).ptr

    def argument(self, tensor: Any, stream: int) -> Any:
        # Left alone, CuPy would order the default stream after its own, and so end a capture.
        return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=-1))

    def arguments(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return [self.argument(tensor, 0) for tensor in tensors]


class _Jax(Library):
    is_writable = False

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
    "torch": _Torch,
    "tvm": _Tvm,
    "tvm_ffi": _Tvm,
}


def library_of(tensor: Any) -> Library:
    kind: Any = type(tensor)
    return _library_of_kind(kind)


@functools.cache
def _library_of_kind(kind: type) -> Library:
    for base in kind.__mro__:
        if known := _BY_PACKAGE.get(base.__module__.partition(".")[0]):
            return known(base)
    return Library(kind)
