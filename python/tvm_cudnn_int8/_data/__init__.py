"""Models' inputs, and the files that hold photos, arrays and ONNX models."""
