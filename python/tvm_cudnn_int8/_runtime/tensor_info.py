"""The names, shapes and types of a model's inputs and outputs, as its users see them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm_ffi

_Type = tuple[tuple[int | str, ...] | None, str | None]

# How TVM prints a type, a constant and a call of its VM.
_TENSOR_TYPE = re.compile(r'R\.Tensor\((?:\(([^"]*)\), )?[^"]*?dtype="(\w+)"')
_CONSTANT = re.compile(r'"ErrorContext\(.*?\) "|"[^"]*"|\w*\[[^\]]*\]|[^,\s]+')
_CALL = re.compile(r"call +vm\.builtin\.(\w+) +in: (.*?) *dst: (%\d+)")


class TensorInfo(NamedTuple):
    """A text in `shape` names a size that is open. None stands for what only a call can tell."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str | None


def _sizes(text: str) -> tuple[int | str, ...]:
    text = re.sub(r"T\.int64\((\d+)\)", r"\1", text)
    sizes = filter(None, map(str.strip, re.split(r",(?![^()]*\))", text)))
    return tuple(int(size) if size.isdecimal() else size for size in sizes)


def _types_in_bytecode(module: tvm_ffi.Module, inputs: Sequence[TensorInfo]) -> list[_Type]:
    """The first release saved no types. The VM states those that it checks, or else allocates."""
    pool = module["stats"]().partition("): [")[2].rpartition("]\n  Globals")[0]
    if stated := re.search(r'"ErrorContext\(fn=main, loc=return, (.*?)\) "', pool):
        found = _TENSOR_TYPE.finditer(stated[1])
        return [(None if one[1] is None else _sizes(one[1]), one[2]) for one in found]

    constants = {f"c[{index}]": text for index, text in enumerate(_CONSTANT.findall(pool))}
    code = module["as_text"]().partition("@main:\n")[2].partition("\n\n")[0]
    calls = {out: (name, given.split(", ")) for name, given, out in _CALL.findall(code)[::-1]}

    def shape_in(operand: str) -> tuple[int | str, ...] | None:
        sizes = re.fullmatch(r"\w*\[(.*)\]", constants.get(operand, ""))
        return _sizes(sizes[1]) if sizes else None

    def types_of(operand: str) -> list[_Type]:
        if operand in (parameters := {f"%{n}": spec for n, spec in enumerate(inputs)}):
            return [parameters[operand][1:]]
        match calls.get(operand):
            case "make_tuple", fields:
                return [one for field in fields for one in types_of(field)]
            case "alloc_tensor", [_, _, shape, dtype, *_]:
                return [(shape_in(shape), constants.get(dtype))]
            case "reshape", [data, shape]:
                return [(shape_in(shape), types_of(data)[0][1])]
        return [(shape_in(operand), None)]

    return types_of(code.split()[-1])


def describe_outputs(
    module: tvm_ffi.Module, metadata: Mapping[str, Any], inputs: Sequence[TensorInfo]
) -> tuple[TensorInfo, ...]:
    types: list[_Type] = [
        (None if one["shape"] is None else tuple(one["shape"]), one["dtype"])
        for one in metadata.get("outputs", ())
    ] or _types_in_bytecode(module, inputs)
    names = metadata["output_names"]
    if len(names) != len(types):  # a Relax module names none
        names = [f"output{index}" for index in range(len(types))]
    return tuple(TensorInfo(name, *one) for name, one in zip(names, types, strict=True))
