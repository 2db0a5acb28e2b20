"""Reads a model of any format as an ONNX model."""

from .._onnx_file import read_onnx as read_model

__all__ = ["read_model"]
