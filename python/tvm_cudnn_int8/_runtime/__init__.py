"""The Python side of the C++ runtime: loading it, calling models and saving them."""
