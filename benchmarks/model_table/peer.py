"""The peer: a network in float16 under torch.compile, frozen, channels-last, in a CUDA graph."""

import fcntl
from collections.abc import Callable
from pathlib import Path

import torch

from .networks import architecture, condition
from .rows import CALIBRATION_IMAGES, Row, sample_images


def _inductor_in_turns(lock: Path) -> Callable:
    """A first call picks kernels by timing them, which another process on the GPU would spoil."""

    def backend(graph: torch.fx.GraphModule, inputs: list) -> Callable:
        from torch._inductor.compile_fx import compile_fx

        compiled = compile_fx(graph, inputs)

        def call(*arguments: torch.Tensor) -> object:
            with lock.open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                return compiled(*arguments)

        return call

    return backend


class Peer:
    @torch.no_grad()
    def __init__(self, row: Row, folder: Path, batch: int, device: str):
        from torch._inductor import config

        config.freezing = True
        torch.backends.cudnn.benchmark = True
        samples = torch.from_numpy(sample_images(CALIBRATION_IMAGES, row.size))
        network = condition(architecture(row.network), samples)
        network.to(device, torch.half, memory_format=torch.channels_last)
        images = torch.from_numpy(sample_images(batch, row.size)).to(device)

        @torch.compile(fullgraph=True, dynamic=False, backend=_inductor_in_turns(folder / "lock"))
        def forward(x: torch.Tensor) -> object:
            return network(x.to(torch.half, memory_format=torch.channels_last))

        for _ in range(3):
            forward(images)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            forward(images)
        self._keep_alive = forward, images  # the graph holds only addresses
        self.facts = {"torch": torch.__version__}
        self.call, self.wait = graph.replay, torch.cuda.synchronize
