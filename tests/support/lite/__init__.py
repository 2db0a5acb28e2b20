"""TFLite's converter and interpreter, which run in a process apart from TVM's."""

import functools
import importlib
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(name, *arguments, **named):
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f".{module}", __name__), function)(*arguments, **named)


def in_tensorflow(name, /, *arguments, **named):
    """Calls a function of this package, such as "interpreting.run"."""
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("needs tensorflow")
    return _worker().submit(_call, name, *arguments, **named).result(timeout=600)
