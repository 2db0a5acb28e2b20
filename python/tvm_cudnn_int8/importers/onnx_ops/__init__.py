"""Converters from ONNX ops to Relax, one module for each family. `converters.py` gathers them."""
