"""Contestants on the GPU. Each function imports only the library that it needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .timing import Contestant


def called(function: Callable[[Any], Any], inputs: Sequence[Any], wait: Callable) -> Contestant:
    """For a model that is called as its users call it."""
    return Contestant([functools.partial(function, x) for x in inputs], wait)


def replayed(forward: Callable[[Any], Any], inputs: Sequence[Any]) -> Contestant:
    """For PyTorch: a CUDA graph for each input, so that it pays for neither launches nor a copy."""
    import torch

    def capture(x: torch.Tensor) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = forward(x)

        # The graph holds only the addresses of the input and the weights.
        def replay(_keep_alive: object = (forward, x)) -> Any:
            graph.replay()
            return result

        return replay

    with torch.no_grad():
        for _ in range(3):
            forward(inputs[0])
        return Contestant([capture(x) for x in inputs], torch.cuda.synchronize)


def read_sensors() -> dict[str, float]:
    """Needs nvidia-ml-py."""
    import torch

    return {
        "MHz": torch.cuda.clock_rate(),
        "W": torch.cuda.power_draw() / 1000,
        "°C": torch.cuda.temperature(),
    }
