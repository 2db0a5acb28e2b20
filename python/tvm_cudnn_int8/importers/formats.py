"""Reads a model of any format as an ONNX model."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from .._data.onnx_file import Shapes, set_input_shapes
from .._support.replacing import scratch_folder
from .limits import check_sizes
from .tidy import tidy


class _Extra(NamedTuple):
    name: str
    modules: tuple[str, ...]


_TENSORFLOW = _Extra("tensorflow", ("tensorflow", "tf2onnx"))
_TORCH = _Extra("torch", ("torch", "onnxscript"))
# What a format is called in messages, and what converts it.
_CONVERTED = {
    "frozen_graph": ("a TensorFlow frozen graph", _TENSORFLOW),
    "saved_model": ("a TensorFlow SavedModel", _TENSORFLOW),
    "keras": ("a Keras model", _TENSORFLOW),
    "pt2": ("a PyTorch exported program", _TORCH),
}
_BY_SUFFIX = {".tflite": "tflite", ".keras": "keras", ".h5": "keras", ".pt2": "pt2"}
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
# What people take for a model, by how its file starts.
_NOT_MODELS = {
    rb"version https://git-lfs": "a Git LFS pointer, not a model: run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page, not a model: download the raw file",
    rb"\x1f\x8b\x08": "compressed with gzip: unpack it",
    rb"\x7fELF": "a compiled library, and this needs the model that it came from",
    rb".{4}ORTM": "in onnxruntime's own format: give the ONNX model that it came from",
    rb'.{4}\0{4}\{"': "a safetensors file, which has weights but no network: export it to ONNX",
}


def _format_of_archive(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ValueError(f"{path} is an archive that is damaged or cut short") from None
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return "pt2"
    if "data.pkl" in names:
        raise ValueError(
            f"{path} is a PyTorch checkpoint or TorchScript file: "
            "save the model with torch.export.save, or export it to ONNX"
        )
    return _BY_SUFFIX.get(path.suffix.lower(), "onnx")


def _format_of(path: Path) -> str:
    if path.is_dir():
        if not any((path / name).is_file() for name in _SAVED_MODEL_FILES):
            raise ValueError(f"{path} is a folder with no saved_model.pb, not a model")
        return "saved_model"
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a pipe or a device: save the model to a file")
    with path.open("rb") as stream:
        head = stream.read(32)
    if not head:
        raise ValueError(f"{path} is empty")
    for start, description in _NOT_MODELS.items():
        if re.match(start, head, re.DOTALL):
            raise ValueError(f"{path} is {description}")
    if path.name in _SAVED_MODEL_FILES:
        return "saved_model"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK\3\4"):
        return _format_of_archive(path)
    # ONNX files are sometimes named .pb too. They start with their version, which is field 1.
    if path.suffix.lower() == ".pb" and not head.startswith(b"\x08"):
        return "frozen_graph"
    return _BY_SUFFIX.get(path.suffix.lower(), "onnx")


def _load_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{path} is not an ONNX model, or is cut short")
    tidy(model, path)
    return model


def _convert(path: Path, form: str, shapes: Shapes) -> onnx.ModelProto:
    """In a process of its own, since a framework's copy of LLVM can clash with TVM's."""
    description, extra = _CONVERTED[form]
    if not all(map(importlib.util.find_spec, extra.modules)):
        raise ImportError(
            f"{path} is {description}, which needs {' and '.join(extra.modules)}: "
            f"in the source folder, run pip install '.[{extra.name}]'"
        )
    script = Path(__file__).parent / "scripts" / f"from_{extra.name}.py"
    fixed = {
        name: [None if isinstance(size, str) or size < 0 else int(size) for size in shape]
        for name, shape in shapes.items()
    }
    with scratch_folder() as folder:
        result = folder / "model.onnx"
        done = subprocess.run(
            [sys.executable, script, path.absolute(), result, form, json.dumps(fixed)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode == 0:
            return _load_onnx(result)
    last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    reason = "".join(last_lines) if done.returncode > 0 else f"signal {-done.returncode}"
    raise ValueError(f"{path} cannot be read as {description}: {reason}")


def _load(path: Path, shapes: Shapes) -> onnx.ModelProto:
    form = _format_of(path)
    if form == "tflite":
        from .tflite import load_tflite

        return load_tflite(path, shapes)
    return _load_onnx(path) if form == "onnx" else _convert(path, form, shapes)


def read_model(
    source: str | os.PathLike[str] | onnx.ModelProto, input_shapes: Shapes | None = None
) -> onnx.ModelProto:
    """A model that the caller may change."""
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
        tidy(model, None)
    elif isinstance(source, str | os.PathLike):
        model = _load(Path(source), input_shapes or {})
    else:
        raise TypeError(
            f"a model is a path, an ONNX model or a Relax or PyTorch module, not {type(source)}"
        )
    set_input_shapes(model, input_shapes or {})
    check_sizes(model)
    return model
