"""The nesting of a PyTorch module's results, as JSON that a model carries.

    {"logits": t, "maps": [u, v]}
    {"kind": "dict", "keys": ["logits", "maps"], "items": [0, {"kind": "list", "items": [1, 2]}]}

A number stands for one of the model's outputs. PyTorch's own tree specs need PyTorch to be read,
and take only classes that were registered with it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

STRUCTURE_KEY = "tvm_cudnn_int8.structure"

Structure = int | dict[str, Any]
Leaves = list[tuple[tuple[Any, ...], Any]]  # each tensor, after the keys that lead to it


def _fields_of(kind: Any) -> Sequence[str] | None:
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def take_apart(value: Any, leaves: Leaves, path: tuple[Any, ...] = ()) -> Structure:
    """Adds its tensors to `leaves`."""
    kind = type(value)
    if hasattr(value, "__dlpack__"):
        leaves.append((path, value))
        return len(leaves) - 1
    if value is None or kind in (bool, int, float, str):
        return {"kind": "constant", "value": value}
    if (fields := _fields_of(kind)) is not None:
        items = {field: getattr(value, field) for field in fields}
        node = {"kind": "record", "class": f"{kind.__module__}:{kind.__name__}", "keys": fields}
    elif isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        items, node = dict(value), {"kind": "dict", "keys": list(value)}
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))  # type: ignore[arg-type]
        node = {"kind": "list" if isinstance(value, list) else "tuple"}
    else:
        where = f" as {'.'.join(map(str, path))!r}" if path else ""
        raise TypeError(
            f"it returns a {kind.__name__}{where}, and results must be tensors, in any nest of "
            "tuples, lists, dicts and dataclasses"
        )
    return {**node, "items": [take_apart(x, leaves, (*path, key)) for key, x in items.items()]}


@functools.cache
def _stand_in(name: str, keys: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Result", keys, rename=True)


def _record(name: str, keys: Sequence[str], items: list[Any]) -> Any:
    """Nothing is imported for a name that a file holds, and only a plain record is ever made."""
    module, _, short = name.partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(short)
    if kind and set(_fields_of(kind) or ()) == set(keys) != set():
        return kind(**dict(zip(keys, items, strict=True)))
    return _stand_in(short, tuple(keys))(*items)


def _put_together(structure: Structure, tensors: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return tensors[structure]
    if structure["kind"] == "constant":
        return structure["value"]
    items = [_put_together(item, tensors) for item in structure["items"]]
    if structure["kind"] == "record":
        return _record(structure["class"], structure["keys"], items)
    if structure["kind"] == "dict":
        return dict(zip(structure["keys"], items, strict=True))
    return items if structure["kind"] == "list" else tuple(items)


def nested(structure: Structure, results: Any) -> Any:
    """A call's results, which are one tensor or a tuple of them."""
    return _put_together(structure, results if isinstance(results, tuple) else [results])


def without_gradient(name: str, tensor: Any) -> Any:
    if sys.modules["torch"].is_grad_enabled():
        raise RuntimeError(
            f"input {name!r} needs a gradient, and a compiled model only runs inference: "
            "detach it, or call under torch.no_grad()"
        )
    return tensor.detach()


def tensors_of(results: Any) -> list[Any]:
    """Of a call, in the order of the model's outputs."""
    leaves: Leaves = []
    take_apart(results, leaves)
    return [tensor for _, tensor in leaves]
