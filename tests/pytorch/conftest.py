import importlib.util

import pytest

if not all(map(importlib.util.find_spec, ("torch", "torchao", "onnxscript"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def place(device):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return device
