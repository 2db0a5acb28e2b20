"""The caller's own output tensors, given as `out`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .exchange import library_of


def flattened(results: Any) -> Iterator[Any]:
    if hasattr(results, "__dlpack__"):
        yield results
    else:
        for result in results:
            yield from flattened(result)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


class Destinations:
    def __init__(self, out: Any, device: Any, without_batch_axis: bool) -> None:
        self.tensors = list(out) if isinstance(out, tuple | list) else [out]
        self._without_batch_axis = without_batch_axis
        for tensor in self.tensors:
            if isinstance(tensor, np.ndarray):
                if not (tensor.flags.c_contiguous and tensor.flags.writeable):
                    raise ValueError("the arrays of `out` must be contiguous and writable")
            elif not hasattr(tensor, "__dlpack__") or not library_of(tensor).is_writable:
                raise TypeError(f"`out` takes tensors that can be written, not {type(tensor)}")
            elif not is_on(tensor, device):
                raise ValueError(f"`out` must be on {device}, as the model is, or be numpy's")

    def paired_with(self, results: Any) -> list[tuple[Any, Any]]:
        """Each result with its destination. Raises unless all fit."""
        results = list(flattened(results))
        if len(results) != len(self.tensors):
            raise ValueError(
                f"the model has {len(results)} outputs, and `out` has {len(self.tensors)}"
            )
        pairs = list(zip(results, self.tensors, strict=True))
        for index, (result, tensor) in enumerate(pairs):
            shape = list(result.shape)
            if self._without_batch_axis and shape[:1] == [1]:
                del shape[0]
            wanted, given = f"{dtype_name(result)}{shape}", f"{dtype_name(tensor)}{[*tensor.shape]}"
            if wanted != given:
                raise ValueError(f"output {index} is {wanted}, and its `out` is {given}")
        return pairs


def is_on(tensor: Any, device: Any) -> bool:
    kind, index = tensor.__dlpack_device__()
    return (kind, index or 0) == (device.dlpack_device_type(), device.index)
