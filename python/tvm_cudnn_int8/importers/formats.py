"""Reads a model of any format as an ONNX model."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from .._onnx_file import load_onnx, set_input_shapes

Shapes = Mapping[str, Sequence[int]]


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


def _format_of_archive(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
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
    with path.open("rb") as stream:
        head = stream.read(32)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not a model: run `git lfs pull`")
    if path.name in _SAVED_MODEL_FILES:
        return "saved_model"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        return _format_of_archive(path)
    # ONNX files are sometimes named .pb too. They start with their version, which is field 1.
    if path.suffix.lower() == ".pb" and not head.startswith(b"\x08"):
        return "frozen_graph"
    return _BY_SUFFIX.get(path.suffix.lower(), "onnx")


def _convert(path: Path, form: str, shapes: Shapes) -> onnx.ModelProto:
    """In a process of its own, since a framework's copy of LLVM can clash with TVM's."""
    description, extra = _CONVERTED[form]
    if not all(map(importlib.util.find_spec, extra.modules)):
        raise ImportError(
            f"{path} is {description}, which needs {' and '.join(extra.modules)}: "
            f"in the source folder, run pip install '.[{extra.name}]'"
        )
    script = Path(__file__).parent / "scripts" / f"from_{extra.name}.py"
    sizes = json.dumps({name: list(map(int, shape)) for name, shape in shapes.items()})
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        done = subprocess.run(
            [sys.executable, script, path.absolute(), result, form, sizes],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode == 0:
            return load_onnx(result)
    last_lines = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    reason = "".join(last_lines) if done.returncode > 0 else f"signal {-done.returncode}"
    raise ValueError(f"{path} cannot be read as {description}: {reason}")


def _load(path: Path, shapes: Shapes) -> onnx.ModelProto:
    form = _format_of(path)
    if form == "tflite":
        from .tflite import load_tflite

        return load_tflite(path)
    return load_onnx(path) if form == "onnx" else _convert(path, form, shapes)


def read_model(
    source: str | os.PathLike[str] | onnx.ModelProto, input_shapes: Shapes | None = None
) -> onnx.ModelProto:
    """A model that the caller may change."""
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        model = _load(Path(source), input_shapes or {})
    else:
        raise TypeError(f"a model is a path, an ONNX model or a Relax module, not {type(source)}")
    set_input_shapes(model, input_shapes or {})
    return model
