"""Times a model's calls, on inputs that are already on its device."""

from __future__ import annotations

import statistics
import time
from typing import Any

import numpy as np
import tvm

from .._data.signature import Input
from .._model import Model

_SAMPLE_SECONDS = 0.02
_TOTAL_SECONDS = 1.0
_LATENCY_CALLS = 5, 2000
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def _random_input(spec: Input, batch: int | None, random: np.random.Generator) -> np.ndarray:
    if not spec.shape or any(isinstance(size, str) for size in spec.shape[1:]):
        raise ValueError(f"input {spec.name!r} is {spec}: give its sizes with --input-shape")
    if spec.fixed_batch and batch not in (None, spec.fixed_batch):
        raise ValueError(f"the model was compiled for batch {spec.fixed_batch}, not {batch}")
    shape = [spec.fixed_batch or batch or 1, *map(int, spec.shape[1:])]
    if spec.dtype.startswith("float"):
        return random.standard_normal(shape, np.float32).astype(spec.dtype)
    return random.integers(0, 256, shape).astype(spec.dtype)


def describe_device(model: Model) -> str:
    return "the CPU reference" if model._device == tvm.cpu() else model._device.device_name


def time_model(model: Model, batch: int | None, profile: bool = False) -> dict[str, Any]:
    """Throughput is of calls that follow each other without a wait; latency waits for each."""
    device, random = model._device, np.random.default_rng(0)
    inputs = [tvm.runtime.tensor(_random_input(s, batch, random), device) for s in model._inputs]

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model(*inputs)
        device.sync()
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    model.wait_for_tuning()
    seconds_per_call(1)  # builds the graph
    estimate = seconds_per_call(1)
    calls = max(1, round(_SAMPLE_SECONDS / estimate))
    samples = max(3, round(_TOTAL_SECONDS / (calls * estimate)))
    median = statistics.median(seconds_per_call(calls) for _ in range(samples))
    size = inputs[0].shape[0]
    result = {"batch": size, "milliseconds": 1e3 * median, "images_per_second": size / median}
    count = int(np.clip(_TOTAL_SECONDS / estimate, *_LATENCY_CALLS))
    latencies = [1e3 * seconds_per_call(1) for _ in range(count)]
    result["latency_calls"] = count
    result["latency_milliseconds"] = {
        name: float(np.percentile(latencies, percent)) for name, percent in _PERCENTILES.items()
    }
    if profile:
        regions = model._query("profile")
        result["regions"] = [region for region in regions if region]
    return result
